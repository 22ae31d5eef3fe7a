"""Convolutions and their gradients, with TensorFlow's arguments."""

from collections.abc import Sequence

from torch import Tensor

from tconv import geometry as geometries
from tconv import grad as gradients
from tconv.compat.formats import Axes, written_shape
from tconv.compat.layer import Layer
from tconv.compat.operands import checked_operands
from tconv.errors import ArgumentError
from tconv.geometry import Padding, PerAxis, Shape

_WEIGHT_GRADIENTS = (gradients.conv1d_weight, gradients.conv2d_weight, gradients.conv3d_weight)


def conv(
    x: Tensor,
    filter: Tensor,
    strides: PerAxis | None = 1,
    padding: Padding = "valid",
    dilations: PerAxis | None = 1,
    *,
    data_format: str | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    slope: float | Tensor | None = None,
    rounding: str = "floor",
) -> Tensor:
    """`tf.nn.convolution` in 1D to 3D, then the bias and the activation.

    `x` is [*batch, *size, in], or channels-first by `data_format`, and `filter` is
    [*kernel, in / groups, out]. The rank comes from the filter, and the groups from the two depths.
    """
    x, filter, bias, slope = checked_operands(x=x, filter=filter, bias=bias, slope=slope)
    layer = Layer.of(filter.shape, strides, padding, dilations, data_format)
    input = layer.format.split("x", x.shape)
    layer, weight = layer.grouped_for(input).given(rounding=rounding), _weight(filter)
    return layer.run(False, x, weight, _output(layer, input, weight.shape), bias, activation, slope)


def depthwise_conv2d(
    x: Tensor,
    filter: Tensor,
    strides: PerAxis | None = 1,
    padding: Padding = "valid",
    dilations: PerAxis | None = 1,
    *,
    data_format: str | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    slope: float | Tensor | None = None,
    rounding: str = "floor",
) -> Tensor:
    """`tf.nn.depthwise_conv2d`, with the extras of `conv`.

    `filter` is [height, width, channels, multiplier]. Channel c gives the outputs from `c * multiplier` on.
    """
    x, filter, bias, slope = checked_operands(x=x, filter=filter, bias=bias, slope=slope)
    if filter.dim() != 4:
        raise ArgumentError(f"filter {list(filter.shape)} must be [height, width, channels, multiplier]")
    layer = Layer.of(filter.shape, strides, padding, dilations, data_format)
    input = layer.format.split("x", x.shape)
    _require_depth(layer, input, filter.shape[2])
    layer, weight = (
        layer.given(groups=input.channels, rounding=rounding),
        _weight(filter.flatten(2).unsqueeze(2)),
    )
    return layer.run(False, x, weight, _output(layer, input, weight.shape), bias, activation, slope)


def conv_transpose(
    x: Tensor,
    filter: Tensor,
    output_shape: Sequence[int] | Tensor | None = None,
    strides: PerAxis | None = 1,
    padding: Padding = "valid",
    dilations: PerAxis | None = 1,
    *,
    data_format: str | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    slope: float | Tensor | None = None,
    output_padding: PerAxis = 0,
) -> Tensor:
    """`tf.nn.conv_transpose` in 1D to 3D, then the bias and the activation. `padding` crops the output.

    `filter` is [*kernel, out / groups, in]. `output_shape` is in the order of the data format, and its
    depth gives the groups. Without it there is one group, and `output_padding` may add to the size.
    """
    x, filter, bias, slope = checked_operands(x=x, filter=filter, bias=bias, slope=slope)
    layer = Layer.of(filter.shape, strides, padding, dilations, data_format)
    format, weight = layer.format, _weight(filter)
    input, wanted = format.split("x", x.shape), None
    _require_depth(layer, input, filter.shape[-1])
    layer = layer.given(output_padding=geometries.per_axis("output_padding", output_padding, format.rank, 0))
    if output_shape is not None:
        wanted = format.written("output_shape", output_shape, input.batch, filter.shape[-2])
        layer = layer.grouped_for(wanted).given(output_size=wanted.size)
    geometry = layer.geometry(geometries.transposed_convolution, input, weight.shape, wanted)
    output = format.split("the output", format.join(input.batch, geometry.x_channels, geometry.x_size))
    return layer.run(True, x, weight, output, bias, activation, slope)


