"""A depthwise layer with its batch norms as an operator.

A fused pass is raced against PyTorch's plain passes and bare copies. It serves if its lead is more than
tconv's own plain kernels save. The answer shapes the graph, so it comes before Inductor picks a layout, and
must hold for each that it may pick.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from tconv.hardware.device import DeviceInfo, rates
from tconv.launch.family import Family
from tconv.launch.sizes import Shape
from tconv.ops.conv import records
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.layout import with_layout
from tconv.ops.conv.op import CONV
from tconv.ops.conv.problem import ROLES
from tconv.ops.conv_norm import layer, reference
from tconv.ops.conv_norm.layer import ConvNormLayer
from tconv.ops.conv_norm.problem import (
    BATCH,
    FUSED_BACKWARD,
    FUSED_FORWARD,
    FUSED_PASSES,
    POOLING_FORWARD,
    ConvNormProblem,
)
from tconv.ops.conv_norm.reference import NormTerms, Prologue
from tconv.runtime.decision import Decision
from tconv.runtime.fields import Record
from tconv.runtime.layer import Layer
from tconv.runtime.op import Op, Runner, Unfused
from tconv.tuning.task import Task


@dataclasses.dataclass(frozen=True)
class ConvNorm(Op[ConvNormProblem]):
    problem_types: ClassVar[tuple[type, ...]] = (ConvNormProblem,)
    layer_type: ClassVar[type[ConvNormLayer]] = ConvNormLayer
    fields = layer.FIELDS
    passes = FUSED_PASSES

    def key(self, problem: ConvNormProblem) -> ConvKey:
        return problem.key

    def families(self) -> Sequence[Family]:
        from tconv.ops.conv_norm.task import ConvNormTask

        return ConvNormTask.FAMILIES

    def task(self, problem: ConvNormProblem) -> Task:
        from tconv.ops.conv_norm.task import ConvNormTask

        return ConvNormTask(problem)

    def reference(self, problem: ConvNormProblem) -> Runner:
        return functools.partial(_forward if problem.is_forward else _backward, problem)

    def unfused(self, problem: ConvNormProblem) -> Unfused:
        partner, is_first = problem.partner, problem.kind == FUSED_FORWARD
        replaced = [(self, partner)] if problem.extends_partner else self.plain_parts(problem)
        parts = [*replaced, *[(self, partner)] * bool(partner and is_first)]
        requires = [needed[1:] for needed in problem.requirements if needed.own == problem.kind]
        if partner and not is_first:
            requires.append((f"it builds on {partner.kind}", self, partner))
        if "x" not in problem.spec.channels_last:
            moved = problem.of_spec(problem.spec._replace(channels_last=ROLES["fprop"]))
            requires.append(("channels-last, as Inductor may run it", self, moved))

        def time_us(fused: Decision, found: Sequence[Decision], info: DeviceInfo) -> float | None:
            times = (part.times_us for part in found[: len(replaced)] if part.candidate)
            saved_us = sum(torch_us - kernel_us for kernel_us, torch_us in filter(None, times))
            # The plain backward pass would have to make the activated input again: a read of x, and a write.
            again = sum(2 * problem.x_bytes for backward in found[len(replaced) :] if not backward.candidate)
            spared_us = (problem.shared_bytes + again) / rates(info).memory_bytes
            return fused.times_us and fused.times_us[1] - saved_us - spared_us

        return Unfused(
            parts, time_us, requires, is_optional=problem.kind not in (FUSED_FORWARD, FUSED_BACKWARD)
        )

    def plain_parts(self, problem: ConvNormProblem) -> list[tuple[Op, Any]]:
        """The passes of tconv's that may serve if the layer is not fused."""
        return [(CONV, part) for part in problem.plain]

    def layer(self, record: Record) -> Layer | None:
        return layer.read(self.layer_type, record) if records.is_convolution(record) else None

    def pass_of(self, problem: ConvNormProblem) -> tuple[ConvNormLayer, str]:
        return layer.of_problem(self.layer_type, problem), problem.kind

    def resized(self, record: Record, layer: ConvNormLayer, shape: Shape) -> Record:
        return CONV.resized(record, layer, shape)

    def strides(self, layer: ConvNormLayer) -> Shape:
        return CONV.strides(layer)

    def readings(self, record: Record, layer: ConvNormLayer) -> Sequence[Record]:
        return CONV.readings(record, layer)


CONV_NORM = ConvNorm()


def _forward(
    problem: ConvNormProblem, *given: Any, save_preact: bool = True, into: Any = ()
) -> Sequence[Any]:
    x, weight, bias, *vectors = given
    prologue = Prologue(NormTerms.of(vectors[:4], problem.eps[0]), problem.fusion.before, *vectors[8:])
    with torch.autocast(x.device.type, enabled=False):
        y = reference.forward(
            problem.spec, prologue.apply(x), weight, bias, NormTerms.of(vectors[4:8], problem.eps[1])
        )
    if problem.kind == POOLING_FORWARD:
        return y, reference.pooled(y), None
    return y, *(reference.moments(y) if problem.fusion.after == BATCH else (None, None))


def _backward(
    problem: ConvNormProblem, *given: Any, save_preact: bool = True, into: Any = ()
) -> Sequence[Any]:
    (x, weight, dy, *vectors, gate), statistics, spec = given[:8], given[8:], problem.spec
    prologue = Prologue(NormTerms.of(vectors, problem.eps[0]), problem.fusion.before, gate)
    if problem.fusion.after == BATCH:
        dy = reference.with_moments_gradient(dy, *statistics)
    with torch.autocast(x.device.type, enabled=False):
        dx, dw, sums = reference.backward(x, weight, dy, prologue, reference.torchs_gradients(spec))
    return with_layout(dx, "x" in spec.channels_last), with_layout(dw, "w" in spec.channels_last), sums
