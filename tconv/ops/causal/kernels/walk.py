"""The kernels' half of a walk: where a thread's band lies, and how it moves and filters tokens.

A token is a [THREADS, VECTOR] tensor, and a window is a tuple of them, the oldest first.

With `seq_idx`, each tap is selected by its token's id. Multiplying it by zero would let a NaN through.
"""

import triton
import triton.language as tl

from tconv.ops.causal.kernels.grid import Bands, ThreadLayout, Track
from tconv.ops.conv.kernels.common.indexing import divide, inside, program_index
from tconv.ops.conv.kernels.stencil.registers import along_run, join_columns, split_columns


@triton.jit
def place(bands: Bands, thread_layout: ThreadLayout, WIDE: tl.constexpr) -> tl.tuple:
    """The program's split and its first channel, and each thread's first channel and walker."""
    WALKERS: tl.constexpr = thread_layout.threads // thread_layout.across
    program = program_index(WIDE)
    split = divide(program, bands.blocks)
    first = (program - split * bands.blocks.value) * (thread_layout.across * thread_layout.vector)
    thread = tl.arange(0, thread_layout.threads)[:, None]
    if thread_layout.channels_first:
        return (
            split,
            first,
            first + thread % thread_layout.across * thread_layout.vector,
            split * WALKERS + thread // thread_layout.across,
        )
    else:
        return (
            split,
            first,
            first + thread // WALKERS * thread_layout.vector,
            split * WALKERS + thread % WALKERS,
        )


@triton.jit
def _bound(bands: Bands, index: tl.tensor) -> tl.tensor:
    """`cu_seqlens`, which must not decrease, within the tokens, with 0 before it and the length after it."""
    is_given = inside(index - 1, bands.sequences + 1)
    bound = tl.load(bands.bounds + (index - 1) * bands.bounds_stride, is_given, 0)
    bound = tl.minimum(tl.maximum(bound, 0), bands.length).to(index.dtype)
    return tl.where(index > bands.sequences + 1, bands.length, bound)


@triton.jit
def locate(walker: tl.tensor, bands: Bands) -> tl.tuple:
    """A walker's sample, its sequence, that sequence's first token and length, and where its band begins.

    Tokens outside all packed sequences make up the sequences -1 and N, and idle walkers have no tokens.
    """
    if bands.bounds is None:
        sample = divide(walker, bands.each)
        length = tl.where(sample < bands.sequences, bands.length, 0)
        return sample, sample, sample * 0, length, (walker - sample * bands.each.value) * bands.band.value
    else:
        # Piece n has the walkers from `bound // band + n` on, which is enough for it, and one at least.
        low = walker * 0
        high = low + bands.sequences + 2
        for _ in range(bands.halvings):
            middle = (low + high) // 2
            is_reached = divide(_bound(bands, middle), bands.band) + middle <= walker
            low = tl.where(is_reached, middle, low)
            high = tl.where(is_reached, high, middle)
        origin = _bound(bands, low)
        length = tl.maximum(_bound(bands, low + 1) - origin, 0)
        begin = (walker - divide(origin, bands.band) - low) * bands.band.value
        return low * 0, low - 1, origin, length, begin


@triton.jit
def row_of(side: Track, outer: tl.tensor, channel: tl.tensor, token: tl.tensor) -> tl.tensor:
    return side.tensor + (outer * side.outer + channel * side.channel + token * side.token)


@triton.jit
def load_tokens(
    row: tl.tensor, side: Track, first: tl.tensor, size: tl.tensor, COUNT: tl.constexpr, zeros: tl.tensor
) -> tl.tuple:
    """COUNT tokens from `first` on, in the shape and type of `zeros`. Those outside [0, size) are 0."""
    VECTOR: tl.constexpr = zeros.shape[1]
    RUN: tl.constexpr = side.run if COUNT % side.run == 0 else 1
    start = row + first * side.token
    tokens: tl.tuple = ()
    for i in tl.static_range(0, COUNT, RUN):
        mask = inside(first + i, size)
        if side.is_wide:
            tokens += (tl.load(along_run(start + i * side.token, VECTOR), mask, 0.0).to(zeros.dtype),)
        else:
            runs: tl.tuple = ()
            for lane in tl.static_range(VECTOR):
                run = tl.load(along_run(start + i * side.token + lane * side.channel, RUN), mask, 0.0)
                runs += split_columns(run.to(zeros.dtype))
            for j in tl.static_range(RUN):
                columns: tl.tuple = ()
                for lane in tl.static_range(VECTOR):
                    columns += (runs[lane * RUN + j],)
                tokens += (join_columns(columns),)
    return tokens


