"""Reads workloads: lists of layers to tune. docs/formats.md describes the format."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from tconv.errors import ArgumentError
from tconv.files import whole_if_it_is
from tconv.launch.layout import VECTOR_BYTES, Layout, dense_strides
from tconv.launch.sizes import Shape
from tconv.ops.causal.problem import BACKWARD, MOST_TAPS, CausalProblem, has_one_pass_backward, usual_backward
from tconv.ops.conv import activation as activations
from tconv.ops.conv import geometry as geometries
from tconv.ops.conv.problem import DTYPES, PASS_FOR, ROLES, ConvProblem, ConvSpec, shape_of
from tconv.ops.conv.schedule import Name, NeedsGrad, schedule
from tconv.ops.conv_norm.problem import (
    BATCH,
    FUSED_ACTIVATIONS,
    FUSED_BACKWARD,
    FUSED_FORWARD,
    FUSED_PASSES,
    RUNNING,
    ConvNormProblem,
    Fusion,
    passes_of,
    why_unfusable,
)
from tconv.workloads import names, spelling
from tconv.workloads.spelling import meaning, shown

FORMAT_VERSION = 1
BUILT_IN = Path(__file__).with_name("builtin_workload.json")
PAIR = ("input_grad", "weight_grad")
"""The passes that `backward` does in one."""
PASSES = ("forward", *PAIR)
"""Those that every layer has."""

# A large model has a few hundred layers, of 300 bytes each, and a pair of paddings lies 5 deep.
MOST_BYTES = 8 * 2**20
MOST_LAYERS = 10_000
MOST_DEPTH = 16
_MOST_ELEMENTS = 2**48
# Python refuses to print a number of thousands of digits, such as the product of a few of these.
_MOST_DIGITS = 300

_LABELS = ("name", "modules", "class", "source")
_GEOMETRY = ("stride", "padding", "dilation", "groups", "output_padding")
_TENSORS = (
    "input",
    "weight",
    "bias",
    "dtype",
    "tf32",
    "layout",
    "weight_layout",
    "output_layout",
    "input_strides",
    "offset",
    "weight_strides",
    "weight_offset",
    "gradient_strides",
    "gradient_offset",
)
_NORMS = ("norm_before", "norm_after")
_FIELDS = (*_LABELS, *_GEOMETRY, *_TENSORS, "op", "passes", "activation", "slope", *_NORMS)

AnyPass = ConvProblem | CausalProblem | ConvNormProblem


class Layer(NamedTuple):
    name: str
    spec: ConvSpec
    dtype: torch.dtype
    input: Layout
    weight: Layout
    bias: bool
    passes: tuple[str, ...]
    category: str | None = None
    """The label `class`."""
    gradient: Layout | None = None
    """That of the output's gradient, where it does not lie as the output does."""
    tf32: bool | None = None
    """Whether float32 may use TF32. None follows torch's setting."""
    modules: tuple[str, ...] = ()
    """The paths of the model's modules that have this shape."""
    fusion: Fusion | None = None
    """The norms that join it. Its passes are then the fused ones."""
    shared_bytes: int = 0
    """For `explain`: what the layer's place in a graph takes off the cost of its unfused norms."""

    def named(self, pass_name: str) -> dict[str, object]:
        """How a command's row begins."""
        return {"name": self.name, **({"modules": self.modules} if self.modules else {}), "pass": pass_name}

    @property
    def label(self) -> str:
        """For people: the path that `explain` shows too, if there is one."""
        first, *others = self.modules or (self.name,)
        return first + (f" +{len(others)}" if others else "")

    def with_backward(self) -> "Layer":
        """With the one-pass backward too, if that may serve in place of two of its passes."""
        may_serve = has_one_pass_backward(self.spec) and set(PAIR) <= set(self.passes)
        return self._replace(passes=tuple(dict.fromkeys((*self.passes, BACKWARD)))) if may_serve else self

    @property
    def backward(self) -> CausalProblem:
        gradient = self.gradient or self.spec.result_layout("y")
        return usual_backward(self.spec, self.dtype, self.input, self.weight, gradient, self.bias)

    @property
    def fused(self) -> dict[str, ConvNormProblem]:
        assert self.fusion
        trains = FUSED_BACKWARD in self.passes
        passes = passes_of(self.spec, self.fusion, self.dtype, self.weight, self.bias, trains)
        return {own.kind: own for own in passes}

    def work(self, pass_name: str) -> AnyPass:
        if self.fusion:
            return self.fused[pass_name]
        return self.backward if pass_name == BACKWARD else self.problem(pass_name)

    def problem(self, pass_name: str) -> ConvProblem:
        """What a call of the layer looks up for one of its `PASSES`."""
        spec = self.spec
        if pass_name == "forward":
            problem = spec.problem(spec.kind, self.dtype, self.input, self.weight, self.bias, fused=True)
        else:
            gradient = self.gradient or spec.result_layout(ROLES[spec.kind][2])
            layouts: dict[Name, Layout] = {"first": self.input, "second": self.weight, "gradient": gradient}
            wanted = NeedsGrad(pass_name == "input_grad", pass_name == "weight_grad", self.bias)
            (due,) = schedule(spec.kind, spec.activation, wanted)
            problem = due.problem(spec, self.dtype, layouts)
        return (
            problem if self.tf32 is None else problem._replace(tf32=self.tf32 and self.dtype is torch.float32)
        )


