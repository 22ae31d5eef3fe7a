"""What the fused kernels compute, in torch's operators. Values stay widened unless a function says not."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv.ops.conv import activation as activations
from tconv.ops.conv import reference
from tconv.ops.conv.layout import with_layout
from tconv.ops.conv.problem import ConvSpec

_AXES, _PLANE = (0, 2, 3), (2, 3)

PlainBackward = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]
"""A plain layer's backward pass: `(x, w, dy) -> (dx, dw)`."""


class NormTerms(NamedTuple):
    """A batch norm, with the statistics that it applies."""

    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor
    eps: float

    @classmethod
    def of(cls, vectors: Sequence[Any], eps: float) -> "NormTerms | None":
        """From an operator's four arguments, which are None where there is no norm."""
        return None if vectors[0] is None else cls._make([*vectors, eps])

    @property
    def inverse_deviation(self) -> Tensor:
        return (wide(self.variance) + self.eps).rsqrt()

    @property
    def scale(self) -> Tensor:
        return self.weight * self.inverse_deviation

    def apply(self, x: Tensor) -> Tensor:
        return (wide(x) - _each(self.mean)) * _each(self.scale) + _each(self.bias)

    def gradients(self, sums: Tensor) -> tuple[Tensor, ...]:
        """Those of its four vectors, from the sums that `Prologue.backward` gives."""
        moment, total = sums
        inverse, scale = self.inverse_deviation, self.scale
        return -scale * total, -0.5 * scale * inverse * inverse * moment, inverse * moment, total


class Prologue(NamedTuple):
    """What turns x into the layer's own input."""

    norm: NormTerms | None
    activation: str | None
    gate: Tensor | None = None
    """[batch, channels]."""

    def apply(self, x: Tensor) -> Tensor:
        source = (
            activations.activate(self.norm.apply(x), activations.parse(self.activation)) if self.norm else x
        )
        return wide(source) if self.gate is None else wide(source) * _each(self.gate)

    def backward(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        """dx in x's dtype, and the sums of the norm's result's gradient: times x's distance from the mean,
        and alone. Nothing is divided by the scale, which may be 0.
        """
        norm, gate, gradient = self.norm, self.gate, wide(gradient)
        if norm is None:
            return (gradient if gate is None else gradient * _each(gate)).to(x.dtype), None
        if activation := activations.parse(self.activation):
            gradient, _ = activations.differentiate(activation, gradient, norm.apply(x), None, False)
        terms = gradient * (wide(x) - _each(norm.mean)), gradient
        if gate is None:
            return (gradient * _each(norm.scale)).to(x.dtype), torch.stack(
                [term.sum(_AXES) for term in terms]
            )
        # Plane by plane, as the gate's gradient is summed, so that one kernel reads x for both.
        sums = torch.stack([(term.sum(_PLANE) * gate).sum(0) for term in terms])
        return (gradient * _each(norm.scale * gate)).to(x.dtype), sums

    def gate_gradient(self, x: Tensor, gradient: Tensor) -> Tensor:
        return (self._replace(gate=None).apply(x) * gradient).sum(_PLANE).to(x.dtype)


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance."""
    variance, mean = torch.var_mean(wide(x), _AXES, correction=0)
    return mean, variance


def through_moments(x: Tensor, mean: Tensor, of_mean: Tensor, of_variance: Tensor) -> Tensor:
    """The gradient of x, from those of its `moments`."""
    return (_each(of_mean) + (wide(x) - _each(mean)) * _each(2 * of_variance)) / (x.numel() // len(mean))


def with_moments_gradient(dy: Tensor, *statistics: Tensor) -> Tensor:
    """All of y's gradient, in dy's dtype. It takes the arguments of `through_moments` after dy."""
    return (dy + through_moments(*statistics)).to(dy.dtype)


def pooled(y: Tensor) -> Tensor:
    """Each plane's mean."""
    return y.mean(_PLANE)


def forward(
    spec: ConvSpec, source: Tensor, w: Tensor, bias: Tensor | None, second: NormTerms | None
) -> Tensor:
    """From the layer's own input. In w's dtype, and in the spec's layout."""
    sums = reference.bind(spec, "fprop")(source, wide(w), None if bias is None else wide(bias))
    y = activations.activate(second.apply(sums) if second else sums, spec.activation)
    return with_layout(y.to(w.dtype), "y" in spec.channels_last)


def backward(
    x: Tensor, w: Tensor, dy: Tensor, prologue: Prologue, of_layer: PlainBackward
) -> tuple[Tensor, Tensor, Tensor | None]:
    """dx, dw and the norm's sums, as a backward pass gives them."""
    has_prologue = prologue.norm or prologue.gate is not None
    gradient, dw = of_layer(prologue.apply(x).to(x.dtype) if has_prologue else x, w, dy)
    if prologue.norm is None or prologue.gate is not None:
        return gradient, dw, None
    dx, sums = prologue.backward(x, gradient)
    return dx, dw, sums


def torchs_gradients(spec: ConvSpec) -> PlainBackward:
    dgrad, wgrad = reference.bind(spec, "dgrad"), reference.bind(spec, "wgrad")
    return lambda x, w, dy: (dgrad(dy, w, None), wgrad(x, dy, None))


def _each(vector: Tensor) -> Tensor:
    return vector[..., None, None]
