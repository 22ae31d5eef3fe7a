"""The six convolutions, with the signatures of `torch.nn.functional`, and `output_shape`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tconv.dispatch import call
from tconv.eager.requests import Forward, Slope, Transposed
from tconv.launch.sizes import whole_shape
from tconv.ops.conv import geometry as geometries
from tconv.ops.conv.geometry import Padding, PerAxis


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
    fields = (1, stride, padding, dilation, groups, rounding, activation, keep_layout)
    return call(Forward, fields, input, weight, bias, slope)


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
    fields = (2, stride, padding, dilation, groups, rounding, activation, keep_layout)
    return call(Forward, fields, input, weight, bias, slope)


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
    fields = (3, stride, padding, dilation, groups, rounding, activation, keep_layout)
    return call(Forward, fields, input, weight, bias, slope)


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

    `padding` crops the output, and also takes a `(before, after)` pair for each axis, "valid", "causal", and
    "same", which gives `input * stride`. `output_size` picks the size in place of `output_padding`.
    `activation`, `slope` and `keep_layout` are those of `conv1d`.
    """
    fields = (1, stride, padding, dilation, groups, output_padding, output_size, activation, keep_layout)
    return call(Transposed, fields, input, weight, bias, slope)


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
    fields = (2, stride, padding, dilation, groups, output_padding, output_size, activation, keep_layout)
    return call(Transposed, fields, input, weight, bias, slope)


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
    fields = (3, stride, padding, dilation, groups, output_padding, output_size, activation, keep_layout)
    return call(Transposed, fields, input, weight, bias, slope)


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
    input_shape = whole_shape("input_shape", input_shape)
    weight_shape = whole_shape("weight_shape", weight_shape)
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
