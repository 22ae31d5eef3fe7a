"""Short 1D depthwise filters between any two layouts, at any length and alignment.

A program owns a block of channels by positions, and loads it once for each tap, shifted; L1 serves
the repeats. Each tensor is read or written along its own adjacent axis, and Triton turns the block
round in shared memory where the two differ. So token-major input gives contiguous output with no
copy, and rows of odd length, where a register tile can use no vectors, stay coalesced.

The wgrad kernel keeps a block of sums for each tap, and loops over its split of the blocks.
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import WARPS_PER_SM, Config, Family, combinations, nearest_config
from tconv.launch.launch import Launch
from tconv.launch.layout import VECTOR_BYTES
from tconv.launch.sizes import ceil_div
from tconv.launch.traffic import Access, Traffic, total
from tconv.ops.conv.kernels.common.arguments import DATA_PASSES, WEIGHT_PASS, tensors_of, views_of
from tconv.ops.conv.kernels.common.epilogue import Epilogue, load_terms, store_result
from tconv.ops.conv.kernels.common.indexing import (
    Divisor,
    Indexer,
    View,
    divide,
    inside,
    program_index,
    widen,
    zero_sums,
)
from tconv.ops.conv.kernels.common.reduce import partial_sums, reduction, split_steps
from tconv.ops.conv.kernels.stencil.registers import repeated
from tconv.ops.conv.kernels.stencil.stencil import roles_of
from tconv.ops.conv.problem import ConvProblem, Role

_MOST_TAPS = 32
_ROW_BLOCK = 1024


class LineTile(NamedTuple):
    channels: int
    block_c: int
    block_l: int
    blocks_l: Divisor


@triton.jit
def _load_line(rows: tl.tensor, view: View, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(rows + position * view.spatial[0], mask & inside(position, view.size[0]), 0.0)


@triton.jit
def _channels(program: tl.tensor, tile: LineTile) -> tl.tuple:
    """The rest of a program's number, its channels as a column, and their mask."""
    BLOCKS: tl.constexpr = (tile.channels + tile.block_c - 1) // tile.block_c
    channel = program % BLOCKS * tile.block_c + tl.arange(0, tile.block_c)[:, None]
    if tile.channels % tile.block_c == 0:
        return program // BLOCKS, channel, tl.full((1, 1), True, tl.int1)
    else:
        return program // BLOCKS, channel, channel < tile.channels


@triton.jit
def _positions(block: tl.tensor, tile: LineTile) -> tl.tuple:
    """A block's sample, and its positions as a row."""
    sample = divide(block, tile.blocks_l)
    return sample, (block - sample * tile.blocks_l.value) * tile.block_l + tl.arange(0, tile.block_l)[None, :]


@triton.jit
def depthwise_line(
    source: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    result: tl.tensor,
    source_view: View,
    weight_view: View,
    result_view: View,
    shifts: tl.tuple,
    tile: LineTile,
    WIDE: tl.constexpr,
) -> None:
    block, channel, is_channel = _channels(program_index(WIDE), tile)
    sample, position = _positions(block, tile)
    rows = source + (sample * source_view.outer + channel * source_view.channel)
    sums = zero_sums((tile.block_c, tile.block_l), source)
    for k in tl.static_range(len(shifts)):
        tap = tl.load(weight + channel * weight_view.outer + k * weight_view.spatial[0], is_channel, 0.0)
        sums += widen(_load_line(rows, source_view, position + shifts[k], is_channel)) * widen(tap)
    terms = load_terms(epilogue, channel, is_channel)
    rows = result + (sample * result_view.outer + channel * result_view.channel)
    is_result = is_channel & (position < result_view.size[0])
    store_result(rows + position * result_view.spatial[0], sums, is_result, epilogue, terms)


@triton.jit
def depthwise_line_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    x_view: View,
    y_view: View,
    blocks: tl.tensor,
    split_blocks: tl.tensor,
    shifts: tl.tuple,
    tile: LineTile,
    BIAS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = len(shifts)
    split, channel, is_channel = _channels(program_index(WIDE), tile)
    sums = repeated(zero_sums((tile.block_c, tile.block_l), x), TAPS + BIAS)
    begin = split * split_blocks
    for step in range(tl.minimum(split_blocks, blocks - begin)):
        sample, position = _positions(begin + step, tile)
        y_rows = y + (sample * y_view.outer + channel * y_view.channel)
        x_rows = x + (sample * x_view.outer + channel * x_view.channel)
        gradient = widen(_load_line(y_rows, y_view, position, is_channel))
        # Past the end of y, x is masked too: zero times a NaN would reach the wrong taps.
        is_cell = is_channel & (position < y_view.size[0])
        added: tl.tuple = ()
        for k in tl.static_range(TAPS):
            added += (sums[k] + widen(_load_line(x_rows, x_view, position + shifts[k], is_cell)) * gradient,)
        if BIAS:
            added += (sums[TAPS] + gradient,)
        sums = added
    for k in tl.static_range(TAPS + BIAS):
        pointers = partials + (split * (TAPS + BIAS) + k) * tile.channels + channel
        tl.store(pointers, tl.sum(sums[k], 1, keep_dims=True), is_channel)


