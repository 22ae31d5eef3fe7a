"""Text for a terminal: tables and paragraphs that fit its width, and progress bars."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.progress import Progress

_GAP = "  "
_ENDLESS = 2**30


class Ratio(float):
    """Shows as 1.25x."""


def width_of(stream: TextIO) -> int:
    """A file or a pipe has no width to respect, unless COLUMNS gives one, and its lines should stay whole."""
    return shutil.get_terminal_size().columns if stream.isatty() or os.environ.get("COLUMNS") else _ENDLESS


def printable(text: str) -> str:
    """Text from a file, with nothing in it that a terminal would act on."""
    plain = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    encoding = sys.stdout.encoding or "utf-8"
    return plain.encode(encoding, "backslashreplace").decode(encoding)


def wrapped(text: str, width: int, indent: int = 0) -> str:
    """Breaks lines only at spaces. All but the first are indented."""
    return textwrap.fill(
        printable(text), width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    spare: Sequence[str] = (),
    width: int = _ENDLESS,
    details: Sequence[Sequence[str]] = (),
) -> tuple[list[str], list[str]]:
    """The lines, and the columns that did not fit.

    Empty columns are left out. So are those in `spare`, in that order, until the rest fit. If that is not
    enough, a long cell of the first column gets a line of its own. No cell is ever cut.
    `details` has lines to go below each row.
    """
    values = list(rows)
    cells = [list(headings), *([_cell(value) for value in row] for row in values)]
    shown = [at for at, name in enumerate(headings) if not at or any(row[at] is not None for row in values)]
    widths = {at: max(len(row[at]) for row in cells) for at in shown}
    dropped = []
    for name in spare:
        if (at := headings.index(name)) in widths and len(
            _GAP.join("-" * width for width in widths.values())
        ) > width:
            del widths[at]
            dropped.append(name)
    first, *others = widths
    if widths[first] > (room := width - sum(widths[at] + len(_GAP) for at in others)):
        widths[first] = max(len(row[first]) for row in cells if len(row[first]) <= room or row is cells[0])
    numeric = {at for at in others if any(isinstance(row[at], (int, float)) for row in values)}
    lines = []
    for row, below in zip(cells, [(), *(details or [()] * len(values))], strict=True):
        if len(row[first]) > widths[first]:
            lines.append(wrapped(row[first], width, 2))
            row[first] = ""
        padded = (
            row[at].rjust(width) if at in numeric else row[at].ljust(width) for at, width in widths.items()
        )
        lines.append(_GAP.join(padded).rstrip())
        lines += [wrapped(_GAP + detail, width, 5) for detail in below]
    return lines, dropped


def progress_bar(shown: bool = True, animated: bool = True) -> "Progress":
    """On standard error."""
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    return progress.Progress(
        progress.BarColumn(12),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
        console=Console(stderr=True),
        auto_refresh=animated,
        redirect_stdout=False,
        disable=not shown,
    )


def config_text(config: Mapping[str, object] | None, family: str | None = None) -> str:
    """As in "depthwise_tile block=64 warps=4"."""
    return " ".join([*filter(None, [family]), *(f"{name}={value}" for name, value in (config or {}).items())])


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return printable(config_text(value))
    if isinstance(value, float):
        return f"{value:.2f}x" if isinstance(value, Ratio) else f"{value:.1f}"
    return "-" if value is None else printable(str(value))
