"""The gradients of a short filter's input, weight and bias, from one reading of x and of dy.

A thread walks along a band as in the forward pass. For each token it computes the sum again, takes dy
through the activation, and adds that to a running sum for each tap of dw, and to the dx of each token in the
window. The oldest token's dx is then complete, so a walker goes on a little past its band. Each program
writes its share of dw, and `reduce_splits` adds the shares in a fixed order.
"""

import torch
import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, Scope
from tconv.launch.launch import Launch
from tconv.launch.tensors import TensorSpec
from tconv.ops.causal.kernels import grid
from tconv.ops.causal.kernels.grid import BandGrid, Bands, ThreadLayout, Track
from tconv.ops.causal.kernels.walk import (
    add_tap,
    added,
    filtered,
    load_ids,
    load_past_ids,
    load_terms,
    load_tokens,
    locate,
    part,
    place,
    row_of,
    store_tokens,
    with_initial,
)
from tconv.ops.causal.problem import BACKWARD, CausalProblem
from tconv.ops.conv.kernels.common.activations import differentiate
from tconv.ops.conv.kernels.common.indexing import inside, zero_sums
from tconv.ops.conv.kernels.common.reduce import column_sums
from tconv.ops.conv.kernels.stencil.registers import repeated


@triton.jit
def _spread(
    dxs: tl.tuple, gradient: tl.tensor, taps: tl.tuple, ids: tl.tuple, START: tl.constexpr, LAG: tl.constexpr
) -> tl.tuple:
    """Adds one output's gradient to the tokens of its window, which lie LAG further on in `dxs`."""
    sums = part(dxs, 0, LAG + START)
    for k in tl.static_range(len(taps)):
        sums += (add_tap(dxs[LAG + START + k], gradient, taps[k], ids, START + k, START + len(taps) - 1),)
    return sums + part(dxs, len(sums), len(dxs))


@triton.jit
def _store_sums(
    row: tl.tensor, sums: tl.tuple, first: tl.tensor, bands: Bands, thread_layout: ThreadLayout
) -> None:
    """Adds up the program's walkers."""
    WALKERS: tl.constexpr = thread_layout.threads // thread_layout.across
    channel = first + tl.arange(0, thread_layout.across * thread_layout.vector)
    for k in tl.static_range(len(sums)):
        if thread_layout.channels_first:
            total = tl.sum(tl.reshape(sums[k], (WALKERS, thread_layout.across * thread_layout.vector)), 0)
        else:
            total = tl.sum(tl.reshape(sums[k], (thread_layout.across, WALKERS)), 1)
        tl.store(row + k * bands.channels + channel, total, channel < bands.channels)


