"""`make gpu-check` with real processes on the fake GPU: `python -m tests.tools.gpu_rehearsal FOLDER`.

The layers are small, and the kernel tests run in the interpreter. Each of the check's other processes
starts as `python -m tests.tools.gpu_rehearsal -m MODULE ...`, which gives it the fake GPU too.
"""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tconv.tuning import workers
from tests.fake_gpu import FakeGpu
from tools.gpu_check import pieces as gpu_check
from tools.gpu_check import steps as gpu_steps

MOST_CELLS = 8
SOME_TESTS = {
    "each family": "depthwise_tile or gemm_wgrad",
    "other kernel tests": "test_inference_mode or test_error_samples_are_refused",
    "64-bit offsets": "depthwise_tile",
}
"""The tests that a step runs, of those that it selects."""


def install():
    torch.set_num_threads(1)
    patch = pytest.MonkeyPatch()
    program = f"import tests.tools.gpu_rehearsal; tests.tools.gpu_rehearsal.install(); {workers._PROGRAM}"
    patch.setattr(workers, "_PROGRAM", program)
    patch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    FakeGpu(patch).skip_the_interpreter(in_calls_too=True)
    return patch


def shrunken(record):
    _, channels, *size = record["input"]
    return record | {"input": [2, channels, *(min(cells, MOST_CELLS) for cells in size)]}


def rehearsed(step):
    """A CPU takes far longer than the deadlines allow."""

    def arguments(seconds):
        real = step.arguments(seconds)
        if "pytest" not in real:
            return ["-m", "tests.tools.gpu_rehearsal", *real]
        if step.name not in SOME_TESTS:
            return real
        selected = f"({real[real.index('-k') + 1]}) and " if "-k" in real else ""
        return [*real, "-k", f"{selected}({SOME_TESTS[step.name]})"]

    return step._replace(arguments=arguments, ends_by=10 * step.ends_by)


def main(folder):
    patch, quick_steps = install(), gpu_steps.quick_steps
    records = json.loads(gpu_steps.REAL_LAYERS.read_text())
    with tempfile.TemporaryDirectory() as scratch:
        (layers := Path(scratch, "layers.json")).write_text(json.dumps(list(map(shrunken, records))))
        patch.setattr(gpu_steps, "REAL_LAYERS", layers)
        patch.setattr(gpu_steps, "MODEL", [*gpu_steps.MODEL, "--batch", 2, "--size", 32, "--steps", 2])
        patch.setattr(gpu_steps, "quick_steps", lambda *given: list(map(rehearsed, quick_steps(*given))))
        return gpu_check.main(folder)


if __name__ == "__main__":
    if sys.argv[1] != "-m":
        sys.exit(main(Path(sys.argv[1])))
    install()
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
