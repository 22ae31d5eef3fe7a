"""Which source cell meets which tap in a thread's tile, worked out on the host and compiled in."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tconv.geometry import Shape
from tconv.kernels.family import Config, combinations
from tconv.kernels.launch import ceil_div
from tconv.layout import VECTOR_BYTES
from tconv.problem import Problem

# A thread's code is unrolled in full, and compile time grows with its loads times its length.
_MOST_CELLS = 80
_MOST_MULTIPLY_ADDS = 800


class Block(NamedTuple):
    """Cells of one tensor. Along axis a, tile i has the cells `i * step[a] + offsets[a]`."""

    step: Shape
    offsets: tuple[Shape, ...]

    @property
    def cells(self) -> int:
        return math.prod(len(offsets) for offsets in self.offsets)


class Stencil(NamedTuple):
    """A tile of result cells and the window that it reads. Cells and taps count in row-major order."""

    window: Block
    tile: Block
    terms: tuple[tuple[tuple[int, int], ...], ...]
    """For each cell of the tile, the (window cell, tap) pairs whose products it sums."""

    @property
    def products(self) -> int:
        return sum(len(terms) for terms in self.terms)


def is_plain_depthwise(problem: Problem) -> bool:
    """One filter for each channel, small enough to unroll."""
    geometry = problem.geometry
    phases = math.prod(geometry.stride) if problem.kind == "dgrad" else 1
    return geometry.x_width == geometry.y_width == 1 and max(geometry.taps, phases) <= 64


def has_adjacent_channels(problem: Problem) -> bool:
    """Whether neighbouring threads should differ in channel rather than in pixel."""
    return problem.geometry.groups > 1 and 1 in (problem.x.strides[1], problem.y.strides[1])


def stencil_for(problem: Problem, config: Config) -> Stencil:
    """A tile is `tile_h` by `tile_w` cells of y. In dgrad it is all the phases of x that belong to them."""
    geometry = problem.geometry
    tile = (1, config["tile_h"], config["tile_w"])[-geometry.rank :]
    axes = zip(tile, geometry.kernel, geometry.stride, geometry.dilation, geometry.padding, strict=True)
    return _stencil(problem.kind == "dgrad", tuple(axes))


def tile_counts(problem: Problem, stencil: Stencil) -> list[int]:
    """Tiles along each spatial axis."""
    size = problem.geometry.x_size if problem.kind == "dgrad" else problem.geometry.y_size
    return [ceil_div(cells, step) for cells, step in zip(size, stencil.tile.step, strict=True)]


def tile_space(problem: Problem) -> Iterator[Config]:
    """The tiles and vectors that compile quickly and fit in registers. The smallest is always one."""
    geometry = problem.geometry
    widest = VECTOR_BYTES // problem.dtype.itemsize if has_adjacent_channels(problem) else 1
    for config in combinations(
        tile_h=(1, 2, 4, 7) if geometry.rank > 1 else (1,),
        tile_w=(1, 2, 4, 7, 8) if geometry.rank > 1 else (1, 2, 4, 8, 16),
        vector=[width for width in (1, 2, 4, 8) if width <= widest and geometry.groups % width == 0],
    ):
        stencil = stencil_for(problem, config)
        if math.prod(config.values()) == 1 or (
            max(stencil.window.cells, stencil.tile.cells) <= _MOST_CELLS
            and stencil.products * config["vector"] <= _MOST_MULTIPLY_ADDS
            and registers(problem, config) <= 200
        ):
            yield config


def registers(problem: Problem, config: Config) -> float:
    """A rough count of live values: one for each tap, and the operands' cells as they were loaded."""
    stencil = stencil_for(problem, config)
    cells = stencil.window.cells + (stencil.tile.cells if problem.kind == "wgrad" else 0)
    loaded = max(config["vector"] * problem.dtype.itemsize / 4, 1)
    return problem.geometry.taps * config["vector"] * problem.accumulator.itemsize / 4 + cells * loaded


def best_tile(problem: Problem, most_registers: int) -> Config:
    """The tile with the fewest instructions by a rough count, among those that leave room for more warps."""

    def cost(config: Config) -> tuple[bool, float]:
        stencil, vector = stencil_for(problem, config), config["vector"]
        filter_cells = 0 if problem.kind == "wgrad" else problem.geometry.taps
        accesses = stencil.window.cells + stencil.tile.cells + filter_cells
        instructions = stencil.products * vector + accesses * (vector + 3) + 60
        # In 1D the length changes from call to call, and must not change the binary.
        tiles = (
            math.prod(tile_counts(problem, stencil)) if problem.geometry.rank > 1 else 1 / config["tile_w"]
        )
        return registers(problem, config) > most_registers, instructions * tiles / vector

    return min(tile_space(problem), key=cost)


@functools.lru_cache(maxsize=4096)
def _stencil(transposed: bool, axes: tuple[tuple[int, int, int, int, int], ...]) -> Stencil:
    per_axis = [_axis_terms(transposed, *axis) for axis in axes]
    offsets = [sorted({offset for terms in cells for offset, _ in terms}) for cells in per_axis]
    window_cell = {cell: index for index, cell in enumerate(itertools.product(*offsets))}
    tap = {cell: index for index, cell in enumerate(itertools.product(*(range(axis[1]) for axis in axes)))}
    terms = tuple(
        tuple(
            (window_cell[tuple(offset for offset, _ in term)], tap[tuple(k for _, k in term)])
            for term in itertools.product(*cell)
        )
        for cell in itertools.product(*per_axis)
    )
    window_step = tuple(tile if transposed else tile * stride for tile, _, stride, _, _ in axes)
    tile = Block(
        tuple(len(cells) for cells in per_axis), tuple(tuple(range(len(cells))) for cells in per_axis)
    )
    return Stencil(Block(window_step, tuple(map(tuple, offsets))), tile, terms)


def _axis_terms(
    transposed: bool, tile: int, taps: int, stride: int, dilation: int, padding: int
) -> list[list[tuple[int, int]]]:
    """For each result cell along one axis, its (source offset, tap) pairs."""
    if not transposed:
        return [[(cell * stride - padding + k * dilation, k) for k in range(taps)] for cell in range(tile)]
    reached = [[(cell + padding - k * dilation, k) for k in range(taps)] for cell in range(tile * stride)]
    return [[(offset // stride, k) for offset, k in terms if offset % stride == 0] for terms in reached]
