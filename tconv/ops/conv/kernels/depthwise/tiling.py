"""Fits a stencil to a problem's layouts, and lists the tiles that fit in registers."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tconv.launch.family import Config, combinations
from tconv.launch.layout import VECTOR_BYTES
from tconv.launch.sizes import Shape, next_power_of_2
from tconv.ops.conv.kernels.common.indexing import Indexer, View
from tconv.ops.conv.kernels.stencil import stencil as stencils
from tconv.ops.conv.kernels.stencil.registers import Filter, Threads
from tconv.ops.conv.kernels.stencil.stencil import Cells, Stencil, roles_of
from tconv.ops.conv.problem import ConvProblem, Role

# A thread's code is unrolled in full, and compile time grows with its accesses times its length.
_MOST_ACCESSES = 130
_MOST_PRODUCTS = 1000
_MOST_ACCESSES_BY_PRODUCTS = 95_000


class Style(NamedTuple):
    """How a kernel moves its tile."""

    sliding: bool = False
    """Whether it walks along the first axis."""
    spacing: Shape = ()
    """That of `Slices`, if the problem is one slice of a filter."""
    both_gradients: bool = False
    """Whether a dgrad also loads its tile of x, and keeps the sums of dw."""
    widest: int = 8
    """The most channels that a thread may take."""


def group_taps(problem: ConvProblem) -> int:
    geometry = problem.geometry
    return geometry.taps * geometry.x_width * geometry.y_width


def is_depthwise(problem: ConvProblem) -> bool:
    """With or without a depth multiplier, on either side."""
    return min(problem.geometry.x_width, problem.geometry.y_width) == 1


def has_few_lanes(problem: ConvProblem) -> bool:
    """With many channels for each one of the other side, a GEMM's tiles fill up."""
    return problem.geometry.x_width * problem.geometry.y_width <= 8


def has_adjacent_channels(problem: ConvProblem) -> bool:
    return problem.geometry.groups > 1 and 1 in (problem.x.strides[1], problem.y.strides[1])


def loads_filter_each_tile(problem: ConvProblem, style: Style) -> bool:
    return not (style.sliding or style.both_gradients) and problem.kind != "wgrad"


def threads_for(problem: ConvProblem, config: Config, warp_size: int) -> Threads:
    count = config["warps"] * warp_size
    return Threads(count, problem.geometry.groups, config["vector"], has_adjacent_channels(problem))


