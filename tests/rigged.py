"""Planted times and faults. `python -m tests.rigged tune ...` runs `tconv` on the simulator with them, and
with real worker processes.

There RIG_LOG names a file that gets a line for each plan that runs, and RIG_FAULTS maps a candidate's text to
a fault.
"""

import ctypes
import json
import os
import time
from pathlib import Path

import pytest
import torch

from tconv.bench import roofline
from tconv.hardware import gpu
from tconv.launch import estimate
from tconv.launch.figures import Estimate
from tconv.launch.plan import Plan
from tconv.tuning import workers
from tconv.tuning.family_task import FamilyTask


def plant_times(monkeypatch, timing_of):
    """Each lap on a GPU takes `timing_of(call)`, and runs nothing. The roofline's tensors are tiny."""
    monkeypatch.setattr(gpu.Stopwatch, "run", lambda watch, call: watch._laps.append(timing_of(call)))
    monkeypatch.setattr(gpu.Stopwatch, "read", lambda watch: watch._laps)
    monkeypatch.setitem(roofline._SIZES, True, (2**12, 16))


def plant_kernel_times(monkeypatch, kernel_us=lambda plan: 100.0, other_us=1000.0):
    """`other_us` is for whatever is not a bare plan: a race's rival, and all that the benchmark times."""

    def timing_of(call):
        plan = getattr(call, "func", None)
        return gpu.Timing(kernel_us(plan) if isinstance(plan, Plan) else other_us, 10.0)

    plant_times(monkeypatch, timing_of)


def plant_estimates(monkeypatch, bound_us=lambda problem, candidate: 1.0):
    """For a search without a GPU whose subject is not the kernels. None is compiled or interpreted."""

    def planted(problem, candidate, info):
        return Estimate(32, 0, 0, 1.0, bound_us(problem, candidate))

    monkeypatch.setattr(estimate, "estimate", planted)
    monkeypatch.setattr(FamilyTask, "check_without_gpu", lambda task, candidate, info: None)


def after_each_plan(monkeypatch, after):
    """Calls `after` with each plan that has run and its first result, which it may spoil."""
    run = Plan.__call__

    def followed(plan, *tensors, **named):
        results = run(plan, *tensors, **named)
        after(plan, results[0])
        return results

    monkeypatch.setattr(Plan, "__call__", followed)


def install():
    faults, stock_estimate = json.loads(os.environ.get("RIG_FAULTS", "{}")), estimate.estimate

    def after(plan, result):
        fault = faults.get(str(plan.candidate))
        line = {"length": plan.problem.geometry.x_size[0], "candidate": str(plan.candidate)}
        with Path(os.environ["RIG_LOG"]).open("a") as log:
            log.write(json.dumps(line | {"gpu": plan.device.index, "process": os.getpid()}) + "\n")
        if fault == "wrong":
            result.add_(1)
        elif fault == "hang":
            time.sleep(600)
        elif fault == "crash":
            ctypes.string_at(0)
        elif fault == "illegal access":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def faulty_estimate(problem, candidate, info):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
        if faults.get(str(candidate)) == "compiler crash":
            print("LLVM ERROR: out of luck", flush=True)
            os._exit(70)
        return stock_estimate(problem, candidate, info)

    torch.set_num_threads(1)
    patch = pytest.MonkeyPatch()
    patch.setattr(workers, "_PROGRAM", f"import tests.rigged; tests.rigged.install(); {workers._PROGRAM}")
    patch.setattr(os, "sched_getaffinity", lambda process: {0})
    patch.setattr(estimate, "estimate", faulty_estimate)
    plant_kernel_times(patch)
    after_each_plan(patch, after)


if __name__ == "__main__":
    from tconv.cli import app
    from tconv.tuning import tuner

    install()
    # Tries configs in the order of their space, so that a test knows which trial meets which fault.
    tuner.starting_candidates = lambda task, device, *rest, **named: task.candidates(device)
    app()
