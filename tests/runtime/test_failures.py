"""Failures within a call: what serves, what is said, and what is stored."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

import tconv
from tconv.cache.store import Store
from tconv.errors import KernelError, TransientError
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.launch import triton_api
from tconv.launch.layout import Layout
from tconv.launch.plan import Plan, launches_for
from tconv.launch.triton_api import compiler
from tconv.ops import task_of
from tconv.ops.conv import reference
from tconv.ops.conv.task import ConvTask
from tconv.runtime import validation
from tconv.tuning.entries import entry_for
from tconv.tuning.family_task import FamilyTask
from tests.oracle import check
from tests.rigged import after_each_plan
from tests.runtime.support import (
    CASE,
    DEFAULT,
    FORWARD,
    OTHER,
    SIMULATED,
    deploy,
    estimated,
    forward,
    measured,
    restart,
    stored,
)

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


def raising(error):
    def fail(*arguments, **named):
        raise error

    return fail


@pytest.fixture
def exported(simulator, tmp_path):
    return deploy(tmp_path, measured(card=SIMULATED))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (TransientError("it does not compile for sm_90: ptxas: No space left on device"), "No space left"),
        (RuntimeError("Failed to find C compiler"), "C compiler"),
        (AssertionError("libcuda.so cannot found!"), "AssertionError: libcuda"),
        (torch.OutOfMemoryError(), "not enough free GPU memory"),
    ],
)
def test_a_fault_of_the_machines_means_torch_one_warning_and_nothing_stored(
    error, cause, times, launched, monkeypatch, cache
):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=cause) as caught:
        patch.setattr(FamilyTask, "bind", raising(error))
        check(CASE, "cuda")
        forward(length=500)
    assert (len(caught), launched, stored(cache)) == (1, [], [])
    with tconv.options(backend="triton"):
        forward()
    restart()
    forward()
    assert [entry.winner for entry in stored(cache)] == ["triton"]


@pytest.mark.parametrize(
    "error", [subprocess.CalledProcessError(-2, "ptxas"), OSError(28, "No space left"), triton.TritonError()]
)
def test_no_failed_compile_is_held_against_its_config(error, monkeypatch):
    monkeypatch.setattr(triton, "compile", raising(error))
    monkeypatch.setattr(compiler, "_binaries", {})
    device = target("sm_90")
    with pytest.raises(TransientError, match="does not compile"):
        triton_api.compile_launch(launches_for(FORWARD, OTHER, device)[0], device)


@pytest.mark.cuda
def test_a_race_that_one_config_could_not_enter_is_not_stored(times, launched, cache, monkeypatch):
    def build(task, candidate, *place):
        return (
            raising(TransientError("ptxas"))()
            if candidate == OTHER
            else Plan(task.problem, candidate, *place)
        )

    Store(cache).write(estimated())
    monkeypatch.setattr(ConvTask, "bind", build)
    forward()
    assert (len(launched), [entry.kind for entry in stored(cache)]) == (2, ["estimated"])


@pytest.mark.cuda
@pytest.mark.parametrize(
    "error", [KernelError("bad syntax"), RuntimeError("no C compiler"), OSError("disk full")]
)
def test_a_cached_config_that_stops_compiling_falls_back_with_one_warning(error, exported, monkeypatch):
    attempts = []

    def fail(*arguments):
        attempts.append(arguments)
        raise error

    monkeypatch.setattr(ConvTask, "bind", fail)
    with pytest.warns(UserWarning, match=f"not compile: {error}") as caught:
        for batch, length in ((4, 12), (4, 13), (64, 12), (1, 500)):
            forward(batch, length)
    assert (len(caught), len(attempts)) == (1, 1)


PROGRAM = """
import sys, warnings, pytest, torch, tconv
{spoil}
torch.autograd.set_multithreading_enabled(False)  # That thread may abort an exit right after a backward pass.
layer = tconv.nn.Conv1d(4, 4, 3, groups=4, bias=False).cuda()
torch.nn.init.ones_(layer.weight)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for length in (6, 60):
        y = layer(torch.ones(1, 4, length, device="cuda", requires_grad=True))
        y.sum().backward()
        assert (y == 3).all()
with tconv.options(backend="triton"), pytest.raises(RuntimeError, match="does not load"):
    layer(y)
