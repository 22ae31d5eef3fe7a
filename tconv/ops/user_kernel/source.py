"""Reads a jitted function: what it wraps, the code that it runs, and its arguments as stable text."""

import ast
import enum
import functools
import inspect
import textwrap
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tconv import memos
from tconv.cache.store import digest

Jitted = Any
"""A `triton.jit` function, an interpreted one, or a wrapper of either, such as `triton.heuristics` makes."""


def layers_of(jitted: Jitted) -> Iterator[Jitted]:
    """The wrappers from the outside in, and last the Python function."""
    yield jitted
    while not inspect.isfunction(jitted) and (jitted := getattr(jitted, "fn", None)) is not None:
        yield jitted


def is_jitted(value: object) -> bool:
    is_tritons = isinstance(value, triton.KernelInterface) or type(value).__module__.startswith("triton.")
    return is_tritons and inspect.isfunction(function_of(value))


def function_of(jitted: Jitted) -> types.FunctionType:
    return [*layers_of(jitted)][-1]


def jit_of(jitted: Jitted) -> Any:
    """The `triton.jit` function beneath the wrappers."""
    return [*layers_of(jitted)][-2]


def is_interpreted(jitted: Jitted) -> bool:
    return not any(isinstance(layer, triton.JITFunction) for layer in layers_of(jitted))


def is_heuristic(layer: Jitted) -> bool:
    return type(layer) is triton.runtime.Heuristics


def beneath_heuristics(jitted: Jitted) -> Jitted:
    return next(layer for layer in layers_of(jitted) if not is_heuristic(layer))


def has_readable_ir(jitted: Jitted, configs: Iterable[triton.Config]) -> bool:
    """Whether `warmup=True` gives the IR that would run. Another library's wrapper may launch instead."""
    if not isinstance(inner := beneath_heuristics(jitted), triton.JITFunction) or inner.is_gluon():
        return False
    is_overridden = any("ir_override" in config.all_kwargs() for config in configs)
    return not (is_overridden or triton.knobs.compilation.store_binary_only)


def code_of(jitted: Jitted) -> list[str]:
    """Its code and that of the functions and constants that it names, without comments or docstrings."""
    *_, innermost, function = layers_of(jitted)
    # Triton keeps the text that it compiles, while the file may have been edited since.
    return _code_of(function, getattr(innermost, "src", None))


def text_of(value: object) -> str:
    value = memos.plain(value.value if isinstance(value, tl.constexpr) else value)
    if isinstance(value, tuple):
        return f"({','.join(map(text_of, value))})"
    if isinstance(value, Tensor):
        return f"tensor{text_of(value.shape)}"
    if is_jitted(value):
        return f"{function_of(value).__name__}@{digest(code_of(value))}"
    if isinstance(value, (tl.dtype, enum.Enum)):
        return str(value)
    return type(value).__name__ if " at 0x" in (text := repr(value)) else text


def fingerprint(value: object) -> str:
    """Of a plain function's own bytecode, which differs between versions of Python."""
    code = value if isinstance(value, types.CodeType) else getattr(value, "__code__", None)
    if code is None:
        return str(sorted(map(repr, value))) if isinstance(value, frozenset) else text_of(value)
    return digest([code.co_code.hex(), code.co_names, [*map(fingerprint, code.co_consts)]])


def heuristics_of(jitted: Jitted) -> list[tuple[str, Callable[[dict[str, Any]], object]]]:
    """From the outside in. `triton.heuristics` keeps its functions in `values`."""
    return [pair for layer in layers_of(jitted) for pair in getattr(layer, "values", {}).items()]


@functools.cache
def _code_of(function: types.FunctionType, text: str | None) -> list[str]:
    code: list[str] = []
    waiting, seen = [(function, text)], {function}
    while waiting:
        function, text = waiting.pop(0)
        tree = ast.parse(textwrap.dedent(text or inspect.getsource(function))).body[0]
        assert isinstance(tree, ast.FunctionDef)
        tree.decorator_list, tree.body = [], tree.body[ast.get_docstring(tree) is not None :]
        code.append(ast.unparse(tree))
        for value in _named_values(tree, function):
            value = value.value if isinstance(value, tl.constexpr) else value
            if is_jitted(value):
                *_, innermost, callee = layers_of(value)
                if callee not in seen and not callee.__module__.startswith("triton."):
                    seen.add(callee)
                    waiting.append((callee, getattr(innermost, "src", None)))
            elif isinstance(value, (int, float, str, tuple, tl.dtype)):
                code.append(text_of(value))
    return code


def _named_values(tree: ast.FunctionDef, function: types.FunctionType) -> Iterator[object]:
    """What the code's global names, and the attributes of modules among them, stand for."""
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)

    def value_of(node: ast.AST) -> object:
        if isinstance(node, ast.Name) and node.id not in function.__code__.co_varnames:
            return scope.get(node.id)
        if isinstance(node, ast.Attribute) and isinstance(
            owner := value_of(node.value), (types.ModuleType, type)
        ):
            return getattr(owner, node.attr, None)
        return None

    return map(value_of, ast.walk(tree))
