"""The one epilogue: what every fprop and dgrad kernel does to its sums on their way to memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.launch.tensors import if_present
from tconv.ops.conv.kernels.common.activations import activate, function_of, load_slope
from tconv.ops.conv.kernels.common.indexing import widen
from tconv.ops.conv.problem import ConvProblem


class Epilogue(NamedTuple):
    bias: Any
    activation: Any
    slope: Any
    slope_step: Any
    saved: Any
    """Where the pre-activation goes, laid out like the result, if the activation's gradient needs it.

    A call that needs no gradient passes the result here, and nothing is saved. So training and
    inference run one binary, the one that the race has checked.
    """
    origin: Any
    """The result once more, from which `saved` lies at a fixed distance."""


def epilogue_of(problem: ConvProblem) -> Epilogue:
    saved = if_present(problem.preact_tensor)
    origin = saved and problem.tensor(problem.roles[2])
    return Epilogue(if_present(problem.bias_tensor), *function_of(problem), saved, origin)


@triton.jit
def load_terms(epilogue: Epilogue, channel: tl.tensor, is_channel: tl.tensor) -> tl.tuple:
    """The bias and the slope of some result channels. One that is absent is zero, and never used."""
    if epilogue.bias is None:
        bias = (channel * 0).to(tl.float32)
    else:
        bias = widen(tl.load(epilogue.bias + channel, is_channel, 0.0))
    return bias, load_slope(epilogue, channel, is_channel)


@triton.jit
def store_result(
    pointers: tl.tensor, sums: tl.tensor, mask: tl.tensor, epilogue: Epilogue, terms: tl.tuple
) -> None:
    """Adds the bias, activates, rounds once and stores. `terms` broadcast to `sums`."""
    if epilogue.bias is not None:
        sums += terms[0]
    if epilogue.saved is not None:
        BYTES: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth // 8
        # Counted in 16 bytes and multiplied back, so that the compiler sees the alignment.
        distance = ((epilogue.saved.to(tl.int64) - epilogue.origin.to(tl.int64)) >> 4) * (16 // BYTES)
        if distance != 0:
            tl.store(pointers + distance, sums.to(pointers.dtype.element_ty), mask)
    if epilogue.activation is not None:
        sums = activate(sums, terms[1], epilogue.activation)
    tl.store(pointers, sums.to(pointers.dtype.element_ty), mask)


@triton.jit
def has_nan(sums: tl.tensor) -> tl.tensor:
    """The guard of a kernel that multiplies by zeros of its own, through which a non-finite value leaks.

    A leak always shows as a NaN. Infinities of both signs raise a harmless false alarm.
    """
    total = tl.sum(tl.sum(sums, 1), 0)
    return total != total
