"""A call of `tconv.causal` in a workload. docs/formats.md describes its fields."""

import dataclasses
import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from tconv.errors import ArgumentError
from tconv.launch.layout import Layout, dense_strides
from tconv.launch.sizes import Shape
from tconv.launch.tensors import TensorSpec, dtype_name
from tconv.ops.causal import benchmark, problem
from tconv.ops.causal.key import OPERATIONS
from tconv.ops.causal.problem import BACKWARD, CAUSAL, STATES, TENSORS, UPDATE, CausalProblem, given_spec
from tconv.ops.conv.layout import is_channels_last
from tconv.runtime import fields
from tconv.runtime.contenders import Contenders
from tconv.runtime.fields import Record
from tconv.runtime.layer import Layer

_INPUT = ("input", "dtype", "layout", "input_strides", "offset", "tensors")
_FILTER = (*_INPUT, "weight", "bias", "activation")
_FIELDS_OF = {
    CAUSAL: (*_FILTER, "seq_idx", "sequences", "initial_states", "final_states"),
    UPDATE: (*_FILTER, "state_length", "state_rows", "cache_seqlens"),
    STATES: (*_INPUT, "sequences", "state_length"),
}
FIELDS = tuple(dict.fromkeys(field for names in _FIELDS_OF.values() for field in names))

_ACTIVATIONS = {"linear": ("none", "identity"), "silu": ("swish",)}
_OF_BACKWARD = ("dy", "dfinal", "dx")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CausalLayer(Layer):
    kind: str
    """That of its forward pass."""
    given: tuple[TensorSpec, ...]
    """The tensors that its passes are given, x first."""
    activation: str | None
    cells: int | None
    """Those of the states that its forward pass returns, if it does."""

    def problem(self, pass_name: str) -> CausalProblem:
        if pass_name == BACKWARD:
            return problem.of_call(BACKWARD, self._with_gradient(), self.activation, None)
        given = [spec for spec in self.given if spec.name not in _OF_BACKWARD]
        return problem.of_call(self.kind, given, self.activation, self.cells)

    @property
    def shape_name(self) -> str:
        (_, channels, length), taps = self.input_shape, self.problem("forward").taps
        return f"{OPERATIONS[self.kind]}_c{channels}_k{taps}_i{length}"

    @property
    def input_shape(self) -> Shape:
        return self.given[0].shape

    @property
    def is_channels_last(self) -> bool:
        return is_channels_last(self.input_shape, self.given[0].strides)

    @property
    def filter(self) -> tuple[object, ...]:
        channels = self.input_shape[1]
        return False, (channels, 1, self.problem("forward").taps), (1,), (1,), channels

    def why_torch(self, backend: str) -> str | None:
        return problem.why_torch(self.problem("forward").taps, backend)

    def with_gradient_of(self, other: Layer) -> "CausalLayer":
        gradients = [spec for spec in getattr(other, "given", ()) if spec.name in _OF_BACKWARD]
        return self.replace(
            given=(*(spec for spec in self.given if spec.name not in _OF_BACKWARD), *gradients)
        )

    def fields(self) -> dict[str, object]:
        x, named = self.given[0], {spec.name: spec for spec in self.given}
        assert x.layout
        found: dict[str, object] = {
            "op": OPERATIONS[self.kind],
            "input": x.shape,
            **({"weight": named["weight"].shape, "bias": "bias" in named} if "weight" in named else {}),
            "dtype": dtype_name(x.dtype),
            "layout": fields.layout_name(self.is_channels_last),
            **fields.layout_fields("input", x.layout, dense_strides(x.shape, self.is_channels_last)),
        }
        optional = {
            "activation": self.activation,
            "seq_idx": "seq_idx" in named,
            "initial_states": "initial" in named,
            "final_states": self.kind == CAUSAL and self.cells is not None,
            "cache_seqlens": "cache_seqlens" in named,
        }
        found |= {field: value for field, value in optional.items() if value}
        if "cu_seqlens" in named:
            found["sequences"] = named["cu_seqlens"].shape[0] - 1
        if self.kind != CAUSAL:
            found["state_length"] = named["state"].shape[2] if self.kind == UPDATE else self.cells
        if "state_indices" in named:
            found["state_rows"] = named["state"].shape[0]
        usual = {spec.name: spec for spec in _usual_tensors(self.kind, found, x)}
        changes = fields.tensors_field(self.given[1:], [usual[spec.name] for spec in self.given[1:]])
        # These are there only if they are named.
        named_only: dict[str, object] = {
            spec.name: {} for spec in self.given if spec.name in _OF_BACKWARD[1:]
        }
        tensors = named_only | changes.get("tensors", {})  # type: ignore[operator]
        return found | ({"tensors": tensors} if tensors else {})

    def contenders(self, passes: Sequence[str], device: torch.device, package: ModuleType) -> Contenders:
        given = self._with_gradient() if self.kind == CAUSAL else self.given
        return benchmark.contenders(self.problem("forward"), given, passes, device, package.causal)

    def _with_gradient(self) -> Sequence[TensorSpec]:
        has_own = any(spec.name == "dy" for spec in self.given)
        return self.given if has_own else (*self.given, _usual_gradient(self.given[0]))


