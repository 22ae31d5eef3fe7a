"""What the fused kernels compute, in torch's operators. Values stay widened unless a function says not."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tconv.ops.conv import activation as activations
from tconv.ops.conv import reference
from tconv.ops.conv.layout import with_layout
from tconv.ops.conv.problem import ConvSpec

_AXES = (0, 2, 3)

PlainBackward = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]
"""A plain layer's backward pass: `(x, w, dy) -> (dx, dw)`."""


class NormTerms(NamedTuple):
    """A batch norm, with the statistics that it applies."""

    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor
    eps: float

    @property
    def inverse_deviation(self) -> Tensor:
        return (wide(self.variance) + self.eps).rsqrt()

    @property
    def scale(self) -> Tensor:
        return self.weight * self.inverse_deviation

    def apply(self, x: Tensor) -> Tensor:
        return (wide(x) - _each(self.mean)) * _each(self.scale) + _each(self.bias)

    def gradients(self, sums: Tensor) -> tuple[Tensor, ...]:
        """Those of its four vectors, from the sums that `backward` gives."""
        moment, total = sums
        inverse, scale = self.inverse_deviation, self.scale
        return -scale * total, -0.5 * scale * inverse * inverse * moment, inverse * moment, total


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance."""
    variance, mean = torch.var_mean(wide(x), _AXES, correction=0)
    return mean, variance


def through_moments(x: Tensor, mean: Tensor, of_mean: Tensor, of_variance: Tensor) -> Tensor:
    """The gradient of x, from those of its `moments`."""
    return (_each(of_mean) + (wide(x) - _each(mean)) * _each(2 * of_variance)) / (x.numel() // len(mean))


def forward(
    spec: ConvSpec,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    first: NormTerms | None,
    between: str | None,
    second: NormTerms | None,
) -> Tensor:
    """In x's dtype, and in the spec's layout."""
    source = activations.activate(first.apply(x), activations.parse(between)) if first else wide(x)
    sums = reference.bind(spec, "fprop")(source, wide(w), None if bias is None else wide(bias))
    y = activations.activate(second.apply(sums) if second else sums, spec.activation)
    return with_layout(y.to(x.dtype), "y" in spec.channels_last)


def backward(
    x: Tensor, w: Tensor, dy: Tensor, first: NormTerms, between: str | None, of_layer: PlainBackward
) -> tuple[Tensor, Tensor, Tensor]:
    """dx and dw in x's dtype. With them, as two rows, the sums of the norm's result's gradient: times x's
    distance from the mean, and alone. Nothing is divided by the scale, which may be 0.
    """
    normed, activation = first.apply(x), activations.parse(between)
    gradient, dw = of_layer(activations.activate(normed, activation).to(x.dtype), w, dy)
    gradient = wide(gradient)
    if activation:
        gradient, _ = activations.differentiate(activation, gradient, normed, None, False)
    sums = torch.stack([(gradient * (wide(x) - _each(first.mean))).sum(_AXES), gradient.sum(_AXES)])
    return (gradient * _each(first.scale)).to(x.dtype), dw, sums


def torchs_gradients(spec: ConvSpec) -> PlainBackward:
    dgrad, wgrad = reference.bind(spec, "dgrad"), reference.bind(spec, "wgrad")
    return lambda x, w, dy: (dgrad(dy, w, None), wgrad(x, dy, None))


def _each(vector: Tensor) -> Tensor:
    return vector[:, None, None]
