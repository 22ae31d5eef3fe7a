"""The option --device, and what it means for each test. A plugin of conftest.py's."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
import torch

from tconv.errors import ArgumentError
from tconv.hardware.device import target
from tools import cudasim, ptxrun
from tools.cudasim import build, command


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        help="how kernel tests run: cpu (the interpreter), sm_80 or sm_90 (that PTX, on the CPU), "
        "cuda, or cudasim (cuda, on the simulator)",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The simulator must be in a process before torch is, so pytest starts again."""
    if config.getoption("--device") != "cudasim" or build.obstacle():
        return None
    try:
        environment = command.environment() | {"CUDASIM_DEVICES": "2"}
    except ptxrun.BuildError as error:
        raise pytest.UsageError(f"--device cudasim: {error}") from None
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    words = [sys.executable, "-m", "pytest", *map(str, config.invocation_params.args), "--device=cuda"]
    return subprocess.call(words, env=environment)


def pytest_configure(config):
    way = config.getoption("--device")
    if re.fullmatch(r"cuda(:\d+)?", way):
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # So that the tests run alike on a machine with a GPU.
    if way in ("cpu", "cudasim"):
        return
    if not way.startswith("sm_"):
        raise pytest.UsageError(
            f"--device must be cpu, an NVIDIA target such as sm_90, cuda or cudasim, not {way!r}"
        )
    try:
        target(way)
        ptxrun.require_core()
    except (ArgumentError, ptxrun.BuildError) as error:
        raise pytest.UsageError(f"--device {way}: {error}") from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI sets CUDASIM_REQUIRED, so that a test of `cuda` tensors cannot pass there by not running."""
    report = yield
    if report.skipped and os.environ.get("CUDASIM_REQUIRED") and item.get_closest_marker("cuda"):
        report.outcome, report.longrepr = "failed", f"CUDASIM_REQUIRED is set. {report.longrepr[-1]}"
    return report


@pytest.fixture
def way(request, monkeypatch):
    """How this test's kernels run: as --device says. A test marked `ptx` parametrizes this instead."""
    given, needs_cuda = request.config.getoption("--device"), request.node.get_closest_marker("cuda")
    if not (needs_cuda or request.node.get_closest_marker("kernel")):
        if given.startswith("cuda"):  # The run's other tests have the GPU, and this one must not see it.
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
            monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
            monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        return "cpu"
    if given == "cudasim" or (needs_cuda and not given.startswith("cuda")):
        pytest.skip(build.obstacle() or "needs --device cudasim, or --device cuda on a GPU")
    return given


@pytest.fixture(autouse=True)
def ptx_runs(way):
    """The launches that ran as PTX, or None if kernels run another way."""
    with ptxrun.compiled(way) if way.startswith("sm_") else contextlib.nullcontext() as runs:
        yield runs


@pytest.fixture
def device(way, ptx_runs):
    """Where the tensors of a kernel test lie."""
    return torch.empty(0, device=way if ptx_runs is None else "cpu").device


@pytest.fixture
def simulator(way):
    """For a test marked `cuda` that a real GPU will not do for. It has two cards, and no launches so far."""
    if not (cudasim.is_active() and torch.cuda.device_count() >= 2):
        pytest.skip("needs --device cudasim")
    cudasim.launches.clear()
    return cudasim