print(*[warning.message for warning in caught], sep="\\n")
"""


@pytest.mark.long
@pytest.mark.cuda
@pytest.mark.parametrize(
    "spoil",
    [
        "sys.path.insert(0, sys.argv[1])",
        "import inspect; inspect.getsourcelines = inspect.getsource = lambda _: open('/frozen.py')",
    ],
    ids=["half removed", "no source"],
)
def test_a_triton_that_does_not_load_means_torch_and_one_warning(spoil, simulator, tmp_path, cache):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").touch()
    command = [sys.executable, "-c", PROGRAM.format(spoil=spoil), tmp_path]
    (warning,) = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    assert warning.startswith("tconv leaves every layer to torch: Triton does not load the kernels")
    assert not cache.exists()


@pytest.mark.cuda
class TestACrash:
    @pytest.fixture
    def ran(self, times, monkeypatch):
        """The candidates that have run. A real crash would end the use of the card for all later tests."""
        candidates, self.crashing = [], [DEFAULT]

        def synchronize(device):
            if any(candidate in self.crashing for candidate in candidates):
                raise RuntimeError(f"{ILLEGAL_ACCESS}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

        after_each_plan(monkeypatch, lambda plan, result: candidates.append(plan.candidate))
        monkeypatch.setattr(gpu, "synchronize", synchronize)
        return candidates

    def crash(self, ran):
        with pytest.raises(
            RuntimeError, match=f"kernel {self.crashing[0]} crashed: {ILLEGAL_ACCESS}. It was tried"
        ):
            forward()
        ran.clear()
        restart()

    def test_names_its_kernel_and_is_not_met_again(self, ran, cache):
        self.crash(ran)
        with pytest.warns(UserWarning, match="has crashed this model of GPU before"):
            forward(batch=64)
        with (
            tconv.options(backend="triton"),
            pytest.raises(KernelError, match="has crashed a Simulated H100"),
        ):
            forward()
        assert (ran, stored(cache)) == ([], [])

    @pytest.mark.parametrize("kind", ["estimated", "measured"])
    def test_leaves_the_other_configs_to_race(self, kind, ran, times, cache):
        self.crashing = [OTHER]
        Store(cache).write(entry_for(task_of(FORWARD), SIMULATED, kind, OTHER, 8))
        self.crash(ran)
        forward()
        assert ran == [DEFAULT] * 2
        restart()
        forward()
        assert (ran, times.timed) == ([DEFAULT] * 4, [None, DEFAULT])

    def test_of_the_default_leaves_the_others_to_a_search(self, ran, inline_workers, cache, monkeypatch):
        monkeypatch.setattr(ConvTask, "candidates", lambda task, device: [DEFAULT, OTHER])
        self.crash(ran)
        with tconv.options(on_miss="tune"):
            forward()
        assert self.crashing[0] not in ran
        assert stored(cache)[0].config == ran[-1].config

    def test_is_noted_in_the_default_cache_for_an_exported_file(self, exported, ran):
        text = exported.read_text()
        with tconv.options(on_miss="error"):
            self.crash(ran)
            with pytest.warns(UserWarning, match="has crashed"):
                forward()
        assert (ran, exported.read_text()) == ([], text)

    def test_of_the_callers_own_is_laid_on_no_kernel(self, ran, cache):
        ran.append(self.crashing[0])
        with pytest.raises(RuntimeError, match=f"^{ILLEGAL_ACCESS}"):
            forward()
        assert (len(ran), cache.exists()) == (1, False)

    def test_of_the_rival_is_laid_on_no_kernel(self, ran, cache, monkeypatch):
        self.crashing = [None]
        monkeypatch.setattr(reference, "layer", lambda *_, **__: lambda *operands: ran.append(None))
        x, w, bias = CASE.tensors("cuda")
        with pytest.raises(RuntimeError, match=f"^{ILLEGAL_ACCESS}"):
            tconv.conv1d(x, w, bias, groups=4, activation="relu")
        assert not cache.exists()


@pytest.mark.cuda
class TestEachBinary:
    def test_is_checked_once_on_two_samples(self, exported, launched):
        for batch, length in ((9, 12), (5, 12), (9, 13), (7, 13)):
            forward(batch, length)
        ran = [(plan.problem.geometry.batch, *plan.problem.geometry.x_size) for plan in launched]
        assert ran == [(2, 12), (9, 12), (5, 12), (2, 13), (9, 13), (7, 13)]

    def test_that_has_passed_still_serves_after_another_met_a_lack_of_memory(
        self, exported, launched, monkeypatch
    ):
        forward()
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="not enough free GPU memory"):
            patch.setattr(ConvTask, "make_inputs", raising(torch.OutOfMemoryError()))
            forward(length=13)
        launched.clear()
        for length in (13, 12, 28):
            forward(6, length)
        assert [plan.problem.shape("x") for plan in launched if plan.problem.geometry.batch == 6] == [
            (6, 4, 12),
            (6, 4, 28),
        ]

    def test_that_is_wrong_never_serves_though_the_raced_one_is_right(self, times, monkeypatch):
        after_each_plan(monkeypatch, lambda plan, result: result.add_(plan.problem.geometry.x_size[0] % 2))
        forward()
        with pytest.warns(UserWarning, match="fails its check: .* values differ") as caught:
            forward(length=13)
            forward(length=15)
        assert (len(caught), len(times.timed)) == (1, 2)

    def test_that_is_unchecked_yields_during_capture(self, exported, launched):
        runs = []
        for capture, batch, length in ((True, 4, 12), (False, 4, 12), (True, 8, 12), (True, 4, 13)):
            launched.clear()
            forward(batch, length, capture)
            runs.append(len(launched))
        assert runs == [0, 2, 1, 0]


def test_a_binary_is_checked_on_more_samples_if_two_would_run_another():
    """From the 17th sample on, offsets need 64 bits."""
    problem = FORWARD._replace(geometry=FORWARD.geometry._replace(batch=128), x=Layout((2**27, 12, 1)))
    small = validation.smallest_alike(task_of(problem), OTHER, target("sm_90")).problem
    assert small.geometry.batch == 32
