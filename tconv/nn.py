"""Torch's convolution layers, computed by tconv. Each has the state_dict of the class that it extends."""

import types
from collections.abc import Callable, Sequence
from typing import Literal

import numpy
import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor

from tconv import memos, torch_api
from tconv.dispatch import call
from tconv.eager.requests import Forward, Transposed, has_pairs
from tconv.errors import ArgumentError, UnsupportedError
from tconv.launch.sizes import Shape
from tconv.ops.conv import activation as activations
from tconv.ops.conv import geometry as geometries
from tconv.ops.conv.geometry import Padding, PerAxis
from tconv.runtime.eligibility import PLAIN_TYPES

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _Layer(torch.nn.Module):
    # `convert` changes a layer's class and runs no constructor, so these defaults are all that it has.
    # The names are private because hooks and subclasses keep an `activation` of their own on a layer.
    _activation: str | None = None
    _slope: float | None = None
    _keep_layout = False
    _extra: str | None = None
    """An argument that torch's layer has no equal of, as it was written."""

    kernel_size: tuple[int, ...]
    _by_torch: Callable[..., Tensor]
    """The method of torch's class that tconv replaces. TorchScript compiles it instead."""
    _replaces: tuple[type, str, str]
    """torch's class, the name of that method, and the name of the function that it calls."""

    def _extend(
        self, padding: Padding | None, activation: str | None, slope: float | None, keep_layout: bool
    ) -> None:
        """Adds what torch's constructor does not take. `padding` is None if it took that."""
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
        if keep_layout:
            self._keep_layout, self._extra = True, "keep_layout=True"
        if padding is not None:
            ones = (1,) * len(self.kernel_size)
            geometries.pads_for(padding, ones, ones, ones, ones)  # Refuses a bad one.
            self.padding, self._extra = memos.plain(padding), f"padding={padding!r}"

    def _beyond_torch(self) -> str | None:
        return f"activation={self._activation!r}" if self._activation else self._extra

    def _is_caught(self, weight: object) -> bool:
        """Whether torch's own call may compute something else, as it does for fake quantization.

        The weight may be of a subclass, or a tool may have replaced torch's method or function.
        """
        layer, method_name, function_name = self._replaces
        method = getattr(layer, method_name)
        return (
            (type(weight) not in PLAIN_TYPES and isinstance(weight, Tensor))
            or not isinstance(getattr(F, function_name), types.BuiltinFunctionType)
            or getattr(method, "__module__", None) != layer.__module__
            or hasattr(method, "__wrapped__")
        )

    def _get_name(self) -> str:
        prefix = "tconv." if type(self).__module__.startswith(("tconv.", "torch.")) else ""
        return prefix + super()._get_name()

    def extra_repr(self) -> str:
        extras = {
            "activation": self._activation,
            "slope": self._slope,
            "keep_layout": self._keep_layout or None,
        }
        given = [f"{name}={value}" for name, value in extras.items() if value is not None]
        return ", ".join([super().extra_repr(), *given])

    def __prepare_scriptable__(self) -> "_Layer":
        if extra := self._beyond_torch():
            raise UnsupportedError(
                f"torch.jit.script cannot compile a layer with {extra}; "
                "use torch.export or torch.jit.trace, or make that a module of its own"
            )
        return self


class _Conv(_Layer):
    weight: Tensor
    stride: Shape
    padding: Shape | str
    dilation: Shape
    groups: int
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        slope: float | None = None,
        keep_layout: bool = False,
    ) -> None:
        is_torchs = not has_pairs(padding) and (
            not isinstance(padding, str)
            or padding == "valid"
            or (padding == "same" and numpy.max(stride) == 1)
        )
        geometry = (kernel_size, stride, padding if is_torchs else 0, dilation, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self._extend(None if is_torchs else padding, activation, slope, keep_layout)
        _use_plain_numbers(self)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.jit.is_scripting():
            return self._by_torch(input, weight, bias)
        else:
            if not isinstance(self, _Layer):  # A caller has kept the bound method past `revert`.
                return type(self)._conv_forward(self, input, weight, bias)
            if self._is_caught(weight) and not self._beyond_torch():
                return torch_api.conv_forward_of(self._replaces[0])(self, input, weight, bias)
            rank, padding = len(self.kernel_size), self.padding
            if self.padding_mode != "zeros":
                if self._extra:
                    input = _pad(
                        input, (padding, self.kernel_size, self.stride, self.dilation), self.padding_mode
                    )
                else:
                    input = F.pad(input, torch_api.pads_of(self), self.padding_mode)
                padding = (0,) * rank
            geometry = (self.stride, padding, self.dilation, self.groups)
            return _convolve(
                rank, input, weight, bias, geometry, self._activation, self._slope, self._keep_layout
            )


class _ConvTranspose(_Layer):
    weight: Tensor
    bias: Tensor | None
    stride: Shape
    padding: Shape | str
    output_padding: Shape
    dilation: Shape
    groups: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        slope: float | None = None,
        keep_layout: bool = False,
    ) -> None:
        is_torchs = not (has_pairs(padding) or isinstance(padding, str))
        geometry = (kernel_size, stride, padding if is_torchs else 0, output_padding, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, dilation, padding_mode, device, dtype)
        self._extend(None if is_torchs else padding, activation, slope, keep_layout)
        _use_plain_numbers(self)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._by_torch(input, output_size)
        else:
            if not isinstance(self, _Layer):  # A caller has kept the bound method past `revert`.
                return type(self).forward(self, input, output_size)
            weight = self.weight
            if self._is_caught(weight) and not self._beyond_torch():
                if output_size is None:
                    return super().forward(input)
                return super().forward(input, output_size=output_size)
            if self.padding_mode != "zeros":
                raise ArgumentError('the padding_mode of a transposed layer must be "zeros"')
            geometry = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
            return _transpose(
                len(self.kernel_size),
                input,
                weight,
                self.bias,
                geometry,
                output_size,
                self._activation,
                self._slope,
                self._keep_layout,
            )