@triton.jit
def store_tokens(
    row: tl.tensor, side: Track, first: tl.tensor, least: tl.tensor, size: tl.tensor, tokens: tl.tuple
) -> None:
    """Stores those within [least, size). `least` is not negative."""
    VECTOR: tl.constexpr = tokens[0].shape[1]
    start = row + first * side.token
    for i in tl.static_range(0, len(tokens), side.run):
        mask = (first + i >= least) & (first + i < size)
        if side.is_wide:
            tl.store(along_run(start + i * side.token, VECTOR), tokens[i].to(row.dtype.element_ty), mask)
        else:
            for lane in tl.static_range(VECTOR):
                run: tl.tuple = ()
                for j in tl.static_range(side.run):
                    run += (split_columns(tokens[i + j])[lane],)
                pointers = along_run(start + i * side.token + lane * side.channel, side.run)
                tl.store(pointers, join_columns(run).to(row.dtype.element_ty), mask)


@triton.jit
def load_ids(
    seq_idx: Track, sample: tl.tensor, first: tl.tensor, size: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """Empty without `seq_idx`."""
    ids: tl.tuple = ()
    if seq_idx is not None:
        start = row_of(seq_idx, sample, 0, first)
        for i in tl.static_range(COUNT):
            ids += (tl.load(start + i * seq_idx.token, inside(first + i, size), -1),)
    return ids


@triton.jit
def load_past_ids(
    seq_idx: Track, sample: tl.tensor, begin: tl.tensor, size: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """Those of the window before `begin`. The cells of an initial state take the id of the first token."""
    ids: tl.tuple = ()
    if seq_idx is not None:
        for i in tl.static_range(COUNT):
            ids += load_ids(seq_idx, sample, tl.maximum(begin - (COUNT - i), 0), size, 1)
    return ids


@triton.jit
def load_terms(
    weight: Track,
    bias: Track,
    channel: tl.tensor,
    is_channel: tl.tensor,
    TAPS: tl.constexpr,
    zeros: tl.tensor,
) -> tl.tuple:
    """The taps, and the bias or zeros."""
    start = channel * 0
    taps = load_tokens(
        row_of(weight, 0, channel, 0), weight, start, tl.where(is_channel, TAPS, start), TAPS, zeros
    )
    if bias is None:
        return taps, zeros
    else:
        return taps, load_tokens(
            row_of(bias, 0, channel, 0), bias, start, is_channel.to(start.dtype), 1, zeros
        )[0]


@triton.jit
def with_initial(
    window: tl.tuple,
    initial: Track,
    sequence: tl.tensor,
    channel: tl.tensor,
    begin: tl.tensor,
    is_real: tl.tensor,
    zeros: tl.tensor,
) -> tl.tuple:
    """The window before `begin`, with the initial state in the cells before the sequence."""
    if initial is None:
        return window
    else:
        size = tl.where(is_real, len(window), begin * 0)
        held = load_tokens(row_of(initial, sequence, channel, 0), initial, begin, size, len(window), zeros)
        return added(window, held)


@triton.jit
def added(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for i in tl.static_range(len(left)):
        sums += (left[i] + right[i],)
    return sums


@triton.jit
def part(tokens: tl.tuple, START: tl.constexpr, STOP: tl.constexpr) -> tl.tuple:
    some: tl.tuple = ()
    for i in tl.static_range(START, STOP):
        some += (tokens[i],)
    return some


@triton.jit
def add_tap(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, ids: tl.tuple, AT: tl.constexpr, NOW: tl.constexpr
) -> tl.tensor:
    """Adds a product, unless the tap's token is of another sequence. A zero factor would let a NaN by."""
    if len(ids) == 0 or AT == NOW:
        return tl.fma(left, right, total)
    else:
        return tl.where(ids[AT] == ids[NOW], tl.fma(left, right, total), total)


@triton.jit
def filtered(
    window: tl.tuple, ids: tl.tuple, taps: tl.tuple, bias: tl.tensor, START: tl.constexpr
) -> tl.tensor:
    """The sum of the output whose oldest token is at START."""
    total = bias
    for k in tl.static_range(len(taps)):
        total = add_tap(total, window[START + k], taps[k], ids, START + k, START + len(taps) - 1)
    return total
