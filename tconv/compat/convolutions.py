"""Convolutions and their gradients, with TensorFlow's arguments."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tconv import functional
from tconv import grad as gradients
from tconv.compat import layers
from tconv.compat.formats import Axes, Format
from tconv.compat.operands import aligned, checked_operands, per_channel
from tconv.errors import ArgumentError
from tconv.ops.conv.geometry import Padding, PerAxis
from tconv.ops.conv.layout import unviewed

_FORWARD = (functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSED = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)
_WEIGHT_GRADIENTS = (gradients.conv1d_weight, gradients.conv2d_weight, gradients.conv3d_weight)
_ON_A_UNIT_AXIS = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0, "output_size": 1}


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
    layer, output = layers.forward(x.shape, filter.shape, rounding, strides, padding, dilations, data_format)
    return _run(_FORWARD, layer, output, x, filter, bias, activation, slope)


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
    layer, output = layers.depthwise(
        x.shape, filter.shape, rounding, strides, padding, dilations, data_format
    )
    return _run(_FORWARD, layer, output, x, filter.flatten(2).unsqueeze(2), bias, activation, slope)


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
    layer, output = layers.transposed(
        x.shape, filter.shape, output_shape, output_padding, strides, padding, dilations, data_format
    )
    return _run(_TRANSPOSED, layer, output, x, filter, bias, activation, slope)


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
    layer, output = layers.input_gradient(
        input_shape, filter.shape, grad.shape, strides, padding, dilations, data_format
    )
    return _run(_TRANSPOSED, layer, output, grad, filter)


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
    layer, _ = layers.filter_gradient(
        x.shape, filter_shape, grad.shape, strides, padding, dilations, data_format
    )
    format, function = layer.format, _WEIGHT_GRADIENTS[layer.format.rank - 1]
    result = function(format.to_torch(x), layer.weight_shape, format.to_torch(grad), **layer.arguments)
    return unviewed(result.movedim((0, 1), (-1, -2)).contiguous())


def _run(
    functions: Sequence[Callable[..., Tensor]],
    layer: layers.Translation,
    output: Axes,
    x: Tensor,
    filter: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    format, arguments = layer.format, layer.arguments
    input, weight = format.to_torch(x), _weight(filter)
    bias = None if bias is None else _bias(bias, output)
    slope = _slope(slope, format, output) if activation == "prelu" and isinstance(slope, Tensor) else slope
    # In 1D, strides cannot show that one channel or one cell is channels-last. In 2D they can.
    is_lifted = format.rank == 1 and format.channels_last and 1 in input.shape[1:]
    if is_lifted:
        input, weight = input.mT.unsqueeze(1).movedim(-1, 1), weight.unsqueeze(2)
        slope = slope.unsqueeze(2) if isinstance(slope, Tensor) and slope.dim() == 3 else slope
        arguments = {
            name: (_ON_A_UNIT_AXIS[name], *value) if isinstance(value, tuple) else value
            for name, value in arguments.items()
        }
    function = functions[weight.dim() - 3]
    result = function(input, weight, bias, activation=activation, slope=slope, keep_layout=True, **arguments)
    return format.from_torch(result.squeeze(2) if is_lifted else result, output.batch)


def _weight(filter: Tensor) -> Tensor:
    """The same view gives torch's weight for a convolution and for a transposed one."""
    if filter.shape[-1] > 1:
        return filter.movedim((-1, -2), (0, 1))
    # A lone filter must have the strides of a channels-last one, or torch's backward pass fails on the CPU.
    return filter.view(1, *filter.shape[:-1]).movedim(-1, 1)


def _bias(bias: Tensor, output: Axes) -> Tensor:
    if bias.shape == (output.channels,):
        return bias
    if bias.dim() > 1 or bias.numel() != 1:
        raise ArgumentError(
            f"bias {list(bias.shape)} must be a scalar, or [{output.channels}] for the channels of "
            f"{output.label}"
        )
    return bias.expand(output.channels)


def _slope(slope: Tensor, format: Format, output: Axes) -> Tensor:
    """PReLU's slope for the channels-first output. A vector lies along the channels in either format."""
    if slope.shape == (output.channels,):
        return slope
    slope = aligned("slope", slope, output.shape)
    if slope.numel() == 1:
        return slope.view(1)
    vector = per_channel(slope, output.shape, [len(output.shape) + format.channel_axis])
    if vector is not None:
        return vector
    batch_axes = len(output.batch)
    if any(size != 1 for size in slope.shape[:batch_axes]):
        slope = slope.expand(*output.batch, *slope.shape[batch_axes:])
    return format.to_torch(slope)
