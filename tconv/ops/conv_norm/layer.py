"""A depthwise layer with its batch norms in a workload."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from tconv.errors import ArgumentError
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv import names, records
from tconv.ops.conv.layer import PAIR, ConvLayer
from tconv.ops.conv.problem import ROLES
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
from tconv.runtime import fields
from tconv.runtime.fields import Record, Vocabulary

_NORMS: dict[str, Vocabulary] = {
    "norm_before": {name: records.ACTIVATIONS[name] for name in FUSED_ACTIVATIONS},
    "norm_after": dict.fromkeys((BATCH, RUNNING), ()),
}
FIELDS = (*_NORMS, "tensors")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvNormLayer(ConvLayer):
    fusion: Fusion
    vector_dtypes: tuple[torch.dtype | None, ...] = (None,) * 8
    """Those of the norms' vectors. None is the usual."""
    shared_bytes: int = dataclasses.field(default=0, compare=False)
    """As in its problem. Only a graph knows them, so a file does not."""

    def problem(self, pass_name: str) -> ConvNormProblem:
        spec = self.spec._replace(channels_last=ROLES["fprop"] if "y" in self.spec.channels_last else ())
        forward = ConvNormProblem.of(FUSED_FORWARD, spec, self.fusion, self.dtype, self.weight, self.bias)
        forward = forward.with_dtypes(self.vector_dtypes)._replace(shared_bytes=self.shared_bytes)
        return passes_of(forward, FUSED_BACKWARD in (*self.passes, pass_name))[FUSED_PASSES.index(pass_name)]

    @property
    def vectors(self) -> list[TensorSpec]:
        forward = self.problem(FUSED_FORWARD)
        return [*forward.norm(0), *forward.norm(1)]

    @property
    def shape_name(self) -> str:
        return names.layer_name(self.spec, "fused")

    @property
    def remark(self) -> str:
        return f"fused as {self.fusion}"

    def fields(self) -> dict[str, object]:
        norms = {f"norm_{side}": value for side, value in self.fusion._asdict().items() if value}
        usual = self.replace(vector_dtypes=(None,) * 8).vectors
        return super().fields() | norms | fields.tensors_field(self.vectors, usual)

    def replaced_by(self, pass_name: str) -> tuple[str, ...]:
        return ("forward",) if pass_name == FUSED_FORWARD else PAIR

    def companions(self, pass_name: str) -> Sequence[Any]:
        return ()

    def second_order(self) -> None:
        return None

    def contenders(self, passes: Sequence[str], device: torch.device, package: ModuleType) -> None:
        """Only a compiled graph calls its operator."""
        return None


def of_problem(problem: ConvNormProblem) -> ConvNormLayer:
    """With that pass alone."""
    plain = problem.layer
    return ConvNormLayer(
        spec=problem.spec,
        dtype=plain.dtype,
        input=plain.x,
        weight=plain.w,
        bias=plain.bias,
        passes=(problem.kind,),
        fusion=problem.fusion,
        vector_dtypes=tuple(None if dtype is plain.accumulator else dtype for dtype in problem.vector_dtypes),
    )


def read(record: Record) -> ConvNormLayer | None:
    """None for a convolution without norms."""
    if record.keys().isdisjoint(_NORMS):
        if odd := [name for name in record.get("passes", ()) if name in FUSED_PASSES]:
            raise ArgumentError(f'the pass "{odd[0]}" needs norm_before or norm_after')
        return None
    fields.require_only(record, (*records.FIELDS, *FIELDS), "a convolution")
    members = records.read(record)
    fusion = Fusion(
        *(
            fields.meaning(field, record[field], _NORMS[field]) if field in record else None
            for field in _NORMS
        )
    )
    spec, input = members["spec"], members["input"]
    reason = why_unfusable(spec)
    if not (input.aligned and input.is_dense(spec.geometry.x_shape, "y" in spec.channels_last)):
        reason = reason or "its input is a view, or lies otherwise than its output"
    if spec.activation and (fusion.after == BATCH or spec.activation.name not in FUSED_ACTIVATIONS):
        reason = reason or f"{spec.activation.name} cannot follow there"
    if reason:
        raise ArgumentError(f"no norm can join this layer: {reason}")
    # A second norm folds in, or an activation follows, only where no gradient is wanted.
    trains = fusion.before and fusion.after != RUNNING and not spec.activation
    passes = fields.passes(record, FUSED_PASSES if trains else [FUSED_FORWARD], "with these norms")
    layer = ConvNormLayer(**members, passes=passes, fusion=fusion)
    present = [vector for vector in layer.vectors if vector.is_present]
    changed = {
        new.name: new.dtype for new in fields.with_tensors(record, present, ["dtype"]) if new not in present
    }
    return layer.replace(vector_dtypes=tuple(changed.get(vector.name) for vector in layer.vectors))
