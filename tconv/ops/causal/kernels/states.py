"""The kernels round a causal filter's state: one step of decoding, and the last tokens of each sequence.

A thread owns one channel of one sequence. These tensors are small, so every size and stride is a run-time
number of 64 bits, and one binary serves every batch and layout.

Several samples may name one row of the state. The last of them then decodes them all and writes the row
last, so each sample reads the row as it was, and no two threads meet in a cell.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, Scope, combinations
from tconv.launch.launch import Dynamic, Launch
from tconv.launch.sizes import ceil_div
from tconv.ops.causal.kernels.walk import part
from tconv.ops.causal.problem import STATES, UPDATE, CausalProblem
from tconv.ops.conv.kernels.common.activations import activate
from tconv.ops.conv.kernels.common.indexing import inside, zero_sums

_WARPS = 4


class Strided(NamedTuple):
    """A tensor, with the strides of its axes in order."""

    tensor: Any
    first: Any
    second: Any
    third: Any


@triton.jit
def _own(channels: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The program's sequence, and its channels."""
    program, blocks = tl.program_id(0), (channels.to(tl.int32) + (BLOCK - 1)) // BLOCK
    return (program // blocks).to(tl.int64), (program % blocks * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)


@triton.jit
def _row(strided: Strided, sequence: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return strided.tensor + (sequence * strided.first + channel * strided.second)


@triton.jit
def _index(strided: Strided, at: tl.tensor) -> tl.tensor:
    return tl.load(strided.tensor + at * strided.first).to(tl.int64)


@triton.jit
def _wrapped(cell: tl.tensor, size: tl.tensor) -> tl.tensor:
    """For a cell that is at most one turn past the end of a ring."""
    return tl.where(cell >= size, cell - size, cell)


@triton.jit
def _sharers(
    state_indices: Strided, slot: tl.tensor, sample: tl.tensor, batch: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """The first and the last of the samples that name this sample's row."""
    ours = sample.to(tl.int32)
    first, last = tl.zeros((BLOCK,), tl.int32) + ours, tl.zeros((BLOCK,), tl.int32) + ours
    for start in range(0, batch.to(tl.int32), BLOCK):
        other = start + tl.arange(0, BLOCK)
        named = tl.load(state_indices.tensor + other * state_indices.first, other < batch, -1)
        sharer = tl.where((other < batch) & (named == slot), other, ours)
        first, last = tl.minimum(first, sharer), tl.maximum(last, sharer)
    return tl.min(first, 0).to(tl.int64), tl.max(last, 0).to(tl.int64)


@triton.jit
def causal_update(
    x: Strided,
    state: Strided,
    weight: Strided,
    bias: Strided,
    cache_seqlens: Strided,
    state_indices: Strided,
    y: Strided,
    batch: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    pool: tl.tensor,
    size: tl.tensor,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, channel = _own(channels, BLOCK)
    is_channel, slot, first, stop = channel < channels, sequence, sequence, sequence + 1
    if state_indices is not None:
        slot = _index(state_indices, sequence)
        earliest, last = _sharers(state_indices, slot, sequence, batch, BLOCK)
        # Padding has no row to share, and a sample that is not its row's last has nothing to do.
        first = tl.where(inside(slot, pool), tl.where(last == sequence, earliest, stop), sequence)
    state_row = _row(state, slot, channel)

    zeros = zero_sums((BLOCK,), x.tensor)
    offset = zeros
    if bias is not None:
        offset = tl.load(bias.tensor + channel * bias.first, is_channel, 0.0).to(zeros.dtype)
    taps: tl.tuple = ()
    for k in tl.static_range(TAPS):
        taps += (tl.load(_row(weight, channel, k), is_channel, 0.0).to(zeros.dtype),)

    for sample in range(first, stop):
        is_served, oldest = is_channel, size * 0
        if state_indices is not None:
            is_served = is_channel & (_index(state_indices, sample) == slot)
        if cache_seqlens is not None:
            oldest = _index(cache_seqlens, sample) % tl.maximum(size, 1)
            oldest = tl.where(oldest < 0, oldest + size, oldest)
        is_real = is_served & inside(slot, pool)
        writes = is_real & (sample == sequence)
        x_row, y_row = _row(x, sample, channel), _row(y, sample, channel)
        past: tl.tuple = ()
        for k in tl.static_range(TAPS - 1):
            cell = _wrapped(oldest + size - (TAPS - 1 - k), size)
            past += (tl.load(state_row + cell * state.third, is_real, 0.0).to(zeros.dtype),)

        if cache_seqlens is None:
            for kept in range(size - length):
                moved = tl.load(state_row + (kept + length) * state.third, writes, 0.0)
                tl.store(state_row + kept * state.third, moved, writes)
            oldest = size - length  # Where the first token goes. Those before the state's start are dropped.
        for token in range(length):
            value = tl.load(x_row + token * x.third, is_real, 0.0).to(zeros.dtype)
            held = value.to(state.tensor.dtype.element_ty)
            tl.store(state_row + oldest * state.third, held, writes & inside(oldest, size))
            oldest = _wrapped(oldest + 1, size)
            window, total = past + (value,), offset
            for k in tl.static_range(TAPS):
                total = tl.fma(window[k], taps[k], total)
            if ACTIVATION is not None:
                total = activate(total, zeros, ACTIVATION)
            output = tl.where(is_real, total, 0.0).to(y.tensor.dtype.element_ty)
            tl.store(y_row + token * y.third, output, is_served)
            past = part(window, 1, TAPS)


@triton.jit
def last_tokens(
    x: Strided,
    cu_seqlens: Strided,
    initial: Strided,
    final: Strided,
    channels: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sequence, channel = _own(channels, BLOCK)
    is_channel, sample, start, end = channel < channels, sequence, length * 0, length
    if cu_seqlens is not None:
        start = tl.minimum(tl.maximum(_index(cu_seqlens, sequence), 0), length)
        sample, end = sequence * 0, tl.minimum(tl.maximum(_index(cu_seqlens, sequence + 1), start), length)
    zeros = zero_sums((BLOCK,), x.tensor)
    for cell in range(size):
        token = end - size + cell
        value = tl.load(_row(x, sample, channel) + token * x.third, is_channel & (token >= start), 0.0).to(
            zeros.dtype
        )
        if initial is not None:
            pointers = _row(initial, sequence, channel) + (size + token - start) * initial.third
            value += tl.load(pointers, is_channel & (token < start), 0.0).to(zeros.dtype)
        tl.store(
            _row(final, sequence, channel) + cell * final.third,
            value.to(final.tensor.dtype.element_ty),
            is_channel,
        )


def _launch(
    kernel: Any, problem: CausalProblem, sequences: int, warps: int, info: DeviceInfo, **arguments: object
) -> Launch:
    """The parameters that are left take the tensors of their names."""
    (_, channels, length), block = problem.tensors[0].shape, warps * info.warp_size
    arguments |= dict(channels=_long(channels), length=_long(length), BLOCK=block)
    for name in kernel.arg_names:
        if name not in arguments:
            spec = problem.get(name)
            arguments[name] = spec and Strided(spec, *map(_long, (*spec.strides, 0, 0)[:3]))
    return Launch(kernel, sequences * ceil_div(channels, block), arguments, warps)


def _long(value: int) -> Dynamic:
    return Dynamic(value, "i64")


def last_tokens_launch(problem: CausalProblem, info: DeviceInfo, warps: int = _WARPS) -> Launch:
    sequences, _, size = problem.tensor("final").shape
    return _launch(last_tokens, problem, sequences, warps, info, size=_long(size))


def _launches(problem: CausalProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    warps = config["warps"]
    if problem.kind == STATES:
        return [last_tokens_launch(problem, info, warps)]
    (pool, _, size), batch = problem.tensor("state").shape, problem.tensors[0].shape[0]
    sizes = dict(batch=_long(batch), pool=_long(pool), size=_long(size))
    return [
        _launch(
            causal_update,
            problem,
            batch,
            warps,
            info,
            **sizes,
            TAPS=problem.taps,
            ACTIVATION=problem.activation,
        )
    ]


def _family(name: str, kind: str) -> Family[CausalProblem]:
    space = list(combinations(warps=(1, 2, _WARPS, 8)))
    return Family(
        name, 1, Scope((kind,)), lambda _: True, lambda *_: space, lambda *_: {"warps": _WARPS}, _launches
    )


UPDATE_FAMILY, STATES_FAMILY = _family("causal_update", UPDATE), _family("last_tokens", STATES)
