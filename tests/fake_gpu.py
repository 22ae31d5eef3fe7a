"""Stands in for `hardware.gpu`, so that the race runs on CPU tensors with a clock that the test sets."""

import contextlib
import weakref

import torch

from tconv.bench import roofline
from tconv.conv import reference
from tconv.conv.activation import activate
from tconv.conv.problem import Operation
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.kernels.plan import Plan
from tconv.launch import estimate
from tconv.tuning import errands, policy, race, workers


class FakeGpu:
    device = target("sm_90")._replace(name="Fake GPU")
    """No card has this name, so its entries serve no real one."""

    def __init__(self, monkeypatch):
        self.capturing = False
        self.timed = []
        """What was timed, in order: a choice, or None for torch."""
        self.torch_time = gpu.Timing(1000.0, 10.0)
        self.kernel_time = lambda plan: gpu.Timing(100.0, 10.0)
        self.call_time = lambda call: self.torch_time
        """For whatever is not a bare plan: the race's rival, and all that the benchmark times."""
        self.peak_bytes = lambda call: 2**20
        self.head_starts = []
        self.warm = weakref.WeakSet()
        self.spill_bytes = lambda choice: 0
        self._patch = monkeypatch.setattr
        self._patch(gpu, "is_gpu", lambda where: True)
        self._patch(gpu, "current", lambda: torch.device("cpu"))
        self._patch(gpu, "on_this_host", lambda: [torch.device("cpu", index) for index in range(2)])
        self._patch(gpu, "adopt", lambda where: None)
        self._patch(gpu, "describe", lambda where: self.device)
        self._patch(gpu, "is_capturing", lambda where: self.capturing)
        self._patch(gpu, "software", lambda: {"driver": "1.2.3"})
        self._patch(gpu, "peak_bytes", lambda where, call: self.peak_bytes(call))
        self._patch(gpu, "stopwatch", self._stopwatch)
        self._patch(roofline, "_SIZES", {True: (2**12, 16)})
        self._patch(estimate, "estimate", self._figures)

    def skip_the_interpreter(self, after=lambda plan, result: None, in_calls_too=False):
        """Has torch compute what the race's plans would, which is quicker. `after` may spoil the result."""

        class TorchPlan(Plan):
            def __call__(self, first, second, bias, slope=None, sums=None, poison=False):
                operation = Operation(self.problem.kind, self.problem.geometry, ())
                wide_bias = None if bias is None else bias.double()
                run = reference.bind(operation, self.problem.kind)
                wide = run(first.double(), second.double(), wide_bias)
                if sums is not None:
                    sums.copy_(wide)
                if bias is not None and self.problem.kind == "wgrad":
                    bias.copy_(wide_bias)
                wide = activate(wide, self.problem.activation, None if slope is None else slope.double())
                strides = self.problem.layout(self.problem.roles[2]).strides
                result = first.new_empty_strided(wide.shape, strides).copy_(wide)
                after(self, result)
                return result

        for module in (race, policy) if in_calls_too else (race,):
            self._patch(module, "Plan", TorchPlan)

    def _stopwatch(self, where, head_start_us):
        self.head_starts.append(head_start_us)
        return contextlib.nullcontext(Stopwatch(self))

    def _figures(self, problem, choice, device):
        return estimate.Estimate(32, self.spill_bytes(choice), 0, 1.0, 1.0)


class Stopwatch:
    """The first run of each call is cold, and takes a thousand times as long."""

    def __init__(self, fake):
        self._fake, self._laps = fake, []

    def run(self, call):
        plan = call.func if isinstance(getattr(call, "func", None), Plan) else None
        timing = self._fake.kernel_time(plan) if plan else self._fake.call_time(call)
        if call not in self._fake.warm:
            self._fake.warm.add(call)
            self._fake.timed.append(plan and plan.choice)
            timing = gpu.Timing(*(1000 * time for time in timing))
            if plan is None:
                call()
        self._laps.append(timing)

    def read(self):
        return self._laps


def run_tasks_inline(monkeypatch):
    """Has the tuner's tasks run in this process, where a test's patches hold."""

    def inline(pool, function, work, seconds):
        return ((position, workers.attempt(function, task)[0]) for position, task in enumerate(work))

    monkeypatch.setattr(workers.Pool, "map", inline)
    monkeypatch.setattr(errands, "_tracks", {})
