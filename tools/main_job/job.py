"""The job that a user deploys: it converts a model and trains it. Prints, as JSON, who computed each pass.

TCONV_CACHE=tuned.json TCONV_ON_MISS=error TCONV_BACKEND=triton python -m tools.main_job.job MODEL
"""

import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, cast
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

import tconv
from tconv import settings
from tconv.cache.store import open_store
from tconv.conv.key import ConvolutionKey
from tconv.conv.problem import Problem
from tconv.hardware import gpu
from tconv.launch.plan import Plan
from tools import ptxrun
from tools.main_job.models import TASKS, Task, fresh_model, train

TARGET = "sm_90"
# Where each of torch's operators takes `transposed`. `groups` comes two later.
_TRANSPOSED_AT = {"aten::convolution": 6, "aten::convolution_backward": 7}


class Outcome(NamedTuple):
    losses: list[float]
    passes: int
    """Those that tconv's kernels computed."""
    tuned_passes: int
    """Those of them that ran the config of their entry in the cache."""
    launches: int
    """What those passes consist of."""
    ptx_runs: int | None
    """The launches whose PTX was executed. None on a GPU."""
    torch_calls: int
    """Of PyTorch's own depthwise, grouped and transposed convolutions, forward or backward."""


def prepare_device() -> torch.device:
    """The GPU if there is one. TF32 is off, since PyTorch and Triton round to it in different ways."""
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    return gpu.current() or torch.device("cpu")


def run(task: Task, where: torch.device) -> Outcome:
    model = fresh_model(task, where)
    tconv.convert(model)
    with (
        ptxrun.compiled(TARGET) if where.type == "cpu" else contextlib.nullcontext() as runs,
        mock.patch.object(Plan, "__call__", autospec=True, side_effect=Plan.__call__) as calls,
        profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace,
    ):
        losses = train(task, model)
    plans = [call.args[0] for call in calls.call_args_list]
    passes = [plan for plan in plans if isinstance(plan.problem, Problem)]  # Not an activation's gradient.
    launches, ptx_runs = sum(len(plan.launches) for plan in plans), None if runs is None else len(runs)
    return Outcome(losses, len(passes), _tuned(passes), launches, ptx_runs, _torch_calls(trace.events()))


def _tuned(plans: Sequence[Plan]) -> int:
    entries = open_store(settings.current().cache).entries()
    stored = {entry.key: (entry.family, entry.config) for entry in entries}
    return sum(
        stored.get(ConvolutionKey.of(cast(Problem, plan.problem)))
        == (plan.choice.family.name, plan.choice.config)
        for plan in plans
    )


def _torch_calls(events: Any) -> int:
    calls = ((event.concrete_inputs, _TRANSPOSED_AT.get(event.name)) for event in events)
    return sum(inputs[at] or inputs[at + 2] > 1 for inputs, at in calls if at)


if __name__ == "__main__":
    print(json.dumps(run(TASKS[sys.argv[1]], prepare_device())._asdict()))
