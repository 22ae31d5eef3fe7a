"""A convolution's fields in a workload. docs/formats.md describes them."""

import math
from typing import Any

from tconv.errors import ArgumentError
from tconv.launch.layout import dense_strides
from tconv.launch.sizes import Shape
from tconv.ops.conv import activation as activations
from tconv.ops.conv import geometry as geometries
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.problem import PASS_FOR, ROLES, ConvSpec, shape_of
from tconv.runtime import fields
from tconv.runtime.fields import Record, meaning

_GEOMETRY = ("stride", "padding", "dilation", "groups", "output_padding")
_LAYOUTS = ("layout", "weight_layout", "output_layout")
_VIEWS = ("input_strides", "offset", "weight_strides", "weight_offset", "gradient_strides", "gradient_offset")
FIELDS = (*_GEOMETRY, "input", "weight", "bias", "dtype", "tf32", *_LAYOUTS, *_VIEWS, "activation", "slope")

_PADDINGS = {"valid": (), "same": (), "causal": ()}
ACTIVATIONS = {
    **dict.fromkeys(activations.NAMES, ()),
    "linear": ("none", "identity"),
    "leaky_relu": ("leakyrelu",),
    "silu": ("swish",),
    "hardswish": ("hard_swish",),
    "gelu_tanh": ("gelu_pytorch_tanh",),
}


def is_convolution(record: Record) -> bool:
    return record.get("op", "conv") in ("conv", "conv_transpose")


def read(record: Record) -> dict[str, Any]:
    """The members of a `ConvLayer`, but for its labels and passes."""
    input_shape, weight_shape = fields.shape(record, "input"), fields.shape(record, "weight")
    geometry, transposed = _geometry(record), record.get("op") == "conv_transpose"
    dtype = fields.dtype(record)
    input = fields.layout(
        record, "input", input_shape, fields.is_channels_last(record, "layout", False), dtype
    )
    extents = [math.prod(shape) for shape in (geometry.x_shape, geometry.y_shape, geometry.w_shape)]
    if max(*extents, *geometry.covered, *geometry.stride, *geometry.dilation) >= fields.MOST_ELEMENTS:
        raise ArgumentError(f"input {list(input_shape)} with this geometry is larger than any memory")
    kind = PASS_FOR["x" if transposed else "y"]
    input_role, _, output_role = ROLES[kind]
    as_input = ConvSpec.of(kind, geometry, input.strides, dense_strides(weight_shape, False))
    follows_input = geometry.rank > 1 and input_role in as_input.channels_last
    weight_is_last = fields.is_channels_last(record, "weight_layout", follows_input)
    weight = fields.layout(record, "weight", weight_shape, weight_is_last, dtype)
    spec = ConvSpec.of(kind, geometry, input.strides, weight.strides)
    last = [role for role in spec.channels_last if role != output_role]
    if fields.is_channels_last(record, "output_layout", output_role in spec.channels_last):
        last.append(output_role)
    gradient = None
    if "gradient_strides" in record or "gradient_offset" in record:
        gradient = fields.layout(
            record, "gradient", shape_of(geometry, output_role), output_role in last, dtype
        )
    return {
        "spec": spec._replace(channels_last=tuple(last), activation=_activation(record)),
        "dtype": dtype,
        "input": input,
        "weight": weight,
        "bias": fields.flag(record, "bias"),
        "gradient": gradient,
        "tf32": fields.flag(record, "tf32") if "tf32" in record else None,
    }


def resized(record: Record, spec: ConvSpec, shape: Shape) -> Record:
    """The record of a layer with this spec, for an input of another shape. Views change with it."""
    input_role, _, output_role = ROLES[spec.kind]
    old_input, old_output = (shape_of(spec.geometry, role) for role in (input_role, output_role))
    new = {**record, "input": shape, **fields.resized_strides(record, "input_strides", old_input, shape)}
    if "gradient_strides" in record:
        new |= fields.resized_strides(
            record, "gradient_strides", old_output, shape_of(_geometry(new), output_role)
        )
    return new


def readings(record: Record, spec: ConvSpec) -> list[Record]:
    """A recorded padding that is uneven may be that of "same", which at a stride changes with the size."""
    geometry, as_same = spec.geometry, {**record, "padding": "same"}
    is_uneven = (
        spec.kind == "fprop" and max(geometry.stride) > 1 and geometry.padding_after != geometry.padding
    )
    may_be_same = is_uneven and not isinstance(record.get("padding"), str) and _geometry(as_same) == geometry
    return [record, as_same] if may_be_same else [record]


def padding_fields(geometry: Geometry, transposed: bool) -> dict[str, object]:
    """The arguments that give both of the geometry's sizes, in torch's own form where there is one."""
    padding: list[int | tuple[int, int]] = []
    extra = []
    axes = zip(geometry.padding, geometry.spare, geometry.stride, geometry.dilation, strict=True)
    for before, spare, stride, dilation in axes:
        is_symmetric = 0 <= spare < (max(stride, dilation) if transposed else stride)
        after = before if is_symmetric else max(before - spare, 0)
        padding.append(before if after == before else (before, after))
        extra.append(spare - before + after)
    return {"padding": padding, **({"output_padding": extra} if transposed else {})}


def _geometry(record: Record) -> Geometry:
    arguments = {field: record[field] for field in _GEOMETRY if field in record}
    if isinstance(arguments.get("padding"), str):
        arguments["padding"] = meaning("padding", arguments["padding"], _PADDINGS)
    shapes = fields.shape(record, "input"), fields.shape(record, "weight")
    return geometries.either(record.get("op") == "conv_transpose", *shapes, **arguments)


def _activation(record: Record) -> activations.Activation | None:
    name = meaning("activation", record.get("activation", "linear"), ACTIVATIONS)
    if name != "prelu":
        return activations.parse(name, record.get("slope"))
    if "slope" in record:
        raise ArgumentError('slope is only for "leaky_relu": the slopes of "prelu" are weights')
    return activations.Activation(name)
