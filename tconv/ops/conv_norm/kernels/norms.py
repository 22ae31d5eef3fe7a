"""A fused pass's norms as a kernel's arguments, and the kernel that merges the threads' moments.

`merge_moments` joins the threads by Chan's formula, in a fixed order.
"""

import triton
import triton.language as tl

from tconv.launch.launch import Dynamic, Launch
from tconv.launch.sizes import ceil_div
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv.kernels.common.indexing import Indexer, program_index, zero_sums
from tconv.ops.conv.kernels.depthwise.norms import NO_NORM, Moments, Norm
from tconv.ops.conv_norm.problem import ConvNormProblem

# A program takes one sector of each row. With few channels there are many rows, so it has many threads.
_BLOCK, _BLOCK_ROWS, _WARPS = 8, 512, 16


def norm_of(problem: ConvNormProblem, position: int) -> Norm:
    mean, variance, weight, bias = problem.norm(position)
    eps = Dynamic(problem.eps[position], f"fp{8 * problem.layer.accumulator.itemsize}")
    activation = None if position or problem.fusion.before == "linear" else problem.fusion.before
    return Norm(mean, variance, weight, bias, eps, activation) if mean.is_present else NO_NORM


def moments_of(problem: ConvNormProblem, rows: int) -> tuple[Moments, Launch]:
    """Their scratch, and the launch that merges them."""
    indexer, channels = Indexer(problem.layer), problem.geometry.groups
    sizes = {"counts": rows, "means": rows * channels, "spreads": rows * channels}
    moments = Moments(*(TensorSpec.scratch(name, problem.layer.accumulator, sizes[name]) for name in sizes))
    arguments = dict(
        moments=Moments(*(spec.read_only() for spec in moments)),
        mean=problem.tensor("mean"),
        variance=problem.tensor("variance"),
        rows=indexer.number(rows),
        CHANNELS=channels,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK=_BLOCK,
        WIDE=indexer.wide,
    )
    programs, trips = ceil_div(channels, _BLOCK), ceil_div(rows, _BLOCK_ROWS)
    return moments, Launch(merge_moments, programs, arguments, _WARPS, trips=trips)


@triton.jit
def merge_moments(
    moments: Moments,
    mean: tl.tensor,
    variance: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    channel = program_index(WIDE) * BLOCK + tl.arange(0, BLOCK)
    counts = zero_sums((BLOCK_ROWS, BLOCK), mean)
    means, spreads = counts, counts
    for start in range(0, rows, BLOCK_ROWS):
        row = (start + tl.arange(0, BLOCK_ROWS)).to(channel.dtype)[:, None]
        at, exists = row * CHANNELS + channel[None, :], (row < rows) & (channel < CHANNELS)[None, :]
        count = tl.load(moments.counts + row + 0 * at, exists, 0.0)
        distance = tl.load(moments.means + at, exists, 0.0) - means
        step = distance * (count / tl.maximum(counts + count, 1.0))
        spreads += tl.load(moments.spreads + at, exists, 0.0) + step * counts * distance
        means += step
        counts += count
    cells = tl.maximum(tl.sum(counts, 0), 1.0)
    pivot = tl.load(moments.means + channel, channel < CHANNELS, 0.0)
    centre = pivot + tl.sum(counts * (means - pivot[None, :]), 0) / cells
    distances = means - centre[None, :]
    spread = tl.sum(spreads + counts * distances * distances, 0)
    tl.store(mean + channel, centre, channel < CHANNELS)
    tl.store(variance + channel, spread / cells, channel < CHANNELS)
