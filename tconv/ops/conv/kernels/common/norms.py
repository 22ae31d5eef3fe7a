"""What joins a layer's kernel to the batch norms round it, on tiles of any shape.

    forward:   x -> [norm, activation] -> layer -> y -> [moments]
    backward:  dy -> [+ the moments' gradient] -> layer -> [activation, norm] -> dx, and the norm's two sums

Each function takes a tuple of tiles with a mask for each. A masked cell is 0, and stays 0.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.ops.conv.kernels.common.activations import activate, differentiate


class Norm(NamedTuple):
    mean: Any
    variance: Any
    weight: Any
    bias: Any
    eps: Any
    activation: Any


# Triton 3.6 cannot compare a tuple that holds a string with None, so a kernel asks whether `mean` is None.
NO_NORM = Norm(None, None, None, None, None, None)


class MomentsGradient(NamedTuple):
    """A layer's output, its mean, and the gradients of its mean and its variance."""

    y: Any
    mean: Any
    of_mean: Any
    of_variance: Any
    share: Any
    """One cell's, of its channel."""


@triton.jit
def norm_terms(norm: Norm, channel: tl.tensor, is_channel: tl.tensor) -> tl.tuple:
    """The scale, the shift and the mean, in the shape of `channel`."""
    mean = tl.load(norm.mean + channel, is_channel, 0.0).to(norm.eps.dtype)
    variance = tl.load(norm.variance + channel, is_channel, 1.0).to(norm.eps.dtype)
    scale = tl.load(norm.weight + channel, is_channel, 0.0).to(norm.eps.dtype) * tl.rsqrt(variance + norm.eps)
    return scale, tl.fma(-mean, scale, tl.load(norm.bias + channel, is_channel, 0.0).to(norm.eps.dtype)), mean


@triton.jit
def gradient_terms(gradient: MomentsGradient, channel: tl.tensor, is_channel: tl.tensor) -> tl.tuple:
    """The scale and the shift that turn a cell of y into its gradient through the moments."""
    scale = tl.load(gradient.of_variance + channel, is_channel, 0.0) * (2 * gradient.share)
    level = tl.load(gradient.of_mean + channel, is_channel, 0.0) * gradient.share
    return scale, tl.fma(-tl.load(gradient.mean + channel, is_channel, 0.0), scale, level)


@triton.jit
def normalize(cells: tl.tuple, masks: tl.tuple, terms: tl.tuple) -> tl.tuple:
    """Both passes come through here, and so agree at a kink."""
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
def with_moments_gradient(
    gradients: tl.tuple, outputs: tl.tuple, masks: tl.tuple, terms: tl.tuple
) -> tl.tuple:
    """All of y's gradient, from the part that comes by way of its own cells."""
    through_moments = normalize(outputs, masks, terms)
    totals: tl.tuple = ()
    for i in tl.static_range(len(gradients)):
        totals += (gradients[i] + through_moments[i],)
    return totals


@triton.jit
def through_norm(
    gradients: tl.tuple,
    cells: tl.tuple,
    normed: tl.tuple,
    masks: tl.tuple,
    terms: tl.tuple,
    sums: tl.tuple,
    ACTIVATION: tl.constexpr,
) -> tl.tuple:
    """The gradients of x's `cells` from those of the layer's input, and the norm's two sums with them added.

    Nothing is divided by the norm's scale, which may be 0.
    """
    moment, total = sums
    of_cells: tl.tuple = ()
    for i in tl.static_range(len(cells)):
        gradient = gradients[i]
        if ACTIVATION is not None:
            gradient = differentiate(gradient, normed[i], None, ACTIVATION)
        of_cells += (gradient * terms[0],)
        gradient = tl.where(masks[i], gradient, 0.0)
        moment = tl.fma(gradient, cells[i] - terms[2], moment)
        total += gradient
    return of_cells, (moment, total)
