"""The second stage of a large weight gradient whose taps lie innermost, as PyTorch's default layout has them.

The GEMM's sums lie with the channels innermost. Stored one by one, each would take a sector of its own. So a
program adds up the splits of a tile of taps by channels, and Triton turns it round in shared memory.

For that reason it may run even after a single split.
"""

import math

import triton
import triton.language as tl

from tconv.launch.launch import Launch
from tconv.launch.layout import VECTOR_BYTES
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.tensors import TensorSpec, if_present
from tconv.ops.conv.kernels.common.indexing import Indexer, in_runs, program_index, widen, zero_sums
from tconv.ops.conv.problem import ConvProblem

_LEAST_WEIGHTS = 2**16
_TILE = 1024


@triton.jit
def reduce_and_turn(
    partials: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    splits: tl.tensor,
    FILTERS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_BIASES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    TAP_BLOCKS: tl.constexpr = (TAPS + BLOCK_TAPS - 1) // BLOCK_TAPS
    WEIGHTS: tl.constexpr = FILTERS * WIDTH * TAPS
    program = program_index(WIDE)
    tap = program % TAP_BLOCKS * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS)[:, None]
    # A pair is a filter with one of its channels.
    pair = program // TAP_BLOCKS * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)[None, :]
    own_bias = program * BLOCK_BIASES + tl.arange(0, BLOCK_BIASES)
    mask = (tap < TAPS) & (pair < FILTERS * WIDTH)
    offsets = in_runs(tap * WIDTH, pair // WIDTH * (TAPS * WIDTH) + pair % WIDTH, RUN, 1)

    sums = zero_sums((BLOCK_TAPS, BLOCK_PAIRS), partials)
    bias_sums = zero_sums((BLOCK_BIASES,), partials)
    for _ in range(splits):
        sums += widen(tl.load(partials + offsets, mask, 0.0))
        partials += WEIGHTS
        if bias is not None:
            bias_sums += tl.load(partials + own_bias, own_bias < FILTERS, 0.0)
            partials += FILTERS
    tl.store(result + in_runs(tap, pair * TAPS, 1, 0), sums.to(result.dtype.element_ty), mask)
    if bias is not None:
        tl.store(bias + own_bias, bias_sums.to(result.dtype.element_ty), own_bias < FILTERS)


def is_due(problem: ConvProblem) -> bool:
    geometry = problem.geometry
    return (
        min(geometry.taps, geometry.x_width) > 1
        and math.prod(geometry.w_shape) >= _LEAST_WEIGHTS
        and problem.w.is_dense(geometry.w_shape, channels_last=False)
    )


def launch_for(problem: ConvProblem, partials: TensorSpec, splits: int) -> Launch:
    indexer, (filters, width, *_), taps = Indexer(problem), problem.geometry.w_shape, problem.geometry.taps
    block_taps = min(next_power_of_2(taps), 32)
    block_pairs = _TILE // block_taps
    programs = ceil_div(taps, block_taps) * ceil_div(filters * width, block_pairs)
    run = math.gcd(width, partials.elements // splits, VECTOR_BYTES // partials.dtype.itemsize)
    return Launch(
        reduce_and_turn,
        programs,
        dict(
            partials=partials.read_only(),
            result=problem.tensor("w"),
            bias=if_present(problem.bias_tensor),
            splits=indexer.number(splits),
            FILTERS=filters,
            WIDTH=width,
            TAPS=taps,
            RUN=run,
            BLOCK_TAPS=block_taps,
            BLOCK_PAIRS=block_pairs,
            BLOCK_BIASES=next_power_of_2(ceil_div(filters, programs)),
            WIDE=indexer.wide,
        ),
        4,
        trips=splits,
    )
