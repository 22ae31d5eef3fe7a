"""Which source cell meets which tap in a thread's tile, worked out on the host and compiled in."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tconv.launch.sizes import Shape, ceil_div
from tconv.ops.conv.problem import ConvProblem, Role

Terms = tuple[tuple[tuple[int, int], ...], ...]


class Cells(NamedTuple):
    """A thread's cells of one tensor: `lanes` channels of a group, by `offsets` from a corner.

    Cells count in row-major order. Along the last axis an offset starts a run of adjacent cells,
    which is one access.
    """

    lanes: int
    step: Shape
    """From one tile's corner to the next. 0 on an axis that one tile covers, which needs no mask."""
    offsets: tuple[Shape, ...]
    runs: Shape
    thread_axis: int = -1
    """Where a cell is a 2D tile whose pixels are adjacent in memory: the axis that they lie along."""

    @property
    def rows(self) -> int:
        return self.lanes * math.prod(len(offsets) for offsets in self.offsets[:-1])

    @property
    def accesses(self) -> int:
        return self.rows * len(self.runs)

    @property
    def cells(self) -> int:
        return self.rows * sum(self.runs)


class Stencil(NamedTuple):
    """A tile of result cells, and the window that it reads."""

    window: Cells
    tile: Cells
    terms: Terms
    """For each sum, the (window cell, tap) pairs that it takes. Taps count through a group's filters."""

    @property
    def products(self) -> int:
        return sum(len(terms) for terms in self.terms)


class Axis(NamedTuple):
    """One axis of a stencil. Those of a group's channels and of space multiply out alike."""

    terms: Terms
    """For each sum, its (source offset, tap) pairs."""
    taps: int
    source_step: int
    result_step: int
    result_offsets: Shape


def channel_axis(transposed: bool, x_width: int, y_width: int) -> Axis:
    if transposed:
        terms = tuple(tuple((y, y * x_width + x) for y in range(y_width)) for x in range(x_width))
    else:
        terms = tuple(tuple((x, y * x_width + x) for x in range(x_width)) for y in range(y_width))
    return Axis(terms, x_width * y_width, len(terms[0]), len(terms), tuple(range(len(terms))))


def tile_axis(transposed: bool, tile: int, taps: int, stride: int, dilation: int, padding: int) -> Axis:
    """`tile` cells of y, or in dgrad all the phases of x that belong to as many."""
    if not transposed:
        terms = tuple(
            tuple((cell * stride - padding + k * dilation, k) for k in range(taps)) for cell in range(tile)
        )
        return Axis(terms, taps, tile * stride, tile, tuple(range(tile)))
    reached = [[(cell + padding - k * dilation, k) for k in range(taps)] for cell in range(tile * stride)]
    terms = tuple(tuple((at // stride, k) for at, k in pairs if at % stride == 0) for pairs in reached)
    return Axis(terms, taps, tile, tile * stride, tuple(range(tile * stride)))


def covering(axis: Axis, source_size: int, result_size: int) -> Axis:
    """An axis that one tile covers: the padding is known, so its products are left out."""
    terms = tuple(tuple(pair for pair in pairs if 0 <= pair[0] < source_size) for pairs in axis.terms)
    return Axis(terms[:result_size], axis.taps, 0, 0, axis.result_offsets[:result_size])


def sliding_axis(transposed: bool, taps: int, stride: int, dilation: int, padding: int) -> Axis:
    """An axis that a loop walks. Each trip reads the source's next step, once, and finishes the result's.

    The sums are those of every step still in progress, the one that this trip finishes first.
    """
    terms: Terms
    pending = (taps - 1) * dilation // stride + 1
    if transposed:
        cells = range(pending * stride)
        terms = tuple(
            ((padding // stride, cell // dilation),)
            if cell % dilation == 0 and cell // dilation < taps
            else ()
            for cell in cells
        )
        return Axis(terms, taps, 1, stride, tuple(phase - padding % stride for phase in range(stride)))
    first = (pending - 1) * stride - padding
    terms = tuple(
        tuple((first + k * dilation % stride, k) for k in range(taps) if k * dilation // stride == age)
        for age in reversed(range(pending))
    )
    return Axis(terms, taps, stride, 1, (0,))


def tile_counts(block: Cells, size: Sequence[int]) -> list[int]:
    """How many tiles cover each spatial axis of the result."""
    axes = zip(size, block.step, block.offsets, strict=True)
    return [ceil_div(cells - offsets[0], step) if step else 1 for cells, step, offsets in axes]


def by_tap(stencil: Stencil, taps: int) -> Terms:
    """The terms of wgrad: for each tap, its (window cell, tile cell) pairs."""
    terms: list[list[tuple[int, int]]] = [[] for _ in range(taps)]
    for tile_cell, pairs in enumerate(stencil.terms):
        for window_cell, tap in pairs:
            terms[tap].append((window_cell, tile_cell))
    return tuple(map(tuple, terms))


@functools.lru_cache(maxsize=1024)
def multiply_out(axes: tuple[Axis, ...], source_run: int = 1, result_run: int = 1) -> Stencil:
    """The stencil of a channel axis and the spatial ones, with runs of at most these aligned lengths."""
    read = [sorted({offset for pairs in axis.terms for offset, _ in pairs}) or [0] for axis in axes]
    window = _block(read, [axis.source_step for axis in axes], source_run)
    tile = _block([axis.result_offsets for axis in axes], [axis.result_step for axis in axes], result_run)
    runs = zip(window.offsets[-1], window.runs, strict=True)
    read[-1] = [start + lane for start, run in runs for lane in range(run)]
    cell_number = {cell: number for number, cell in enumerate(itertools.product(*read))}
    taps = itertools.product(*(range(axis.taps) for axis in axes))
    tap_number = {tap: number for number, tap in enumerate(taps)}
    terms = tuple(
        tuple(
            (cell_number[tuple(offset for offset, _ in term)], tap_number[tuple(k for _, k in term)])
            for term in itertools.product(*pairs)
        )
        for pairs in itertools.product(*(axis.terms for axis in axes))
    )
    return Stencil(window, tile, terms)


def _block(offsets: Sequence[Sequence[int]], steps: list[int], longest_run: int) -> Cells:
    """Covers the last axis's offsets with the shortest aligned runs, one for each `longest_run` cells."""
    starts, runs = [], []
    for _, group in itertools.groupby(offsets[-1], lambda offset: offset // longest_run):
        cells = list(group)
        runs.append(1 << (cells[0] ^ cells[-1]).bit_length())
        starts.append(cells[0] // runs[-1] * runs[-1])
    return Cells(len(offsets[0]), tuple(steps[1:]), (*map(tuple, offsets[1:-1]), tuple(starts)), tuple(runs))


def roles_of(problem: ConvProblem) -> tuple[Role, Role]:
    return ("y", "x") if problem.kind == "dgrad" else ("x", "y")