def read(path: Path = BUILT_IN, only: str | None = None) -> list[Layer]:
    return read_all([path], [] if only is None else [only])


def read_all(paths: Sequence[Path], only: Sequence[str] = (), batches: Sequence[int] = ()) -> list[Layer]:
    """The layers of these files that any glob of `only` names, at each of `batches` if there are any."""
    if bad := [batch for batch in batches if not 1 <= batch < _MOST_ELEMENTS]:
        raise ArgumentError(f"--batch must be at least 1, and fit in memory, not {bad[0]!r:.40}")
    layers = [own for path in paths for own in _layers_in(path, list(dict.fromkeys(batches)))]
    known = [(*layer.modules, layer.name) for layer in layers]
    names.require_matches(only, known, ", ".join(map(str, paths)))
    pairs = zip(layers, known, strict=True)
    return [layer for layer, own in pairs if not only or any(names.matches(glob, own) for glob in only)]


def _layers_in(path: Path, batches: Sequence[int]) -> list[Layer]:
    try:
        records = _records(_document(path))
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}") from None
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    layers = []
    for number, record in enumerate(records, 1):
        try:
            written = parse_layer(record, f"layer{number}")
            layers += [_with_batch(cast(dict[str, Any], record), written.name, own) for own in batches] or [
                written
            ]
        except ArgumentError as error:
            name = record.get("name") if isinstance(record, dict) else None
            layer = f"layer {number} ({shown(name)})" if name else f"layer {number}"
            raise ArgumentError(f"{path}: {layer}: {error!s:.400}") from None
    return layers


def _with_batch(record: dict[str, Any], name: str, batch: int) -> Layer:
    return parse_layer(record | {"input": [batch, *record["input"][1:]]}, name)


