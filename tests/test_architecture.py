"""The rules of docs/architecture.md."""

import ast
import collections
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "tconv"
FILES = sorted(PACKAGE.rglob("*.py"))
TABLE = (ROOT / "docs" / "architecture.md").read_text().partition("## Folders")[2].partition("\n## ")[0]
LAYERS = [re.findall(r"`([\w/]+?)/?`", cell) for cell in re.findall(r"^\| (`.*?) \|", TABLE, re.M)]
PARTS = [part.replace("/", ".") for layer in LAYERS for part in layer]
SIBLINGS = {"kernels.depthwise", "kernels.narrow", "kernels.gemm", "kernels.short"}


def name_of(file):
    return ".".join(file.relative_to(PACKAGE).with_suffix("").parts)


def part_of(module):
    """The innermost of the table's parts that holds a module of tconv's."""
    return max((part for part in PARTS if f"{module}.".startswith(f"{part}.")), key=len)


def nodes(file):
    return ast.walk(ast.parse(file.read_text()))


def imported(file):
    for node in nodes(file):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def parts_used_by(file):
    return {part_of(name.removeprefix("tconv.")) for name in imported(file) if name.startswith("tconv.")}


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_from_those_before_it(part):
    files = [file for file in FILES if not name_of(file).startswith("__") and part_of(name_of(file)) == part]
    allowed = set(PARTS[: PARTS.index(part) + 1]) - (SIBLINGS - {part} if part in SIBLINGS else set())
    assert files
    assert {name_of(file): wrong for file in files if (wrong := parts_used_by(file) - allowed)} == {}


def test_the_cache_the_launches_and_the_tuner_come_before_the_convolutions():
    assert max(map(PARTS.index, ("cache", "launch", "tuning", "tuning.studies"))) < PARTS.index("conv")


def test_the_manual_names_only_files_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    places = re.findall(r"`([\w/]+\.py)`(?:: `([\w.]+)`)?", text)
    assert len(places) > 30
    for path, name in places:
        source = (ROOT / path if path.startswith("tests/") else PACKAGE / path).read_text()
        assert all(re.search(rf"(def|class) {word}\b", source) for word in name.split(".") if word), name


# Python's named tuples, tconv's own layers, and the method that those layers replace.
NOT_TORCHS = re.compile(
    r"__\w+__|_(replace|asdict|fields|make|getframe|Layer|use_plain_numbers|get_name|beyond_torch)"
)


@pytest.mark.parametrize("file", FILES, ids=name_of)
def test_private_names_of_other_libraries_have_their_places(file):
    name, modules = name_of(file), list(imported(file))
    assert not [module for module in modules if module.startswith("unittest")]
    if name in ("torch_api", "dynamo_api") or name.startswith("launch.triton_api"):
        return
    assert not [module for module in modules if module.startswith(("torch.", "triton.")) and "._" in module]
    own = {node.name for node in nodes(file) if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in nodes(file) if isinstance(node, ast.Attribute) and node.attr[0] == "_"]
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    foreign = [node for node in attributes if ast.unparse(node.value) != "self" and node.attr not in own]
    assert [ast.unparse(node) for node in foreign if not NOT_TORCHS.fullmatch(node.attr)] == []


def test_no_two_types_share_a_name():
    files = collections.defaultdict(list)
    for file in FILES:
        for name in re.findall(r"^(?:class )?([A-Z][a-z]\w*)(?:\(|:$| = )", file.read_text(), re.M):
            files[name].append(name_of(file))
    assert {name: places for name, places in files.items() if len(places) > 1} == {}
