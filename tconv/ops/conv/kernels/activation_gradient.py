"""An activation's backward pass, with the gradients of the bias and of PReLU's slope, in one reading.

A program owns a block of channels and a share of the pixels. It writes the pre-activation's gradient, a
tile at a time, and keeps a tile of running sums for the bias and one for the slope. `reduce_splits`
then adds the programs' shares in a fixed order.

     gradient, and the output or the preact -> activation_gradient -> preact's gradient -> dgrad, wgrad
                                                        +-> splits -> reduce_splits -> dbias, dslope

It runs only where there is a sum to make: for PReLU's slope, or for a bias whose gradient wgrad does not sum.
That is the bias of a transposed layer, of a layer with PReLU, or of one whose weight needs no gradient.

PyTorch's operators differentiate the activation instead:

- when there is nothing to sum, since they too need only one reading then;
- under `create_graph=True`. The pre-activation is then a second output of the Function, through which higher
  derivatives flow;
- in a traced graph, where the compiler can fuse them;
- in forward-mode differentiation, where the activation runs separately after the convolution.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, Scope
from tconv.launch.launch import Launch
from tconv.launch.layout import VECTOR_BYTES
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.tensors import TensorSpec, if_present
from tconv.ops.conv.kernels.common.activations import Function, differentiate, function_of, load_slope
from tconv.ops.conv.kernels.common.indexing import (
    Indexer,
    View,
    in_runs,
    program_index,
    unravel,
    widen,
    zero_sums,
)
from tconv.ops.conv.kernels.common.reduce import column_sums
from tconv.ops.conv.problem import ACTIVATION_GRADIENT, ActivationGradient

_WARPS = 4
_PROGRAMS_PER_SM = 8
# Two vectors a thread, of each tensor.
_TILE_BYTES = 4096


class GradientTile(NamedTuple):
    channels: int
    block_p: int
    block_c: int
    gradient_run: int
    """The pixels that one access takes, or 0 if accesses run along the channels."""
    result_run: int
    shared_slope: bool


@triton.jit
def _offsets(
    sample: tl.tensor, cell: tl.tuple, channel: tl.tensor, view: View, RUN: tl.constexpr
) -> tl.tensor:
    rows = sample * view.outer
    for a in tl.static_range(len(cell)):
        rows += cell[a] * view.spatial[a]
    if RUN > 0:
        return in_runs(rows, channel * view.channel, RUN, 0)
    else:
        return rows + channel * view.channel


@triton.jit
def activation_gradient(
    gradient: tl.tensor,
    saved: tl.tensor,
    function: Function,
    result: tl.tensor,
    bias_partials: tl.tensor,
    slope_partials: tl.tensor,
    gradient_view: View,
    result_view: View,
    pixels: tl.tensor,
    sizes: tl.tuple,
    splits: tl.tensor,
    tile: GradientTile,
    WIDE: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (tile.channels + tile.block_c - 1) // tile.block_c
    program = program_index(WIDE)
    split = program // BLOCKS
    channel = program % BLOCKS * tile.block_c + tl.arange(0, tile.block_c)[None, :]
    is_channel = channel < tile.channels
    slope = load_slope(function, channel, is_channel)
    bias_sums = zero_sums((tile.block_p, tile.block_c), gradient)
    slope_sums = bias_sums
    for block in range(split, tl.cdiv(pixels, tile.block_p), splits):
        pixel = tl.cast(block, program.dtype) * tile.block_p + tl.arange(0, tile.block_p)[:, None]
        sample, cell = unravel(pixel, sizes)
        mask = (pixel < pixels) & is_channel
        offsets = _offsets(sample, cell, channel, gradient_view, tile.gradient_run)
        outer = widen(tl.load(gradient + offsets, mask, 0.0))
        offsets = _offsets(sample, cell, channel, result_view, tile.result_run)
        values = widen(tl.load(saved + offsets, mask, 0.0))
        inner = differentiate(outer, values, slope, function.activation)
        tl.store(result + offsets, inner.to(result.dtype.element_ty), mask)
        bias_sums += inner
        slope_sums += tl.where(values > 0, 0.0, values * outer)
    if bias_partials is not None:
        tl.store(
            bias_partials + split * tile.channels + channel, tl.sum(bias_sums, 0, keep_dims=True), is_channel
        )
    if slope_partials is not None:
        per_channel = tl.sum(slope_sums, 0, keep_dims=True)
        if tile.shared_slope:
            tl.store(slope_partials + program, tl.sum(tl.sum(per_channel, 1), 0))
        else:
            tl.store(slope_partials + split * tile.channels + channel, per_channel, is_channel)


def _launches(problem: ActivationGradient, config: Config, info: DeviceInfo) -> list[Launch]:
    forward, gradient = problem
    role = forward.roles[2]
    sides = [Indexer(forward.with_layout(role, gradient)), Indexer(forward)]
    indexer = sides[1]
    sides[0].wide = indexer.wide = sides[0].wide or indexer.wide
    batch, channels, *size = shape = forward.shape(role)
    pixels, vector = batch * math.prod(size), VECTOR_BYTES // forward.dtype.itemsize
    runs = [
        0
        if layout.strides[1] == 1 < channels
        else layout.run_along(shape, [0, *range(2, len(shape))], vector)
        for layout in (gradient, forward.layout(role))
    ]
    # Where the two lie differently, a square tile is turned round in shared memory.
    widest = 1 if all(runs) else 32 if any(runs) or channels % 64 else 64
    block_c = min(next_power_of_2(channels), widest)
    shared = forward.activation is not None and forward.activation.shared
    tile = GradientTile(
        channels, _TILE_BYTES // forward.dtype.itemsize // block_c, block_c, runs[0], runs[1], shared
    )
    blocks_c, blocks_p = ceil_div(channels, block_c), ceil_div(pixels, tile.block_p)
    splits = min(ceil_div(info.sms * _PROGRAMS_PER_SM, blocks_c), blocks_p)

    outer, saved, _, dpreact, dbias, dslope = problem.tensors

    def partials_of(total: TensorSpec, each: int) -> TensorSpec:
        partials = TensorSpec.scratch(f"{total.name}_partials", forward.accumulator, splits * each)
        return partials._replace(is_present=total.is_present)

    partials = partials_of(dbias, channels), partials_of(dslope, blocks_c if shared else channels)
    launch = Launch(
        activation_gradient,
        splits * blocks_c,
        dict(
            gradient=outer,
            saved=saved,
            function=function_of(forward),
            result=dpreact,
            bias_partials=if_present(partials[0]),
            slope_partials=if_present(partials[1]),
            gradient_view=sides[0].view(role),
            result_view=sides[1].view(role),
            pixels=indexer.number(pixels, max(*runs, 1)),
            sizes=indexer.divisors(size),
            splits=indexer.number(splits),
            tile=tile,
            WIDE=indexer.wide,
        ),
        _WARPS,
        trips=blocks_p / splits,
    )
    return [launch] + [
        column_sums(indexer, parts, total, None, parts.elements // total.elements, [(total.elements, 1)])
        for parts, total in zip(partials, (dbias, dslope), strict=True)
        if total.is_present
    ]


FAMILY = Family(
    ACTIVATION_GRADIENT,
    1,
    Scope((ACTIVATION_GRADIENT,)),
    lambda problem: True,
    lambda *_: [{}],
    lambda *_: {},
    _launches,
)
"""It has one config, which is checked before it serves, and never raced."""
