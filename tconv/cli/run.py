"""`tconv run`."""

import contextlib
import math
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tconv.adoption import program, report
from tconv.adoption.run_settings import RunSettings
from tconv.adoption.scope import Scope
from tconv.cli import kernels, output
from tconv.errors import ArgumentError
from tconv.files import require_writable

CONTEXT = {"allow_interspersed_args": False}
"""The words after the program's name are its own."""

_PATTERN = "A glob for a kernel's module, name or module.name. May be repeated."


def run(
    words: Annotated[
        list[str],
        typer.Argument(metavar="PROGRAM [ARGS]...", help="A Python script, or a command such as torchrun."),
    ],
    is_module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module, as for python -m.")] = False,
    record: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Time nothing, and store each call here, with its tensors' data."
        ),
    ] = None,
    record_limit: Annotated[
        float, typer.Option(metavar="GB", help="Store no call that would make that folder larger.")
    ] = 4,
    include: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help=f"Adopt only these. {_PATTERN}")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave these to Triton.")
    ] = None,
    bucket: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN=KEY", help="Round this key of these kernels up to a power of two."),
    ] = None,
    cache: output.CacheOption = None,
) -> None:
    """Run a program so that tconv tunes, checks and caches all of its Triton kernels."""
    with tempfile.NamedTemporaryFile(prefix="tconv-") as rows, output.plain_errors():
        if not 0 < record_limit < math.inf:
            raise ArgumentError(f"--record-limit must be a number of gigabytes above 0, not {record_limit:g}")
        settings = RunSettings(Scope.of(include or None, exclude, _buckets(bucket or [])), rows.name)
        command, store = _command(words, is_module), output.store_at(cache)
        if record:
            require_writable(record, "folder", mode=0o700)
            settings.recording, settings.most_bytes = str(record.absolute()), int(record_limit * 1e9)
        status = program.run(command, settings, str(store.path))
        with contextlib.suppress(OSError):  # The status is the program's, also if no one reads the table.
            _print_table(report.read(Path(rows.name)), record)
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise typer.Exit(status)


def _buckets(texts: list[str]) -> dict[str, list[str]]:
    buckets: dict[str, list[str]] = {}
    for text in texts:
        pattern, _, keys = text.rpartition("=")
        if not (pattern.strip() and keys.strip()):
            raise ArgumentError(f"--bucket must be PATTERN=KEY, such as 'fla.*=NB', not {text!r:.80}")
        buckets.setdefault(pattern.strip(), []).extend(keys.replace(",", " ").split())
    return buckets


def _command(words: list[str], is_module: bool) -> list[str]:
    if is_module:
        return [sys.executable, "-m", *words]
    if not words[0].endswith(".py") and shutil.which(words[0]):
        return words
    if not Path(words[0]).exists():
        raise ArgumentError(
            f"{words[0]} is neither a script nor a command; for a module, write -m {words[0]}"
        )
    return [sys.executable, *words]


def _print_table(rows: list[report.Row], record: Path | None) -> None:
    if not rows:
        output.say("the program has launched no Triton kernel that tconv could see")
        return
    notes = [f"{record} holds your tensors' data, so keep it private. `tconv tune {record}` tunes its calls."]
    with contextlib.redirect_stdout(sys.stderr):
        kernels.print_table("tconv: the program's Triton kernels", rows, notes if record else [])
    sys.stderr.flush()
