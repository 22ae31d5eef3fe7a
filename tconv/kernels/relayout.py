"""Copies an operand so that the axis a GEMM sums over is adjacent in memory.

A copy is a step of a plan, and lives in its workspace for one call: no weight is kept repacked.
A program moves one tile, which Triton turns round in shared memory.
"""

import math
from typing import Any

import triton
import triton.language as tl

from tconv.geometry import next_power_of_2
from tconv.kernels.indexing import Indexer, in_runs, program_index, unravel
from tconv.kernels.launch import Buffer, Launch, ceil_div, copy_slot
from tconv.layout import VECTOR_BYTES, Layout
from tconv.problem import Problem, Role

_TILE = 4096


@triton.jit
def relayout(
    source: tl.tensor,
    copy: tl.tensor,
    rows: tl.tensor,
    row_sizes: tl.tuple,
    row_strides: tl.tuple,
    column_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    program = program_index(WIDE)
    column = program % BLOCKS * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    row = program // BLOCKS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    outer, cell = unravel(row, row_sizes)
    offsets = outer * row_strides[0]
    for a in tl.static_range(len(cell)):
        offsets += cell[a] * row_strides[a + 1]
    mask = (row < rows) & (column < COLUMNS)
    offsets = in_runs(offsets, column * column_stride, RUN, 0)
    tl.store(copy + (row * COLUMNS + column), tl.load(source + offsets, mask), mask)


class Operands:
    """A problem as its main kernel sees it, after the copies that come first."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.copies: list[Launch] = []
        self._buffers = {role: Buffer.of(problem, role) for role in problem.roles}

    def buffer(self, role: Role) -> Buffer:
        return self._buffers[role]

    def make_adjacent(self, role: Role, axis: int) -> None:
        """Has `role` copied with `axis` innermost, unless it lies so already."""
        problem = self.problem
        if is_adjacent(problem, role, axis):
            return
        shape, layout, indexer = problem.shape(role), problem.layout(role), Indexer(problem)
        order = _other_axes(problem, role, axis)
        rows = math.prod(shape[other] for other in order)
        run = layout.run_along(shape, order, VECTOR_BYTES // problem.dtype.itemsize)
        block_columns = min(next_power_of_2(shape[axis]), 64)
        block_rows = min(_TILE // block_columns, 256) // (1 if run > 2 else 2)
        copy = Buffer(copy_slot(problem, role), problem.dtype, True, math.prod(shape))
        scalars: tuple[Any, ...] = (
            indexer.number(rows, run),
            indexer.divisors([shape[other] for other in order[1:]]),
            tuple(indexer.number(layout.strides[other]) for other in order),
            indexer.number(layout.strides[axis]),
            *(shape[axis], block_rows, block_columns, run, indexer.wide),
        )
        programs = ceil_div(rows, block_rows) * ceil_div(shape[axis], block_columns)
        self.copies.append(
            Launch(relayout, programs, (self.buffer(role), copy), scalars, 4, writes=(copy.slot,))
        )
        self._buffers[role] = copy
        self.problem = with_adjacent(problem, role, axis)


def is_adjacent(problem: Problem, role: Role, axis: int) -> bool:
    return problem.layout(role).strides[axis] == 1 or problem.shape(role)[axis] == 1


def with_adjacent(problem: Problem, role: Role, axis: int) -> Problem:
    """The problem once `role` has been copied."""
    if is_adjacent(problem, role, axis):
        return problem
    shape = problem.shape(role)
    strides, step = [0] * len(shape), 1
    for other in (axis, *reversed(_other_axes(problem, role, axis))):
        strides[other], step = step, step * shape[other]
    changes: dict[str, Any] = {role: Layout(tuple(strides))}
    return problem._replace(**changes)


def _other_axes(problem: Problem, role: Role, axis: int) -> list[int]:
    """The copy's other axes, outermost first. A weight's keep the order that they have in memory."""
    others = [other for other in range(len(problem.shape(role))) if other != axis]
    return sorted(others, key=lambda other: -problem.w.strides[other]) if role == "w" else others
