"""What one binary does to its tensors, as its Triton IR says."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tconv.launch.triton_api.ttir import IrKernel, IrOperation, IrValue
from tconv.ops.user_kernel.dataflow import Dataflow

_LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
# By the place of the stored value among the operands.
_STORES = {"tt.store": 1, "tt.descriptor_store": 1, "tt.descriptor_scatter": -1}
_ATOMICS = {"tt.atomic_rmw": 1, "tt.atomic_cas": 2, "tt.descriptor_reduce": 1}
_FOREIGN = ("tt.elementwise_inline_asm", "tt.extern_elementwise")
_DOTS = ("tt.dot", "tt.dot_scaled")
_FLOW = ("", "scf.for", "scf.while", "scf.if", "tt.call")
_CONDITIONS = ("scf.if", "scf.condition", "cf.cond_br", "cf.switch", "tt.assert")
# These index shared memory, by the operand in this place.
_INDEXES = {"tt.gather": 1, "tt.histogram": 0}
# These take a pointer, and do not reach its memory.
_HARMLESS = ("scf.", "cf.", "arith.", "tt.call", "tt.return", "tt.print", "tt.ptr_to_int")
_ROUNDING = (
    *("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "arith.truncf", "arith.sitofp", "arith.uitofp"),
    *("math.", "tt.fp_to_fp", "tt.precise_", *_DOTS, *_FOREIGN),
)
_STEPS = ("arith.fptosi", "arith.fptoui", "math.floor", "math.ceil")
# A sum stays one through these. It does not through a broadcast, which begins a normalization.
_LINEAR = (
    *("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "arith.negf", "arith.addi", "arith.select"),
    *("arith.extf", "arith.truncf", "arith.extsi", "arith.trunci", "arith.sitofp", "arith.maxnumf"),
    *("arith.minnumf", "tt.reshape", "tt.trans", "tt.expand_dims", "tt.scan", *_FLOW),
)
_UNSCALED = ("tt.addptr", "arith.addi", "arith.extsi", "tt.splat", "tt.broadcast", "tt.expand_dims")
_ONE_ELEMENT = re.compile(r"tensor<(1x)+[a-z]")
_FOLDS = {"arith.add": "sum", "arith.max": "max", "arith.min": "min"}


class Output(NamedTuple):
    """How the values of one written tensor come about. Types are named as in the IR, such as "bf16"."""

    stored: frozenset[str] = frozenset()
    """The types that are stored, which a cast of the pointer may have changed."""
    roundings: frozenset[str] = frozenset()
    """The float types that the values are rounded to on their way, and "tf32" for a dot of that precision."""
    running_sums: frozenset[str] = frozenset()
    """The float types in which atomics or a loop add them up."""
    sources: frozenset[str] = frozenset()
    """The tensors that they are computed from."""
    folds: frozenset[str] = frozenset()
    """Whether they are a "sum", a "max" or a "min" of many terms, as partial results are."""
    has_dot: bool = False
    is_atomic: bool = False
    is_unordered: bool = False
    """Whether the values or their places depend on what an atomic has returned."""
    is_quantized: bool = False
    """Whether floats are rounded to whole numbers on the way."""
    is_packed: bool = False
    """Whether bits are shifted on the way."""
    reductions: frozenset[tuple[str, int]] = frozenset()
    """The float type and the number of terms of each `tl.sum` or `tl.cumsum` on the way."""


class Effects(NamedTuple):
    outputs: Mapping[str, Output]
    """By the names of the tensors that it may write."""
    reads: frozenset[str]
    steering: frozenset[str]
    """The tensors whose values decide an address, a mask or a branch. A trial never alters those."""
    has_atomics: bool = False
    has_addresses: bool = False
    """Whether it reaches memory that no argument names, as through a table of addresses."""
    escapes_copies: bool = False
    """Whether it writes or waits there. Copies then protect nothing, and a check sees nothing."""
    offsets: frozenset[tuple[str, str]] = frozenset()
    """Pairs of a written tensor and an argument whose values are added to its address, and never tested."""
    is_assumed: bool = False

    @classmethod
    def assumed(cls, names: Iterable[str]) -> "Effects":
        """For a kernel whose IR is not at hand."""
        every = frozenset(names)
        unknown = Output(has_dot=True)
        return cls(dict.fromkeys(sorted(every), unknown), every, every, is_assumed=True)

    @classmethod
    def of(cls, kernel: IrKernel, tensors: Iterable[str]) -> "Effects":
        """`tensors` names the arguments that a trial can copy."""
        return _Reader(kernel, frozenset(tensors)).effects()


class _Access(NamedTuple):
    operation: IrOperation
    tensors: frozenset[str | None]
    """None stands for memory that no argument names."""
    stored: list[IrValue]
    reads: bool

    @property
    def is_atomic(self) -> bool:
        return bool(self.stored) and self.reads

    @property
    def places(self) -> list[IrValue]:
        """Its pointers, offsets and masks."""
        operands = (
            self.operation.operands[:2] if self.operation.name == "tt.load" else self.operation.operands
        )
        return [value for value in operands if value.is_pointer or value not in self.stored]


class _Reader:
    def __init__(self, kernel: IrKernel, tensors: frozenset[str]) -> None:
        self._flow = Dataflow(kernel)
        self._names = {value: name if name in tensors else None for name, value in kernel.pointers.items()}
        self._numbers = {value: name for name, value in kernel.numbers.items()}
        self._accesses = [access for op in self._flow.operations if (access := self._access(op))]
        self._fetched = {result: access for access in self._accesses for result in access.operation.results}

    def effects(self) -> Effects:
        operations, accesses = self._flow.operations, self._accesses
        written = {name for access in accesses if access.stored for name in access.tensors}
        read = {name for access in accesses if access.reads for name in access.tensors}
        deciding = [value for access in accesses for value in access.places]
        deciding += [op.operands[0] for op in operations if op.name in _CONDITIONS]
        deciding += self._flow.loop_bounds
        deciding += [op.operands[_INDEXES[op.name]] for op in operations if op.name in _INDEXES]
        # A loop may wait, by address, for a value that the kernel writes to a copy.
        may_wait = None in read and any(op.name == "scf.while" for op in operations)
        return Effects(
            {name: self._output(name) for name in sorted(filter(None, written))},
            frozenset(filter(None, read)),
            self._tensors_in(self._flow.behind(deciding, self._inputs_of)),
            has_atomics=any(access.is_atomic for access in accesses),
            has_addresses=None in written | read,
            escapes_copies=None in written or may_wait,
            offsets=frozenset(self._offsets(written)),
        )

    def _offsets(self, written: set[str | None]) -> Iterator[tuple[str, str]]:
        """A size, a bound or an index that may be masked out is tested. A loop's step is none either."""
        flow = self._flow

        def terms(value: IrValue) -> list[IrValue]:
            name, sources = flow.name_of(value), flow.sources[value]
            return sources[:1] if name in _FLOW else sources if name in _UNSCALED else []

        def arguments_in(values: set[IrValue]) -> frozenset[str]:
            return self._tensors_in(values).union(
                self._numbers[value] for value in values & self._numbers.keys()
            )

        compared = [value for op in flow.operations if op.name == "arith.cmpi" for value in op.operands]
        tested = arguments_in(flow.behind(compared + flow.loop_bounds, self._inputs_of))
        for access in self._accesses:
            added = arguments_in(flow.behind(access.operation.operands[:1], terms))
            yield from itertools.product(filter(None, access.tensors & written), added - tested)

    def _access(self, operation: IrOperation) -> _Access | None:
        name, operands = operation.name, operation.operands
        pointers = [value for value in operands if value.is_pointer]
        if name in _LOADS:
            return _Access(operation, self._roots(pointers[:1]), [], True)
        if (place := (_STORES | _ATOMICS).get(name)) is not None:
            return _Access(operation, self._roots(pointers[:1]), [operands[place]], name in _ATOMICS)
        if name in _FOREIGN:
            # Assembly may take an address as a number. If it is pure, it can only read there.
            has_address = any(value.element == "i64" and not value.is_pointer for value in operands)
            tensors = self._roots(pointers) | (
                {None} if has_address and operation.detail != "pure" else set()
            )
            stored = [] if operation.detail == "pure" else operands
            return _Access(operation, frozenset(tensors), stored, True) if tensors else None
        if pointers and not (
            name.startswith(_HARMLESS) or any(value.is_pointer for value in operation.results)
        ):
            return _Access(operation, self._roots(pointers), operands, True)  # It may do anything there.
        return None

    def _roots(self, pointers: Iterable[IrValue]) -> frozenset[str | None]:
        ends = [value for value in self._flow.behind(pointers, self._bases) if not self._bases(value)]
        return frozenset(self._names.get(value) for value in ends if self._flow.name_of(value) != "ub.poison")

    def _bases(self, pointer: IrValue) -> list[IrValue]:
        """The pointers that it is computed from, also by way of a number."""
        flow = self._flow

        def terms(value: IrValue) -> list[IrValue]:
            return [] if value.is_pointer or flow.name_of(value) in _LOADS else flow.sources[value]

        if flow.name_of(pointer) != "tt.int_to_ptr":
            return [
                value
                for value in flow.sources[pointer]
                if value.is_pointer and flow.name_of(pointer) not in _LOADS
            ]
        ends = [value for value in flow.behind(flow.sources[pointer], terms) if not terms(value)]
        # A number of 64 bits that is loaded or given may be an address itself.
        numbers = (
            value for value in ends if not value.is_pointer and flow.name_of(value) != "arith.constant"
        )
        return (
            []
            if any(value.element == "i64" for value in numbers)
            else [value for value in ends if value.is_pointer]
        )

    def _inputs_of(self, value: IrValue) -> list[IrValue]:
        """A loaded value comes from whatever the kernel stores there, and not from its address."""
        if (access := self._fetched.get(value)) is None:
            return self._flow.sources[value]
        writers = (other for other in self._accesses if other.stored and other.tensors & access.tensors)
        others = [value for value in access.operation.operands if value not in access.places]
        return others + [stored for writer in writers for stored in writer.stored]

    def _tensors_in(self, values: Iterable[IrValue]) -> frozenset[str]:
        fetches = (self._fetched[value] for value in values if value in self._fetched)
        return frozenset(name for access in fetches for name in access.tensors if name)

    def _output(self, tensor: str) -> Output:
        flow = self._flow
        writers = [access for access in self._accesses if access.stored and tensor in access.tensors]
        stored = [value for writer in writers for value in writer.stored]
        values = flow.behind(stored, self._inputs_of)
        placed = flow.behind((value for writer in writers for value in writer.places), self._inputs_of)
        operations = [flow.makers[value] for value in values if value in flow.makers]
        names = {op.name for op in operations}
        floats = {value for value in values if "f" in value.element and not value.is_pointer}
        roundings = {value.element for value in floats if flow.name_of(value).startswith(_ROUNDING)}
        if any(map(_is_coarse_dot, operations)):
            roundings.add("tf32")
        running_sums = {value.element for value in floats if flow.name_of(value) in ("scf.for", "scf.while")}
        running_sums |= {value.element for writer in writers if writer.is_atomic for value in writer.stored}
        return Output(
            frozenset(value.element for value in stored),
            frozenset(roundings),
            frozenset(running_sums),
            self._tensors_in(values),
            self._folds(stored),
            has_dot=not names.isdisjoint(_DOTS),
            is_atomic=any(writer.is_atomic for writer in writers),
            is_unordered=any(
                self._fetched[value].is_atomic for value in values | placed if value in self._fetched
            ),
            is_quantized=not names.isdisjoint(_STEPS) or any(map(_leaves_floats, operations)),
            is_packed=not names.isdisjoint(("arith.shli", *_FOREIGN)),
            reductions=frozenset(pair for op in operations for pair in _sums_in(op)),
        )

    def _folds(self, stored: Iterable[IrValue]) -> frozenset[str]:
        flow, folds = self._flow, set()

        def terms(value: IrValue) -> list[IrValue]:
            name = flow.name_of(value)
            if name == "arith.divf":
                return flow.sources[value][:1]
            return flow.sources[value] if name in _LINEAR or _ONE_ELEMENT.match(value.type) else []

        for value in flow.behind(stored, terms):
            if (name := flow.name_of(value)) == "tt.reduce" and len(flow.makers[value].results) == 1:
                steps = [op.name for op in flow.makers[value].walk()]
                folds |= {fold for step in steps for start, fold in _FOLDS.items() if step.startswith(start)}
            elif name in (*_DOTS, "tt.histogram", "scf.for", "scf.while"):
                folds.add("sum")
        return frozenset(folds)


def _sums_in(operation: IrOperation) -> Iterator[tuple[str, int]]:
    if operation.name in ("tt.reduce", "tt.scan") and any(op.name == "arith.addf" for op in operation.walk()):
        shape, kept = (
            [*map(int, re.findall(r"(\d+)x", own[0].type))] for own in (operation.operands, operation.results)
        )
        terms = max(shape) if operation.name == "tt.scan" else math.prod(shape) // math.prod(kept)
        yield from ((value.element, terms) for value in operation.results)


def _is_coarse_dot(operation: IrOperation) -> bool:
    """Products of 8-bit floats are summed with about TF32's precision."""
    if operation.name != "tt.dot":
        return operation.name == "tt.dot_scaled"
    element = operation.operands[0].element
    return element.startswith("f8") or (element == "f32" and operation.detail == "tf32")


def _leaves_floats(operation: IrOperation) -> bool:
    """Whether it makes integers of floats in some other way than a cast."""
    return (
        operation.name in ("tt.bitcast", "arith.bitcast", *_FOREIGN)
        and any("f" in value.element for value in operation.operands)
        and any("i" in value.element for value in operation.results)
    )
