"""Torch's convolution layers, computed by tconv. Each has the state_dict of the class that it extends."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor

from tconv import functional, memos
from tconv.conv import activation as activations
from tconv.conv.eligibility import PLAIN_TYPES
from tconv.conv.geometry import PerAxis
from tconv.errors import ArgumentError, UnsupportedError

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _Layer(torch.nn.Module):
    # `convert` changes a layer's class and runs no constructor, so these defaults are all that it has.
    # The names are private because hooks and subclasses keep an `activation` of their own on a layer.
    _activation: str | None = None
    _slope: float | None = None

    kernel_size: tuple[int, ...]
    _by_torch: Callable[..., Tensor]
    """The method of torch's class that tconv replaces. TorchScript compiles it instead."""

    def _fuse(self, activation: str | None, slope: float | None) -> None:
        if activation == "prelu":
            raise ArgumentError(
                'activation="prelu" would add a parameter to the layer; follow it with torch.nn.PReLU, '
                "or pass the slope to one of tconv's functions"
            )
        if isinstance(slope, Tensor):
            raise ArgumentError("a layer's slope must be a number, not a tensor")
        activations.parse(activation, slope)
        if activation not in (None, "linear"):
            self._activation, self._slope = activation, slope

    def _get_name(self) -> str:
        prefix = "tconv." if type(self).__module__.startswith(("tconv.", "torch.")) else ""
        return prefix + super()._get_name()

    def extra_repr(self) -> str:
        extras = {"activation": self._activation, "slope": self._slope}
        given = [f"{name}={value}" for name, value in extras.items() if value is not None]
        return ", ".join([super().extra_repr(), *given])

    def __prepare_scriptable__(self) -> "_Layer":
        if self._activation:
            raise UnsupportedError(
                f"torch.jit.script cannot compile a layer with activation={self._activation!r}; "
                "use torch.export or torch.jit.trace, or make the activation a module of its own"
            )
        return self


class _Conv(_Layer):
    weight: Tensor
    stride: Any
    padding: Any
    dilation: Any
    groups: int
    padding_mode: Any
    _reversed_padding_repeated_twice: list[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        slope: float | None = None,
    ) -> None:
        geometry = (kernel_size, stride, padding, dilation, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self._fuse(activation, slope)
        _use_plain_numbers(self)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.jit.is_scripting():
            return self._by_torch(input, weight, bias)
        else:
            if _is_subclass(weight) and not self._activation:
                return self._by_torch(input, weight, bias)
            padding = self.padding
            if self.padding_mode != "zeros":
                input, padding = (
                    F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode),
                    (0,) * len(self.kernel_size),
                )
            geometry = (self.stride, padding, self.dilation, self.groups)
            return _convolve(
                len(self.kernel_size), input, weight, bias, geometry, self._activation, self._slope
            )


class _ConvTranspose(_Layer):
    weight: Tensor
    bias: Tensor | None
    stride: Any
    padding: Any
    output_padding: Any
    dilation: Any
    groups: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        slope: float | None = None,
    ) -> None:
        geometry = (kernel_size, stride, padding, output_padding, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, dilation, padding_mode, device, dtype)
        self._fuse(activation, slope)
        _use_plain_numbers(self)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._by_torch(input, output_size)
        else:
            if _is_subclass(self.weight) and not self._activation:
                return self._by_torch(input, output_size)
            if self.padding_mode != "zeros":
                raise ArgumentError('the padding_mode of a transposed layer must be "zeros"')
            geometry = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
            return _transpose(
                len(self.kernel_size),
                input,
                self.weight,
                self.bias,
                geometry,
                output_size,
                self._activation,
                self._slope,
            )


def _use_plain_numbers(layer: torch.nn.Module) -> None:
    """Puts Python's integers in place of NumPy's, most of which would break a compiled graph."""
    for name in ("stride", "padding", "dilation", "output_padding", "groups"):
        if memos.key_of(value := getattr(layer, name)) is None:
            setattr(layer, name, memos.plain(value))
    layer._reversed_padding_repeated_twice = list(memos.plain(layer._reversed_padding_repeated_twice))  # type: ignore[assignment]


def _is_subclass(weight: object) -> bool:
    """Such a weight, as for per-sample gradients, may answer to torch's own function and to nothing else."""
    return isinstance(weight, Tensor) and type(weight) not in PLAIN_TYPES


def _renamed(method: Any) -> Any:
    """A copy called `_by_torch`: TorchScript knows a method by its `__name__`, and has no `super()`."""
    copy = types.FunctionType(method.__code__, method.__globals__, "_by_torch", method.__defaults__)
    copy.__annotations__ = method.__annotations__
    return copy


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d`, with the `activation` and `slope` of `tconv.conv1d`, PReLU excepted."""

    _by_torch = _renamed(torch.nn.Conv1d._conv_forward)


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with the extras of `Conv1d`."""

    _by_torch = _renamed(torch.nn.Conv2d._conv_forward)


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d`, with the extras of `Conv1d`."""

    _by_torch = _renamed(torch.nn.Conv3d._conv_forward)


class ConvTranspose1d(_ConvTranspose, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, with the extras of `Conv1d`."""

    _by_torch = _renamed(torch.nn.ConvTranspose1d.forward)


class ConvTranspose2d(_ConvTranspose, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with the extras of `Conv1d`."""

    _by_torch = _renamed(torch.nn.ConvTranspose2d.forward)


class ConvTranspose3d(_ConvTranspose, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, with the extras of `Conv1d`."""

    _by_torch = _renamed(torch.nn.ConvTranspose3d.forward)


_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSES = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)


# torch.fx records a call of a wrapped function as one node, where it could not trace the checks inside.
@torch.fx.wrap
def _convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[Any, Any, Any, int],
    activation: str | None,
    slope: float | None,
) -> Tensor:
    return _CONVOLUTIONS[rank - 1](input, weight, bias, *geometry, activation=activation, slope=slope)


@torch.fx.wrap
def _transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[Any, Any, Any, int, Any],
    output_size: Sequence[int] | None,
    activation: str | None,
    slope: float | None,
) -> Tensor:
    stride, padding, output_padding, groups, dilation = geometry
    if output_size is not None:
        # As in torch, it overrides output_padding, and the batch and channels in it are not read.
        output_padding = 0
        output_size = tuple(output_size[-rank:] if len(output_size) == input.dim() else output_size)
    arguments = (input, weight, bias, stride, padding, output_padding, groups, dilation)
    return _TRANSPOSES[rank - 1](*arguments, output_size=output_size, activation=activation, slope=slope)
