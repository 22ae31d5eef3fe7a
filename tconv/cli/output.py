"""What the commands share: their common options, their tables and progress, and how they fail."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from tconv import settings
from tconv.cache.store import Store, open_store
from tconv.errors import ArgumentError, TconvError
from tconv.hardware.device import is_simulated
from tconv.terminal import printable, table, width_of, wrapped

CacheOption = Annotated[
    Path | None, typer.Option("--cache", help="The cache. Default: TCONV_CACHE, or the user's cache folder.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON list instead of a table.")]


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Ends the command with one line: status 2 for bad input, and 1 for any other known failure.

    A warning is one line too.
    """
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say(str(message).removeprefix("tconv "))  # type: ignore[assignment]
        try:
            yield
        except (TconvError, OSError) as error:
            say(str(error))
            raise typer.Exit(2 if isinstance(error, (ArgumentError, OSError)) else 1) from None


def say(message: str) -> None:
    """One line on standard error, which on a terminal is broken between words."""
    line = f"tconv: {' '.join(message.splitlines())}"
    sys.stderr.write(
        (wrapped(line, width_of(sys.stderr), 2) if sys.stderr.isatty() else printable(line)) + "\n"
    )


def store_at(path: Path | None) -> Store:
    with settings.options(cache=path):
        return open_store(settings.current().cache)


def print_json(rows: Sequence[dict[str, object]]) -> None:
    # In one write, so that the lists of several ranks do not mix.
    sys.stdout.write("[\n" + ",\n".join(f"  {json.dumps(row)}" for row in rows) + "\n]\n")
    sys.stdout.flush()


def print_text(text: str, indent: int = 0) -> None:
    print(wrapped(text, width_of(sys.stdout), indent), flush=True)


def print_table(
    title: str,
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    notes: Sequence[str],
    spare: Sequence[str] = (),
    details: Sequence[Sequence[str]] = (),
) -> None:
    """`spare` has the columns that a narrow terminal may do without, the least needed first.

    `details` has lines to go below each row.
    """
    width = width_of(sys.stdout)
    lines, dropped = table(headings, rows, spare, width, details)
    more = [f"A wider terminal, or --json, also shows: {', '.join(reversed(dropped))}."] if dropped else []
    # In one write, so that the tables of several ranks do not mix.
    sys.stdout.write(
        "\n".join([wrapped(title, width), *lines, *(wrapped(note, width) for note in (*notes, *more)), ""])
    )


def device_fields(name: str) -> dict[str, object]:
    """Those of a JSON row that has a card's times."""
    return {"device": name, **({"simulated": True} if is_simulated(name) else {})}
