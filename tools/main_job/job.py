"""The job that a user deploys: it converts or compiles a model, and trains it.

    TCONV_CACHE=tuned.json TCONV_ON_MISS=error python -m tools.main_job.job TASK.pt ROUTE

Prints, as JSON, what it computed and who computed each pass.
"""

import json
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from tconv import settings
from tconv.cache.store import open_store
from tconv.hardware import gpu
from tconv.launch.plan import Plan
from tconv.ops import op_of
from tconv.ops.conv.problem import ConvProblem
from tconv.ops.conv_norm.problem import BACKWARD_PASSES, ConvNormProblem
from tools import cudasim
from tools.main_job import training

# Where each of torch's operators takes `transposed`. `groups` comes two later.
_TRANSPOSED_AT = {"aten::convolution": 6, "aten::convolution_backward": 7}


class Outcome(NamedTuple):
    logits: list[list[float]]
    losses: list[float]
    passes: int
    """Those that tconv's kernels computed. A fused backward pass gives both gradients, and counts as two."""
    tuned_passes: int
    """Those of them that ran the config of their entry in the cache."""
    fused_passes: int
    """Those of them that took in their batch norms."""
    launches: int
    """What those passes consist of."""
    executed: int | None
    """The launches whose PTX the simulator executed, but for Inductor's own. None on a real GPU."""
    torch_calls: int
    """Of PyTorch's own depthwise, grouped and transposed convolutions, forward or backward."""


def run(task: training.Task, route: str) -> Outcome:
    plans: list[Plan] = []

    def noted(plan: Plan, *given: Any, call: Any = Plan.__call__, **named: Any) -> object:
        plans.append(plan)
        return call(plan, *given, **named)

    with mock.patch.object(Plan, "__call__", noted):
        # Not counted: tracing a graph, and checking a binary before its first use, call torch's convolutions.
        training.run(task, route, steps=1)
        plans.clear()
        cudasim.launches.clear()
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
            record = training.run(task, route)
    # A fused 1x1 layer is no pass that tconv owes the model.
    fused = [plan for plan in plans if type(plan.problem) is ConvNormProblem]
    fused += [plan for plan in fused if plan.problem.kind in BACKWARD_PASSES]
    passes = [plan for plan in plans if isinstance(plan.problem, ConvProblem)] + fused
    executed = sum(not launch.kernel.startswith("triton_") for launch in cudasim.launches)
    return Outcome(
        *record,
        passes=len(passes),
        tuned_passes=_tuned(passes),
        fused_passes=len(fused),
        launches=sum(len(plan.launches) for plan in plans),
        executed=executed if cudasim.is_active() else None,
        torch_calls=_torch_calls(trace.events()),
    )


def _tuned(plans: Sequence[Plan]) -> int:
    def is_tuned(plan: Plan) -> bool:
        problem: Any = plan.problem
        key = op_of(problem).key(problem)
        entry = open_store(settings.current().cache).exact(gpu.describe(plan.device).name, key)
        return entry is not None and (entry.family, entry.config) == (
            plan.candidate.family.name,
            plan.candidate.config,
        )

    return sum(map(is_tuned, plans))


def _torch_calls(events: Any) -> int:
    # Under autocast an operator calls itself.
    events = [event for event in events if not (event.cpu_parent and event.cpu_parent.name == event.name)]
    calls = ((event.concrete_inputs, _TRANSPOSED_AT.get(event.name)) for event in events)
    return sum(inputs[at] or inputs[at + 2] > 1 for inputs, at in calls if at)


if __name__ == "__main__":
    print(json.dumps(run(torch.load(sys.argv[1], weights_only=False), sys.argv[2])._asdict()))
