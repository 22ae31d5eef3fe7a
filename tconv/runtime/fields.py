"""Reads the fields of a workload's layer: the names that a value may go by, and the tensors' layouts."""

import difflib
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from tconv.errors import ArgumentError
from tconv.launch.layout import VECTOR_BYTES, Layout, dense_strides
from tconv.launch.sizes import Shape, whole_shape
from tconv.launch.tensors import DTYPES, TensorSpec, dtype_name

Record = Mapping[str, Any]

Vocabulary = Mapping[str, tuple[str, ...]]
"""Each value's own name, and its others in lower case."""

MOST_ELEMENTS = 2**48
COMMON = ("name", "modules", "class", "source", "op", "passes")
"""The fields of every operator's layers."""

_DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
}
_INDEX_TYPES = {"int32": ("int",), "int64": ("long",)}
_LAYOUTS = {
    "contiguous": ("contiguous_format", "channels_first", "ncl", "ncw", "nchw", "ncdhw"),
    "channels_last": ("channels_last_3d", "nlc", "nwc", "nhwc", "ndhwc"),
}

_brief = reprlib.Repr()
_brief.maxstring = 80


def shown(value: object) -> str:
    """A value from a file, short enough for a message."""
    return _brief.repr(value)


def meaning(field: str, value: object, vocabulary: Vocabulary) -> str:
    """The value's own name. Case, spaces, "torch." and a hyphen for an underscore make no difference."""
    names = {other: name for name, others in vocabulary.items() for other in (name, *others)}
    word = ""
    if isinstance(value, str):
        word = value.strip().lower().removeprefix("torch.").replace("-", "_").replace(" ", "_")
    if word in names:
        return names[word]
    close = difflib.get_close_matches(word[:80], names, n=1)
    advice = f"did you mean {names[close[0]]!r}?" if close else f"choose from {', '.join(vocabulary)}"
    raise ArgumentError(f"{field} {shown(value)} is unknown; {advice}")


def require_field(field: str, allowed: Sequence[str]) -> None:
    if field not in allowed:
        close = difflib.get_close_matches(field[:80].strip().lower(), allowed, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(allowed)}"
        raise ArgumentError(f"the field {shown(field)} is unknown; {advice}")


def require_only(record: Record, allowed: Collection[str], kind: str) -> None:
    """Refuses the fields of other operators' layers."""
    for field in record:
        if field not in allowed and field not in COMMON:
            raise ArgumentError(f"{kind} has no field {shown(field)}")


def passes(record: Record, allowed: Sequence[str], kind: str) -> tuple[str, ...]:
    if odd := [name for name in record.get("passes", ()) if name not in allowed]:
        raise ArgumentError(
            f"{kind} the passes are {', '.join([*allowed[:-2], ' and '.join(allowed[-2:])])}, not {odd[0]}"
        )
    return tuple(record.get("passes", allowed))


def shape(record: Record, field: str) -> Shape:
    if field not in record:
        raise ArgumentError(f"{field} is missing")
    sizes = whole_shape(field, record[field])
    if field == "input" and 0 in sizes:
        raise ArgumentError(f"input {list(sizes)} is empty, so there is nothing to tune")
    return sizes


def flag(record: Record, field: str) -> bool:
    if not isinstance(value := record.get(field, False), bool):
        raise ArgumentError(f"{field} must be true or false, not {value!r}")
    return value


def count(record: Record, field: str, default: int, least: int) -> int:
    if type(value := record.get(field, default)) is not int or not least <= value < MOST_ELEMENTS:
        raise ArgumentError(f"{field} must be a whole number of at least {least}, not {shown(value)}")
    return value


def dtype(record: Record) -> torch.dtype:
    return DTYPES[meaning("dtype", record.get("dtype", "bfloat16"), _DTYPES)]


def is_channels_last(record: Record, field: str, default: bool) -> bool:
    return meaning(field, record[field], _LAYOUTS) == "channels_last" if field in record else default


def layout_name(channels_last: bool) -> str:
    return "channels_last" if channels_last else "contiguous"


def layout(record: Record, tensor: str, sizes: Shape, channels_last: bool, dtype: torch.dtype) -> Layout:
    """That of a tensor with fields of its own, such as `weight_strides`: dense, unless they say otherwise."""
    return _layout(record, tensor, _layout_fields(tensor), sizes, dense_strides(sizes, channels_last), dtype)


def layout_fields(tensor: str, layout: Layout, dense: Shape | None) -> dict[str, object]:
    """The inverse of `layout`."""
    strides, offset = _layout_fields(tensor)
    return ({strides: layout.strides} if layout.strides != dense else {}) | (
        {} if layout.aligned else {offset: 1}
    )


def resized_strides(record: Record, field: str, old: Sequence[int], new: Sequence[int]) -> dict[str, Shape]:
    """A field of strides, if the record has it, for a tensor whose shape changes."""
    return {field: Layout(tuple(record[field])).resized(old, new).strides} if field in record else {}


def with_tensors(record: Record, specs: Iterable[TensorSpec], keys: Sequence[str]) -> list[TensorSpec]:
    """The specs, as the field `tensors` changes them. It may have the `keys` for each."""
    by_name, changes = {spec.name: spec for spec in specs}, record.get("tensors", {})
    if not (isinstance(changes, dict) and all(isinstance(change, dict) for change in changes.values())):
        raise ArgumentError('tensors must be an object such as {"weight": {"dtype": "float32"}}')
    for name, change in changes.items():
        if (spec := by_name.get(name)) is None:
            raise ArgumentError(f"tensors: this layer has no {shown(name)}; choose from {', '.join(by_name)}")
        try:
            for key in change:
                require_field(key, keys)
            known = _DTYPES if spec.dtype.is_floating_point else _INDEX_TYPES
            kind = getattr(torch, meaning("dtype", change.get("dtype", dtype_name(spec.dtype)), known))
            laid = spec.layout and _layout(
                change, name, ("strides", "offset"), spec.shape, spec.strides, kind
            )
        except ArgumentError as error:
            raise ArgumentError(f"tensors: {name}: {error}") from None
        by_name[name] = spec._replace(dtype=kind, layout=laid)
    return list(by_name.values())


def tensors_field(specs: Iterable[TensorSpec], usual: Iterable[TensorSpec]) -> dict[str, object]:
    """The inverse of `with_tensors`."""
    changes = {}
    for spec, other in zip(specs, usual, strict=True):
        change: dict[str, object] = {"dtype": dtype_name(spec.dtype)} if spec.dtype != other.dtype else {}
        change |= {"strides": spec.strides} if spec.strides != other.strides else {}
        if change := change | ({"offset": 1} if spec.aligned != other.aligned else {}):
            changes[spec.name] = change
    return {"tensors": changes} if changes else {}


def _layout_fields(tensor: str) -> tuple[str, str]:
    return f"{tensor}_strides", "offset" if tensor == "input" else f"{tensor}_offset"


def _layout(
    record: Record, tensor: str, fields: tuple[str, str], sizes: Shape, dense: Shape, dtype: torch.dtype
) -> Layout:
    strides = whole_shape(fields[0], record.get(fields[0], dense))
    if len(strides) != len(sizes):
        raise ArgumentError(
            f"{fields[0]} {list(strides)} must have one stride for each axis of {list(sizes)}"
        )
    (offset,) = whole_shape(fields[1], [record.get(fields[1], 0)])
    found = Layout(strides, offset * dtype.itemsize % VECTOR_BYTES == 0)
    if found.span(sizes) >= MOST_ELEMENTS:
        raise ArgumentError(f"{tensor} {list(sizes)} with these strides is larger than any memory")
    return found
