"""The six convolutions, with the signatures of `torch.nn.functional`, and `output_shape`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tconv import tracing
from tconv.conv import activation as activations
from tconv.conv import geometry as geometries
from tconv.conv.activation import broadcast_prelu
from tconv.conv.geometry import Padding, PerAxis
from tconv.conv.layout import unviewed
from tconv.dispatch.call import (
    Describe,
    Described,
    autocast,
    autocast_dtype,
    call,
    is_for_a_subclass,
    require_tensors,
    show,
    watchers,
)
from tconv.errors import ArgumentError
from tconv.launch.sizes import Shape

Slope = float | Tensor | None


def _forward(input: Shape, weight: Shape, rank: int, *arguments: Any) -> Described:
    geometry = geometries.convolution(input, weight, *arguments)
    return "fprop", geometry, geometries.padding_as_written(geometry, arguments[1], arguments[4])


def _transposed(input: Shape, weight: Shape, rank: int, *arguments: Any) -> Described:
    return "dgrad", geometries.transposed_convolution(input, weight, *arguments), None


def _prepare(
    describe: Describe,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    arguments: tuple[Any, ...],
    activation: str | None,
    slope: Slope,
    keep_layout: bool,
) -> Tensor:
    """Brings a call to the form that `call` keeps: batched, and with a flat slope."""
    if not (
        isinstance(input, Tensor)
        and isinstance(weight, Tensor)
        and (bias is None or isinstance(bias, Tensor))
    ):
        require_tensors(input=input, weight=weight, bias=bias)
    rank, axes = arguments[0], input.dim()
    if (
        is_for_a_subclass(input, weight, bias)
        and not keep_layout
        and (own := _torchs_call(describe, arguments))
    ):
        sums = own[0](input, weight, bias, *own[1])
        if not torch.compiler.is_compiling() and watchers:
            show(describe, input, weight, bias, arguments, sums)
        return _activated(sums, rank, activation, slope)
    if weight.dim() != rank + 2 or axes not in (rank + 1, rank + 2):
        raise ArgumentError(
            f"a {rank}D convolution needs an input of {rank + 2} axes ({rank + 1} without a batch) and a "
            f"weight of {rank + 2}, not input {list(input.shape)} and weight {list(weight.shape)}"
        )
    if slope is not None and isinstance(slope, Tensor) and activation == "prelu":
        groups = arguments[4] if describe is _transposed and isinstance(arguments[4], int) else 1
        with tracing.jit_paused():
            channels = weight.shape[1 if describe is _transposed else 0] * groups
            is_fused = _is_per_channel(slope, rank, axes, channels)
        if not is_fused:
            sums = _prepare(describe, input, weight, bias, arguments, None, None, keep_layout)
            return broadcast_prelu(sums, autocast(slope, autocast_dtype(input)))
        slope = slope if slope.dim() == 1 else slope.reshape(-1)
    if axes == rank + 2:
        return call(describe, input, weight, bias, arguments, activation, slope, keep_layout)
    result = call(describe, input.unsqueeze(0), weight, bias, arguments, activation, slope, keep_layout)
    return unviewed(result.squeeze(0))


def _torchs_call(describe: Describe, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]] | None:
    """torch's function with its arguments after the bias, if it takes these ones."""
    rank, stride, padding, dilation, groups, *rest = arguments
    if isinstance(padding, (tuple, list)) and any(isinstance(item, (tuple, list)) for item in padding):
        return None
    if describe is _transposed:
        if isinstance(padding, str) or rest[1] is not None:
            return None
        return getattr(F, f"conv_transpose{rank}d"), (stride, padding, rest[0], groups, dilation)
    if isinstance(padding, str) and padding != "valid":
        is_strided = geometries.per_axis("stride", stride, rank, 1) != (1,) * rank
        if padding != "same" or is_strided:
            return None
    return (getattr(F, f"conv{rank}d"), (stride, padding, dilation, groups)) if rest[0] == "floor" else None


