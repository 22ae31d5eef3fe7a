"""How a loaded module has imported the causal-conv1d package, and what `install` may do about that.

Its names alone do not tell. A `None` may stand for another package's function, and a module that has failed
to import the package may have skipped more than that import. So this reads the module's source.
"""

import ast
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tconv.causal import package

Names = Mapping[str, Any]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_USUAL_PATHS = {
    name + end: f"{title}.{name}"
    for title, module in package.MODULES.items()
    for name, value in vars(module).items()
    if name.startswith(package.NAME) and callable(value) and title != package.EXTENSION
    for end in ("", "_cuda")
} | {package.EXTENSION: package.EXTENSION}
"""What a name is taken to mean in a module that has no source, such as a notebook's."""


class ImportedName(NamedTuple):
    name: str
    path: str
    """What it stands for in the package."""
    is_local: bool = False
    """Whether a function imports it, each time that it is called."""
    is_entangled: bool = False
    """Whether the module has skipped other code if it has gone without this."""
    is_remembered: bool = False
    """Whether a flag or a layer may still go by what the name was."""
    may_be_none: bool = False
    """Whether the module makes it None on a machine without the package."""


class Reach(NamedTuple):
    changes: dict[str, object]
    """The module's names that can take tconv's functions."""
    obstacle: str | None = None
    """Why a change to any of them might break the module."""
    shortfall: str | None = None
    """Why the module may go without tconv's functions, even after the changes."""


def reach_into(names: Names) -> Reach:
    """For the module that has these globals."""
    found = _imports_in(file) if isinstance(file := names.get("__file__"), str) else None
    if found is None:
        found = [ImportedName(name, _USUAL_PATHS[name]) for name in _USUAL_PATHS.keys() & names.keys()]
    changes, obstacle, shortfall = {}, None, None
    for item in found:
        value, ours = names.get(item.name), package.member(item.path)
        if item.name not in names:
            if not (item.is_local or _is_running(names)):
                shortfall = f"it has gone without {item.name}"
        elif value is ours and ours is not None:
            continue
        elif value is None and (ours is None or item.is_entangled):
            obstacle = f"{names.get('__name__')} needs more than tconv can give it in place of {item.name}"
        elif value is None or (ours is not None and _is_the_real_packages(value)):
            changes[item.name] = ours
            if item.is_remembered:
                shortfall = "layers that are built already, or go by a flag of its own, keep their path"
        else:
            shortfall = f"it has another {item.name}"
    if lacking := [name for name in _USUAL_PATHS if names.get(name, ...) is None and name not in changes]:
        shortfall = shortfall or f"it does not take {lacking[0]} from causal-conv1d itself"
    return Reach(changes, obstacle, shortfall)


def served_names(names: Names) -> dict[str, bool]:
    """A module's names that hold tconv's functions, each with whether it may be None instead."""
    found = _imports_in(file) if isinstance(file := names.get("__file__"), str) else None
    return {
        item.name: item.may_be_none and not (item.is_entangled or item.is_remembered)
        for item in found or ()
        if item.name in names and names[item.name] is package.member(item.path) is not None
    }


def _is_the_real_packages(value: object) -> bool:
    """The real extension does not count. Its arguments differ from one release to the next."""
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return isinstance(home, str) and home.partition(".")[0] == package.NAME


def _is_running(names: Names) -> bool:
    """A script may call `install` above its own imports."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is names and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return frame is not None


@functools.cache
def _imports_in(file: str) -> Sequence[ImportedName] | None:
    """None if the file is no source that can be read."""
    try:
        source = Path(file).read_bytes() if file.endswith(".py") else None
        if source is None or package.NAME.encode() not in source:
            return None if source is None else ()
        tree = ast.parse(source)
    except (OSError, SyntaxError, ValueError):
        return None
    nodes = list(_with_ancestors(tree, ()))
    return [
        _described(name, path, above, nodes)
        for node, above in nodes
        for name, path in _bound_by(node).items()
    ]


_Ancestors = tuple[ast.AST, ...]
"""The outermost first."""


def _with_ancestors(node: ast.AST, above: _Ancestors) -> Iterator[tuple[ast.AST, _Ancestors]]:
    yield node, above
    for child in ast.iter_child_nodes(node):
        yield from _with_ancestors(child, (*above, node))


def _bound_by(node: ast.AST) -> dict[str, str]:
    """The names that a statement imports from the package, with their paths."""
    bound = {}
    if isinstance(node, ast.ImportFrom) and not node.level:
        bound = {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    elif isinstance(node, ast.Import):
        paths = [
            (alias.asname, alias.name if alias.asname else alias.name.partition(".")[0])
            for alias in node.names
        ]
        bound = {name or path: path for name, path in paths}
    return {name: path for name, path in bound.items() if package.is_within(path)}


def _described(
    name: str, path: str, above: _Ancestors, nodes: Sequence[tuple[ast.AST, _Ancestors]]
) -> ImportedName:
    guard = above[-1] if isinstance(above[-1], (ast.Try, ast.If)) else None
    beside = [line for line in (*guard.body, *guard.orelse) if not _bound_by(line)] if guard else []
    is_entangled = not all(isinstance(_assigned_by(node), ast.Constant) for node in beside)
    is_remembered = guard is not None and _has_a_flag(guard)
    for node, outer in nodes:
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
            if function := _function_among(outer):
                is_building = getattr(function, "name", "") == "__init__"
                is_remembered |= is_building or _is_default(outer)
                is_entangled |= is_building and _decides_on_parts(node, outer)
            else:
                statement = next(node for node in reversed(outer) if isinstance(node, ast.stmt))
                is_remembered, is_entangled = True, is_entangled or _assigned_by(statement) is None
    may_be_none = any(_is_made_none(name, node, outer) for node, outer in nodes)
    is_local = _function_among(above) is not None
    return ImportedName(name, path, is_local, is_entangled, is_remembered, may_be_none)


def _is_made_none(name: str, node: ast.AST, above: _Ancestors) -> bool:
    if not (isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)):
        return False
    value = _assigned_by(next(node for node in reversed(above) if isinstance(node, ast.stmt)))
    return isinstance(value, ast.Constant) and value.value is None


def _decides_on_parts(node: ast.AST, above: _Ancestors) -> bool:
    """Whether it is in the test of an `if` that sets attributes. Layers that exist may then lack some."""
    return any(
        isinstance(ancestor, ast.If)
        and node in ast.walk(ancestor.test)
        and any(
            isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store) for part in ast.walk(ancestor)
        )
        for ancestor in above
    )


def _has_a_flag(guard: ast.Try | ast.If) -> bool:
    """Whether it tests a variable, or sets one to True or False."""
    if isinstance(guard, ast.If) and not isinstance(guard.test, ast.Call):
        return True
    return any(isinstance(getattr(_assigned_by(node), "value", None), bool) for node in ast.walk(guard))


def _assigned_by(node: ast.AST) -> ast.expr | None:
    """The value of an assignment. Of a tuple of constants, the first."""
    value = node.value if isinstance(node, (ast.Assign, ast.AnnAssign)) else None
    if (
        isinstance(value, ast.Tuple)
        and value.elts
        and all(isinstance(item, ast.Constant) for item in value.elts)
    ):
        return value.elts[0]
    return value


def _function_among(above: _Ancestors) -> ast.AST | None:
    return next((node for node in reversed(above) if isinstance(node, _FUNCTIONS)), None)


def _is_default(above: _Ancestors) -> bool:
    return any(isinstance(node, ast.arguments) for node in above)
