"""From shapes and arguments in TensorFlow's terms to tconv's, with errors in the caller's own."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tconv import memos
from tconv.compat.formats import Axes, Format, written_shape
from tconv.errors import ArgumentError
from tconv.launch.sizes import Shape
from tconv.ops.conv import geometry as geometries
from tconv.ops.conv.geometry import Geometry


class Translation(NamedTuple):
    format: Format
    filter_shape: Shape
    """As the caller gave it."""
    weight_shape: Shape
    arguments: dict[str, Any]
    """The geometry, as keyword arguments of tconv's functions."""

    @classmethod
    def of(
        cls, filter: Shape, strides: object, padding: object, dilations: object, data_format: str | None
    ) -> "Translation":
        format = Format.of(data_format, filter)
        arguments = {
            "stride": format.steps("strides", strides),
            "padding": format.padding(padding),
            "dilation": format.steps("dilations", dilations),
        }
        return cls(format, tuple(filter), (filter[-1], filter[-2], *filter[:-2]), arguments)

    @property
    def label(self) -> str:
        return f"filter {list(self.filter_shape)}"

    def given(self, **arguments: object) -> "Translation":
        return self._replace(arguments={**self.arguments, **arguments})


Describe = Callable[..., tuple[Translation, Axes]]
"""Checks shapes, then strides, padding, dilations and a data format. Gives the layer and its output."""


def _remembered(describe: Describe) -> Describe:
    """Spares a repeated call its checks."""
    known: dict[bytes, tuple[Translation, Axes]] = memos.new()

    def recall(*arguments: object) -> tuple[Translation, Axes]:
        # Sizes that are symbolic, or held in a tensor or an array, have no key.
        if torch.compiler.is_compiling() or (key := memos.key_of(plain := memos.plain(arguments))) is None:
            return describe(*arguments)
        return known.get(key) or memos.remember(known, key, describe(*plain))

    return recall


@_remembered
def forward(x: Shape, filter: Shape, rounding: str, *rest: Any) -> tuple[Translation, Axes]:
    layer = Translation.of(filter, *rest).given(rounding=rounding)
    input = layer.format.split("x", x)
    return _with_output(_grouped(layer, input), input)


@_remembered
def depthwise(x: Shape, filter: Shape, rounding: str, *rest: Any) -> tuple[Translation, Axes]:
    if len(filter) != 4:
        raise ArgumentError(f"filter {list(filter)} must be [height, width, channels, multiplier]")
    layer, (*kernel, channels, multiplier) = Translation.of(filter, *rest), filter
    input = _of_depth(layer, x, channels)
    layer = layer._replace(weight_shape=(channels * multiplier, 1, *kernel))
    return _with_output(layer.given(groups=channels, rounding=rounding), input)


@_remembered
def transposed(
    x: Shape, filter: Shape, output_shape: Any, extra: Any, *rest: Any
) -> tuple[Translation, Axes]:
    layer = Translation.of(filter, *rest)
    format, input, wanted = layer.format, _of_depth(layer, x, filter[-1]), None
    layer = layer.given(output_padding=geometries.per_axis("output_padding", extra, format.rank, least=0))
    if output_shape is not None:
        wanted = format.written("output_shape", output_shape, input.batch, filter[-2])
        layer = _grouped(layer, wanted).given(output_size=wanted.size)
    geometry = _geometry(geometries.transposed_convolution, layer, input, wanted)
    return layer, format.output(input.batch, geometry.x_channels, geometry.x_size)


@_remembered
def input_gradient(input_shape: Any, filter: Shape, grad: Shape, *rest: Any) -> tuple[Translation, Axes]:
    """As a transposed layer, since only that can be told to keep its input's layout."""
    layer = Translation.of(filter, *rest)
    input = layer.format.written(
        "input_shape", input_shape, layer.format.split("grad", grad).batch, filter[-2]
    )
    layer = _for_gradient(layer, input, grad)
    if layer.arguments["padding"] == "causal":  # Which a transposed layer has no name for.
        axes = zip(filter[:-2], layer.arguments["dilation"], strict=True)
        layer = layer.given(padding=tuple([((taps - 1) * dilation, 0) for taps, dilation in axes]))
    return layer.given(output_size=input.size), input


@_remembered
def filter_gradient(x: Shape, filter_shape: Any, grad: Shape, *rest: Any) -> tuple[Translation, Axes]:
    layer = Translation.of(written_shape("filter_shape", filter_shape), *rest)
    return _for_gradient(layer, layer.format.split("x", x), grad), layer.format.split("grad", grad)


def _of_depth(layer: Translation, x: Shape, depth: int) -> Axes:
    input = layer.format.split("x", x)
    if input.channels != depth:
        raise ArgumentError(
            f"{input.label} has depth {input.channels} as {layer.format.name}, "
            f"but {layer.label} takes {depth}"
        )
    return input


def _grouped(layer: Translation, x: Axes) -> Translation:
    """With the groups that the filter makes of x, which is the output of a transposed layer."""
    *_, width, other_depth = layer.filter_shape
    if x.channels == 0 or x.channels % width:
        raise ArgumentError(
            f"{x.label} has depth {x.channels} as {layer.format.name}, "
            f"which is no multiple of the {width} of {layer.label}"
        )
    if other_depth % (x.channels // width):
        raise ArgumentError(
            f"{x.label} and {layer.label} make {x.channels // width} groups, "
            f"which do not divide the filter's last axis of {other_depth}"
        )
    return layer.given(groups=x.channels // width)


def _with_output(layer: Translation, input: Axes) -> tuple[Translation, Axes]:
    geometry = _geometry(geometries.convolution, layer, input)
    return layer, layer.format.output(input.batch, geometry.y_channels, geometry.y_size)


def _for_gradient(layer: Translation, input: Axes, grad: Shape) -> Translation:
    layer, output = _with_output(_grouped(layer, input), input)
    if tuple(grad) != output.shape:
        raise ArgumentError(
            f"grad {list(grad)} must be {list(output.shape)}, the output of {input.label} and {layer.label}"
        )
    return layer


def _geometry(
    check: Callable[..., Geometry], layer: Translation, input: Axes, output: Axes | None = None
) -> Geometry:
    """Makes the checks of tconv's own functions, and puts the caller's names and shapes in their errors."""
    try:
        return check(input.torch_shape, layer.weight_shape, **layer.arguments)
    except ArgumentError as error:
        labels = {"input": input.label, "weight": layer.label}
        if output:
            labels["output_size"] = f"the spatial size of {output.label}"
        message = re.sub(rf"\b({'|'.join(labels)}) \[.*?\]", lambda found: labels[found[1]], str(error))
        raise ArgumentError(message.replace("output_size", "output_shape")) from None