def _activated(sums: Tensor, rank: int, name: str | None, slope: Any) -> Tensor:
    activation = activations.parse(name, slope)
    if name != "prelu":
        return activations.activate(sums, activation)
    if not _is_per_channel(slope, rank, sums.dim(), sums.shape[-rank - 1]):
        return broadcast_prelu(sums, autocast(slope, autocast_dtype(sums)))
    is_batched = sums.dim() == rank + 2
    result = activations.activate(sums if is_batched else sums.unsqueeze(0), activation, slope.reshape(-1))
    return result if is_batched else unviewed(result.squeeze(0))


def _is_per_channel(slope: Tensor, rank: int, axes: int, channels: int) -> bool:
    """Whether a slope has one value, or one for each channel: as a list, or along the channels' axis."""
    if slope.dim() > axes or slope.numel() not in (1, channels):
        return False
    return (
        slope.numel() == 1 or slope.dim() == 1 or (slope.dim() > rank and slope.shape[-rank - 1] == channels)
    )


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    slope: Slope = None,
    rounding: str = "floor",
    keep_layout: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv1d`, for an input of [N, C, L].

    `padding` also takes a `(before, after)` pair for each axis, "causal", and "same" at any stride.
    `activation` names one to fuse, and `slope` is leaky ReLU's number or PReLU's tensor.
    `rounding` is "floor", "round" or "ceil", for an output size that is not whole.
    `keep_layout` returns the input's layout instead of torch's.
    """
    arguments = (1, stride, padding, dilation, groups, rounding)
    return call(_forward, input, weight, bias, arguments, activation, slope, keep_layout, _prepare)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    slope: Slope = None,
    rounding: str = "floor",
    keep_layout: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv2d`, for an input of [N, C, H, W], with the extras of `conv1d`."""
    arguments = (2, stride, padding, dilation, groups, rounding)
    return call(_forward, input, weight, bias, arguments, activation, slope, keep_layout, _prepare)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    slope: Slope = None,
    rounding: str = "floor",
    keep_layout: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv3d`, for an input of [N, C, D, H, W], with the extras of `conv1d`."""
    arguments = (3, stride, padding, dilation, groups, rounding)
    return call(_forward, input, weight, bias, arguments, activation, slope, keep_layout, _prepare)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    output_size: Sequence[int] | None = None,
    activation: str | None = None,
    slope: Slope = None,
    keep_layout: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`.

    `padding` crops the output, and also takes a `(before, after)` pair for each axis, "valid", and
    "same", which gives `input * stride`. `output_size` picks the size in place of `output_padding`.
    `activation`, `slope` and `keep_layout` are those of `conv1d`.
    """
    arguments = (1, stride, padding, dilation, groups, output_padding, output_size)
    return call(_transposed, input, weight, bias, arguments, activation, slope, keep_layout, _prepare)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    output_size: Sequence[int] | None = None,
    activation: str | None = None,
    slope: Slope = None,
    keep_layout: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, with the extras of `conv_transpose1d`."""
    arguments = (2, stride, padding, dilation, groups, output_padding, output_size)
    return call(_transposed, input, weight, bias, arguments, activation, slope, keep_layout, _prepare)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    output_size: Sequence[int] | None = None,
    activation: str | None = None,
    slope: Slope = None,
    keep_layout: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`, with the extras of `conv_transpose1d`."""
    arguments = (3, stride, padding, dilation, groups, output_padding, output_size)
    return call(_transposed, input, weight, bias, arguments, activation, slope, keep_layout, _prepare)


def output_shape(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    rounding: str = "floor",
) -> torch.Size:
    """The shape that a convolution of these shapes returns, with the same checks and no tensors."""
    input_shape = geometries.whole_shape("input_shape", input_shape)
    weight_shape = geometries.whole_shape("weight_shape", weight_shape)
    unbatched = len(input_shape) == len(weight_shape) - 1
    geometry = geometries.either(
        transposed,
        (1, *input_shape) if unbatched else input_shape,
        weight_shape,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        output_padding=output_padding,
        rounding=rounding,
    )
    shape = geometry.x_shape if transposed else geometry.y_shape
    if geometry.x_channels == 0:
        shape = (shape[0], 0, *shape[2:])  # As torch has it.
    return torch.Size(shape[1:] if unbatched else shape)
