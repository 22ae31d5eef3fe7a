"""wgrad as an implicit GEMM: y's channels by (tap, x's channel), over the pixels of y.

A program owns a BLOCK_M by BLOCK_N tile of one group's gradient, and one split of the pixels. The
gradient is small and the sum long, so splitting the sum is what fills the GPU. Each split writes
its own slab, which `reduce_splits` adds in a fixed order; a single split writes the result itself.

Narrow groups may be packed side by side, of which only the diagonal blocks are stored.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.ops.conv.kernels.common.indexing import View, in_runs, inside, program_index, unravel, zero_sums
from tconv.ops.conv.kernels.common.row_sums import SUM_COLUMNS, add_row_sums
from tconv.ops.conv.kernels.gemm.tiles import multiply_add
from tconv.ops.conv.kernels.gemm.unfolding import Unfolding


class WgradShape(NamedTuple):
    blocks: int
    """Of `pack` groups each."""
    pack: int
    x_width: int
    y_width: int
    taps: int
    stride: Any
    dilation: Any
    padding: Any
    checked: Any
    """For each axis, whether any window reaches outside x."""
    x_run: int
    """The pixels that one access takes, or 0 if accesses run along the channels."""
    y_run: int
    unfolding: Unfolding
    y_is_flat: bool
    """Whether y's pixels lie at one stride, through all samples."""
    x_is_odd: bool
    """Whether x's channels are adjacent, but give no vectors from which the compiler could see that."""


