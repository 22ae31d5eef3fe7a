"""The command, and what becomes of the simulator's tests on a machine that cannot build it."""

import os
import subprocess
import sys

import pytest

from tests.tools.cudasim.support import ROOT
from tools.cudasim import build

A_TEST = "tests/tools/cudasim/test_device.py::test_a_grid_has_three_axes"


def python(*words, **variables):
    """In a process that has no simulator, whether or not this one has."""
    ours = ("PYTHONPATH", "CUDA_VISIBLE_DEVICES", "CUDASIM_REQUIRED", "CUDASIM_DEVICES")
    environment = {name: value for name, value in os.environ.items() if name not in ours} | variables
    return subprocess.run([sys.executable, *words], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.cuda
def test_a_command_gets_the_cards_and_keeps_its_status(simulator):
    program = (
        "import cudasim, os, sys, torch\n"
        "print(torch.cuda.device_count(), cudasim.launches, os.environ['TCONV_CACHE']); sys.exit(7)"
    )
    done = python("tools/cudasim", "python", "-c", program, CUDASIM_DEVICES="3")
    assert (done.returncode, done.stdout) == (7, f"3 [] {build.home() / 'tconv'}\n")


@pytest.mark.cuda
def test_a_command_that_does_not_exist_is_named(simulator):
    done = python("tools/cudasim", "no-such-command")
    assert (done.returncode, done.stderr) == (
        1,
        "cudasim cannot run no-such-command: No such file or directory\n",
    )


def test_without_a_compiler_the_command_says_what_it_needs(tmp_path):
    done = python("tools/cudasim", "true", PATH=str(tmp_path))
    assert done.returncode == 1
    assert done.stderr.startswith("cudasim needs") and done.stderr.count("\n") == 1


@pytest.mark.long
@pytest.mark.parametrize(("required", "status", "tally"), [("", 0, "1 skipped"), ("1", 1, "1 error")])
def test_and_its_tests_skip_with_the_reason_except_in_ci(required, status, tally, tmp_path):
    words = ("-m", "pytest", "-q", "-rsE", "--device", "cudasim", A_TEST)
    done = python(*words, PATH=str(tmp_path), CUDASIM_REQUIRED=required)
    assert done.returncode == status
    assert tally in done.stdout and "cudasim needs" in done.stdout
