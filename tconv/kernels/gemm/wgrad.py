"""wgrad as an implicit GEMM: y's channels by (tap, x's channel), over the pixels of y.

A program owns a BLOCK_M by BLOCK_N tile of one group's gradient, and one split of the pixels. The
gradient is small and the sum long, so splitting the sum is what fills the GPU. Each split writes
its own slab, which `reduce_splits` adds in a fixed order; a single split writes the result itself.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.device import Device
from tconv.kernels.family import Config, Family, nearest_config
from tconv.kernels.gemm.tiles import multiply_add, precision, tile_space
from tconv.kernels.indexing import Indexer, View, inside, program_index, unravel, widen, zero_sums
from tconv.kernels.launch import Buffer, Launch, ceil_div, next_power_of_2
from tconv.kernels.reduce import partial_sums, reduction, split_steps
from tconv.layout import dense_strides
from tconv.problem import Problem


class Shape(NamedTuple):
    groups: int
    x_width: int
    y_width: int
    columns: int
    stride: Any
    dilation: Any
    padding: Any


@triton.jit
def gemm_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    slabs: tl.tensor,
    x_view: View,
    y_view: View,
    slab_view: View,
    pixels: tl.tensor,
    split_pixels: tl.tensor,
    y_size: tl.tuple,
    shape: Shape,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    BIAS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    RANK: tl.constexpr = len(y_size)
    COLUMN_BLOCKS: tl.constexpr = (shape.columns + BLOCK_N - 1) // BLOCK_N
    ROW_BLOCKS: tl.constexpr = (shape.y_width + BLOCK_M - 1) // BLOCK_M

    program = program_index(WIDE)
    column = program % COLUMN_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)  # [N]
    row = program // COLUMN_BLOCKS % ROW_BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M)  # [M]
    group = program // COLUMN_BLOCKS // ROW_BLOCKS % shape.groups
    split = program // COLUMN_BLOCKS // ROW_BLOCKS // shape.groups
    is_row = row < shape.y_width
    is_column = column < shape.columns
    y_channel = group * shape.y_width + row

    tap = column // shape.x_width
    x_columns = (group * shape.x_width + column % shape.x_width) * x_view.channel
    slab_columns = column % shape.x_width * slab_view.channel
    shift: tl.tuple = ()
    for a in tl.static_range(RANK - 1, -1, -1):
        along = tap % slab_view.size[a]
        tap = tap // slab_view.size[a]
        shift = (along * shape.dilation[a] - shape.padding[a],) + shift
        x_columns += shift[0] * x_view.spatial[a]
        slab_columns += along * slab_view.spatial[a]

    x_pointers = x + x_columns[None, :]
    y_pointers = y + (y_channel * y_view.channel)[:, None]
    lane = tl.arange(0, BLOCK_K).to(program.dtype)  # [K]
    sums = zero_sums((BLOCK_M, BLOCK_N), x)
    bias_sums = zero_sums((BLOCK_M,), x)
    begin = split * split_pixels
    for start in range(begin, begin + tl.minimum(split_pixels, pixels - begin), BLOCK_K):
        is_pixel = start + lane < pixels
        sample, cell = unravel(start + lane, y_size)
        x_rows = sample * x_view.outer
        y_columns = sample * y_view.outer
        x_mask = is_pixel[:, None] & is_column[None, :]
        for a in tl.static_range(RANK):
            x_mask &= inside((cell[a] * shape.stride[a])[:, None] + shift[a][None, :], x_view.size[a])
            x_rows += cell[a] * shape.stride[a] * x_view.spatial[a]
            y_columns += cell[a] * y_view.spatial[a]
        y_tile = tl.load(y_pointers + y_columns[None, :], is_row[:, None] & is_pixel[None, :], 0.0)  # [M, K]
        x_tile = tl.load(x_pointers + x_rows[:, None], x_mask, 0.0)  # [K, N]
        sums = multiply_add(y_tile, x_tile, sums, PRECISION)
        if BIAS:
            bias_sums += tl.sum(widen(y_tile), 1)

    slab = slabs + split * (shape.groups * shape.y_width * (shape.columns + BIAS))
    if BIAS:
        is_first = is_row & (program % COLUMN_BLOCKS == 0)
        tl.store(slab + shape.groups * shape.y_width * shape.columns + y_channel, bias_sums, is_first)
    pointers = slab + (y_channel * slab_view.outer)[:, None] + slab_columns[None, :]
    tl.store(pointers, sums.to(slabs.dtype.element_ty), is_row[:, None] & is_column[None, :])


def _columns(problem: Problem) -> int:
    return problem.geometry.taps * problem.geometry.x_width


def _space(problem: Problem, device: Device) -> list[Config]:
    tiles = tile_space(problem, device, problem.geometry.y_width, _columns(problem), None)
    return [{**tile, "programs_per_sm": count} for tile in tiles for count in (1, 2, 4, 8)]


def _default(problem: Problem, device: Device) -> Config:
    vectorised = problem.x.strides[1] == problem.y.strides[1] == 1 and problem.dtype.itemsize == 2
    largest = 128 if vectorised else 64
    block_m = min(max(next_power_of_2(problem.geometry.y_width), 16), largest)
    block_n = min(max(next_power_of_2(_columns(problem)), 16), largest)
    large = block_m * block_n == 128 * 128
    return nearest_config(
        _space(problem, device),
        block_m=block_m,
        block_n=block_n,
        block_k=64 if vectorised else 32,
        warps=8 if large else 4,
        stages=3,
        programs_per_sm=2 if large else 4,
    )


def _launches(problem: Problem, config: Config, device: Device) -> list[Launch]:
    geometry, indexer = problem.geometry, Indexer(problem)
    block_m, block_n, block_k = blocks = (config["block_m"], config["block_n"], config["block_k"])
    pixels = geometry.batch * math.prod(geometry.y_size)
    steps = ceil_div(pixels, block_k)
    tiles = geometry.groups * ceil_div(geometry.y_width, block_m) * ceil_div(_columns(problem), block_n)
    splits, steps_each = split_steps(problem, device, steps, tiles, config["programs_per_sm"])
    if splits == 1 and not problem.bias:
        slabs, slab_view, second_stage = Buffer.of(problem, "w"), indexer.view("w"), []
    else:
        outer, _, *spatial = dense_strides(geometry.w_shape, channels_last=True)
        slabs, slab_view = partial_sums(problem, splits), View(geometry.kernel, outer, 1, tuple(spatial))
        axes = [
            (geometry.w_shape[axis], problem.w.strides[axis]) for axis in (0, *range(2, 2 + geometry.rank), 1)
        ]
        second_stage = [reduction(problem, splits, axes)]
    widths = (geometry.groups, geometry.x_width, geometry.y_width, _columns(problem))
    launch = Launch(
        gemm_wgrad,
        tiles * splits,
        (Buffer.of(problem, "x"), Buffer.of(problem, "y"), slabs),
        (
            indexer.view("x"),
            indexer.view("y"),
            slab_view,
            indexer.number(pixels),
            indexer.number(steps_each * block_k, block_k),
            indexer.divisors(geometry.y_size),
            Shape(*widths, geometry.stride, geometry.dilation, geometry.padding),
            *blocks,
            precision(problem, device),
            int(problem.bias),
            indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=steps / splits,
        dot_multiply_adds=math.prod(blocks),
    )
    return [launch, *second_stage]


FAMILY = Family("gemm_wgrad", 1, lambda problem: problem.kind == "wgrad", _space, _default, _launches)