def of_call(
    kind: str,
    tensors: Sequence[Tensor | None],
    activation: str | None,
    cells: int | None,
    passes: Sequence[str],
) -> CausalLayer:
    """`tensors` are those that a pass of this kind is given."""
    given = tuple(specs_of(kind, tensors))
    kind = CAUSAL if kind == BACKWARD else kind
    return CausalLayer(kind=kind, given=given, activation=activation, cells=cells, passes=tuple(passes))


def of_problem(problem: CausalProblem) -> CausalLayer:
    """With that pass alone."""
    given = tuple(spec for spec in problem.tensors if spec.is_present and spec.is_given)
    kind, name = (CAUSAL, BACKWARD) if problem.kind == BACKWARD else (problem.kind, "forward")
    final = problem.get("final")
    return CausalLayer(
        kind=kind,
        given=tuple(spec for spec in given if spec != _usual_gradient(given[0])),
        activation=problem.activation,
        cells=final.shape[2] if final else None,
        passes=(name,),
    )


def specs_of(kind: str, tensors: Sequence[Tensor | None]) -> list[TensorSpec]:
    named = (
        (name, tensor) for name, tensor in zip(TENSORS[kind], tensors, strict=False) if tensor is not None
    )
    return [given_spec(name, tensor.dtype, tuple(tensor.shape), Layout.of(tensor)) for name, tensor in named]


def read(record: Record) -> CausalLayer:
    kind = next(kind for kind in _FIELDS_OF if OPERATIONS[kind] == record["op"])
    fields.require_only(record, _FIELDS_OF[kind], f'the op "{record["op"]}"')
    if len(shape := fields.shape(record, "input")) != 3:
        raise ArgumentError(f"input must be [batch, channels, tokens], not {list(shape)}")
    dtype, is_last = fields.dtype(record), fields.is_channels_last(record, "layout", False)
    x = given_spec("x", dtype, shape, fields.layout(record, "input", shape, is_last, dtype))
    usual = _usual_tensors(kind, record, x)
    if max(math.prod(spec.shape) for spec in (x, *usual)) >= fields.MOST_ELEMENTS:
        raise ArgumentError(f"input {list(shape)} with these fields is larger than any memory")
    specs = fields.with_tensors(record, usual, ("dtype", "strides", "offset"))
    given = [
        spec for spec in specs if spec.name not in _OF_BACKWARD or spec.name in record.get("tensors", {})
    ]
    for spec in given:
        if spec.access == "update" and any(
            size > 1 and not step for size, step in zip(spec.shape, spec.strides, strict=True)
        ):
            raise ArgumentError(f"{spec.name} is written to, so none of its strides can be 0")
    activation = fields.meaning("activation", record.get("activation", "linear"), _ACTIVATIONS)
    cells = fields.count(record, "state_length", 0, 1) if kind == STATES else None
    if fields.flag(record, "final_states"):
        cells = given[0].shape[1] - 1
    passes = fields.passes(record, ("forward", BACKWARD) if kind == CAUSAL else ("forward",), "for this op")
    return CausalLayer(
        kind=kind,
        given=(x, *given),
        activation=None if activation == "linear" else activation,
        cells=cells,
        passes=passes,
    )


def _usual_tensors(kind: str, record: Record, x: TensorSpec) -> list[TensorSpec]:
    """All that the fields give a layer beside x, before `tensors` changes them."""
    (batch, channels, length), specs = x.shape, []

    def add(name: str, shape: Shape, dtype: torch.dtype = x.dtype, channels_last: bool = False) -> None:
        specs.append(given_spec(name, dtype, shape, Layout(dense_strides(shape, channels_last))))

    sequences, taps = batch, 1
    if kind != STATES:
        if (
            len(weight := fields.shape(record, "weight")) != 2
            or weight[0] != channels
            or not (taps := weight[1])
        ):
            raise ArgumentError(f"weight must be [channels = {channels}, width], not {list(weight)}")
        add("weight", weight)
        if fields.flag(record, "bias"):
            add("bias", (channels,))
    if fields.flag(record, "seq_idx"):
        if "sequences" in record or fields.flag(record, "final_states"):
            raise ArgumentError("seq_idx cannot go with sequences or final_states")
        add("seq_idx", (batch, length), torch.int32)
    if "sequences" in record or kind == STATES:
        if batch != 1:
            raise ArgumentError(f"packed sequences need a batch of 1, not {batch}")
        add("cu_seqlens", ((sequences := fields.count(record, "sequences", 1, 1)) + 1,), torch.int32)
    if fields.flag(record, "initial_states"):
        add("initial", (sequences, channels, taps - 1), channels_last=True)
    if kind == UPDATE:
        cells = fields.count(record, "state_length", taps, max(taps - 1, 1))
        add("state", (fields.count(record, "state_rows", batch, 1), channels, cells))
        if fields.flag(record, "cache_seqlens"):
            add("cache_seqlens", (batch,), torch.int32)
        if "state_rows" in record:
            add("state_indices", (batch,), torch.int32)
    if kind == CAUSAL:
        specs.append(dy := _usual_gradient(x))
        add("dfinal", (sequences, channels, taps - 1), channels_last=True)
        specs.append(dy._replace(name="dx", access="update"))
    return specs


def _usual_gradient(x: TensorSpec) -> TensorSpec:
    return problem.like("dy", x)._replace(access="read")
