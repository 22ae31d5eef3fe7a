"""A causal filter's forward pass, over whole or packed sequences, from their initial states.

A thread owns a few channels and walks along a band of tokens. It keeps its filter and the last tokens in
registers, so each token is loaded once. No band crosses the end of a sequence of `cu_seqlens`.
"""

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, Scope
from tconv.launch.launch import Launch
from tconv.ops.causal.kernels import grid, states
from tconv.ops.causal.kernels.grid import BandGrid, Bands, ThreadLayout, Track
from tconv.ops.causal.kernels.walk import (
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
from tconv.ops.causal.problem import CAUSAL, CausalProblem
from tconv.ops.conv.kernels.common.activations import activate
from tconv.ops.conv.kernels.common.indexing import inside, zero_sums


@triton.jit
def causal_forward(
    x: Track,
    weight: Track,
    bias: Track,
    seq_idx: Track,
    initial: Track,
    y: Track,
    bands: Bands,
    thread_layout: ThreadLayout,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    _split, _first, channel, walker = place(bands, thread_layout, WIDE)
    sample, sequence, origin, length, position = locate(walker, bands)
    is_channel = channel < bands.channels
    is_real = is_channel & inside(sequence, bands.sequences)
    size = tl.where(is_channel, length, 0)
    x_row, y_row = row_of(x, sample, channel, origin), row_of(y, sample, channel, origin)

    zeros = zero_sums((thread_layout.threads, thread_layout.vector), x.tensor)
    taps, offset = load_terms(weight, bias, channel, is_channel, TAPS, zeros)
    past = load_tokens(x_row, x, position - (TAPS - 1), size, TAPS - 1, zeros)
    past = with_initial(past, initial, sequence, channel, position, is_real, zeros)
    past_ids = load_past_ids(seq_idx, sample, position, size, TAPS - 1)
    for _ in range(bands.trips):
        window = past + load_tokens(x_row, x, position, size, thread_layout.tokens, zeros)
        ids = past_ids + load_ids(seq_idx, sample, position, size, thread_layout.tokens)
        outputs: tl.tuple = ()
        for i in tl.static_range(thread_layout.tokens):
            value = filtered(window, ids, taps, offset, i)
            if ACTIVATION is not None:
                value = activate(value, zeros, ACTIVATION)
            if seq_idx is not None:
                value = tl.where(ids[i + TAPS - 1] >= 0, value, 0.0)
            if bands.bounds is not None:
                value = tl.where(is_real, value, 0.0)
            outputs += (value,)
        store_tokens(y_row, y, position, 0, size, outputs)
        past, past_ids = (
            part(window, thread_layout.tokens, len(window)),
            part(ids, thread_layout.tokens, len(ids)),
        )
        position += thread_layout.tokens


def _launches(problem: CausalProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    bands = BandGrid(problem, config, info, has_tail=False)
    arguments = dict(**bands.arguments, y=bands.track("y"))
    launch = Launch(
        causal_forward, bands.splits * bands.blocks, arguments, config["warps"], trips=bands.trips
    )
    return [launch, states.last_tokens_launch(problem, info)] if problem.get("final") else [launch]


FAMILY = Family(
    "causal_forward", 1, Scope((CAUSAL,)), lambda problem: True, grid.space, grid.default, _launches
)
