"""A run as a Markdown page, with its plots beside it."""

import importlib.util
import re
import urllib.parse
from pathlib import Path

from tconv.bench import tables
from tconv.bench.results import Results
from tconv.files import write_whole

# Underscores are markup unless they lie within a word.
_MARKUP = re.compile(r"[\\|*`<\[~$&#]|(?<!\w)_+|_+(?!\w)")
_SPREAD = re.compile(r"(?<=\.\d )\+-(?=\d+%$)|(?<=medians, )\+-")


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def write(results: Results, page: Path) -> None:
    """The plots are named after the page. Without matplotlib it has none."""
    environment = ", ".join(f"{name} {value}" for name, value in results.environment.items())
    parts = [
        f"# {_escaped(tables.title(results))}",
        *tables.caveats(results),
        f"    {_one_line(results.command)}",
        _escaped(f"{results.date}: {environment}."),
        markdown_table(tables.by_class(results)),
    ]
    if can_plot() and any(row.entrant for row in results.rows):
        from tconv.bench import plots  # Imports matplotlib.

        for name, draw in (("speedup", plots.speedups), ("roofline", plots.roofline)):
            picture = page.with_name(f"{page.stem}_{name}.png")
            plots.save(draw, results, picture)
            parts.append(f"![{name}]({urllib.parse.quote(picture.name)})")
    if failures := tables.failures(results):
        parts += ["## Not timed", "\n".join(f"- {_escaped(failure)}" for failure in failures)]
    parts += map(
        markdown_table, (tables.by_row(results), *tables.by_peer(results), tables.by_contender(results))
    )
    write_whole(page, "\n\n".join(parts) + "\n")


def markdown_table(table: tables.Table) -> str:
    lines = [table.headings, ["---"] * len(table.headings), *table.rows]
    grid = "\n".join(f"| {' | '.join(_escaped(cell or '-') for cell in line)} |" for line in lines)
    return "\n\n".join([f"## {table.title}", *map(_escaped, table.notes), grid])


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _escaped(text: str) -> str:
    literal = _MARKUP.sub(lambda found: "".join(f"\\{char}" for char in found[0]), _one_line(text))
    return _SPREAD.sub("±", literal)
