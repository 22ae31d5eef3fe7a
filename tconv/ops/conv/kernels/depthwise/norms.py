"""The batch norms round a layer: one as a prologue to its loads, and the next one's moments as an epilogue.

Plain sums of squares lose the variance where the mean is hundreds of deviations. So a thread sums its cells'
distances from its first one, and a second kernel joins the threads.

A norm's scale and shift are worked out in the kernel, from its four vectors.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.ops.conv.kernels.common.activations import activate
from tconv.ops.conv.kernels.common.epilogue import Epilogue
from tconv.ops.conv.kernels.common.indexing import widen
from tconv.ops.conv.kernels.stencil.registers import join_columns


class Norm(NamedTuple):
    mean: Any
    variance: Any
    weight: Any
    bias: Any
    eps: Any
    activation: Any


# Triton 3.6 cannot compare a tuple that holds a string with None, so a kernel asks whether `mean` is None.
NO_NORM = Norm(None, None, None, None, None, None)


class Moments(NamedTuple):
    """A row for each walk: its number of cells, and each channel's mean and summed squared distances."""

    counts: Any
    means: Any
    spreads: Any


@triton.jit
def load_norm(norm: Norm, group: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """The scale, the shift and the mean of the VECTOR channels from `group` on."""
    scales: tl.tuple = ()
    shifts: tl.tuple = ()
    means: tl.tuple = ()
    for column in tl.static_range(VECTOR):
        mean = tl.load(norm.mean + group + column).to(norm.eps.dtype)
        variance = tl.load(norm.variance + group + column).to(norm.eps.dtype)
        scale = tl.load(norm.weight + group + column).to(norm.eps.dtype) * tl.rsqrt(variance + norm.eps)
        scales += (scale,)
        shifts += (tl.fma(-mean, scale, tl.load(norm.bias + group + column).to(norm.eps.dtype)),)
        means += (mean,)
    return join_columns(scales), join_columns(shifts), join_columns(means)


@triton.jit
def normalize(cells: tl.tuple, masks: tl.tuple, terms: tl.tuple) -> tl.tuple:
    """Both passes come through here, and so agree at a kink. Padding gets no shift, and stays 0."""
    normed: tl.tuple = ()
    for i in tl.static_range(len(cells)):
        normed += (tl.fma(cells[i], terms[0], tl.where(masks[i], terms[1], 0.0)),)
    return normed


@triton.jit
def activate_cells(cells: tl.tuple, NAME: tl.constexpr) -> tl.tuple:
    activated: tl.tuple = ()
    for i in tl.static_range(len(cells)):
        if NAME is None:
            activated += (cells[i],)
        else:
            activated += (activate(cells[i], None, NAME),)
    return activated


@triton.jit
def scale_cells(cells: tl.tuple, scale: tl.tensor) -> tl.tuple:
    scaled: tl.tuple = ()
    for i in tl.static_range(len(cells)):
        scaled += (cells[i] * scale,)
    return scaled


@triton.jit
def add_moments(
    running: tl.tuple,
    sums: tl.tuple,
    epilogue: Epilogue,
    bias: tl.tensor,
    masks: tl.tuple,
    is_first: tl.tensor,
    like: tl.tensor,
) -> tl.tuple:
    """Adds cells to a pivot's two sums, rounded as `like` stores them: those are what the next norm reads."""
    pivot, total, squares = running
    for i in tl.static_range(len(sums)):
        cell = sums[i]
        if epilogue.bias is not None:
            cell += bias
        cell = widen(cell.to(like.dtype.element_ty))
        if i == 0:
            pivot = tl.where(is_first, cell, pivot)
        distance = tl.where(masks[i], cell - pivot, 0.0)
        total += distance
        squares = tl.fma(distance, distance, squares)
    return pivot, total, squares


@triton.jit
def store_moments(
    moments: Moments,
    running: tl.tuple,
    masks: tl.tuple,
    steps: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """`masks` are those of one step's cells. The first is set in every thread that has any."""
    pivot, total, squares = running
    cells = masks[0].to(total.dtype)
    for i in tl.static_range(1, len(masks)):
        cells += masks[i].to(total.dtype)
    count = tl.maximum(cells * steps, 1.0)
    offset = total / count
    at = row * CHANNELS + group + tl.arange(0, total.shape[1])[None, :]
    tl.store(moments.means + at, pivot + offset, masks[0])
    tl.store(moments.spreads + at, squares - total * offset, masks[0])
    tl.store(moments.counts + row, count, masks[0] & (group == 0))
