"""A 1x1 layer with its batch norms as an operator.

Unfused, it is PyTorch's. So no cache lacks anything for want of its entries, and its passes are never misses.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tconv.launch.family import Family
from tconv.ops.conv import records
from tconv.ops.conv_norm.op import ConvNorm
from tconv.ops.conv_norm.problem import ConvNormProblem
from tconv.ops.pointwise.layer import PointwiseLayer
from tconv.ops.pointwise.problem import PointwiseProblem
from tconv.runtime import fields
from tconv.runtime.fields import Record
from tconv.runtime.layer import Layer
from tconv.runtime.op import Op, Unfused
from tconv.tuning.task import Task


@dataclasses.dataclass(frozen=True)
class Pointwise(ConvNorm):
    problem_types = (PointwiseProblem,)
    layer_type = PointwiseLayer

    def families(self) -> Sequence[Family]:
        from tconv.ops.pointwise.task import PointwiseTask

        return PointwiseTask.FAMILIES

    def task(self, problem: ConvNormProblem) -> Task:
        from tconv.ops.pointwise.task import PointwiseTask

        return PointwiseTask(problem)

    def unfused(self, problem: ConvNormProblem) -> Unfused:
        return super().unfused(problem)._replace(is_optional=True)

    def plain_parts(self, problem: ConvNormProblem) -> list[tuple[Op, Any]]:
        return []

    def layer(self, record: Record) -> Layer | None:
        has_one_tap = records.is_convolution(record) and set(fields.shape(record, "weight")[2:]) == {1}
        return super().layer(record) if has_one_tap and record.get("groups", 1) == 1 else None


POINTWISE = Pointwise()
