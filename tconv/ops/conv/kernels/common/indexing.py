"""Index arithmetic that every family shares: the host's half, then the kernels'."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.launch.launch import Dynamic
from tconv.launch.layout import VECTOR_BYTES
from tconv.ops.conv.problem import ConvProblem, Role

# Leaves room for the lanes of a last, partial tile.
_INT32_LIMIT = 2**31 - 2**24
# What `in_runs` claims of runs of 1. These releases take 2 only as the direction in which to lay threads.
# Triton 3.9 also finds the second cell's address from the first's, so any other release is told the truth.
_CLAIMED_RUN = tl.constexpr(2 if triton.__version__.startswith(("3.6.", "3.7.", "3.8.")) else 1)


class View(NamedTuple):
    """A tensor's spatial sizes and its strides. For a weight, `outer` steps along y's channels."""

    size: Any
    outer: Any
    channel: Any
    spatial: Any


class Divisor(NamedTuple):
    """A run-time divisor, with the multiplier and shift that divide an int32 by it."""

    value: Any
    multiplier: Any
    shift: Any


class Indexer:
    """Builds a problem's index arguments, in 32 bits if every offset fits and else in 64."""

    def __init__(self, problem: ConvProblem) -> None:
        self.problem = problem
        self.wide = _largest_index(problem) >= _INT32_LIMIT

    def widen_for(self, index: int) -> None:
        """For a tensor that the problem does not know of."""
        self.wide |= index >= _INT32_LIMIT

    def number(self, value: int, multiple_of: int = 1) -> Dynamic:
        return Dynamic(value, "i64" if self.wide else "i32", multiple_of)

    def constant(self, value: int) -> Any:
        """A stride or offset to compile in, unless its products need 64 bits."""
        return self.number(value) if self.wide else value

    def divisors(self, values: Sequence[int]) -> tuple[Divisor, ...]:
        return tuple(self._divisor(value) for value in values)

    def view(self, role: Role, run: int = 1) -> View:
        """Compiles in the strides that no batch size or length changes.

        `run` divides the last size and the other strides, and so lets the compiler load rows in vectors.
        """
        shape = self.problem.shape(role)
        pairs = zip(shape, self.problem.layout(role).strides, strict=True)
        # The stride of an axis of one cell is arbitrary, and must not spoil the alignment.
        strides = [stride if size > 1 else 0 for size, stride in pairs]
        if role == "w":
            fixed = [self.constant(stride) for stride in strides]
            return View(shape[2:], fixed[0], fixed[1], tuple(fixed[2:]))
        pixel_major = strides[1] == 1
        common = math.gcd(strides[0], *strides[2:], VECTOR_BYTES // self.problem.dtype.itemsize)
        values: list[Any] = [self.number(stride, common if pixel_major else run) for stride in strides]
        if pixel_major:
            values[1] = 1
        if strides[-1] == 1 or (pixel_major and not (self.wide or is_sequence_first(strides))):
            values[-1] = strides[-1]
        return View(
            (*map(self.number, shape[2:-1]), self.number(shape[-1], run)),
            values[0],
            values[1],
            tuple(values[2:]),
        )

    def _divisor(self, value: int) -> Divisor:
        if self.wide:
            return Divisor(self.number(value), 0, 0)
        # Granlund and Montgomery's rounded-up reciprocal, less its 33rd bit, which `divide` adds back.
        shift = (value - 1).bit_length()
        multiplier = (1 << (32 + shift)) // value + 1 - (1 << 32)
        return Divisor(self.number(value), Dynamic(multiplier, "u32"), Dynamic(shift, "u32"))


def is_sequence_first(strides: Sequence[int]) -> bool:
    """Whether the batch lies within the last axis, whose stride then changes with the batch size."""
    return 0 < strides[0] < strides[-1]


def _largest_index(problem: ConvProblem) -> int:
    """A bound on every count and offset, those of the padding around x and y included."""
    geometry = problem.geometry
    axes = list(zip(geometry.x_size, geometry.covered, geometry.padding, geometry.stride, strict=True))
    frames = {
        "x": [max(size, covered) + before + stride for size, covered, before, stride in axes],
        "y": [(max(size, covered) + before) // stride + 2 for size, covered, before, stride in axes],
        "w": list(geometry.kernel),
    }
    largest = max(geometry.stride) ** 2  # A product in the search for a phase's first tap.
    for role in problem.roles:
        shape = [*problem.shape(role)[:2], *frames[role]]
        largest = max(largest, problem.layout(role).span(shape), math.prod(problem.shape(role)), *shape)
    return largest


@triton.jit
def program_index(WIDE: tl.constexpr) -> tl.tensor:
    """This program's number. Indices that derive from it share its width."""
    index = tl.program_id(0)
    if WIDE:
        index = index.to(tl.int64)
    return index


@triton.jit
def divide(index: tl.tensor, divisor: Divisor) -> tl.tensor:
    """`index // divisor` for a non-negative index: two instructions, where a true division takes 20."""
    if index.dtype == tl.int64:
        quotient = index // divisor.value
    else:
        unsigned = index.to(tl.uint32)
        quotient = ((tl.umulhi(unsigned, divisor.multiplier) + unsigned) >> divisor.shift).to(tl.int32)
    return quotient


@triton.jit
def unravel(index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """Splits a flat index into what lies above `sizes`, and a position along each of them."""
    position: tl.tuple = ()
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        quotient = divide(index, sizes[axis])
        position = (index - quotient * sizes[axis].value,) + position
        index = quotient
    return index, position


@triton.jit
def inside(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`0 <= position < size` in one comparison: as an unsigned number, a negative one is huge."""
    if position.dtype == tl.int64:
        is_inside = position.to(tl.uint64) < size.to(tl.uint64)
    else:
        is_inside = position.to(tl.uint32) < size.to(tl.uint32)
    return is_inside


@triton.jit
def in_runs(first: tl.tensor, second: tl.tensor, RUN: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """2D offsets `first + second`, which lie in aligned runs along AXIS. A division hides that.

    With a RUN of 1 no vector is formed, and `_CLAIMED_RUN` may turn the threads along AXIS, so that
    their accesses coalesce. The sum is made here: a claim on an argument is lost.
    """
    ADJACENT: tl.constexpr = RUN if RUN > 1 else _CLAIMED_RUN
    if AXIS == 0:
        return tl.max_contiguous(tl.multiple_of(first + second, (RUN, 1)), (ADJACENT, 1))
    else:
        return tl.max_contiguous(tl.multiple_of(first + second, (1, RUN)), (1, ADJACENT))


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Values in the type of their sums: float32, or float64 if they are."""
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def zero_sums(SHAPE: tl.constexpr, operand: tl.tensor) -> tl.tensor:
    """A tile of accumulators for the tensor that `operand` points to."""
    if operand.dtype.element_ty == tl.float64:
        sums = tl.zeros(SHAPE, tl.float64)
    else:
        sums = tl.zeros(SHAPE, tl.float32)
    return sums