def conv_backprop_input(
    input_shape: Sequence[int] | Tensor,
    filter: Tensor,
    grad: Tensor,
    strides: PerAxis | None = 1,
    padding: Padding = "valid",
    dilations: PerAxis | None = 1,
    *,
    data_format: str | None = None,
) -> Tensor:
    """The gradient of `conv` with respect to an x of `input_shape`, given its output's. Differentiable."""
    grad, filter = checked_operands(grad=grad, filter=filter)
    layer = Layer.of(filter.shape, strides, padding, dilations, data_format)
    batch, weight = layer.format.split("grad", grad.shape).batch, _weight(filter)
    input = layer.format.written("input_shape", input_shape, batch, filter.shape[-2])
    layer = layer.grouped_for(input)
    _require_gradient(layer, input, weight.shape, grad)
    # Only a transposed convolution can be told to keep the layout, and it has no name for this padding.
    if layer.arguments["padding"] == "causal":
        axes = zip(filter.shape[:-2], layer.arguments["dilation"], strict=True)
        layer = layer.given(padding=tuple([((taps - 1) * dilation, 0) for taps, dilation in axes]))
    return layer.given(output_size=input.size).run(True, grad, weight, input)


def conv_backprop_filter(
    x: Tensor,
    filter_shape: Sequence[int] | Tensor,
    grad: Tensor,
    strides: PerAxis | None = 1,
    padding: Padding = "valid",
    dilations: PerAxis | None = 1,
    *,
    data_format: str | None = None,
) -> Tensor:
    """The gradient of `conv` with respect to a filter of that shape, given its output's. Differentiable."""
    x, grad = checked_operands(x=x, grad=grad)
    layer = Layer.of(written_shape("filter_shape", filter_shape), strides, padding, dilations, data_format)
    format, (*kernel, width, depth) = layer.format, layer.filter_shape
    input, weight_shape = format.split("x", x.shape), (depth, width, *kernel)
    layer = layer.grouped_for(input)
    _require_gradient(layer, input, weight_shape, grad)
    function = _WEIGHT_GRADIENTS[format.rank - 1]
    result = function(format.to_torch(x), weight_shape, format.to_torch(grad), **layer.arguments)
    return result.movedim((0, 1), (-1, -2)).contiguous()


def _weight(filter: Tensor) -> Tensor:
    """The same view gives torch's weight for a convolution and for a transposed one."""
    filters = filter.movedim(-1, 0)
    # `view` gives a lone filter the stride of a channels-last one. Without that, torch's CPU backward fails.
    return filters.view(filters.shape).movedim(-1, 1)


def _output(layer: Layer, input: Axes, weight_shape: Shape) -> Axes:
    geometry = layer.geometry(geometries.convolution, input, weight_shape)
    return layer.format.split(
        "the output", layer.format.join(input.batch, geometry.y_channels, geometry.y_size)
    )


def _require_depth(layer: Layer, input: Axes, depth: int) -> None:
    if input.channels != depth:
        raise ArgumentError(
            f"{input.label} has depth {input.channels} as {layer.format.name}, "
            f"but filter {list(layer.filter_shape)} takes {depth}"
        )


def _require_gradient(layer: Layer, input: Axes, weight_shape: Shape, grad: Tensor) -> None:
    shape = _output(layer, input, weight_shape).shape
    if grad.shape != shape:
        raise ArgumentError(
            f"grad {list(grad.shape)} must be {list(shape)}, the output of {input.label} "
            f"and filter {list(layer.filter_shape)}"
        )
