"""Where private names of torch's and Triton's may be used. `make lint` holds the layers."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "tconv"
FILES = sorted(PACKAGE.rglob("*.py"))


def name_of(file):
    return ".".join(file.relative_to(PACKAGE).with_suffix("").parts)


def nodes(file):
    return ast.walk(ast.parse(file.read_text()))


def imported(file):
    for node in nodes(file):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


# Python's named tuples, tconv's own layers, and the method that those layers replace.
NOT_TORCHS = re.compile(
    r"__\w+__|_(replace|asdict|fields|make|getframe|Layer|use_plain_numbers|get_name|beyond_torch)"
)


@pytest.mark.parametrize("file", FILES, ids=name_of)
def test_private_names_of_other_libraries_have_their_places(file):
    name, modules = name_of(file), list(imported(file))
    assert not [module for module in modules if module.startswith("unittest")]
    if name in ("torch_api", "dynamo_api", "triton_tracing") or name.startswith("launch.triton_api"):
        return
    assert not [module for module in modules if module.startswith(("torch.", "triton.")) and "._" in module]
    own = {node.name for node in nodes(file) if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in nodes(file) if isinstance(node, ast.Attribute) and node.attr[0] == "_"]
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    foreign = [node for node in attributes if ast.unparse(node.value) != "self" and node.attr not in own]
    assert [ast.unparse(node) for node in foreign if not NOT_TORCHS.fullmatch(node.attr)] == []
