"""The convolutions as an operator."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tconv.launch.family import Family
from tconv.launch.sizes import Shape
from tconv.ops.conv import records, reference
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.layer import PASSES, ConvLayer
from tconv.ops.conv.problem import ActivationGradient, ConvProblem
from tconv.runtime import fields
from tconv.runtime.fields import Record, Vocabulary
from tconv.runtime.op import Op, Runner
from tconv.tuning.task import Task


@dataclasses.dataclass(frozen=True)
class Conv(Op[ConvProblem | ActivationGradient]):
    problem_types = (ConvProblem, ActivationGradient)
    fields = records.FIELDS
    passes = PASSES

    def key(self, problem: ConvProblem | ActivationGradient) -> ConvKey:
        return ConvKey.of(problem if isinstance(problem, ConvProblem) else problem.forward)

    def families(self) -> Sequence[Family]:
        from tconv.ops.conv.task import ConvTask

        return ConvTask.FAMILIES

    def task(self, problem: ConvProblem | ActivationGradient) -> Task:
        from tconv.ops.conv.task import ActivationGradientTask, ConvTask

        return ConvTask(problem) if isinstance(problem, ConvProblem) else ActivationGradientTask(problem)

    def reference(self, problem: ConvProblem | ActivationGradient) -> Runner | None:
        """An activation is left to the caller, so that autograd sees PyTorch's own operator for it."""
        if not isinstance(problem, ConvProblem) or problem.activation:
            return None
        one_pass, sums_bias = (
            reference.bind(problem.call, problem.kind),
            problem.bias and problem.kind == "wgrad",
        )

        def run(*given: Any, save_preact: bool = True, into: Any = ()) -> Sequence[Tensor]:
            first, second, bias, *_ = (*given, None)
            # A Function's result cannot be changed in place if it is a view, as a crop or a new layout is.
            result = one_pass(first, second, bias).detach()
            return (result, reference.sum_per_channel(second)) if sums_bias else (result,)

        return run

    def operations(self, record: Record) -> Vocabulary:
        rank = len(fields.shape(record, "weight")) - 2 if "weight" in record else 2
        transposed = (f"conv_transpose{rank}d", f"convtranspose{rank}d", "convtranspose")
        return {"conv": (f"conv{rank}d",), "conv_transpose": transposed}

    def layer(self, record: Record) -> ConvLayer | None:
        if not records.is_convolution(record):
            return None
        fields.require_only(record, self.fields, "a convolution")
        return ConvLayer(**records.read(record), passes=fields.passes(record, PASSES, "for a convolution"))

    def pass_of(self, problem: ConvProblem | ActivationGradient) -> tuple[ConvLayer, str] | None:
        if not isinstance(problem, ConvProblem):
            return None
        return (layer := ConvLayer.of(problem)), layer.passes[0]

    def resized(self, record: Record, layer: ConvLayer, shape: Shape) -> Record:
        return records.resized(record, layer.spec, shape)

    def strides(self, layer: ConvLayer) -> Shape:
        return layer.spec.geometry.stride

    def readings(self, record: Record, layer: ConvLayer) -> Sequence[Record]:
        return records.readings(record, layer.spec)


CONV = Conv()