@triton.jit
def gemm_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    slabs: tl.tensor,
    x_view: View,
    y_view: View,
    slab_view: View,
    pixels: tl.tensor,
    split_pixels: tl.tensor,
    y_size: tl.tuple,
    shape: WgradShape,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    BIAS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    RANK: tl.constexpr = len(y_size)
    ROWS: tl.constexpr = shape.pack * shape.y_width
    DEPTH: tl.constexpr = shape.pack * shape.x_width
    TAP_RUN: tl.constexpr = shape.unfolding.run
    COLUMNS: tl.constexpr = (shape.unfolding.cells if TAP_RUN > 0 else shape.taps) * DEPTH
    COLUMN_BLOCKS: tl.constexpr = (COLUMNS + BLOCK_N - 1) // BLOCK_N
    ROW_BLOCKS: tl.constexpr = (ROWS + BLOCK_M - 1) // BLOCK_M
    WEIGHTS: tl.constexpr = shape.blocks * ROWS * shape.taps * shape.x_width

    program = program_index(WIDE)
    column = program % COLUMN_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)  # [N]
    row = program // COLUMN_BLOCKS % ROW_BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M)  # [M]
    block = program // COLUMN_BLOCKS // ROW_BLOCKS % shape.blocks
    split = program // COLUMN_BLOCKS // ROW_BLOCKS // shape.blocks
    is_row = row < ROWS
    is_column = column < COLUMNS
    owns_bias = program % COLUMN_BLOCKS == 0
    y_channel = block * ROWS + row

    if TAP_RUN > 0:
        tap, depth = column % shape.unfolding.cells, column // shape.unfolding.cells
    else:
        tap, depth = column // DEPTH, column % DEPTH
    x_columns = (block * DEPTH + depth) * x_view.channel
    # After a second remainder the compiler no longer sees vectors.
    slab_columns = (depth % shape.x_width if shape.pack > 1 else depth) * slab_view.channel
    is_tap = is_column
    shift: tl.tuple = ()
    for a in tl.static_range(RANK - 1, -1, -1):
        if TAP_RUN > 0 and a == RANK - 1:
            along = tap % shape.unfolding.row - shape.unfolding.lead
            tap = tap // shape.unfolding.row
            is_tap &= (along >= 0) & (along < slab_view.size[a])
        else:
            along = tap % slab_view.size[a]
            tap = tap // slab_view.size[a]
        shift = (along * shape.dilation[a] - shape.padding[a],) + shift
        x_columns += shift[0] * x_view.spatial[a]
        slab_columns += along * slab_view.spatial[a]

    lane = tl.arange(0, BLOCK_K).to(program.dtype)  # [K]
    sums = zero_sums((BLOCK_M, BLOCK_N), x)
    # A dot with ones sums y where it lies, in shared memory. Wider operands would be rounded by it.
    BY_DOT: tl.constexpr = x.dtype.element_ty.primitive_bitwidth == 16
    bias_sums = zero_sums((BLOCK_M, SUM_COLUMNS if BY_DOT else 1), x)
    begin = split * split_pixels
    for start in range(begin, begin + tl.minimum(split_pixels, pixels - begin), BLOCK_K):
        is_pixel = start + lane < pixels
        sample, cell = unravel(start + lane, y_size)
        x_rows = sample * x_view.outer
        y_columns = sample * y_view.outer
        x_mask = is_pixel[:, None] & is_column[None, :]
        for a in tl.static_range(RANK):
            if shape.checked[a]:
                x_mask &= inside((cell[a] * shape.stride[a])[:, None] + shift[a][None, :], x_view.size[a])
            x_rows += cell[a] * shape.stride[a] * x_view.spatial[a]
            y_columns += cell[a] * y_view.spatial[a]
        if shape.y_is_flat:
            y_columns = (start + lane) * y_view.spatial[RANK - 1]
        y_mask = is_row[:, None] & is_pixel[None, :]
        y_cells = _cells(y, (y_channel * y_view.channel)[:, None], y_columns[None, :], shape.y_run, 1)
        y_tile = tl.load(y_cells, y_mask, 0.0)  # [M, K]
        if TAP_RUN > 0:
            x_cells = _cells(x, x_columns[None, :], x_rows[:, None], TAP_RUN, 1)
            x_mask = tl.max_constancy(x_mask, (1, TAP_RUN))
        elif shape.x_is_odd:
            x_cells = _cells(x, x_columns[None, :], x_rows[:, None], 1, 1)
        else:
            x_cells = _cells(x, x_columns[None, :], x_rows[:, None], shape.x_run, 0)
        x_tile = tl.load(x_cells, x_mask, 0.0)  # [K, N]
        if BIAS and BY_DOT:
            # First, since the last dot decides how the warps share the tile.
            bias_sums = add_row_sums(y_tile, bias_sums)
        sums = multiply_add(y_tile, x_tile, sums, PRECISION)
        if BIAS and not BY_DOT:
            bias_sums += tl.sum(y_tile, 1, keep_dims=True)

    slab = slabs + split * (WEIGHTS + BIAS * shape.blocks * ROWS)
    if BIAS:
        copy = tl.arange(0, bias_sums.shape[1])[None, :]  # Every column holds the same sums.
        tl.store(
            slab + WEIGHTS + y_channel[:, None] + copy, bias_sums, is_row[:, None] & owns_bias & (copy == 0)
        )
    mask = is_row[:, None] & is_tap[None, :]
    if shape.pack > 1:
        mask &= (row // shape.y_width)[:, None] == (column // shape.x_width % shape.pack)[None, :]
    if TAP_RUN > 0 and shape.unfolding.cells == shape.taps:
        slab_columns = column  # The same, in a form in which the compiler sees vectors.
        mask = is_row[:, None] & is_column[None, :]
    pointers = slab + (y_channel * slab_view.outer)[:, None] + slab_columns[None, :]
    tl.store(pointers, sums.to(slabs.dtype.element_ty), mask)


@triton.jit
def _cells(
    tensor: tl.tensor, fixed: tl.tensor, pixels: tl.tensor, RUN: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    """A tile's pointers, from the offsets that no trip changes and those of its pixels, along AXIS."""
    if RUN > 0:
        return tensor + in_runs(fixed, pixels, RUN, AXIS)
    else:
        return tensor + fixed + pixels
