"""wgrad of narrow groups, and the bias gradient: `depthwise_wgrad`'s walk, with a dot for each product.

A program owns one block of groups, and keeps a [y lanes, x lanes] sum for each tap. Each trip takes
POSITIONS columns of y, a few rows high, whose windows share their rows of x. Only the blocks on the
diagonal are stored, so no product of two groups, and no NaN in one, reaches the gradient.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import WARPS_PER_SM, Config, Family, combinations, optional
from tconv.launch.launch import Launch
from tconv.launch.traffic import L2_BYTES
from tconv.ops.conv.kernels.common.arguments import WEIGHT_PASS, tensors_of, views_of
from tconv.ops.conv.kernels.common.copying import CHANNELS, Offers, with_copies
from tconv.ops.conv.kernels.common.indexing import Indexer, View, program_index, unravel, widen
from tconv.ops.conv.kernels.common.reduce import partial_sums, reduction
from tconv.ops.conv.kernels.narrow.cells import add_dots, block_channels
from tconv.ops.conv.kernels.narrow.packing import (
    Packing,
    has_packed_groups,
    is_narrow,
    packing_for,
    stencil_of,
    trip_traffic,
)
from tconv.ops.conv.kernels.stencil.registers import repeated
from tconv.ops.conv.kernels.stencil.slices import Slices, by_rows, locate_slice
from tconv.ops.conv.kernels.stencil.stencil import Stencil, by_tap, tile_axis, tile_counts
from tconv.ops.conv.kernels.stencil.sweep import Sweep, load_gradients, load_window, plan_sweep
from tconv.ops.conv.problem import ConvProblem


class SumsShape(NamedTuple):
    positions: int
    bias: int


@triton.jit
def narrow_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    x_view: View,
    y_view: View,
    sweep: Sweep,
    stencil: Stencil,
    slices: Slices,
    packing: Packing,
    shape: SumsShape,
    WIDE: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = len(stencil.terms)
    TAP_SUMS: tl.constexpr = packing.y.total * packing.x.width
    program = program_index(WIDE)
    block = program % packing.blocks
    piece = program // packing.blocks % slices.number
    split = program // packing.blocks // slices.number
    _, shift = locate_slice(piece, slices)
    x_lane = tl.arange(0, packing.x.padded)[None, :]
    y_lane = tl.arange(0, packing.y.padded)[:, None]
    x_channels, is_x = block_channels(block, x_lane, packing.x)
    y_channels, is_y = block_channels(block, y_lane, packing.y)

    sums = repeated(tl.zeros((packing.y.padded, packing.x.padded), tl.float32), TAPS)
    bias_sums = tl.zeros((packing.y.padded, shape.positions), tl.float32)
    begin = split * sweep.split_tiles
    for start in range(begin, begin + tl.minimum(sweep.split_tiles, sweep.tiles - begin), shape.positions):
        # y is indexed transposed, since on Triton 3.6 a transposed load is not asynchronous.
        index = start + tl.arange(0, shape.positions).to(program.dtype)
        sample, tile = unravel(index[None, :], sweep.counts)
        live = (index < sweep.tiles)[None, :] & is_y
        gradients = load_gradients(y, y_view, stencil.tile, sweep, sample, y_channels, tile, live)
        sample, tile = unravel(index[:, None], sweep.counts)
        live = (index < sweep.tiles)[:, None] & is_x
        window = load_window(x, x_view, stencil, sweep, sample, x_channels, tile, live, shift)
        sums = add_dots(sums, gradients, window, stencil.terms)
        if shape.bias:
            for cell in tl.static_range(len(gradients)):
                bias_sums += widen(gradients[cell])

    slab = partials + split * (slices.number * TAPS * TAP_SUMS + shape.bias * packing.y.total)
    pointers = slab + piece * (TAPS * TAP_SUMS) + (y_channels * packing.x.width + x_lane % packing.x.width)
    is_diagonal = is_x & is_y & (x_lane // packing.x.width == y_lane // packing.y.width)
    for tap in tl.static_range(TAPS):
        tl.store(pointers + tap * TAP_SUMS, sums[tap], is_diagonal)
    if shape.bias:
        total = tl.sum(bias_sums, 1, keep_dims=True)
        tl.store(slab + slices.number * TAPS * TAP_SUMS + y_channels, total, is_y & (piece == 0))


def _slices(problem: ConvProblem) -> Slices:
    return by_rows(problem, is_cut=problem.geometry.taps > 9)


def _stencil(problem: ConvProblem, config: Config) -> Stencil:
    """Of one slice of the filter."""
    geometry = problem.geometry
    tile = map(min, (1, config["rows"], config.get("columns", 1))[-geometry.rank :], geometry.y_size)
    axes = zip(tile, _slices(problem).taps, geometry.stride, geometry.dilation, geometry.padding, strict=True)
    return stencil_of(problem, [tile_axis(False, *axis) for axis in axes])


def _fits(problem: ConvProblem) -> bool:
    return is_narrow(problem) and problem.geometry.taps <= 9 * _slices(problem).number


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    packing, geometry = packing_for(problem), problem.geometry
    # A warp for each 16 by 16 of the sums. Outside channels-last each cell needs an access of its own.
    warps, is_vectorised = packing.matrix // 256, problem.x.strides[1] == 1
    space = combinations(
        rows=(1, 2, 4, 7), positions=(16, 32), warps=(warps,), stages=(2, 3), warps_per_sm=WARPS_PER_SM[:-1]
    )

    def fits(config: Config) -> bool:
        height = (config["rows"] - 1) * geometry.stride[-2] + geometry.kernel[-2]
        columns = config.get("columns", 1)
        width = min(
            (columns - 1) * geometry.stride[-1] * geometry.dilation[-1] + geometry.kernel[-1],
            columns * geometry.kernel[-1],
        )
        cells = (height * width * packing.x.padded + config["rows"] * columns * packing.y.padded) * config[
            "positions"
        ]
        is_least = (config["rows"], columns, config["positions"], config["stages"]) == (1, 1, 16, 2)
        per_thread = cells / (32 * math.sqrt(warps))
        return is_least or (
            per_thread <= (300 if is_vectorised else 224) and 2 * cells * config["stages"] < info.shared_bytes
        )

    return list(filter(fits, optional(space, "columns", (2, 4))))


def _default(problem: ConvProblem, info: DeviceInfo) -> Config:
    def cost(config: Config) -> float:
        # Larger tiles share more cells of x, but one that steps back does its neighbour's cells again.
        stencil = _stencil(problem, config)
        wavefronts, l2_bytes = trip_traffic(problem, stencil, config["positions"])
        cells = (stencil.window.cells + stencil.tile.cells) * config["positions"]
        tiles = math.prod(tile_counts(stencil.tile, problem.geometry.y_size)) / config["positions"]
        return (max(wavefronts, l2_bytes / L2_BYTES) + 20) * tiles * (1 + cells / 2000)

    space = [row for row in _space(problem, info) if (row["stages"], row["warps_per_sm"]) == (2, 8)]
    if problem.x.strides[1] == 1 != problem.y.strides[1] and packing_for(problem).x.used % 2:
        # Each cell of x is loaded alone, from an address of its own, so larger tiles spill.
        space = [row for row in space if row["positions"] == 16 and row["rows"] <= 2 and "columns" not in row]
    elif not problem.x.strides[1] == problem.y.strides[1] == 1:
        # Triton lays out all tiles of one shape alike. Beside a square one with vectors, these would scatter.
        space = [row for row in space if row["positions"] > 16 and "columns" not in row] or space
    elif packing_for(problem).x.used % 4:  # Short accesses need so many addresses that larger tiles spill.
        space = [row for row in space if row["rows"] * row.get("columns", 1) <= 4]
    return min(space, key=cost)


def _launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    geometry, indexer, packing, slices = (
        problem.geometry,
        Indexer(problem),
        packing_for(problem),
        _slices(problem),
    )
    stencil = _stencil(problem, config)
    programs = packing.blocks * slices.number
    counts = tile_counts(stencil.tile, geometry.y_size)
    sweep, splits, trips = plan_sweep(
        problem, indexer, stencil, counts, config["positions"], programs, config, info
    )
    shape = SumsShape(config["positions"], int(problem.bias))
    terms = by_tap(stencil, geometry.taps // slices.number)
    y_first = stencil._replace(
        terms=tuple(tuple((y_cell, x_cell) for x_cell, y_cell in pairs) for pairs in terms)
    )
    launch = Launch(
        narrow_wgrad,
        programs * splits,
        dict(
            **tensors_of(problem),
            partials=partial_sums(problem, splits),
            **views_of(indexer),
            sweep=sweep,
            stencil=y_first,
            slices=slices,
            packing=packing,
            shape=shape,
            WIDE=indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=trips,
        dot_multiply_adds=stencil.products * math.prod((shape.positions, packing.matrix)),
        traffic=lambda: trip_traffic(problem, stencil, shape.positions).times(programs * splits * trips),
    )
    axes = [
        (geometry.w_shape[axis], problem.w.strides[axis]) for axis in (*range(2, 2 + geometry.rank), 0, 1)
    ]
    return [launch, reduction(problem, splits, axes)]


def _offers(problem: ConvProblem) -> Offers:
    """x is read once for each column of the filter. A copy of y too would leave no room for the splits."""
    return {"convert_x": ("x", CHANNELS)}


FAMILY = with_copies(
    Family("narrow_wgrad", 1, WEIGHT_PASS, _fits, _space, _default, _launches, has_packed_groups),
    _offers,
    lambda problem, info: ["convert_x"] if problem.geometry.rank == 3 else [],
)
