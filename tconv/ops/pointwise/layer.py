"""A 1x1 layer with its batch norms in a workload."""

import dataclasses

from tconv.ops.conv import names
from tconv.ops.conv.problem import ConvSpec
from tconv.ops.conv_norm.layer import ConvNormLayer
from tconv.ops.conv_norm.problem import FUSED_FORWARD, RUNNING, Fusion
from tconv.ops.pointwise.problem import PointwiseProblem, is_pointwise


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointwiseLayer(ConvNormLayer):
    problem_type = PointwiseProblem

    @classmethod
    def why_unfusable(cls, spec: ConvSpec, fusion: Fusion) -> str | None:
        if not is_pointwise(spec):
            return "a dense layer must be 2D and 1x1, with no stride and no padding"
        if fusion.after == RUNNING or spec.activation:
            return "after a 1x1 layer, only the batch's statistics are fused"
        return None if "y" in spec.channels_last else "a 1x1 layer must be channels-last"

    @property
    def possible_passes(self) -> tuple[str, ...]:
        return FUSED_FORWARD, *self.fusion.backward_passes()

    @property
    def usual_passes(self) -> tuple[str, ...]:
        return self.possible_passes

    @property
    def shape_name(self) -> str:
        return names.layer_name(self.spec, "pointwise")

    def why_torch(self, backend: str) -> None:
        return None

    def replaced_by(self, pass_name: str) -> tuple[str, ...]:
        """Unfused, it has no passes of tconv's."""
        return tuple(name for name in super().replaced_by(pass_name) if name in self.possible_passes)
