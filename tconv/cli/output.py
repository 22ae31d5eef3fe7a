"""What the commands share: their common options, their tables and progress, and how they fail."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tconv import settings
from tconv.cache.store import Store, open_store
from tconv.errors import ArgumentError, TconvError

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
    """One line on standard error."""
    sys.stderr.write(f"tconv: {printable(' '.join(message.splitlines()))}\n")


def store_at(path: Path | None) -> Store:
    with settings.options(cache=path):
        return open_store(settings.current().cache)


def printable(text: str) -> str:
    """Text from a file, with nothing in it that a terminal would act on."""
    plain = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    encoding = sys.stdout.encoding or "utf-8"
    return plain.encode(encoding, "backslashreplace").decode(encoding)


def progress_bar(shown: bool = True, animated: bool = True) -> Progress:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    return Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=animated,
        redirect_stdout=False,
        disable=not shown,
    )


def print_json(rows: Sequence[dict[str, object]]) -> None:
    # In one write, so that the lists of several ranks do not mix.
    sys.stdout.write("[\n" + ",\n".join(f"  {json.dumps(row)}" for row in rows) + "\n]\n")
    sys.stdout.flush()


def print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[object]], notes: Sequence[str]
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(_cell(value) for value in row))
    # A file or a pipe has no width to respect, and its rows should stay whole.
    console = Console(width=None if sys.stdout.isatty() else 1000)
    console.print(
        Text(printable(title), style="bold"), table, *(Text(printable(note)) for note in notes), sep="\n"
    )


def _cell(value: object) -> Text:
    if isinstance(value, dict):
        return Text(printable(" ".join(f"{name}={item}" for name, item in value.items())))
    if isinstance(value, (int, float)):
        return Text(f"{value:.1f}" if isinstance(value, float) else str(value), justify="right")
    return Text("-" if value is None else printable(str(value)))
