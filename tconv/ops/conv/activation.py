"""The activations that a convolution can fuse: their names, and their values and gradients in torch."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tconv import engine, torch_api, tracing
from tconv.errors import ArgumentError

NAMES = ("linear", "relu", "relu6", "elu", "leaky_relu", "prelu", "silu", "gelu", "hardswish", "gelu_tanh")

_DEFAULT_SLOPE = 0.01
_LARGEST: Any = 3e38  # In float32.
_WITHOUT_SLOPE: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "relu6": F.relu6,
    "elu": F.elu,
    "silu": F.silu,
    "gelu": F.gelu,
    "hardswish": F.hardswish,
    "gelu_tanh": lambda preact: F.gelu(preact, approximate="tanh"),
}


class Activation(NamedTuple):
    """Any but "linear", which is None."""

    name: str
    slope: float = 0.0
    """Leaky ReLU's."""
    shared: bool = False
    """Whether PReLU has one slope for all channels."""

    @property
    def needs_preact(self) -> bool:
        """Whether its gradient takes the pre-activation, as torch's does. The output may be changed."""
        return self.name != "relu"


def parse(name: object, slope: object = None) -> Activation | None:
    """Checks a caller's `activation` and `slope`."""
    if isinstance(name, str) and name == "swish":
        name = "silu"
    if name is not None and not (isinstance(name, str) and name in NAMES):
        raise ArgumentError(f"activation {name!r} is unknown; choose from {', '.join(NAMES)}")
    if name == "prelu":
        if not isinstance(slope, Tensor):
            raise ArgumentError(
                f'"prelu" needs a tensor as its slope, not {slope!r}; "leaky_relu" takes a number'
            )
        return Activation(name, 0.0, bool(slope.numel() == 1))
    if name == "leaky_relu":
        slope = _DEFAULT_SLOPE if slope is None else slope
        if isinstance(slope, Tensor):
            raise ArgumentError('"leaky_relu" needs a number as its slope; "prelu" takes a tensor')
        if isinstance(slope, bool) or not isinstance(slope, numbers.Real) or not -_LARGEST < slope < _LARGEST:
            raise ArgumentError(f"slope must be a finite number, not {slope!r}")
        return Activation(name, float(slope))
    if slope is not None:
        raise ArgumentError(f'slope is only for "leaky_relu" and "prelu", not for activation {name!r}')
    return None if name in (None, "linear") else Activation(name)


def activate(preact: Tensor, activation: Activation | None, slope: Tensor | None = None) -> Tensor:
    """torch's own operator. PReLU's `slope` has one value, or one for each channel."""
    if activation is None:
        return preact
    if activation.name == "prelu":
        assert slope is not None
        return torch.prelu(preact, slope)
    if activation.name == "leaky_relu":
        return F.leaky_relu(preact, activation.slope)
    return _WITHOUT_SLOPE[activation.name](preact)


def broadcast_prelu(preact: Tensor, slope: Tensor) -> Tensor:
    """PReLU with a slope of any shape that broadcasts to the pre-activation's."""
    with tracing.jit_paused():
        sizes = zip(reversed(slope.shape), reversed(preact.shape), strict=False)
        is_misfit = slope.dim() > preact.dim() or any(n != 1 and n != size for n, size in sizes)
    if is_misfit:
        raise ArgumentError(
            f"slope {list(slope.shape)} must have one value for each output channel, "
            f"or broadcast to the output {list(preact.shape)}"
        )
    if (slope.dtype, slope.device) != (preact.dtype, preact.device):
        raise ArgumentError(
            f"slope must have the output's dtype and device, {preact.dtype} on {preact.device}, "
            f"not {slope.dtype} on {slope.device}"
        )
    return torch.where(preact > 0, preact, preact * slope)


def differentiate(
    activation: Activation, gradient: Tensor, saved: Tensor, slope: Tensor | None, differentiable: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the pre-activation and of PReLU's slope, by torch's own backward operators.

    `saved` is the pre-activation if the activation needs it, and else its output.
    """
    aten, name = torch.ops.aten, activation.name
    if name == "prelu":
        assert slope is not None
        slopes = slope.view(1, -1, *[1] * (saved.dim() - 2))
        through, terms = torch_api.prelu_backward(gradient, saved, slopes)
        return through, terms.sum_to_size(slopes.shape).view(slope.shape)
    if name == "relu":
        through = aten.threshold_backward(gradient, saved, 0)
    elif name == "relu6":
        through = aten.hardtanh_backward(gradient, saved, 0, 6)
    elif name == "elu":
        through = aten.elu_backward(gradient, 1, 1, 1, False, saved)
    elif name == "leaky_relu":
        through = aten.leaky_relu_backward(gradient, saved, activation.slope, False)
    elif name == "silu" and saved.requires_grad and engine.saves_through_hooks():
        # torch's node has the formula below, but in an order of its own, on which a checkpoint depends.
        with engine.bypassing_hooks():
            output = F.silu(saved := saved.view_as(saved))
        (through,) = torch.autograd.grad(output, saved, gradient, create_graph=True)
    elif name == "silu" and differentiable:  # `silu_backward` has no derivative of its own.
        gate = saved.sigmoid()
        through = gradient * gate * (1 + saved * (1 - gate))
    elif name == "gelu_tanh":
        through = aten.gelu_backward(gradient, saved, approximate="tanh")
    else:
        through = getattr(aten, f"{name}_backward")(gradient, saved)
    return through, None
