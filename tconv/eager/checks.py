"""The checks of a call's tensors, and the casts that autocast asks for."""

from typing import TypeVar

import torch
from torch import Tensor

from tconv import torch_api, tracing
from tconv.eager.requests import Forward, Gradient, Request, Slope, Transposed
from tconv.errors import ArgumentError
from tconv.ops.conv import activation as activations
from tconv.ops.conv.problem import ROLES, ConvSpec, shape_of

_Operand = TypeVar("_Operand", bound=Slope)


def require_tensors(**named: object) -> None:
    for name, value in named.items():
        if not isinstance(value, Tensor) and not (name == "bias" and value is None):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def is_batched(rank: int, input: Tensor, weight: Tensor) -> bool:
    """Refuses a layer's operands of another rank."""
    if weight.dim() != rank + 2 or input.dim() not in (rank + 1, rank + 2):
        raise ArgumentError(
            f"a {rank}D convolution needs an input of {rank + 2} axes ({rank + 1} without a batch) and a "
            f"weight of {rank + 2}, not input {list(input.shape)} and weight {list(weight.shape)}"
        )
    return input.dim() == rank + 2


def can_fuse(slope: Tensor, request: Forward | Transposed, input: Tensor, weight: Tensor) -> bool:
    with tracing.jit_paused():
        return is_per_channel(slope, request.rank, input.dim(), request.output_channels(weight))


def is_per_channel(slope: Tensor, rank: int, axes: int, channels: int) -> bool:
    """Whether a slope has one value, or one for each channel: as a list, or along the channels' axis."""
    if slope.dim() > axes or slope.numel() not in (1, channels):
        return False
    return (
        slope.numel() == 1 or slope.dim() == 1 or (slope.dim() > rank and slope.shape[-rank - 1] == channels)
    )


def described(request: Request, first: Tensor, second: Tensor, slope: Slope) -> ConvSpec:
    """The spec, with only its shapes and arguments checked."""
    kind, geometry = request.described(tuple(first.shape), tuple(second.shape))
    activation = activations.parse(request.activation, slope)
    strides, is_gradient = (first.stride(), second.stride()), isinstance(request, Gradient)
    return ConvSpec.of(kind, geometry, *strides, request.keep_layout, activation, is_gradient)


def checked(request: Request, first: Tensor, second: Tensor, bias: Tensor | None, slope: Slope) -> ConvSpec:
    """The same, with the bias, the dtypes and the devices checked too."""
    spec = described(request, first, second, slope)
    extras = {
        name: tensor for name, tensor in (("bias", bias), ("slope", slope)) if isinstance(tensor, Tensor)
    }
    tensors = [first, second, *extras.values()]
    for quality in ("dtype", "device"):
        found = [getattr(tensor, quality) for tensor in tensors]
        if any(value != found[0] for value in found):
            *others, last = ["input", "weight", *extras]
            names = f"{', '.join(others)} and {last}" if extras else "the two operands"
            raise ArgumentError(f"{names} must have one {quality}, not {', '.join(map(str, found))}")
    channels = shape_of(spec.geometry, ROLES[spec.kind][2])[1]
    if bias is not None and tuple(bias.shape) != (channels,):
        raise ArgumentError(
            f"bias {list(bias.shape)} must have one value for each of {channels} output channels"
        )
    return spec


def autocast_dtype(tensor: object) -> torch.dtype | None:
    """What autocast casts to on this tensor's device, if it is on."""
    if not isinstance(tensor, Tensor):
        return None
    device = tensor.device.type
    is_on = _has_autocast(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


@torch_api.runs_when_traced
def _has_autocast(device: str) -> bool:
    """torch 2.11 cannot trace this question."""
    return torch.amp.is_autocast_available(device)


def autocast(operand: _Operand, dtype: torch.dtype | None) -> _Operand:
    """A tensor as torch's autocast would hand it to a convolution. Anything else stays as it is."""
    if operand is None or dtype is None or not isinstance(operand, Tensor):
        return operand
    if (given := operand.dtype) is dtype or given is torch.float64 or not given.is_floating_point:
        return operand
    return operand.to(dtype=dtype)  # type: ignore[return-value]
