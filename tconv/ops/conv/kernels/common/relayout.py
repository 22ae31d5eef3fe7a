"""Copies an operand so that the axis along which a kernel reads it is adjacent in memory.

A copy is a step of a plan, and lives in its workspace for one call: no weight is kept repacked.
A program moves one tile, which Triton turns round in shared memory.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.launch.launch import Launch
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.ops.conv.kernels.common.indexing import Indexer, in_runs, program_index, unravel
from tconv.ops.conv.problem import ConvProblem, Role

_TILE = 4096


class Matrix(NamedTuple):
    """The source or the copy, as a matrix whose rows count through several axes."""

    row_strides: Any
    column_stride: Any
    run: int
    """The rows that one access takes, or 0 if accesses run along the columns."""


@triton.jit
def relayout(
    source: tl.tensor,
    copy: tl.tensor,
    rows: tl.tensor,
    row_sizes: tl.tuple,
    source_side: Matrix,
    copy_side: Matrix,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    program = program_index(WIDE)
    column = program % BLOCKS * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    row = program // BLOCKS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    mask = (row < rows) & (column < COLUMNS)
    values = tl.load(source + _offsets(row, column, row_sizes, source_side), mask)
    tl.store(copy + _offsets(row, column, row_sizes, copy_side), values, mask)


@triton.jit
def _offsets(row: tl.tensor, column: tl.tensor, row_sizes: tl.tuple, side: Matrix) -> tl.tensor:
    if len(side.row_strides) == 1:
        offsets = row * side.row_strides[0]
    else:
        outer, cell = unravel(row, row_sizes)
        offsets = outer * side.row_strides[0]
        for a in tl.static_range(len(cell)):
            offsets += cell[a] * side.row_strides[a + 1]
    if side.run > 0:
        return in_runs(offsets, column * side.column_stride, side.run, 0)
    else:
        return offsets + column * side.column_stride


def is_adjacent(problem: ConvProblem, role: Role, axis: int) -> bool:
    return problem.layout(role).strides[axis] == 1 or problem.shape(role)[axis] == 1


def with_adjacent(problem: ConvProblem, role: Role, axis: int) -> ConvProblem:
    """The problem once `role` has been copied with `axis` innermost, unless it lies so already."""
    if is_adjacent(problem, role, axis):
        return problem
    shape = problem.shape(role)
    strides, step = [0] * len(shape), 1
    for other in (axis % len(shape), *reversed(_other_axes(problem, role, axis % len(shape)))):
        strides[other], step = step, step * shape[other]
    return problem.with_layout(role, Layout(tuple(strides)))._replace(copied=(*problem.copied, role))


def copies_between(given: ConvProblem, problem: ConvProblem) -> list[Launch]:
    """The launches that make the copies which `problem` has and `given` lacks."""
    return [_copy(given, problem, role) for role in problem.copied if role not in given.copied]


def _copy(given: ConvProblem, problem: ConvProblem, role: Role) -> Launch:
    shape, indexer = given.shape(role), Indexer(given)
    vector = VECTOR_BYTES // given.dtype.itemsize
    # An activation's channels are the columns, whichever of the two sides has them adjacent.
    axis = 0 if role == "w" and problem.w.strides[0] == 1 < shape[0] else 1
    order = _other_axes(given, role, axis)

    def side(layout: Layout) -> Matrix:
        # The stride of an axis of one cell is arbitrary, and must not spoil the alignment.
        strides = [layout.strides[other] if shape[other] > 1 else 0 for other in order]
        if layout.strides[axis] != 1:
            run = layout.run_along(shape, order, vector)
            return Matrix(tuple(map(indexer.number, strides)), indexer.number(layout.strides[axis]), run)
        if all(
            layout.strides[other] == math.prod(shape[inner] for inner in (*order[at + 1 :], axis))
            for at, other in enumerate(order)
        ):
            return Matrix((shape[axis],), 1, 0)
        return Matrix(tuple(indexer.number(stride, math.gcd(vector, *strides)) for stride in strides), 1, 0)

    sides = side(given.layout(role)), side(problem.layout(role))
    runs = [side.run for side in sides if side.run]
    rows = math.prod(shape[other] for other in order)
    block_columns = min(next_power_of_2(shape[axis]), 64)
    block_rows = min(_TILE // block_columns, 256) // (1 if min(runs, default=vector) > 2 else 2)
    return Launch(
        relayout,
        ceil_div(rows, block_rows) * ceil_div(shape[axis], block_columns),
        dict(
            source=given.tensor(role),
            copy=problem.tensor(role)._replace(access="scratch"),
            rows=indexer.number(rows, max(runs, default=1)),
            row_sizes=indexer.divisors([shape[other] for other in order[1:]]),
            source_side=sides[0],
            copy_side=sides[1],
            COLUMNS=shape[axis],
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=block_columns,
            WIDE=indexer.wide,
        ),
        4,
    )


def _other_axes(problem: ConvProblem, role: Role, axis: int) -> list[int]:
    """The copy's other axes, outermost first. A weight's keep the order that they have in memory."""
    others = [other for other in range(len(problem.shape(role))) if other != axis]
    return sorted(others, key=lambda other: -problem.w.strides[other]) if role == "w" else others
