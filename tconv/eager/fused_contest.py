"""Whether a layer is fused with its norms. Importing this imports Triton.

A fused pass is raced against torch's plain passes and bare copies. It serves if its lead is more than
tconv's own plain kernels save. The answer shapes the graph, so it comes before Inductor picks a layout, and
must hold for each that it may pick.
"""

from collections.abc import Sequence

import torch

from tconv.hardware.device import DeviceInfo, rates
from tconv.launch import on_cpu
from tconv.ops.conv_norm.problem import ConvNormProblem
from tconv.ops.conv_norm.task import ConvNormTask
from tconv.settings import Options
from tconv.tuning import forecast, policy
from tconv.tuning.policy import Decision
from tconv.tuning.task import OfflineTask

Place = torch.device | DeviceInfo
"""For a device that is only described, nothing is raced."""


def decisions_for(
    passes: Sequence[ConvNormProblem], device: Place, options: Options, shared_bytes: int = 0
) -> list[Decision]:
    """For a layer's forward pass, and its backward pass if it has one.

    `shared_bytes` are those of the rival's copies that the unfused graph would not make.
    """
    forward, *backward = passes
    rate = rates(device if isinstance(device, DeviceInfo) else on_cpu.device_at(device)).memory_bytes
    first, others = _in_each_layout(forward, device, options, shared_bytes / rate), []
    if first.candidate:
        others = [_in_each_layout(own, device, options, 0) for own in backward]
    if others and others[0].candidate is None:
        # The plain backward pass must then make the activated input again: a read of x, and a write.
        first = _in_each_layout(forward, device, options, (shared_bytes + 2 * forward.x_bytes) / rate)
    if first.candidate is None:
        others = [Decision(None, "the forward pass is not fused")] * len(backward)
    return [first, *others]


def _in_each_layout(
    problem: ConvNormProblem, device: Place, options: Options, handicap_us: float
) -> Decision:
    as_traced = _contest(ConvNormTask(problem), device, options, handicap_us)
    if as_traced.candidate is None or "x" in problem.spec.channels_last or options.backend == "triton":
        return as_traced
    moved = problem.of_spec(problem.spec._replace(channels_last=("x", "w", "y")))
    if (other := _contest(ConvNormTask(moved), device, options, handicap_us)).candidate:
        return as_traced
    return other._replace(reason=f"channels-last, as Inductor may run it: {other.reason}")


def _contest(task: ConvNormTask, device: Place, options: Options, handicap_us: float) -> Decision:
    own = _decision(task, device, options)
    if not isinstance(device, DeviceInfo):
        policy.tell_want(own, task, options)
    if options.backend == "triton" or (lead_us := _saved_us(task, own)) is None:
        return own
    # The plain passes only set the mark here, so a cache without them lacks nothing.
    lenient = options._replace(
        strict=False, on_miss="torch" if options.on_miss == "error" else options.on_miss
    )
    plain_us = sum(_saved_us(other, _decision(other, device, lenient)) or 0 for other in task.plain)
    if lead_us > plain_us + handicap_us:
        return own
    return own._replace(candidate=None, reason=f"{own.reason}: the unfused route is faster")


def _decision(task: OfflineTask, device: Place, options: Options) -> Decision:
    if isinstance(device, DeviceInfo):
        return forecast.foreseen(task, device, options)
    return policy.decision_for(task, device, options)


def _saved_us(task: OfflineTask, decision: Decision) -> float | None:
    """By a kernel that serves and was timed, in proportion to the work."""
    if not (decision.candidate and (entry := decision.entry) and entry.torch_us and entry.triton_us):
        return None
    return (entry.torch_us - entry.triton_us) * (1 if decision.is_borrowed else task.growth_from(entry))
