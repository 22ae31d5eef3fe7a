"""The gradients of a short filter's input, weight and bias, from one reading of x and of dy.

A thread walks along a band as in the forward pass. For each token it computes the sum again, takes dy
through the activation, and adds that to a running sum for each tap of dw, and to the dx of each token in the
window. The oldest token's dx is then complete, so a walker goes on a little past its band. Each program
writes its share of dw, and `reduce_splits` adds the shares in a fixed order.
"""

import torch
import triton
import triton.language as tl

from tconv.hardware.device import Device
from tconv.kernels.common.activations import differentiate
from tconv.kernels.common.indexing import inside, zero_sums
from tconv.kernels.common.reduce import column_sums
from tconv.kernels.short import grid
from tconv.kernels.short.grid import BandGrid, Bands, Team, Track
from tconv.kernels.short.walk import (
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
from tconv.kernels.stencil.registers import repeated
from tconv.launch.family import Config, Family, Scope
from tconv.launch.launch import Launch
from tconv.launch.tensors import TensorSpec
from tconv.short.work import BACKWARD, ShortPass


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
def _store_sums(row: tl.tensor, sums: tl.tuple, first: tl.tensor, bands: Bands, team: Team) -> None:
    """Adds up the program's walkers."""
    WALKERS: tl.constexpr = team.threads // team.across
    channel = first + tl.arange(0, team.across * team.vector)
    for k in tl.static_range(len(sums)):
        if team.channels_first:
            total = tl.sum(tl.reshape(sums[k], (WALKERS, team.across * team.vector)), 0)
        else:
            total = tl.sum(tl.reshape(sums[k], (team.across, WALKERS)), 1)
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
    team: Team,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SUMS: tl.constexpr,
    FIRST: tl.constexpr,
    SHIFT: tl.constexpr,
    TAIL: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    split, first, channel, walker = place(bands, team, WIDE)
    sample, sequence, origin, length, begin = locate(walker, bands)
    is_channel = channel < bands.channels
    is_real = is_channel & inside(sequence, bands.sequences)
    size, outputs = tl.where(is_channel, length, 0), tl.where(is_real, length + more_outputs, 0)
    memory = tl.where(is_real, TAPS - 1, size * 0)
    x_row, dy_row = row_of(x, sample, channel, origin), row_of(dy, sample, channel, origin)
    dx_row = row_of(dx, sample, channel, origin)

    position = begin + FIRST
    least, end = tl.maximum(position, 0), position + bands.band.value
    zeros = zero_sums((team.threads, team.vector), x.tensor)
    taps, offset = load_terms(weight, bias, channel, is_channel, TAPS, zeros)
    past = load_tokens(x_row, x, position - (TAPS - 1), size, TAPS - 1, zeros)
    past = with_initial(past, initial, sequence, channel, position, is_real, zeros)
    past_ids = load_past_ids(seq_idx, sample, position, size, TAPS - 1)
    unfinished, sums = repeated(zeros, TAIL), repeated(zeros, SUMS)
    for _ in range(bands.trips):
        window = past + load_tokens(x_row, x, position, size, team.tokens, zeros)
        ids = past_ids + load_ids(seq_idx, sample, position, size, team.tokens)
        gradients = load_tokens(dy_row, dy, position - SHIFT, outputs, team.tokens, zeros)
        dxs = unfinished + repeated(zeros, team.tokens)
        for i in tl.static_range(team.tokens):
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

        finished, oldest = part(dxs, 0, team.tokens), position - TAIL
        if dfinal is not None:
            row = row_of(dfinal, sequence, channel, 0)
            finished = added(
                finished, load_tokens(row, dfinal, oldest - size + (TAPS - 1), memory, team.tokens, zeros)
            )
        store_tokens(dx_row, dx, oldest, least, size, finished)
        if dinitial is not None:
            row = row_of(dinitial, sequence, channel, 0)
            store_tokens(row, dinitial, oldest + (TAPS - 1), 0, tl.where(begin == 0, memory, 0), finished)
        past, past_ids = part(window, team.tokens, len(window)), part(ids, team.tokens, len(ids))
        unfinished = part(dxs, team.tokens, len(dxs))
        position += team.tokens
    _store_sums(partials + split * SUMS * bands.channels, sums, first, bands, team)


def _launches(work: ShortPass, config: Config, device: Device) -> list[Launch]:
    own, geometry = BandGrid(work, config, device, has_tail=True), work.geometry
    dw, dbias = work.tensor("dw"), work.get("dbias")
    sums, accumulator = work.taps + bool(dbias), torch.promote_types(work.dtype, torch.float32)
    partials = TensorSpec.scratch("partials", accumulator, own.splits * sums * geometry.groups)
    arguments = dict(
        **own.arguments,
        **{name: own.track(name) for name in ("dy", "dfinal", "dx", "dinitial")},
        partials=partials,
        more_outputs=own.indexer.number(geometry.y_size[0] - geometry.x_size[0]),
        SUMS=sums,
        FIRST=own.first,
        SHIFT=work.shift,
        TAIL=own.tail,
    )
    axes = [(work.taps, dw.strides[-1]), (geometry.groups, dw.strides[0])]
    return [
        Launch(depthwise_backward, own.splits * own.blocks, arguments, config["warps"], trips=own.trips),
        column_sums(own.indexer, partials, dw, dbias, own.splits, axes),
    ]


FAMILY = Family(
    "depthwise_backward", 1, Scope((BACKWARD,)), lambda work: True, grid.space, grid.default, _launches
)