def _use_plain_numbers(layer: torch.nn.Module) -> None:
    """Puts Python's integers in place of NumPy's, most of which would break a compiled graph."""
    for name in ("stride", "padding", "dilation", "output_padding", "groups"):
        if memos.key_of(value := getattr(layer, name)) is None:
            setattr(layer, name, memos.plain(value))
    torch_api.change_pads(layer, lambda pads: [int(cells) for cells in pads])


def _renamed(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A copy called `_by_torch`: TorchScript knows a method by its `__name__`, and has no `super()`."""
    copy = types.FunctionType(
        method.__code__, method.__globals__, "_by_torch", method.__defaults__, method.__closure__
    )
    copy.__annotations__ = method.__annotations__
    return copy


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d`, with the paddings, `activation`, `slope` and `keep_layout` of `tconv.conv1d`."""

    _by_torch = _renamed(torch_api.conv_forward_of(torch.nn.Conv1d))
    _replaces = torch.nn.Conv1d, "_conv_forward", "conv1d"


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with the extras of `Conv1d`."""

    _by_torch = _renamed(torch_api.conv_forward_of(torch.nn.Conv2d))
    _replaces = torch.nn.Conv2d, "_conv_forward", "conv2d"


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d`, with the extras of `Conv1d`."""

    _by_torch = _renamed(torch_api.conv_forward_of(torch.nn.Conv3d))
    _replaces = torch.nn.Conv3d, "_conv_forward", "conv3d"


class ConvTranspose1d(_ConvTranspose, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, with the extras of `Conv1d`."""

    _by_torch = _renamed(torch.nn.ConvTranspose1d.forward)
    _replaces = torch.nn.ConvTranspose1d, "forward", "conv_transpose1d"


class ConvTranspose2d(_ConvTranspose, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with the extras of `Conv1d`."""

    _by_torch = _renamed(torch.nn.ConvTranspose2d.forward)
    _replaces = torch.nn.ConvTranspose2d, "forward", "conv_transpose2d"


class ConvTranspose3d(_ConvTranspose, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, with the extras of `Conv1d`."""

    _by_torch = _renamed(torch.nn.ConvTranspose3d.forward)
    _replaces = torch.nn.ConvTranspose3d, "forward", "conv_transpose3d"


# torch.fx records a call of a wrapped function as one node, where it could not trace the checks inside.
@torch.fx.wrap
def _convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[PerAxis, Padding, PerAxis, int],
    activation: str | None,
    slope: float | None,
    keep_layout: bool = False,
) -> Tensor:
    return call(Forward, (rank, *geometry, "floor", activation, keep_layout), input, weight, bias, slope)


@torch.fx.wrap
def _transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[PerAxis, Padding, PerAxis, int, PerAxis],
    output_size: Sequence[int] | None,
    activation: str | None,
    slope: float | None,
    keep_layout: bool = False,
) -> Tensor:
    stride, padding, output_padding, groups, dilation = geometry
    if output_size is not None:
        # As in torch, it overrides output_padding, and the batch and channels in it are not read.
        output_padding = 0
        output_size = tuple(output_size[-rank:] if len(output_size) == input.dim() else output_size)
    fields = (rank, stride, padding, dilation, groups, output_padding, output_size, activation, keep_layout)
    return call(Transposed, fields, input, weight, bias, slope)


@torch.fx.wrap
def _pad(input: Tensor, geometry: tuple[Padding, Shape, Shape, Shape], mode: str) -> Tensor:
    padding, kernel, stride, dilation = geometry
    return F.pad(
        input, geometries.pads_for(padding, input.shape[-len(kernel) :], kernel, stride, dilation), mode
    )
