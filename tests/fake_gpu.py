"""Stands in for `hardware.gpu`, so that the race runs on CPU tensors with a clock that the test sets."""

import contextlib
import sys
import weakref

import torch

from tconv.bench import roofline
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.launch import estimate
from tconv.launch.plan import Plan
from tconv.ops.conv import reference
from tconv.ops.conv.activation import activate
from tconv.ops.conv.problem import ConvSpec
from tconv.ops.conv.task import ConvTask
from tconv.tuning import worker_calls, workers
from tconv.tuning.race import Race


class FakeGpu:
    info = target("sm_90")._replace(name="Fake GPU")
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
        self.spill_bytes = lambda candidate: 0
        self._patch = monkeypatch.setattr
        self._patch(gpu, "is_gpu", lambda device: True)
        self._patch(gpu, "current", lambda: torch.device("cpu"))
        self._patch(gpu, "on_this_host", lambda: [torch.device("cpu", index) for index in range(2)])
        self._patch(gpu, "adopt", lambda device: None)
        self._patch(gpu, "describe", lambda device: self.info)
        self._patch(gpu, "is_capturing", lambda device: self.capturing)
        self._patch(gpu, "software", lambda: {"driver": "1.2.3"})
        self._patch(gpu, "peak_bytes", lambda device, call: self.peak_bytes(call))
        self._patch(gpu, "stopwatch", self._stopwatch)
        self._patch(roofline, "_SIZES", {True: (2**12, 16)})
        self._patch(estimate, "estimate", self._figures)

    def skip_the_interpreter(self, after=lambda plan, result: None, in_calls_too=False):
        """Has torch compute what the race's plans would, which is quicker. `after` may spoil the result."""

        class TorchPlan(Plan):
            def __call__(self, first, second, bias=None, slope=None, save_preact=True, poison=False):
                problem = self.problem
                run = reference.bind(ConvSpec(problem.kind, problem.geometry, ()), problem.kind)
                wide = run(first.double(), second.double(), None if bias is None else bias.double())
                values = [
                    activate(wide, problem.activation, None if slope is None else slope.double()),
                    reference.sum_per_channel(second.double()) if problem.kind == "wgrad" else wide,
                ]
                results = [
                    first.new_empty_strided(spec.shape, spec.strides).copy_(own) if spec.is_present else None
                    for spec, own in zip(problem.tensors[-2:], values, strict=True)
                ]
                after(self, results[0])
                return results

        def bind(task, *arguments):
            is_in_a_race = sys._getframe(1).f_code is Race.require_right.__code__
            return (TorchPlan if in_calls_too or is_in_a_race else Plan)(task.problem, *arguments)

        self._patch(ConvTask, "bind", bind)

    def _stopwatch(self, device, head_start_us):
        self.head_starts.append(head_start_us)
        return contextlib.nullcontext(Stopwatch(self))

    def _figures(self, problem, candidate, device, save_preact=True):
        return estimate.Estimate(32, self.spill_bytes(candidate), 0, 1.0, 1.0)


class Stopwatch:
    """The first run of each call is cold, and takes a thousand times as long."""

    def __init__(self, fake):
        self._fake, self._laps = fake, []

    def run(self, call):
        plan = call.func if isinstance(getattr(call, "func", None), Plan) else None
        timing = self._fake.kernel_time(plan) if plan else self._fake.call_time(call)
        if call not in self._fake.warm:
            self._fake.warm.add(call)
            self._fake.timed.append(plan and plan.candidate)
            timing = gpu.Timing(*(1000 * time for time in timing))
            if plan is None:
                call()
        self._laps.append(timing)

    def read(self):
        return self._laps


def run_tasks_inline(monkeypatch):
    """Has the tuner's errands run in this process, where a test's patches hold."""

    def inline(pool, function, work, seconds):
        return ((position, workers.attempt(function, errand)[0]) for position, errand in enumerate(work))

    monkeypatch.setattr(workers.Pool, "map", inline)
    monkeypatch.setattr(worker_calls, "_held", worker_calls._Held())
