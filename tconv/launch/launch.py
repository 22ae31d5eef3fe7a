"""A kernel launch as plain data, so that one description is compiled, interpreted and estimated."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tconv.conv.problem import Problem, Role
from tconv.launch.traffic import Traffic

FIRST, SECOND, BIAS, SLOPE, RESULT, SIDE_RESULT, WORKSPACE, FIRST_COPY, SECOND_COPY = range(9)
"""The slots of the tensors that a plan runs on. From WORKSPACE on, the plan allocates them for one call."""


class Buffer(NamedTuple):
    """A pointer argument. `elements` counts what it holds, not the span of its strides."""

    slot: int
    dtype: torch.dtype
    aligned: bool
    elements: int

    @classmethod
    def of(cls, problem: Problem, role: Role) -> "Buffer":
        slots = (FIRST_COPY, SECOND_COPY) if role in problem.copied else (FIRST, SECOND, RESULT)
        slot = slots[problem.roles.index(role)]
        return cls(slot, problem.dtype, problem.layout(role).aligned, math.prod(problem.shape(role)))

    @classmethod
    def bias(cls, problem: Problem) -> "Buffer | None":
        return cls(BIAS, problem.dtype, False, problem.bias_channels) if problem.bias else None


class Dynamic:
    """A number that the kernel gets at run time. Every other scalar is compiled in.

    The compiler learns its type and a power of two that divides it, and nothing else. So a new
    batch size or length reuses the binary, where Triton's JIT would specialise on 1 and on 16.
    """

    __slots__ = ("multiple_of", "type", "value")

    def __init__(self, value: float, type: str = "i32", multiple_of: int = 1) -> None:
        self.value, self.type, self.multiple_of = value, type, multiple_of


class Launch(NamedTuple):
    """One kernel on a grid of one axis, the only one that CUDA lets pass 65,535."""

    kernel: Any
    programs: int
    pointers: Sequence[Any]
    """The leading arguments: each a `Buffer`, None, or a flat named tuple with some in it."""
    scalars: tuple[Any, ...]
    """The others: constants, `Dynamic`s, and tuples or named tuples of these."""
    warps: int
    stages: int = 1
    trips: float = 0
    """For estimates: the mean trip count of the kernel's loop. It has at most one, guards apart."""
    dot_multiply_adds: float = 0
    """For estimates: the work of `tl.dot` in one trip of one program, padding included."""
    guarded: bool = False
    """For estimates: the kernel ends in loops that only a NaN reaches."""
    writes: tuple[int, ...] = (RESULT, SIDE_RESULT, WORKSPACE)
    """The slots that the interpreter lets it store to."""
    traffic: Callable[[], Traffic] | None = None
    """For estimates: that of the whole grid, if it does more than move each buffer once, coalesced."""

    @property
    def buffers(self) -> list[Buffer]:
        groups = [[item] if item is None or isinstance(item, Buffer) else item for item in self.pointers]
        return [item for group in groups for item in group if isinstance(item, Buffer)]


def has_dots(launches: Sequence[Launch]) -> bool:
    return any(launch.dot_multiply_adds for launch in launches)