def _is_short_line(problem: ConvProblem) -> bool:
    geometry = problem.geometry
    return (
        geometry.stride == (1,) and geometry.x_width == geometry.y_width == 1 and geometry.taps <= _MOST_TAPS
    )


def _is_token_major(problem: ConvProblem, role: Role) -> bool:
    return problem.layout(role).strides[1] == 1


def _suits(problem: ConvProblem) -> bool:
    """Wherever a register tile could not use vectors on both x and y, while the taps are few."""
    if problem.geometry.taps > 8:
        return False
    if _is_token_major(problem, "x") or _is_token_major(problem, "y"):
        return _is_token_major(problem, "x") != _is_token_major(problem, "y")
    # Each row is padded to whole blocks.
    sizes = problem.geometry.x_size + problem.geometry.y_size
    return any(size % 4 for size in sizes) and min(sizes) > _ROW_BLOCK * 3 // 2


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    # wgrad keeps a whole block of sums for each tap.
    copies = problem.geometry.taps + 1 if problem.kind == "wgrad" else 2
    most = max(min(128 * 4 // (copies * problem.accumulator.itemsize), 512 // problem.geometry.taps), 4)
    splits = {"warps_per_sm": WARPS_PER_SM} if problem.kind == "wgrad" else {}
    space = combinations(
        block_c=(1, 4, 16, 32, 64), block_l=(32, 64, 128, 256, 512, 1024), warps=(2, 4, 8), **splits
    )
    return [
        row
        for row in space
        if 4 <= row["block_c"] * row["block_l"] // (row["warps"] * info.warp_size) <= most
        and row["warps"] <= row.get("warps_per_sm", row["warps"])
    ]


def _default(problem: ConvProblem, info: DeviceInfo) -> Config:
    if not (_is_token_major(problem, "x") or _is_token_major(problem, "y")):
        wanted = {"block_c": 1, "block_l": _ROW_BLOCK, "warps": 2}
    elif problem.kind == "wgrad":
        wanted = {"block_c": 32, "block_l": 64, "warps": 4}
    elif _is_token_major(problem, problem.roles[0]):
        wanted = {"block_c": 32, "block_l": 128, "warps": 4}
    else:
        wanted = {"block_c": 16, "block_l": 256 if problem.dtype.itemsize == 2 else 128, "warps": 4}
    return nearest_config(
        _space(problem, info), **wanted, **({"warps_per_sm": 16} if problem.kind == "wgrad" else {})
    )


def _traffic(problem: ConvProblem, config: Config) -> Traffic:
    """Of one block."""
    parts: list[Traffic] = []
    itemsize = problem.dtype.itemsize
    for role in roles_of(problem):
        access = Access(itemsize, 1, config["block_l"])
        if _is_token_major(problem, role):
            most = min(config["block_c"], VECTOR_BYTES // itemsize)
            access = Access(
                itemsize, problem.layout(role).run_along(problem.shape(role), [1], most), config["block_c"]
            )
        # L1 serves all but the first of the taps' loads.
        wavefronts, l2_bytes = access.store()
        parts.append(Traffic(wavefronts * (1 if parts else problem.geometry.taps), l2_bytes))
    return total(*parts).times(config["block_c"] * config["block_l"])


def _launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    geometry, indexer = problem.geometry, Indexer(problem)
    sign, (length,) = (-1, geometry.x_size) if problem.kind == "dgrad" else (1, geometry.y_size)
    shifts = tuple(sign * (k * geometry.dilation[0] - geometry.padding[0]) for k in range(geometry.taps))
    blocks_c, blocks_l = ceil_div(geometry.groups, config["block_c"]), ceil_div(length, config["block_l"])
    tile = LineTile(geometry.groups, config["block_c"], config["block_l"], *indexer.divisors([blocks_l]))
    blocks = geometry.batch * blocks_l
    shared = dict(**tensors_of(problem), **views_of(indexer), shifts=shifts, tile=tile, WIDE=indexer.wide)

    def traffic() -> Traffic:
        return _traffic(problem, config).times(blocks * blocks_c)

    if problem.kind != "wgrad":
        return [Launch(depthwise_line, blocks * blocks_c, shared, config["warps"], traffic=traffic)]
    splits, each = split_steps(problem, info, blocks, blocks_c, config["warps_per_sm"] // config["warps"])
    launch = Launch(
        depthwise_line_wgrad,
        splits * blocks_c,
        dict(
            **shared,
            partials=partial_sums(problem, splits),
            blocks=indexer.number(blocks),
            split_blocks=indexer.number(each),
            BIAS=int(problem.bias),
        ),
        config["warps"],
        trips=blocks / splits,
        traffic=traffic,
    )
    axes = [(geometry.taps, problem.w.strides[2]), (geometry.groups, problem.w.strides[0])]
    return [launch, reduction(problem, splits, axes)]


FAMILY = Family(
    "depthwise_line",
    1,
    DATA_PASSES,
    _is_short_line,
    _space,
    _default,
    _launches,
    _suits,
)
WGRAD_FAMILY = dataclasses.replace(FAMILY, name="depthwise_line_wgrad", scope=WEIGHT_PASS)