def parse_layer(record: object, default_name: str = "layer") -> Layer:
    if not isinstance(record, dict):
        raise ArgumentError("a layer must be an object with an input and a weight")
    for field in record:
        spelling.require_field(field, _FIELDS)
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
    if isinstance(arguments.get("padding"), str):
        arguments["padding"] = meaning("padding", arguments["padding"], spelling.PADDINGS)
    transposed = meaning("op", record.get("op", "conv"), spelling.operations(len(weight_shape) - 2)) != "conv"
    geometry = geometries.either(transposed, input_shape, weight_shape, **arguments)

    dtype = DTYPES[meaning("dtype", record.get("dtype", "bfloat16"), spelling.DTYPES)]
    input_layout = _layout(record, "input", input_shape, _is_channels_last(record, "layout", False), dtype)
    extents = [math.prod(shape) for shape in (geometry.x_shape, geometry.y_shape, geometry.w_shape)]
    if max(*extents, *geometry.covered, *geometry.stride, *geometry.dilation) >= _MOST_ELEMENTS:
        raise ArgumentError(f"input {list(input_shape)} with this geometry is larger than any memory")
    kind = PASS_FOR["x" if transposed else "y"]
    input_role, _, output_role = ROLES[kind]
    as_input = ConvSpec.of(kind, geometry, input_layout.strides, dense_strides(weight_shape, False))
    follows_input = geometry.rank > 1 and input_role in as_input.channels_last
    weight_is_last = _is_channels_last(record, "weight_layout", follows_input)
    weight_layout = _layout(record, "weight", weight_shape, weight_is_last, dtype)
    spec = ConvSpec.of(kind, geometry, input_layout.strides, weight_layout.strides)
    last = [role for role in spec.channels_last if role != output_role]
    if _is_channels_last(record, "output_layout", output_role in spec.channels_last):
        last.append(output_role)
    gradient = None
    if "gradient_strides" in record or "gradient_offset" in record:
        gradient = _layout(record, "gradient", shape_of(geometry, output_role), output_role in last, dtype)

    spec = spec._replace(channels_last=tuple(last), activation=_activation(record))
    fusion = _fusion(record, spec, input_layout)
    allowed = _fused_passes(fusion, spec) if fusion else PASSES
    name, bias, passes = (
        record.get("name", default_name),
        record.get("bias", False),
        record.get("passes", allowed),
    )
    if not isinstance(name, str):
        raise ArgumentError(f"name must be text, not {name!r}")
    for field in ("bias", "tf32"):
        if not isinstance(record.get(field, False), bool):
            raise ArgumentError(f"{field} must be true or false, not {record[field]!r}")
    passes = [passes] if isinstance(passes, str) else passes
    if not isinstance(passes, (list, tuple)) or not passes:
        raise ArgumentError(f"passes must be a list of some of {', '.join(spelling.PASSES)}, not {passes!r}")
    passes = tuple(dict.fromkeys(meaning("passes", item, spelling.PASSES) for item in passes))
    if fusion and (odd := [own for own in passes if own not in allowed]):
        raise ArgumentError(f"with these norms the passes are {' and '.join(allowed)}, not {odd[0]}")
    if not fusion and (odd := [own for own in passes if own in FUSED_PASSES]):
        raise ArgumentError(f'the pass "{odd[0]}" needs norm_before or norm_after')
    if BACKWARD in passes and not has_one_pass_backward(spec):
        raise ArgumentError(
            f'the pass "backward" is for depthwise 1D layers of two channels or more, with stride 1, '
            f"dilation 1 and at most {MOST_TAPS} taps; use input_grad and weight_grad"
        )
    category = str(record["class"]) if "class" in record else None
    modules = [record["modules"]] if isinstance(record.get("modules"), str) else record.get("modules", [])
    if not (isinstance(modules, (list, tuple)) and all(isinstance(own, str) for own in modules)):
        raise ArgumentError(f"modules must be a list of paths, not {shown(modules)}")
    extras = (category, gradient, record.get("tf32"), tuple(modules), fusion)
    return Layer(name, spec, dtype, input_layout, weight_layout, bias, passes, *extras)


def _activation(record: dict[str, Any]) -> activations.Activation | None:
    name = meaning("activation", record.get("activation", "linear"), spelling.ACTIVATIONS)
    if name != "prelu":
        return activations.parse(name, record.get("slope"))
    if "slope" in record:
        raise ArgumentError('slope is only for "leaky_relu": the slopes of "prelu" are weights')
    return activations.Activation(name)


def _fusion(record: dict[str, Any], spec: ConvSpec, input: Layout) -> Fusion | None:
    if record.keys().isdisjoint(_NORMS):
        return None
    vocabularies: Sequence[spelling.Vocabulary] = (spelling.NORMS_BEFORE, spelling.NORMS_AFTER)
    fields = zip(_NORMS, vocabularies, strict=True)
    fusion = Fusion(*(meaning(own, record[own], names) if own in record else None for own, names in fields))
    reason = why_unfusable(spec)
    if not (input.aligned and input.is_dense(spec.geometry.x_shape, "y" in spec.channels_last)):
        reason = reason or "its input is a view, or lies otherwise than its output"
    if spec.activation and (fusion.after == BATCH or spec.activation.name not in FUSED_ACTIVATIONS):
        reason = reason or f"{spec.activation.name} cannot follow there"
    if reason:
        raise ArgumentError(f"no norm can join this layer: {reason}")
    return fusion