@triton.jit
def depthwise_backward(
    x: Track,
    weight: Track,
    bias: Track,
    seq_idx: Track,
    initial: Track,
    dy: Track,
    dfinal: Track,
    dx: Track,
    dinitial: Track,
    partials: tl.tensor,
    more_outputs: tl.tensor,
    bands: Bands,
    thread_layout: ThreadLayout,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SUMS: tl.constexpr,
    FIRST: tl.constexpr,
    SHIFT: tl.constexpr,
    TAIL: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    split, first, channel, walker = place(bands, thread_layout, WIDE)
    sample, sequence, origin, length, begin = locate(walker, bands)
    is_channel = channel < bands.channels
    is_real = is_channel & inside(sequence, bands.sequences)
    size, outputs = tl.where(is_channel, length, 0), tl.where(is_real, length + more_outputs, 0)
    memory = tl.where(is_real, TAPS - 1, size * 0)
    x_row, dy_row = row_of(x, sample, channel, origin), row_of(dy, sample, channel, origin)
    dx_row = row_of(dx, sample, channel, origin)

    position = begin + FIRST
    least, end = tl.maximum(position, 0), position + bands.band.value
    zeros = zero_sums((thread_layout.threads, thread_layout.vector), x.tensor)
    taps, offset = load_terms(weight, bias, channel, is_channel, TAPS, zeros)
    past = load_tokens(x_row, x, position - (TAPS - 1), size, TAPS - 1, zeros)
    past = with_initial(past, initial, sequence, channel, position, is_real, zeros)
    past_ids = load_past_ids(seq_idx, sample, position, size, TAPS - 1)
    unfinished, sums = repeated(zeros, TAIL), repeated(zeros, SUMS)
    for _ in range(bands.trips):
        window = past + load_tokens(x_row, x, position, size, thread_layout.tokens, zeros)
        ids = past_ids + load_ids(seq_idx, sample, position, size, thread_layout.tokens)
        gradients = load_tokens(dy_row, dy, position - SHIFT, outputs, thread_layout.tokens, zeros)
        dxs = unfinished + repeated(zeros, thread_layout.tokens)
        for i in tl.static_range(thread_layout.tokens):
            gradient = gradients[i]
            is_output = inside(position + (i - SHIFT), outputs)
            if seq_idx is not None:
                is_output &= ids[i + TAPS - 1] >= 0
            if ACTIVATION is not None:
                gradient = differentiate(gradient, filtered(window, ids, taps, offset, i), zeros, ACTIVATION)
            if ACTIVATION is not None or seq_idx is not None:
                gradient = tl.where(is_output, gradient, 0.0)
            dxs = _spread(dxs, gradient, taps, ids, i, TAIL - (TAPS - 1))
            is_ours = is_output & (position + i < end)
            more: tl.tuple = ()
            for k in tl.static_range(SUMS):
                if k < TAPS:
                    total = add_tap(sums[k], gradient, window[i + k], ids, i + k, i + TAPS - 1)
                else:
                    total = sums[k] + gradient
                more += (tl.where(is_ours, total, sums[k]),)
            sums = more

        finished, oldest = part(dxs, 0, thread_layout.tokens), position - TAIL
        if dfinal is not None:
            row = row_of(dfinal, sequence, channel, 0)
            finished = added(
                finished,
                load_tokens(row, dfinal, oldest - size + (TAPS - 1), memory, thread_layout.tokens, zeros),
            )
        store_tokens(dx_row, dx, oldest, least, size, finished)
        if dinitial is not None:
            row = row_of(dinitial, sequence, channel, 0)
            store_tokens(row, dinitial, oldest + (TAPS - 1), 0, tl.where(begin == 0, memory, 0), finished)
        past, past_ids = (
            part(window, thread_layout.tokens, len(window)),
            part(ids, thread_layout.tokens, len(ids)),
        )
        unfinished = part(dxs, thread_layout.tokens, len(dxs))
        position += thread_layout.tokens
    _store_sums(partials + split * SUMS * bands.channels, sums, first, bands, thread_layout)


def _launches(problem: CausalProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    bands, geometry = BandGrid(problem, config, info, has_tail=True), problem.geometry
    dw, dbias = problem.tensor("dw"), problem.get("dbias")
    sums, accumulator = problem.taps + bool(dbias), torch.promote_types(problem.dtype, torch.float32)
    partials = TensorSpec.scratch("partials", accumulator, bands.splits * sums * geometry.groups)
    arguments = dict(
        **bands.arguments,
        **{name: bands.track(name) for name in ("dy", "dfinal", "dx", "dinitial")},
        partials=partials,
        more_outputs=bands.indexer.number(geometry.y_size[0] - geometry.x_size[0]),
        SUMS=sums,
        FIRST=bands.first,
        SHIFT=problem.shift,
        TAIL=bands.tail,
    )
    axes = [(problem.taps, dw.strides[-1]), (geometry.groups, dw.strides[0])]
    return [
        Launch(
            depthwise_backward, bands.splits * bands.blocks, arguments, config["warps"], trips=bands.trips
        ),
        column_sums(bands.indexer, partials, dw, dbias, bands.splits, axes),
    ]


FAMILY = Family(
    "depthwise_backward", 1, Scope((BACKWARD,)), lambda problem: True, grid.space, grid.default, _launches
)
