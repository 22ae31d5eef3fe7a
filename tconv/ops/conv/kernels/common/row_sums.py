"""Sums the rows of a dot's operand, for a bias gradient, without a race.

From sm_90 on a large dot is asynchronous: it still reads its operands from shared memory while the loop
starts the next copy. Triton allots the spare buffer that this needs only to a load that feeds dots and
nothing else. With any other use, such as `tl.sum`, the next copy lands under the running dot.

So a 16-bit operand is summed by one more dot, with ones. A TF32 operand may be summed directly: the dot
reads a rounded copy of it, and not the buffer that was loaded.

So may the operand of a dot that is synchronous, as `narrow_wgrad`'s is, and `gemm_wgrad`'s in full float32
or float64.
"""

import triton
import triton.language as tl

SUM_COLUMNS = tl.constexpr(16)
"""The narrowest result of a dot. Every column holds the same sums."""


@triton.jit
def add_row_sums(tile: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adds the sum of each row of a 16-bit [M, K] tile to that row of [M, SUM_COLUMNS] sums."""
    return tl.dot(tile, tl.full((tile.shape[1], SUM_COLUMNS), 1, tl.float32).to(tile.dtype), sums)


@triton.jit
def first_column(sums: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, sums.shape[1])[None, :] == 0, sums, 0.0), 1)
