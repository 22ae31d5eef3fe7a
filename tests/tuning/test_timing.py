"""The measuring logic, against a clock that the test sets."""

import contextlib
import functools
import itertools

import pytest
import torch

from tconv.errors import KernelError
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.ops.conv.task import ConvTask
from tconv.tuning import worker_calls
from tconv.tuning.timing import device_times
from tconv.tuning.tuner import Measuring
from tconv.workloads.workload import parse_layer

CPU = torch.device("cpu")
LAYER = parse_layer({"input": [2, 32, 20], "weight": [32, 16, 3], "groups": 2})
TASK = ConvTask(LAYER.problem("forward"))


class Scripted(list):
    """A stopwatch for calls that return their own times."""

    def run(self, call):
        self.append(gpu.Timing(*call()))

    def read(self):
        return self


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(gpu, "stopwatch", lambda device, head_start_us: contextlib.nullcontext(Scripted()))
    monkeypatch.setattr(gpu, "is_gpu", lambda device: True)


def test_the_pilot_and_the_warm_up_are_left_out_and_an_outlier_does_not_count(scripted):
    laps = iter([*[(900, 900)] * 7, (10, 3), (500, 1), (11, 2), (11, 2), (12, 2)])
    assert device_times([functools.partial(next, laps)], CPU, rounds=5)[0].median == 11


def test_a_drifting_clock_treats_the_calls_alike(scripted):
    ticks = iter(range(1000, 2000))
    first, second = device_times([lambda: (next(ticks), 1)] * 2, CPU, rounds=25)
    assert abs(second.median - first.median) == 1


def test_unsteady_times_are_taken_again(scripted):
    laps = itertools.chain([(10, 1), (100, 1)] * 6, itertools.repeat((10, 1)))
    assert device_times([functools.partial(next, laps)], CPU, rounds=5) == [(10, 10, 10)]


def tune(trials=6):
    failures = []
    with Measuring(CPU) as tuner:
        return tuner.tune(TASK, [], trials, failures.append), [
            failure.reason for failure in failures if failure
        ]


def test_a_search_times_as_the_benchmark_does_and_never_beside_a_compiler(fake_gpu, monkeypatch):
    events = []
    fake_gpu.skip_the_interpreter(lambda plan, result: events.append("run"))
    fake_gpu.spill_bytes = lambda candidate: events.append("compile") or 0
    fake_gpu.torch_time = gpu.Timing(1000, 700)
    fake_gpu.call_time = lambda call: turns.append("torch") or fake_gpu.torch_time
    fake_gpu.kernel_time = lambda plan: turns.append(plan) or gpu.Timing(100, 1)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1, 2})
    turns = []
    tune(3)
    assert events[:6] == ["compile"] * 3 + ["run"] * 3
    assert min(fake_gpu.head_starts) > 0
    assert fake_gpu.head_starts[-1] >= 2 * 700
    assert len({turns[-100:][start : start + 4].index("torch") for start in range(0, 100, 4)}) == 4


def test_the_final_and_not_a_lucky_trial_names_the_winner(fake_gpu):
    def time(plan):
        is_final = None in fake_gpu.timed
        place = [*fake_gpu.timed, plan.candidate].index(plan.candidate)
        return gpu.Timing((300, 200, 250)[place] if is_final else 100 + place, 1)

    fake_gpu.skip_the_interpreter()
    fake_gpu.kernel_time = time
    entry, _ = tune()
    assert fake_gpu.timed[6:] == [None, *fake_gpu.timed[:3]]
    assert (entry.config, entry.triton_us, entry.trials) == (fake_gpu.timed[1].config, 200, 6)


@pytest.mark.parametrize(("time", "winner"), [(949, "triton"), (951, "torch")])
def test_torch_keeps_its_margin_after_a_search(time, winner, fake_gpu):
    fake_gpu.skip_the_interpreter()
    fake_gpu.kernel_time = lambda plan: gpu.Timing(time, 1)
    entry, _ = tune(2)
    assert (entry.winner, entry.device) == (winner, "Fake GPU")


def test_a_config_that_spills_or_is_wrong_is_never_timed(fake_gpu):
    fake_gpu.skip_the_interpreter(lambda plan, result: result.add_(plan.candidate.config["stages"] == 4))
    fake_gpu.spill_bytes = lambda candidate: 64 * (candidate.config["stages"] == 2)
    entry, failures = tune(20)
    assert {candidate.config["stages"] for candidate in fake_gpu.timed if candidate} == {3}
    assert len(failures) + fake_gpu.timed.index(None) == entry.trials == 20
    assert {failure.split()[-1] for failure in failures} == {"bytes", "torch's"}


def test_where_every_config_spills_one_still_meets_torch(fake_gpu):
    fake_gpu.skip_the_interpreter()
    fake_gpu.spill_bytes = lambda candidate: 8
    entry, failures = tune(3)
    assert (entry.winner, len(failures), fake_gpu.timed[0]) == ("triton", 3, None)


def test_a_finalist_that_spoils_the_final_gives_way_to_the_next(fake_gpu):
    def spoil(plan, result):
        if len(fake_gpu.timed) >= 4 and plan.candidate == fake_gpu.timed[0]:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    fake_gpu.skip_the_interpreter(spoil)
    fake_gpu.kernel_time = lambda plan: gpu.Timing(
        100 + [*fake_gpu.timed, plan.candidate].index(plan.candidate), 1
    )
    assert tune(4)[0].config == fake_gpu.timed[1].config


@pytest.mark.slow
def test_no_room_for_scratch_tensors_is_no_configs_fault(fake_gpu, monkeypatch, tmp_path):
    def no_memory(*arguments):
        raise torch.OutOfMemoryError("no room")

    fake_gpu.skip_the_interpreter()
    journal, candidates = tmp_path / "s.log", TASK.candidates(fake_gpu.info)
    with Measuring(CPU) as tuner:
        with monkeypatch.context() as patch, pytest.raises(KernelError, match="no room"):
            patch.setattr(ConvTask, "make_inputs", no_memory)
            tuner.tune(TASK, [], len(candidates), journal=journal)
        tuner.tune(TASK, [], len(candidates), journal=journal)
    assert fake_gpu.timed.index(None) == len(candidates)


@pytest.mark.slow
def test_the_spill_check_reads_real_compiled_code():
    """256 float32 sums for each thread cannot stay in its 255 registers."""
    task, device = TASK, target("sm_90")
    name, config = worker_calls.named(task.default(device))
    assert worker_calls.spill_bytes(task, (name, config), device) == 0
    greedy = {**config, "block_m": 256, "block_n": 32, "block_k": 16, "warps": 1, "stages": 2}
    assert worker_calls.spill_bytes(task, (name, greedy), device) > 0
