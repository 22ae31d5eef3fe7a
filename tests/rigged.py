"""`tconv` with real worker processes on a fake GPU: `python -m tests.rigged tune ...`.

RIG_LOG names a file that gets a line for each plan that runs. RIG_FAULTS maps a choice's text to a fault.
"""

import ctypes
import json
import os
import time
from pathlib import Path

import pytest
import torch

from tconv.tuning import workers
from tests.fake_gpu import FakeGpu


def install():
    faults = json.loads(os.environ.get("RIG_FAULTS", "{}"))

    def after(plan, result):
        fault = faults.get(str(plan.candidate))
        line = {"length": plan.problem.geometry.x_size[0], "choice": str(plan.candidate)}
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

    def compile_choice(candidate):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
        if faults.get(str(candidate)) == "compiler crash":
            print("LLVM ERROR: out of luck", flush=True)
            os._exit(70)
        return 0

    torch.set_num_threads(1)
    patch = pytest.MonkeyPatch()
    patch.setattr(workers, "_PROGRAM", f"import tests.rigged; tests.rigged.install(); {workers._PROGRAM}")
    patch.setattr(os, "sched_getaffinity", lambda process: {0})
    fake = FakeGpu(patch)
    fake.skip_the_interpreter(after)
    fake.spill_bytes = compile_choice


if __name__ == "__main__":
    from tconv.cli import app
    from tconv.tuning import tuner

    install()
    # Tries configs in the order of their space, so that a test knows which trial meets which fault.
    tuner.starting_candidates = lambda task, device, *rest, **named: task.candidates(device)
    app()
