"""An activation's backward pass, with the gradients of the bias and of PReLU's slope, in one reading.

A program owns a block of channels and a share of the pixels. It writes the gradient of the sums, a
tile at a time, and keeps a tile of running sums for the bias and one for the slope. `reduce_splits`
then adds the programs' shares in a fixed order.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tconv.conv.problem import Problem
from tconv.hardware.device import Device
from tconv.kernels.common.activations import Function, differentiate, function_of, load_slope
from tconv.kernels.common.indexing import Indexer, View, in_runs, program_index, unravel, widen, zero_sums
from tconv.kernels.common.reduce import column_sums
from tconv.kernels.plan import Bound
from tconv.launch.launch import FIRST, FIRST_COPY, RESULT, SECOND, SIDE_RESULT, WORKSPACE, Buffer, Launch
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.launch.sizes import ceil_div, next_power_of_2

_WARPS = 4
_PROGRAMS_PER_SM = 8
# Two vectors a thread, of each tensor.
_TILE_BYTES = 4096


class Tile(NamedTuple):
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
    kept: tl.tensor,
    function: Function,
    result: tl.tensor,
    bias_partials: tl.tensor,
    slope_partials: tl.tensor,
    gradient_view: View,
    result_view: View,
    pixels: tl.tensor,
    sizes: tl.tuple,
    splits: tl.tensor,
    tile: Tile,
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
        values = widen(tl.load(kept + offsets, mask, 0.0))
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


def launches_for(problem: Problem, gradient: Layout, device: Device) -> list[Launch]:
    """For a forward pass with an activation, whose result's gradient lies so."""
    role, function = problem.roles[2], function_of(problem)
    changes: dict[str, Any] = {role: gradient}
    sides = [Indexer(problem._replace(**changes)), Indexer(problem)]
    indexer = sides[1]
    sides[0].wide = indexer.wide = sides[0].wide or indexer.wide
    batch, channels, *size = shape = problem.shape(role)
    pixels, vector = batch * math.prod(size), VECTOR_BYTES // problem.dtype.itemsize
    runs = [
        0
        if layout.strides[1] == 1 < channels
        else layout.run_along(shape, [0, *range(2, len(shape))], vector)
        for layout in (gradient, problem.layout(role))
    ]
    # Where the two lie differently, a square tile is turned round in shared memory.
    widest = 1 if all(runs) else 32 if any(runs) or channels % 64 else 64
    block_c = min(next_power_of_2(channels), widest)
    shared = problem.activation is not None and problem.activation.shared
    tile = Tile(channels, _TILE_BYTES // problem.dtype.itemsize // block_c, block_c, runs[0], runs[1], shared)
    blocks_c, blocks_p = ceil_div(channels, block_c), ceil_div(pixels, tile.block_p)
    splits = min(ceil_div(device.sms * _PROGRAMS_PER_SM, blocks_c), blocks_p)

    result, bias = Buffer.of(problem, role), Buffer.bias(problem)
    slope = function.slope._replace(slot=SIDE_RESULT) if function.activation == "prelu" else None
    partials = [
        bias and Buffer(WORKSPACE, problem.accumulator, True, splits * channels),
        slope and Buffer(FIRST_COPY, problem.accumulator, True, splits * (blocks_c if shared else channels)),
    ]
    operands = (result._replace(slot=FIRST, aligned=gradient.aligned), result._replace(slot=SECOND))
    scalars = (
        *(side.view(role) for side in sides),
        indexer.number(pixels, max(*runs, 1)),
        indexer.divisors(size),
        indexer.number(splits),
        tile,
        indexer.wide,
    )
    launch = Launch(
        activation_gradient,
        splits * blocks_c,
        (*operands, function, result, *partials),
        scalars,
        _WARPS,
        trips=blocks_p / splits,
        writes=(RESULT, WORKSPACE, FIRST_COPY),
    )
    return [launch] + [
        column_sums(indexer, (parts, total, None), parts.elements // total.elements, [(total.elements, 1)])
        for parts, total in zip(partials, (bias, slope), strict=True)
        if parts and total
    ]


class GradientPlan(Bound):
    """The kernels above, bound as a `Plan` binds a pass's."""

    NAME = "activation_gradient"

    def __init__(self, problem: Problem, gradient: Layout, device: Device, where: torch.device) -> None:
        super().__init__(problem, launches_for(problem, gradient, device), device, where)
        self.gradient = gradient

    def __call__(
        self, gradient: Tensor, kept: Tensor, slope: Tensor | None, poison: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of the sums, the bias and the slope. `kept` lies as the forward result does."""
        allocate = self._steps.allocate
        result, slopes = allocate(kept, kept.shape, kept.stride()), None
        bias = allocate(kept, (self.problem.bias_channels,), (1,)) if self.problem.bias else None
        if slope is not None:
            slope = slope.contiguous()
            slopes = allocate(slope, slope.shape, slope.stride())
        self._steps.run([gradient, kept, bias, slope, result, slopes], poison)
        return result, bias, slopes
