"""Stands in for `tconv.gpu`, so that the race runs on CPU tensors with a clock that the test sets."""

import torch

from tconv import gpu
from tconv.device import target
from tconv.kernels.plan import Plan


class FakeGpu:
    device = target("sm_90")._replace(name="Fake GPU")

    def __init__(self, monkeypatch):
        self.capturing = False
        self.timed = []
        """What was timed, in order: a choice, or None for torch."""
        self.torch_time = gpu.Timing(1000.0, 10.0)
        self.kernel_time = lambda plan: gpu.Timing(100.0, 10.0)
        monkeypatch.setattr(gpu, "is_gpu", lambda where: True)
        monkeypatch.setattr(gpu, "current", lambda: torch.device("cpu"))
        monkeypatch.setattr(gpu, "describe", lambda where: self.device)
        monkeypatch.setattr(gpu, "is_capturing", lambda where: self.capturing)
        monkeypatch.setattr(gpu, "time_calls", self._time_calls)
        monkeypatch.setattr("tconv.tuning.race.precompile", lambda *arguments: None)

    def _time_calls(self, calls, where, rounds):
        plans = [call.func if isinstance(call.func, Plan) else None for call in calls]
        self.timed += [plan and plan.choice for plan in plans]
        for call, plan in zip(calls, plans, strict=True):
            if plan is None:
                call()
        return [self.kernel_time(plan) if plan else self.torch_time for plan in plans]
