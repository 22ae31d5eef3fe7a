"""Moves a thread's cells and filter from memory into tuples of [THREADS, VECTOR] tensors."""

import triton
import triton.language as tl

from tconv.kernels.depthwise.stencil import Block
from tconv.kernels.indexing import View, inside, widen


@triton.jit
def locate_cells(
    tensor: tl.tensor,
    view: View,
    block: Block,
    sample: tl.tensor,
    channels: tl.tensor,
    tile: tl.tuple,
    live: tl.tensor,
) -> tl.tuple:
    """The pointers and the masks of a block's cells, in row-major order."""
    corner = sample * view.outer
    for a in tl.static_range(len(tile)):
        corner += tile[a] * block.step[a] * view.spatial[a]
    pointers: tl.tuple = (tensor + (corner + channels * view.channel),)
    masks: tl.tuple = (live,)
    # The last axis goes last: its stride is a constant, so its offsets fold into the accesses.
    for a in tl.static_range(len(tile)):
        pointers, masks = _spread(
            pointers, masks, tile[a] * block.step[a], block.offsets[a], view.size[a], view.spatial[a]
        )
    return pointers, masks


@triton.jit
def _spread(
    pointers: tl.tuple,
    masks: tl.tuple,
    start: tl.tensor,
    offsets: tl.tuple,
    size: tl.tensor,
    stride: tl.tensor,
) -> tl.tuple:
    """Each cell, repeated at each offset along one more axis."""
    is_inside: tl.tuple = ()
    for i in tl.static_range(len(offsets)):
        is_inside += (inside(start + offsets[i], size),)
    spread_pointers: tl.tuple = ()
    spread_masks: tl.tuple = ()
    for cell in tl.static_range(len(pointers)):
        for i in tl.static_range(len(offsets)):
            spread_pointers += (pointers[cell] + offsets[i] * stride,)
            spread_masks += (masks[cell] & is_inside[i],)
    return spread_pointers, spread_masks


@triton.jit
def load_cells(pointers: tl.tuple, masks: tl.tuple) -> tl.tuple:
    """Widened values, with zeros for the padding."""
    cells: tl.tuple = ()
    for cell in tl.static_range(len(pointers)):
        cells += (widen(tl.load(pointers[cell], masks[cell], 0.0)),)
    return cells


@triton.jit
def load_per_channel(first: tl.tensor, stride: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """One value for each of a thread's channels, from [THREADS, 1] pointers to the first.

    Loading them as one strided tensor would spread a row over several threads.
    """
    columns: tl.tuple = ()
    for lane in tl.static_range(VECTOR):
        columns += (widen(tl.load(first + lane * stride)),)
    return _join_columns(columns, 0, 1, VECTOR)


@triton.jit
def load_filter(
    weight: tl.tensor,
    view: View,
    tap_offsets: tl.tuple,
    channel: tl.tensor,
    VECTOR: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tuple:
    """The taps of the VECTOR channels from `channel` on."""
    TAPS: tl.constexpr = len(tap_offsets)
    taps: tl.tuple = ()
    if DENSE:
        # A thread's filters are one run in memory: load it in vectors, and transpose by renaming.
        run = weight + channel * TAPS + tl.arange(0, VECTOR)[None, :]
        columns: tl.tuple = ()
        for part in tl.static_range(TAPS):
            columns += _split_columns(widen(tl.load(run + part * VECTOR)))
        for tap in tl.static_range(TAPS):
            taps += (_join_columns(columns, tap, TAPS, VECTOR),)
    else:
        for tap in tl.static_range(TAPS):
            taps += (load_per_channel(weight + channel * view.outer + tap_offsets[tap], view.outer, VECTOR),)
    return taps


@triton.jit
def _split_columns(values: tl.tensor) -> tl.tuple:
    """[THREADS, WIDTH] as WIDTH tensors of [THREADS, 1]."""
    WIDTH: tl.constexpr = values.shape[1]
    if WIDTH == 1:
        return (values,)
    else:
        even, odd = tl.split(tl.reshape(values, (values.shape[0], WIDTH // 2, 2)))
        evens = _split_columns(even)
        odds = _split_columns(odd)
        columns: tl.tuple = ()
        for i in tl.static_range(WIDTH // 2):
            columns += (evens[i], odds[i])
        return columns


@triton.jit
def _join_columns(
    columns: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """`columns[FIRST::STEP]`, WIDTH of them, as one [THREADS, WIDTH] tensor."""
    if WIDTH == 1:
        return columns[FIRST]
    else:
        even = _join_columns(columns, FIRST, 2 * STEP, WIDTH // 2)
        odd = _join_columns(columns, FIRST + STEP, 2 * STEP, WIDTH // 2)
        return tl.reshape(tl.join(even, odd), (even.shape[0], WIDTH))
