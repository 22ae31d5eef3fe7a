"""The GPU check's pytest plugins, in real pytest runs, with a stand-in for CUDA's context."""

import re

import pytest

from tools.gpu_check import pieces as gpu_check

pytestmark = pytest.mark.long

# As in CUDA, an illegal access is silent at first, and then fails every call of the process.
CONTEXT = """
import sys, types

class Context:
    is_spoilt = False

    def is_initialized(self):
        return True

    def synchronize(self):
        if self.is_spoilt:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    empty_cache = synchronize

sys.modules["torch"] = types.SimpleNamespace(cuda=Context())

def pytest_terminal_summary(terminalreporter):
    from xdist.workermanage import NodeManager

    terminalreporter.write_line(f"a worker has {NodeManager.EXIT_TIMEOUT} s to exit")
"""
ILLEGAL_ACCESSES = """
import pytest
from torch import cuda

@pytest.mark.xdist_group("all")
@pytest.mark.parametrize("number", range(11))
def test_kernel(number):
    cuda.synchronize()
    cuda.is_spoilt = number % 2 == 0
    assert number != 4, "wrong values"
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *options, seconds=120):
        (tmp_path / "pytest.ini").write_text("[pytest]")
        (tmp_path / "conftest.py").write_text(CONTEXT)
        (tmp_path / "test_it.py").write_text(source)
        arguments = ["-m", "pytest", "-q", "-rA", "-p", "xdist.plugin", *options, tmp_path]
        with (tmp_path / "output").open("w") as output:
            variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
            status = gpu_check.run_process(arguments, variables, output, output, seconds)
        return status, (tmp_path / "output").read_text()

    return run


def cases(outcome, output):
    return sorted(map(int, re.findall(rf"^{outcome} \S*::test_kernel\[(\d+)\]", output, re.M)))


def test_unguarded_an_illegal_access_fails_every_later_test(run_pytest):
    _, output = run_pytest(ILLEGAL_ACCESSES, "-n", 1)
    assert cases("FAILED", output) == list(range(1, 11))


@pytest.mark.parametrize("workers", [1, 3])
def test_each_illegal_access_costs_its_own_test_and_no_other(workers, run_pytest):
    # Left to itself, xdist replaces one worker at most four times.
    status, output = run_pytest(
        ILLEGAL_ACCESSES, "-p", "tools.gpu_check.guard", "-n", workers, "--maxschedchunk=1"
    )
    assert (status, cases("FAILED", output)) == (1, [0, 2, 4, 6, 8, 10])
    assert cases("PASSED", output) == [1, 3, 5, 7, 9]
    assert "6 failed, 5 passed" in output.splitlines()[-1]
    assert "spoilt after the call: CUDA error: an illegal memory access" in output
    assert "AssertionError: wrong values" in output


def test_the_guard_refuses_a_scheduler_that_would_repeat_the_crash(run_pytest):
    status, output = run_pytest(ILLEGAL_ACCESSES, "-p", "tools.gpu_check.guard", "-n", 1, "--dist=loadgroup")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "--dist=load" in output


def test_a_run_that_ends_with_a_stuck_worker_still_prints_its_failures(run_pytest):
    source = """
import os, signal, time

def test_wrong():
    assert False, "wrong values"

def test_stuck():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    time.sleep(1)
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)
"""
    status, output = run_pytest(source, "-p", "tools.gpu_check.guard", "-n", 1)
    assert status == pytest.ExitCode.INTERRUPTED
    assert "AssertionError: wrong values" in output
    assert 2 * float(re.search(r"a worker has (\S+) s to exit", output)[1]) < gpu_check.GRACE_SECONDS


def test_every_test_runs_once_before_any_runs_twice(run_pytest):
    source = """
import pytest

@pytest.mark.parametrize("case", range(3))
def test_a(case): pass

@pytest.mark.parametrize("case", range(2))
def test_b(case): pass

def test_c(): pass
"""
    _, output = run_pytest(source, "-p", "tools.gpu_check.order", "--collect-only")
    assert re.findall(r"::test_(\S+)", output) == ["a[0]", "b[0]", "c", "a[1]", "b[1]", "a[2]"]
