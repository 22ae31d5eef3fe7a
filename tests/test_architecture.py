"""The order of modules that docs/development.md gives."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TABLE = (ROOT / "docs" / "development.md").read_text().partition("## Modules")[2].partition("\n## ")[0]
ORDER = [
    name for cell in re.findall(r"^\| (`.*?) \|", TABLE, re.M) for name in re.findall(r"`(\w+)/?`", cell)
]
PARTS = sorted(
    path for path in (ROOT / "tconv").iterdir() if path.stem[0] != "_" and path.suffix in ("", ".py")
)


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.stem)
def test_a_module_imports_only_from_those_before_it(part):
    names = [name for file in ([part] if part.is_file() else part.rglob("*.py")) for name in imported(file)]
    used = {name.split(".")[1] for name in names if name.startswith("tconv.")}
    assert used <= set(ORDER[: ORDER.index(part.stem) + 1])
