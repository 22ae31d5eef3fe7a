"""The one epilogue: what every fprop and dgrad kernel does to its sums on their way to memory."""

import triton
import triton.language as tl


@triton.jit
def store_result(pointers: tl.tensor, sums: tl.tensor, mask: tl.tensor, bias: tl.tensor) -> None:
    """Adds the bias (widened values that broadcast to `sums`, or None), rounds once and stores."""
    if bias is not None:
        sums += bias
    tl.store(pointers, sums.to(pointers.dtype.element_ty), mask)


@triton.jit
def has_nan(sums: tl.tensor) -> tl.tensor:
    """The guard of a kernel that multiplies by zeros of its own, through which a non-finite value leaks.

    A leak always shows as a NaN. Infinities of both signs raise a harmless false alarm.
    """
    total = tl.sum(tl.sum(sums, 1), 0)
    return total != total
