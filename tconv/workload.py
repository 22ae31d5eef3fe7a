"""Reads workloads: lists of layers to tune. docs/formats.md describes the format."""

import difflib
import fnmatch
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tconv import geometry as geometries
from tconv.errors import ArgumentError
from tconv.layout import VECTOR_BYTES, Layout, dense_strides
from tconv.problem import DTYPES, PASS_FOR, ROLES, Operation, Problem

FORMAT_VERSION = 1
BUILT_IN = Path(__file__).with_name("builtin_workload.json")
PASSES = ("forward", "input_grad", "weight_grad")

_LAYOUTS = ("contiguous", "channels_last")
_LABELS = ("name", "class", "source")
_GEOMETRY = ("stride", "padding", "dilation", "groups", "output_padding")
_TENSORS = (
    "input",
    "weight",
    "bias",
    "dtype",
    "layout",
    "weight_layout",
    "output_layout",
    "input_strides",
    "offset",
)
_FIELDS = (*_LABELS, *_GEOMETRY, *_TENSORS, "op", "passes")


class Layer(NamedTuple):
    name: str
    operation: Operation
    dtype: torch.dtype
    input: Layout
    weight: Layout
    bias: bool
    passes: tuple[str, ...]

    def problem(self, pass_name: str) -> Problem:
        """What a call of the layer looks up for one of its `PASSES`."""
        input_role, _, output_role = ROLES[self.operation.kind]
        layouts = {
            input_role: self.input,
            "w": self.weight,
            output_role: self.operation.result_layout(output_role),
        }
        kind = (self.operation.kind, PASS_FOR[input_role], PASS_FOR["w"])[PASSES.index(pass_name)]
        first, second, _ = ROLES[kind]
        bias = self.bias and pass_name == "forward"
        return self.operation.problem(kind, self.dtype, layouts[first], layouts[second], bias)


def read(path: Path = BUILT_IN, only: str | None = None) -> list[Layer]:
    """The layers of a file, or those whose names match the glob `only`."""
    try:
        records = _records(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}") from None
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path}: not valid JSON: {error}") from None
    layers = []
    for number, record in enumerate(records, 1):
        try:
            layers.append(parse_layer(record, f"layer{number}"))
        except ArgumentError as error:
            name = record.get("name") if isinstance(record, dict) else None
            raise ArgumentError(f"{path}: layer {number}{f' ({name!r})' if name else ''}: {error}") from None
    chosen = [
        layer for layer in layers if only in (None, layer.name) or fnmatch.fnmatchcase(layer.name, only or "")
    ]
    if not chosen:
        raise ArgumentError(f"{path}: no layer's name matches {only!r}")
    return chosen


def parse_layer(record: Any, default_name: str = "layer") -> Layer:
    if not isinstance(record, dict):
        raise ArgumentError("a layer must be an object with an input and a weight")
    for field in record:
        _one_of("the field", field, _FIELDS)
    record = {field: value for field, value in record.items() if value is not None}
    for field in ("input", "weight"):
        if field not in record:
            raise ArgumentError(f"{field} is missing")
    input_shape, weight_shape = (
        geometries.whole_shape(field, record[field]) for field in ("input", "weight")
    )
    if 0 in input_shape:
        raise ArgumentError(f"input {list(input_shape)} is empty, so there is nothing to tune")
    arguments = {field: record[field] for field in _GEOMETRY if field in record}
    transposed = _one_of("op", record.get("op", "conv"), ("conv", "conv_transpose")) == "conv_transpose"
    geometry = geometries.either(transposed, input_shape, weight_shape, **arguments)

    dtype = DTYPES[_one_of("dtype", record.get("dtype", "bfloat16"), DTYPES)]
    input_layout = _input_layout(record, input_shape, dtype)
    extents = [math.prod(shape) for shape in (geometry.x_shape, geometry.y_shape, geometry.w_shape)]
    if (
        max(*extents, *geometry.covered, *geometry.stride, *geometry.dilation, input_layout.span(input_shape))
        >= 2**48
    ):
        raise ArgumentError(f"input {list(input_shape)} with this geometry is larger than any memory")
    kind = PASS_FOR["x" if transposed else "y"]
    input_role, _, output_role = ROLES[kind]
    as_input = Operation.of(kind, geometry, input_layout.strides, dense_strides(weight_shape, False))
    follows_input = geometry.rank > 1 and input_role in as_input.channels_last
    weight_layout = Layout(
        dense_strides(weight_shape, _is_channels_last(record, "weight_layout", follows_input))
    )
    operation = Operation.of(kind, geometry, input_layout.strides, weight_layout.strides)
    last = [role for role in operation.channels_last if role != output_role]
    if _is_channels_last(record, "output_layout", output_role in operation.channels_last):
        last.append(output_role)

    name, bias, passes = (
        record.get("name", default_name),
        record.get("bias", False),
        record.get("passes", PASSES),
    )
    if not isinstance(name, str):
        raise ArgumentError(f"name must be text, not {name!r}")
    if not isinstance(bias, bool):
        raise ArgumentError(f"bias must be true or false, not {bias!r}")
    if not isinstance(passes, (list, tuple)) or not passes:
        raise ArgumentError(f"passes must be a list of some of {', '.join(PASSES)}, not {passes!r}")
    passes = tuple(dict.fromkeys(_one_of("passes", item, PASSES) for item in passes))
    return Layer(
        name, operation._replace(channels_last=tuple(last)), dtype, input_layout, weight_layout, bias, passes
    )


def _records(document: Any) -> list[Any]:
    if isinstance(document, dict):
        if document.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ArgumentError(f"version is {document['version']!r}; this tconv reads {FORMAT_VERSION}")
        if "input" in document or "weight" in document:
            return [document]
        for field in document:
            _one_of("the field", field, ("version", "layers"))
        document = document.get("layers")
    if not isinstance(document, list) or not document:
        raise ArgumentError("layers must be a list of one layer or more")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field, value in pairs:
        if field in fields:
            raise ArgumentError(f"the field {field!r} is given twice in one object")
        fields[field] = value
    return fields


def _one_of(field: str, value: Any, allowed: Collection[str]) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    close = difflib.get_close_matches(str(value), allowed, n=1)
    advice = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(allowed)}"
    raise ArgumentError(f"{field} {value!r} is unknown; {advice}")


def _is_channels_last(record: dict[str, Any], field: str, default: bool) -> bool:
    return _one_of(field, record[field], _LAYOUTS) == "channels_last" if field in record else default


def _input_layout(record: dict[str, Any], shape: geometries.Shape, dtype: torch.dtype) -> Layout:
    dense = dense_strides(shape, _is_channels_last(record, "layout", False))
    strides = geometries.whole_shape("input_strides", record.get("input_strides", dense))
    if len(strides) != len(shape):
        raise ArgumentError(
            f"input_strides {list(strides)} must have one stride for each axis of {list(shape)}"
        )
    (offset,) = geometries.whole_shape("offset", [record.get("offset", 0)])
    return Layout(strides, offset * dtype.itemsize % VECTOR_BYTES == 0)
