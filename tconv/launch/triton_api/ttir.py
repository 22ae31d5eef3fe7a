"""Reads the Triton IR of a compiled kernel into plain values."""

import re
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from triton._C.libtriton import ir

_DOT = re.compile(r"^\s*%\S+ = tt\.dot (.*?) : ", re.MULTILINE)


class IrValue(NamedTuple):
    number: int
    type: str

    @property
    def is_pointer(self) -> bool:
        return "!tt.ptr" in self.type or "!tt.tensordesc" in self.type

    @property
    def element(self) -> str:
        """The type of its elements or of what they point to, such as "bf16" or "i32"."""
        found = re.search(r"(?:^|[<x])(bf16|f\d\w*|[su]?i\d+)\b", self.type)
        return found[1] if found else ""


class IrBlock(NamedTuple):
    arguments: list[IrValue]
    operations: "list[IrOperation]"


class IrOperation(NamedTuple):
    name: str
    operands: list[IrValue]
    results: list[IrValue]
    regions: list[list[IrBlock]]
    detail: str
    """A function's name, a call's callee, "tf32" for a dot that asks for it, or "pure" for such assembly."""

    def walk(self) -> "Iterator[IrOperation]":
        yield self
        for block in (block for region in self.regions for block in region):
            for operation in block.operations:
                yield from operation.walk()


class IrKernel(NamedTuple):
    functions: dict[str, IrOperation]
    pointers: dict[str, IrValue]
    """The kernel's own pointers and descriptors. Those in a tuple have names such as "pair[0]"."""
    numbers: dict[str, IrValue]
    """Its other parameters. There are none if it has a descriptor, which brings numbers of its own."""


def read(binary: Any) -> IrKernel | None:
    """None if it has no such IR: a Gluon kernel has none, and TRITON_STORE_BINARY_ONLY drops it."""
    if not (text := getattr(binary, "asm", {}).get("ttir")):
        return None
    ir.load_dialects(context := ir.context())
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".ttir") as file:
        file.write(text)
        file.flush()
        module = ir.parse_mlir_module(file.name, context)
    functions = {op.detail: op for op in _operations(module, text) if op.name == "tt.func"}
    entry = functions[module.get_entry_func_name()].regions[0][0]
    leaves = [leaf for name, kind in binary.src.signature.items() for leaf in _leaves(name, kind)]

    def named(are_pointers: bool) -> dict[str, IrValue] | None:
        names = [name for name, kind in leaves if kind.startswith(("*", "tensordesc")) == are_pointers]
        values = [value for value in entry.arguments if value.is_pointer == are_pointers]
        return dict(zip(names, values, strict=True)) if len(names) == len(values) else None

    return None if (pointers := named(True)) is None else IrKernel(functions, pointers, named(False) or {})


def _operations(module: Any, text: str) -> list[IrOperation]:
    """The bindings walk from the inside out, and lead only from an operation to its block."""
    operations: list[IrOperation] = []
    blocks: dict[int, IrBlock] = {}
    regions: dict[int, list[IrBlock]] = {}
    dots = iter(_DOT.findall(text))  # Triton 3.6 shows a dot's precision only in the text.

    def detail(name: str, op: Any) -> str:
        if name == "tt.dot":
            return "tf32" if re.search(r"\binputPrecision = tf32\b", next(dots, "")) else ""
        if name in ("tt.elementwise_inline_asm", "tt.extern_elementwise"):
            return "pure" if op.get_bool_attr("pure") else ""
        if name == "tt.call":
            return op.get_flat_symbol_ref_attr("callee")
        return op.get_str_attr("sym_name") if name == "tt.func" else ""

    def visit(op: Any) -> None:
        if (block := op.get_block()) is None:
            return
        if block.id() not in blocks:
            blocks[block.id()] = IrBlock(_values(block.get_argument, block.get_num_arguments()), [])
            regions.setdefault(block.get_parent().id(), []).append(blocks[block.id()])
        operations.append(
            IrOperation(
                name := op.get_name(),
                _values(op.get_operand, op.get_num_operands()),
                _values(op.get_result, op.get_num_results()),
                [regions.get(op.get_region(at).id(), []) for at in range(op.get_num_regions())],
                detail(name, op),
            )
        )
        blocks[block.id()].operations.append(operations[-1])

    module.walk(visit)
    return operations


def _values(value_at: Any, count: int) -> list[IrValue]:
    return [IrValue(value.id(), str(value.get_type())) for value in map(value_at, range(count))]


def _leaves(name: str, kind: object) -> Iterator[tuple[str, str]]:
    """The name and the type of each parameter that the binary takes."""
    if isinstance(kind, tuple):
        for at, item in enumerate(kind):
            yield from _leaves(f"{name}[{at}]", item)
    elif kind != "constexpr":
        yield name, str(kind)
