"""Short filters along sequences as an operator: `tconv.causal`, and a plain layer's one-pass backward."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from tconv.errors import ArgumentError
from tconv.hardware.device import DeviceInfo, rates
from tconv.launch.family import Family
from tconv.launch.sizes import Shape
from tconv.ops.causal import benchmark, layer, resizing
from tconv.ops.causal.conv_layer import ShortConvLayer
from tconv.ops.causal.key import OPERATIONS, key_of
from tconv.ops.causal.layer import CausalLayer
from tconv.ops.causal.problem import BACKWARD, MOST_TAPS, UPDATE, CausalProblem, has_one_pass_backward
from tconv.ops.conv import records
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.layer import PASSES
from tconv.ops.conv.op import CONV
from tconv.runtime import fields
from tconv.runtime.decision import Decision
from tconv.runtime.fields import Record, Vocabulary
from tconv.runtime.layer import Layer
from tconv.runtime.op import Op, Unfused
from tconv.tuning.task import Task

# With an activation, the pair needs the preact stored, and then a pass that reads it and dy, and writes.
_TENSORS_OF_AN_ACTIVATION = 4


@dataclasses.dataclass(frozen=True)
class Causal(Op[CausalProblem]):
    problem_types = (CausalProblem,)
    fields = layer.FIELDS
    passes = ("forward", BACKWARD)
    benchmark_layers = Path(__file__).with_name("layers.json")
    peers: ClassVar = benchmark.PEERS

    def key(self, problem: CausalProblem) -> ConvKey:
        return key_of(problem)

    def families(self) -> Sequence[Family]:
        from tconv.ops.causal.task import CausalTask

        return CausalTask.FAMILIES

    def task(self, problem: CausalProblem) -> Task:
        from tconv.ops.causal.task import BackwardTask, CausalTask

        return BackwardTask(problem) if problem.spec else CausalTask(problem)

    def unfused(self, problem: CausalProblem) -> Unfused | None:
        if problem.spec is None:
            return None

        def time_us(_: Decision, pair: Sequence[Decision], info: DeviceInfo) -> float | None:
            times = [part.times_us[0 if part.candidate else 1] for part in pair if part.times_us]
            moved = _TENSORS_OF_AN_ACTIVATION * problem.tensor("dy").elements * problem.dtype.itemsize
            activation_us = bool(problem.activation) * moved / rates(info).memory_bytes
            return sum(times) + activation_us if len(times) == len(pair) else None

        return Unfused(
            [(CONV, part) for part in problem.pair], time_us, is_optional=True, is_raced_in_a_step=True
        )

    def operations(self, record: Record) -> Vocabulary:
        return dict.fromkeys(OPERATIONS.values(), ())

    def layer(self, record: Record) -> Layer | None:
        if record.get("op") in OPERATIONS.values():
            return layer.read(record)
        is_named = BACKWARD in record.get("passes", ())
        if not records.is_convolution(record):
            return None
        if has_one_pass_backward((members := records.read(record))["spec"]):
            fields.require_only(record, CONV.fields, "a convolution")
            passes = (
                fields.passes(record, (*PASSES, BACKWARD), "for this layer") if "passes" in record else PASSES
            )
            return ShortConvLayer(**members, passes=passes)
        if is_named:
            raise ArgumentError(
                f'the pass "backward" is for depthwise 1D layers of two channels or more, with stride 1, '
                f"dilation 1 and at most {MOST_TAPS} taps; use input_grad and weight_grad"
            )
        return None

    def pass_of(self, problem: CausalProblem) -> tuple[Layer, str]:
        found = ShortConvLayer.of_backward(problem) if problem.spec else layer.of_problem(problem)
        return found, found.passes[-1]

    def resized(self, record: Record, layer: CausalLayer | ShortConvLayer, shape: Shape) -> Record:
        if isinstance(layer, ShortConvLayer):
            return CONV.resized(record, layer, shape)
        # Packed sequences always make a batch of one.
        return resizing.resized(record, layer, (1, *shape[1:]) if "sequences" in record else shape)

    def strides(self, layer: CausalLayer | ShortConvLayer) -> Shape:
        """A step of decoding has as many tokens whatever the length so far."""
        return () if isinstance(layer, CausalLayer) and layer.kind == UPDATE else (1,)


CAUSAL_OP = Causal()
