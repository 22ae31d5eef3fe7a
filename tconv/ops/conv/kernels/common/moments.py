"""The mean and the variance of a layer's output, as an epilogue of its kernel and a second stage.

Plain sums of squares lose the variance where the mean is hundreds of deviations. So a thread sums its cells'
distances from its first one, and `merge_moments` joins the parts by Chan's formula, in a fixed order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv.kernels.common.epilogue import Epilogue
from tconv.ops.conv.kernels.common.indexing import Indexer, program_index, widen, zero_sums

# The channels of one program of the second stage. All their parts lie together, so that it loads whole lines.
_BLOCK = tl.constexpr(4)
# About the parts times the channels, when the first stage fills a GPU.
_CELLS = 2**17
_FEWEST_PARTS, _MOST_PARTS, _PARTS_OF_A_WARP = 128, 2048, 128


class Moments(NamedTuple):
    """For each part of y: its cells' number, and each channel's mean and summed squared distances."""

    counts: Any
    means: Any
    spreads: Any
    parts: Any


@triton.jit
def add_moments(
    running: tl.tuple,
    sums: tl.tuple,
    epilogue: Epilogue,
    bias: tl.tensor,
    masks: tl.tuple,
    is_first: tl.tensor,
    like: tl.tensor,
) -> tl.tuple:
    """Adds cells to a pivot's two sums, rounded as `like` stores them: those are what the next norm reads."""
    pivot, total, squares = running
    for i in tl.static_range(len(sums)):
        cell = sums[i]
        if epilogue.bias is not None:
            cell += bias
        cell = widen(cell.to(like.dtype.element_ty))
        if i == 0:
            pivot = tl.where(is_first, cell, pivot)
        distance = tl.where(masks[i], cell - pivot, 0.0)
        total += distance
        squares = tl.fma(distance, distance, squares)
    return pivot, total, squares


@triton.jit
def finish_moments(running: tl.tuple, count: tl.tensor) -> tl.tuple:
    """The count, the mean and the spread of the cells that were added."""
    pivot, total, squares = running
    offset = total * (1 / tl.maximum(count, 1.0))
    return count, pivot + offset, squares - total * offset


@triton.jit
def join_rows(part: tl.tuple) -> tl.tuple:
    """A tile of parts as one row. The mean is corrected once, so that equal cells have no spread."""
    counts, means, spreads = part
    count = tl.sum(counts, 0, keep_dims=True)
    weights = counts / tl.maximum(count, 1.0)
    mean = tl.sum(weights * means, 0, keep_dims=True)
    mean += tl.sum(weights * (means - mean), 0, keep_dims=True)
    distances = means - mean
    return count, mean, tl.sum(spreads + counts * distances * distances, 0, keep_dims=True)


@triton.jit
def store_moments(
    moments: Moments, part: tl.tuple, number: tl.tensor, first: tl.tensor, column: tl.tensor, mask: tl.tensor
) -> None:
    """Those of the channels `first + column`. A `column` must not reach past the block that `first` is in."""
    at = (first // _BLOCK * moments.parts + number) * _BLOCK + first % _BLOCK + column
    tl.store(moments.means + at, part[1], mask)
    tl.store(moments.spreads + at, part[2], mask)
    tl.store(moments.counts + number + 0 * first, part[0], mask & (first == 0))


@triton.jit
def merge_moments(
    moments: Moments,
    mean: tl.tensor,
    variance: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    program, column = program_index(WIDE), tl.arange(0, _BLOCK)[None, :]
    channel = program * _BLOCK + column
    counts, means = zero_sums((BLOCK_PARTS, 1), mean), zero_sums((BLOCK_PARTS, _BLOCK), mean)
    spreads = means
    for start in range(0, moments.parts, BLOCK_PARTS):
        part = (start + tl.arange(0, BLOCK_PARTS)).to(program.dtype)[:, None]
        at, exists = (program * moments.parts + part) * _BLOCK + column, part < moments.parts
        count = tl.load(moments.counts + part, exists, 0.0)
        distance = tl.load(moments.means + at, exists & (channel < CHANNELS), 0.0) - means
        step = distance * (count / tl.maximum(counts + count, 1.0))
        spreads += (
            tl.load(moments.spreads + at, exists & (channel < CHANNELS), 0.0) + step * counts * distance
        )
        means += step
        counts += count
    cells, centre, spread = join_rows((counts, means, spreads))
    tl.store(mean + channel, centre, channel < CHANNELS)
    tl.store(variance + channel, spread / tl.maximum(cells, 1.0), channel < CHANNELS)


def moments_for(
    indexer: Indexer, mean: TensorSpec, variance: TensorSpec, parts: int
) -> tuple[Moments, Launch]:
    """The scratch for so many parts, and the launch that merges them."""
    programs = ceil_div(mean.elements, _BLOCK.value)
    sizes = {"counts": parts} | dict.fromkeys(("means", "spreads"), parts * programs * _BLOCK.value)
    scratch = [TensorSpec.scratch(name, mean.dtype, size) for name, size in sizes.items()]
    # By the channels alone, so that every batch size runs one binary.
    block = min(max(_CELLS // next_power_of_2(mean.elements), _FEWEST_PARTS), _MOST_PARTS)
    arguments = dict(
        moments=Moments._make([*(spec.read_only() for spec in scratch), indexer.number(parts)]),
        mean=mean,
        variance=variance,
        CHANNELS=mean.elements,
        BLOCK_PARTS=block,
        WIDE=indexer.wide,
    )
    merging = Launch(
        merge_moments, programs, arguments, block // _PARTS_OF_A_WARP, trips=ceil_div(parts, block)
    )
    return Moments._make([*scratch, indexer.number(parts)]), merging
