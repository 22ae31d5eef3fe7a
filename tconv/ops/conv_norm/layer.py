"""A layer with its batch norms in a workload."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import torch

from tconv.errors import ArgumentError
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv import names, records
from tconv.ops.conv.layer import PAIR, ConvLayer
from tconv.ops.conv.op import CONV
from tconv.ops.conv.problem import ROLES, ConvSpec
from tconv.ops.conv_norm.problem import (
    BATCH,
    FORWARD_PASSES,
    FUSED_ACTIVATIONS,
    FUSED_BACKWARD,
    FUSED_FORWARD,
    FUSED_PASSES,
    POOLING_FORWARD,
    RUNNING,
    STATISTICS_BACKWARD,
    ConvNormProblem,
    Fusion,
    Requirement,
    passes_of,
)
from tconv.runtime import fields
from tconv.runtime.fields import Record, Vocabulary

_NORMS: dict[str, Vocabulary] = {
    "norm_before": {name: records.ACTIVATIONS[name] for name in FUSED_ACTIVATIONS},
    "norm_after": dict.fromkeys((BATCH, RUNNING), ()),
}
FIELDS = (*_NORMS, "gate", "tensors")

_EXTENDED = {POOLING_FORWARD: [FUSED_FORWARD], STATISTICS_BACKWARD: [FUSED_BACKWARD]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvNormLayer(ConvLayer):
    problem_type: ClassVar[type[ConvNormProblem]] = ConvNormProblem

    fusion: Fusion
    vector_dtypes: tuple[torch.dtype | None, ...] = (None,) * 8
    """Those of the norms' vectors. None is the usual."""
    shared_bytes: int = dataclasses.field(default=0, compare=False)
    requirements: tuple[Requirement, ...] = dataclasses.field(default=(), compare=False)
    """Both as in its problem. Only a graph knows them, so a file does not."""

    @classmethod
    def why_unfusable(cls, spec: ConvSpec, fusion: Fusion) -> str | None:
        geometry = spec.geometry
        if fusion.gate:
            return "only a dense 1x1 layer takes a gate"
        if spec.kind != "fprop" or geometry.rank != 2 or geometry.x_width * geometry.y_width != 1:
            return "it is not a depthwise 2D layer with one filter for each channel"
        if geometry.kernel not in ((3, 3), (5, 5)) or geometry.dilation != (1, 1):
            return "its filter is not an undilated 3x3 or 5x5"
        return None if geometry.stride in ((1, 1), (2, 2)) else "its stride is not 1 or 2"

    @property
    def possible_passes(self) -> tuple[str, ...]:
        # A second norm folds in, or an activation follows, only where no gradient is wanted.
        trains = self.fusion.after != RUNNING and not self.spec.activation
        pools = self.fusion.after != BATCH
        return *FORWARD_PASSES[: 1 + pools], *self.fusion.backward_passes() * trains

    @property
    def usual_passes(self) -> tuple[str, ...]:
        """Those of a record that names none. The others depend on what follows the layer."""
        return tuple(name for name in self.possible_passes if name not in _EXTENDED)

    def problem(self, pass_name: str) -> ConvNormProblem:
        spec = self.spec._replace(channels_last=ROLES["fprop"] if "y" in self.spec.channels_last else ())
        forward = self.problem_type.of(FUSED_FORWARD, spec, self.fusion, self.dtype, self.weight, self.bias)
        forward = forward if self.tf32 is None else forward.with_tf32(self.tf32)
        forward = forward._replace(shared_bytes=self.shared_bytes, requirements=self.requirements)
        wanted = {*self.passes, pass_name}
        wanted |= {*self.fusion.backward_passes()} if STATISTICS_BACKWARD in wanted else set()
        wanted -= {POOLING_FORWARD} - {pass_name}
        return passes_of(forward.with_dtypes(self.vector_dtypes), wanted)[pass_name]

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
        norms = {name: value for name, value in zip(FIELDS, self.fusion, strict=False) if value}
        usual = self.replace(vector_dtypes=(None,) * 8).vectors
        return super().fields() | norms | fields.tensors_field(self.vectors, usual)

    def replaced_by(self, pass_name: str) -> tuple[str, ...]:
        plain = ("forward",) if pass_name in FORWARD_PASSES else PAIR
        return (*plain, *_EXTENDED.get(pass_name, ()))

    def companions(self, pass_name: str) -> Sequence[Any]:
        return ()

    def second_order(self) -> None:
        return None

    def contenders(self, passes: Sequence[str], device: torch.device, package: ModuleType) -> None:
        """Only a compiled graph calls its operator."""
        return None


def of_problem(cls: type[ConvNormLayer], problem: ConvNormProblem) -> ConvNormLayer:
    """With that pass alone."""
    plain = problem.layer
    return cls(
        spec=problem.spec,
        dtype=plain.dtype,
        input=plain.x,
        weight=plain.w,
        bias=plain.bias,
        tf32=plain.tf32 if plain.dtype is torch.float32 and problem.dot_type else None,
        passes=(problem.kind,),
        fusion=problem.fusion,
        vector_dtypes=tuple(None if dtype is plain.accumulator else dtype for dtype in problem.vector_dtypes),
    )


def read(cls: type[ConvNormLayer], record: Record) -> ConvLayer | None:
    """None for a convolution that has none of these fields."""
    if record.keys().isdisjoint(_NORMS) and not fields.flag(record, "gate"):
        if odd := [name for name in record.get("passes", ()) if name in FUSED_PASSES]:
            raise ArgumentError(f'the pass "{odd[0]}" needs norm_before or norm_after')
        plain = {name: value for name, value in record.items() if name != "gate"}
        return CONV.layer(plain) if "gate" in record else None
    fields.require_only(record, (*records.FIELDS, *FIELDS), "a convolution")
    members = records.read(record)
    before, after = (
        fields.meaning(name, record[name], _NORMS[name]) if name in record else None for name in _NORMS
    )
    fusion = Fusion(before, after, fields.flag(record, "gate"))
    spec, input = members["spec"], members["input"]
    reason = cls.why_unfusable(spec, fusion)
    if not (input.aligned and input.is_dense(spec.geometry.x_shape, "y" in spec.channels_last)):
        reason = reason or "its input is a view, or lies otherwise than its output"
    if spec.activation and (fusion.after == BATCH or spec.activation.name not in FUSED_ACTIVATIONS):
        reason = reason or f"{spec.activation.name} cannot follow there"
    if reason:
        raise ArgumentError(f"this layer cannot be fused so: {reason}")
    layer = cls(**members, passes=(), fusion=fusion)
    passes = fields.passes(
        {"passes": layer.usual_passes, **record}, layer.possible_passes, "for this fused layer"
    )
    layer = layer.replace(passes=passes)
    present = [vector for vector in layer.vectors if vector.is_present]
    if "tensors" in record and not present:
        raise ArgumentError("tensors names a norm's vectors, and this layer applies no norm")
    changed = {
        new.name: new.dtype for new in fields.with_tensors(record, present, ["dtype"]) if new not in present
    }
    return layer.replace(vector_dtypes=tuple(changed.get(vector.name) for vector in layer.vectors))