def _fused_passes(fusion: Fusion, spec: ConvSpec) -> Sequence[str]:
    """A second norm folds in, or an activation follows, only where no gradient is wanted."""
    trains = fusion.before and fusion.after != RUNNING and not spec.activation
    return FUSED_PASSES if trains else [FUSED_FORWARD]


def _document(path: Path) -> object:
    """The JSON in a file, in UTF-8, 16 or 32, with or without a byte-order mark."""
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ArgumentError(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
    too_deep = ArgumentError(f"it is nested deeper than the limit of {MOST_DEPTH}")
    try:
        document = json.loads(
            data, object_pairs_hook=_without_repeats, parse_float=whole_if_it_is, parse_int=_whole
        )
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"byte {error.start} is not {error.encoding}; save it as UTF-8") from None
    except ArgumentError:
        raise
    except json.JSONDecodeError as error:
        raise ArgumentError(_syntax_fault(error)) from None
    level = [document] if isinstance(document, (list, dict)) else []
    for _ in range(MOST_DEPTH):
        inside = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in inside for item in items if isinstance(item, (list, dict))]
    if level:
        raise too_deep
    return document


def _syntax_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not (before or after):
        return "it is empty"
    cause = error.msg
    if after.startswith(("//", "/*", "#")):
        cause = "JSON has no comments"
    elif before.endswith(",") and after.startswith(("]", "}")):
        cause = "a comma before the closing bracket"
    found = shown(after[:20].splitlines()[0]) if after else "the end of the file"
    return f"not valid JSON at line {error.lineno} column {error.colno}, {found}: {cause}"


def _records(document: object) -> list[object]:
    if isinstance(document, dict):
        if document.get("version", FORMAT_VERSION) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
            raise ArgumentError(f"version is {shown(document['version'])}; this tconv reads {FORMAT_VERSION}")
        if "layers" not in document and not document.keys().isdisjoint(_FIELDS):
            return [{field: value for field, value in document.items() if field != "version"}]
        for field in document:
            spelling.require_field(field, ("version", "layers"))
        document = document.get("layers")
        # PowerShell writes a list of one as its element.
        document = [document] if isinstance(document, dict) else document
    if not isinstance(document, list) or not document:
        raise ArgumentError("layers must be a list of one layer or more")
    if len(document) > MOST_LAYERS:
        raise ArgumentError(f"it has {len(document)} layers, more than the limit of {MOST_LAYERS}")
    return document


def _whole(text: str) -> int:
    if len(text) > _MOST_DIGITS:
        raise ArgumentError(f"a number of {len(text)} digits is larger than any size")
    return int(text)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for field, value in pairs:
        if field in fields:
            raise ArgumentError(f"the field {shown(field)} is given twice in one object")
        fields[field] = value
    return fields


def _is_channels_last(record: dict[str, Any], field: str, default: bool) -> bool:
    return meaning(field, record[field], spelling.LAYOUTS) == "channels_last" if field in record else default


def _layout(
    record: dict[str, Any], tensor: str, shape: Shape, channels_last: bool, dtype: torch.dtype
) -> Layout:
    """The layout of the input, the weight or the gradient: dense, unless its fields say otherwise."""
    field, start = f"{tensor}_strides", "offset" if tensor == "input" else f"{tensor}_offset"
    strides = geometries.whole_shape(field, record.get(field, dense_strides(shape, channels_last)))
    if len(strides) != len(shape):
        raise ArgumentError(f"{field} {list(strides)} must have one stride for each axis of {list(shape)}")
    (offset,) = geometries.whole_shape(start, [record.get(start, 0)])
    layout = Layout(strides, offset * dtype.itemsize % VECTOR_BYTES == 0)
    if layout.span(shape) >= _MOST_ELEMENTS:
        raise ArgumentError(f"{tensor} {list(shape)} with these strides is larger than any memory")
    return layout
