"""A convolution in TensorFlow's terms: its checks, and its call to one of tconv's functions."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tconv import functional
from tconv.compat.formats import Axes, Format
from tconv.compat.operands import aligned, per_channel
from tconv.errors import ArgumentError
from tconv.geometry import Geometry, Shape

_FORWARD = (functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSED = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)
_ON_A_UNIT_AXIS = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0, "output_size": 1}


class Layer(NamedTuple):
    format: Format
    filter_shape: Shape
    """As the caller gave it."""
    arguments: dict[str, Any]
    """The geometry, as keyword arguments of tconv's functions."""

    @classmethod
    def of(
        cls, filter_shape: Sequence[int], strides: Any, padding: Any, dilations: Any, data_format: str | None
    ) -> "Layer":
        format = Format.of(data_format, filter_shape)
        arguments = {
            "stride": format.steps("strides", strides),
            "padding": format.padding(padding),
            "dilation": format.steps("dilations", dilations),
        }
        return cls(format, tuple(filter_shape), arguments)

    def given(self, **arguments: Any) -> "Layer":
        return self._replace(arguments={**self.arguments, **arguments})

    def grouped_for(self, x: Axes) -> "Layer":
        """With the groups that the filter makes of x, which is the output of a transposed layer."""
        *_, width, other_depth = self.filter_shape
        if x.channels == 0 or x.channels % width:
            raise ArgumentError(
                f"{x.label} has depth {x.channels} as {self.format.name}, which is no multiple of "
                f"the {width} of filter {list(self.filter_shape)}"
            )
        if other_depth % (x.channels // width):
            raise ArgumentError(
                f"{x.label} and filter {list(self.filter_shape)} make {x.channels // width} groups, "
                f"which do not divide the filter's last axis of {other_depth}"
            )
        return self.given(groups=x.channels // width)

    def geometry(
        self, describe: Callable[..., Geometry], input: Axes, weight_shape: Shape, output: Axes | None = None
    ) -> Geometry:
        """Makes the checks of tconv's own functions, with errors in the caller's names and shapes."""
        try:
            return describe(input.torch_shape, weight_shape, **self.arguments)
        except ArgumentError as error:
            labels = {"input": input.label, "weight": f"filter {list(self.filter_shape)}"}
            if output:
                labels["output_size"] = f"the spatial size of {output.label}"
            message = re.sub(rf"\b({'|'.join(labels)}) \[.*?\]", lambda found: labels[found[1]], str(error))
            raise ArgumentError(message.replace("output_size", "output_shape")) from None

    def run(
        self,
        transposed: bool,
        x: Tensor,
        weight: Tensor,
        output: Axes,
        bias: Tensor | None = None,
        activation: str | None = None,
        slope: Any = None,
    ) -> Tensor:
        input, arguments = self.format.to_torch(x), self.arguments
        bias = None if bias is None else _bias(bias, output)
        slope = self._slope(slope, output) if activation == "prelu" and isinstance(slope, Tensor) else slope
        # In 1D, strides cannot show that one channel or one cell is channels-last. In 2D they can.
        is_lifted = self.format == (1, True) and 1 in input.shape[1:]
        if is_lifted:
            input, weight = input.mT.unsqueeze(1).movedim(-1, 1), weight.unsqueeze(2)
            slope = slope.unsqueeze(2) if isinstance(slope, Tensor) and slope.dim() == 3 else slope
            arguments = {
                name: (_ON_A_UNIT_AXIS[name], *value) if isinstance(value, tuple) else value
                for name, value in arguments.items()
            }
        function: Callable[..., Tensor] = (_TRANSPOSED if transposed else _FORWARD)[weight.dim() - 3]
        result = function(
            input, weight, bias, activation=activation, slope=slope, keep_layout=True, **arguments
        )
        return self.format.from_torch(result.squeeze(2) if is_lifted else result, output.batch)

    def _slope(self, slope: Tensor, output: Axes) -> Tensor:
        """PReLU's slope for the channels-first output. A vector lies along the channels in either format."""
        if slope.shape == (output.channels,):
            return slope
        slope = aligned("slope", slope, output.shape)
        if slope.numel() == 1:
            return slope.view(1)
        vector = per_channel(slope, output.shape, [len(output.shape) + self.format.channel_axis])
        if vector is not None:
            return vector
        batch_axes = len(output.batch)
        if any(size != 1 for size in slope.shape[:batch_axes]):
            slope = slope.expand(*output.batch, *slope.shape[batch_axes:])
        return self.format.to_torch(slope)


def _bias(bias: Tensor, output: Axes) -> Tensor:
    if bias.shape == (output.channels,):
        return bias
    if bias.dim() > 1 or bias.numel() != 1:
        raise ArgumentError(
            f"bias {list(bias.shape)} must be a scalar, or [{output.channels}] for the channels of "
            f"{output.label}"
        )
    return bias.expand(output.channels)