def filter_for(problem: ConvProblem, indexer: Indexer) -> Filter:
    geometry = problem.geometry
    cells = itertools.product(range(geometry.y_width), *map(range, geometry.w_shape[1:]))
    offsets = [sum(at * stride for at, stride in zip(cell, problem.w.strides, strict=True)) for cell in cells]
    stride = geometry.y_width * problem.w.strides[0] if geometry.groups > 1 else 0
    dense = problem.w.is_dense(geometry.w_shape, channels_last=False)
    vector = math.gcd(geometry.groups, VECTOR_BYTES // problem.dtype.itemsize)
    adjacent = stride == 1 and problem.w.run_along(geometry.w_shape, [0], vector) == vector
    return Filter(indexer.constant(stride), tuple(map(indexer.constant, offsets)), dense, adjacent)


def views(problem: ConvProblem, indexer: Indexer, stencil: Stencil) -> dict[str, View]:
    """The window's tensor and the tile's, each known to be as aligned as its runs need."""
    source, result = roles_of(problem)
    window, tile = (
        indexer.view(source, max(stencil.window.runs)),
        indexer.view(result, max(stencil.tile.runs)),
    )
    if problem.kind == "wgrad":
        return {"x_view": window, "y_view": tile}
    return {"source_view": window, "result_view": tile}


def stencil_for(problem: ConvProblem, config: Config, style: Style, exact: bool = True) -> Stencil:
    """A config's stencil. Unless `exact`, the one for any aligned tensors in the problem's bucket."""
    geometry, transposed = problem.geometry, problem.kind == "dgrad"
    source, result = roles_of(problem)
    spacing = style.spacing or (0,) * geometry.rank
    tile = (1, config["tile_h"], config["tile_w"])[-geometry.rank :]
    axes = [stencils.channel_axis(transposed, geometry.x_width, geometry.y_width)]
    for a, window in enumerate(
        zip(geometry.kernel, geometry.stride, geometry.dilation, geometry.padding, strict=True)
    ):
        axis = stencils.tile_axis(transposed, tile[a], *window)
        source_size, result_size = problem.shape(source)[2 + a], problem.shape(result)[2 + a]
        if not exact:
            source_size, result_size = _largest_sizes(problem, a)
        if style.sliding and a == 0:
            axis = stencils.sliding_axis(transposed, *window)
        elif result_size <= axis.result_step and not spacing[a]:
            axis = stencils.covering(axis, source_size, result_size)
        elif result_size <= axis.result_step and problem.kind == "wgrad":
            # The window moves with the slice, so its padding is not known.
            axis = stencils.tile_axis(transposed, result_size, *window)
        axes.append(axis)
    source_step, result_step = axes[-1].source_step, axes[-1].result_step
    if problem.kind == "wgrad" and exact and result_step:
        # Its last tile steps back to end at the edge, and so starts wherever the size puts it.
        source_step = math.gcd(result_step, geometry.y_size[-1]) * geometry.stride[-1]
    source_step = math.gcd(source_step, spacing[-1])
    runs = [_longest_run(problem, *pair, exact) for pair in ((source, source_step), (result, result_step))]
    return stencils.multiply_out(tuple(axes), *runs)


def tile_space(problem: ConvProblem, style: Style) -> Iterator[Config]:
    """The tiles and vectors that compile quickly and fit in registers."""
    geometry = problem.geometry
    is_plain = geometry.x_width == geometry.y_width == 1
    widest = VECTOR_BYTES // problem.dtype.itemsize if is_plain and has_adjacent_channels(problem) else 1
    has_rows = geometry.rank > (2 if style.sliding else 1)
    phases = math.prod(geometry.stride) if problem.kind == "dgrad" else 1
    for config in combinations(
        tile_h=(1, 2, 4, 7, 8) if has_rows else (1,),
        tile_w=(1, 2, 4, 7, 8, 16),
        vector=[
            width
            for width in (1, 2, 4, 8)
            if width <= min(widest, style.widest) and geometry.groups % width == 0
        ],
    ):
        cells = config["tile_h"] * config["tile_w"]
        if cells * group_taps(problem) > 2 * _MOST_PRODUCTS or cells * phases * config["vector"] > 256:
            continue
        stencil = stencil_for(problem, config, style, exact=False)
        accesses = stencil.window.accesses + stencil.tile.accesses
        if (
            accesses <= _MOST_ACCESSES
            and stencil.products <= _MOST_PRODUCTS
            and stencil.products * config["vector"] <= 2 * _MOST_PRODUCTS
            and stencil.products * accesses <= _MOST_ACCESSES_BY_PRODUCTS
            and _registers(problem, stencil, config["vector"], style) <= 190
        ):
            yield config


def _largest_sizes(problem: ConvProblem, axis: int) -> tuple[int, int]:
    """Bounds on the source's and the result's size, over the sizes that one cache entry serves."""
    geometry = problem.geometry
    x_size = next_power_of_2(geometry.x_size[axis]) if geometry.rank > 1 else 2**62
    reach = (geometry.kernel[axis] - 1) * geometry.dilation[axis]
    y_size = (x_size + max(2 * geometry.padding[axis] - reach, 0) - 1) // geometry.stride[axis] + 1
    return (y_size, x_size) if problem.kind == "dgrad" else (x_size, y_size)


def _longest_run(problem: ConvProblem, role: Role, step: int, exact: bool) -> int:
    """The most cells along the last axis that every tile can reach in one aligned access."""
    if has_adjacent_channels(problem):
        return 1
    run = math.gcd(step, VECTOR_BYTES // problem.dtype.itemsize)
    return problem.layout(role).row_alignment(problem.shape(role), run) if exact else run


def _registers(problem: ConvProblem, stencil: Stencil, vector: int, style: Style) -> float:
    """The values that must be live at once: one for each tap, and the rows being worked on."""
    sliding, keeps_tile = style.sliding, problem.kind == "wgrad" or any(style.spacing)
    held = len(stencil.terms) if sliding else stencil.tile.cells * keeps_tile
    row = sum(stencil.window.runs)
    if style.both_gradients:
        held = group_taps(problem) + 5 + stencil.tile.cells + stencil.window.cells
    rows = stencil.window.rows if sliding else min(stencil.window.rows, 2)
    widened = (group_taps(problem) + held + row) * vector * problem.accumulator.itemsize / 4
    pointers = 2 * (rows + stencil.tile.rows) if sliding else 0
    return widened + pointers + rows * loaded_registers(problem, stencil.window, vector) / stencil.window.rows


def loaded_registers(problem: ConvProblem, block: Cells, vector: int) -> float:
    return block.rows * sum(max(run * vector * problem.dtype.itemsize / 4, 1) for run in block.runs)
