"""wgrad of narrow groups, and the bias gradient: `depthwise_wgrad`'s walk, with a dot for each product.

A program owns one block of groups, and keeps a [y lanes, x lanes] sum for each tap. Each trip takes
POSITIONS columns of y, a few rows high, whose windows share their rows of x. Only the blocks on the
diagonal are stored, so no product of two groups, and no NaN in one, reaches the gradient.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tconv.device import Device
from tconv.kernels.depthwise.registers import repeated
from tconv.kernels.depthwise.stencil import Stencil, by_tap, tile_axis, tile_counts
from tconv.kernels.depthwise.sweep import Slices, Sweep, load_gradients, load_window, plan_sweep, slices_of
from tconv.kernels.family import Config, Family, combinations, nearest_config
from tconv.kernels.indexing import Indexer, View, program_index, unravel, widen
from tconv.kernels.launch import Buffer, Launch
from tconv.kernels.narrow.cells import add_dots, block_channels
from tconv.kernels.narrow.packing import Packing, has_packed_groups, is_narrow, packing_for, stencil_of
from tconv.kernels.reduce import partial_sums, reduction
from tconv.problem import Problem


class Shape(NamedTuple):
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
    shape: Shape,
    WIDE: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = len(stencil.terms)
    TAP_SUMS: tl.constexpr = packing.y.total * packing.x.width
    program = program_index(WIDE)
    block = program % packing.blocks
    piece = program // packing.blocks % slices.number
    split = program // packing.blocks // slices.number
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
        window = load_window(
            x, x_view, stencil, sweep, sample, x_channels, tile, live, piece * slices.spacing
        )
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


def _slices(problem: Problem) -> Slices:
    return slices_of(problem, is_cut=problem.geometry.taps > 9)


def _stencil(problem: Problem, rows: int) -> Stencil:
    """Of one slice of the filter, for a tile `rows` high."""
    geometry = problem.geometry
    kernel = (geometry.kernel[0] // _slices(problem).number, *geometry.kernel[1:])
    tile = (1, min(rows, geometry.y_size[-2]), 1)[-geometry.rank :]
    axes = zip(tile, kernel, geometry.stride, geometry.dilation, geometry.padding, strict=True)
    return stencil_of(problem, [tile_axis(False, *axis) for axis in axes])


def _supports(problem: Problem) -> bool:
    return (
        problem.kind == "wgrad"
        and is_narrow(problem)
        and problem.geometry.taps <= 9 * _slices(problem).number
    )


def _space(problem: Problem, device: Device) -> list[Config]:
    packing, geometry = packing_for(problem), problem.geometry
    # A warp for each 16 by 16 of the sums. Outside channels-last each cell needs an access of its own.
    warps, is_vectorised = packing.matrix // 256, problem.x.strides[1] == 1
    space = combinations(
        rows=(1, 2, 4, 7), positions=(16, 32), warps=(warps,), stages=(2, 3), warps_per_sm=(4, 8, 16)
    )

    def fits(config: Config) -> bool:
        height = (config["rows"] - 1) * geometry.stride[-2] + geometry.kernel[-2]
        cells = (
            height * geometry.kernel[-1] * packing.x.padded + config["rows"] * packing.y.padded
        ) * config["positions"]
        is_least = (config["rows"], config["positions"], config["stages"]) == (1, 16, 2)
        per_thread = cells / (32 * math.sqrt(warps))
        return is_least or (
            per_thread <= (300 if is_vectorised else 180)
            and 2 * cells * config["stages"] < device.shared_bytes
        )

    return list(filter(fits, space))


def _default(problem: Problem, device: Device) -> Config:
    height = problem.geometry.y_size[-2]
    space = [row for row in _space(problem, device) if row["positions"] == 16]
    # Taller tiles share more rows of x, but one that steps back does its neighbour's rows again.
    rows = min({row["rows"] for row in space}, key=lambda rows: -(-height // rows) * (rows + 1.5))
    return nearest_config([row for row in space if row["rows"] == rows], stages=2, warps_per_sm=8)


def _launches(problem: Problem, config: Config, device: Device) -> list[Launch]:
    geometry, indexer, packing, slices = (
        problem.geometry,
        Indexer(problem),
        packing_for(problem),
        _slices(problem),
    )
    stencil = _stencil(problem, config["rows"])
    programs = packing.blocks * slices.number
    counts = tile_counts(stencil.tile, geometry.y_size)
    sweep, splits, trips = plan_sweep(
        problem, indexer, stencil, counts, config["positions"], programs, config, device
    )
    shape = Shape(config["positions"], int(problem.bias))
    terms = by_tap(stencil, geometry.taps // slices.number)
    y_first = stencil._replace(
        terms=tuple(tuple((y_cell, x_cell) for x_cell, y_cell in pairs) for pairs in terms)
    )
    launch = Launch(
        narrow_wgrad,
        programs * splits,
        (Buffer.of(problem, "x"), Buffer.of(problem, "y"), partial_sums(problem, splits)),
        (indexer.view("x"), indexer.view("y"), sweep, y_first, slices, packing, shape, indexer.wide),
        config["warps"],
        config["stages"],
        trips=trips,
        dot_multiply_adds=stencil.products * math.prod((shape.positions, packing.matrix)),
    )
    axes = [
        (geometry.w_shape[axis], problem.w.strides[axis]) for axis in (*range(2, 2 + geometry.rank), 0, 1)
    ]
    return [launch, reduction(problem, splits, axes)]


FAMILY = Family("narrow_wgrad", 1, _supports, _space, _default, _launches, has_packed_groups)
