"""The measuring logic, against times that the test sets."""

import functools
import itertools
import time

import pytest
import torch

from tconv.errors import KernelError
from tconv.hardware import gpu
from tconv.ops import task_of
from tconv.ops.conv.task import ConvTask
from tconv.tuning import worker_calls
from tconv.tuning.timing import HostStopwatch, device_times, time_calls
from tconv.tuning.tuner import Measuring
from tconv.workloads.workload import parse_layer
from tests.rigged import after_each_plan
from tests.runtime.support import CARD, DEFAULT, FORWARD

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
TASK = task_of(FORWARD)
CANDIDATES = [DEFAULT, *(candidate for candidate in TASK.candidates(CARD)[:5] if candidate != DEFAULT)][:5]


@pytest.fixture
def scripted(monkeypatch):
    """Each call returns its times."""
    monkeypatch.setattr(HostStopwatch, "run", lambda watch, call: watch.read().append(gpu.Timing(*call())))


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


def test_a_call_has_every_place_in_some_round():
    order = []
    time_calls([functools.partial(order.append, number) for number in range(4)], CPU, rounds=25)
    assert {order[-100:][start : start + 4].index(0) for start in range(0, 100, 4)} == {0, 1, 2, 3}


@pytest.mark.cuda
def test_the_head_start_covers_the_slowest_call_on_the_host(simulator, monkeypatch):
    head_starts, stopwatch = [], gpu.stopwatch
    monkeypatch.setattr(gpu, "stopwatch", lambda device, us: head_starts.append(us) or stopwatch(device, us))
    time_calls([lambda: None, lambda: time.sleep(700e-6)], CUDA, rounds=5)
    assert min(head_starts) > 0 and head_starts[-1] >= 2 * 700


@pytest.mark.cuda
class TestASearch:
    @pytest.fixture(autouse=True)
    def few_candidates(self, monkeypatch):
        monkeypatch.setattr(ConvTask, "candidates", lambda task, device: CANDIDATES)

    @staticmethod
    def tune(trials=5):
        failures = []
        with Measuring(CUDA) as tuner:
            entry = tuner.tune(TASK, [], trials, failures.append)
        return entry, [failure.reason for failure in failures if failure]

    def test_never_times_beside_a_compiler(self, times, monkeypatch):
        events = []
        monkeypatch.setattr(worker_calls, "spill_bytes", lambda *_: events.append("compile") or 0)
        times.kernel_us = lambda plan: events.append("time") or 100
        monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1, 2})
        self.tune(3)
        assert events[:6] == ["compile"] * 3 + ["time"] * 3

    def test_lets_the_final_and_not_a_lucky_trial_name_the_winner(self, times):
        def kernel_us(plan):
            place = times.timed.index(plan.candidate)
            return (300, 200, 250)[place] if None in times.timed else 100 + place

        times.kernel_us = kernel_us
        entry, _ = self.tune()
        assert times.timed[5:] == [None, *times.timed[:3]]
        assert (entry.config, entry.triton_us, entry.trials) == (times.timed[1].config, 200, 5)

    @pytest.mark.parametrize(("kernel_us", "winner"), [(949, "triton"), (951, "torch")])
    def test_leaves_torch_its_margin(self, kernel_us, winner, times):
        times.kernel_us = lambda plan: kernel_us
        entry, _ = self.tune(2)
        assert (entry.winner, entry.device) == (winner, "Simulated H100")

    def test_never_times_a_config_that_spills_or_is_wrong(self, times, monkeypatch):
        wrong, spilling, *sound = CANDIDATES
        after_each_plan(monkeypatch, lambda plan, result: result.add_(plan.candidate == wrong))
        monkeypatch.setattr(
            worker_calls, "spill_bytes", lambda task, named, device: 64 * (named[1] == spilling.config)
        )
        entry, failures = self.tune()
        assert set(map(str, filter(None, times.timed))) == set(map(str, sound))
        assert (sorted(failure.split()[-1] for failure in failures), entry.trials) == (
            ["bytes", "torch's"],
            5,
        )

    def test_in_which_every_config_spills_still_races_one(self, times, monkeypatch):
        monkeypatch.setattr(worker_calls, "spill_bytes", lambda *_: 8)
        entry, failures = self.tune(3)
        assert (entry.winner, len(failures), times.timed[0]) == ("triton", 3, None)

    def test_passes_over_a_finalist_that_spoils_the_final(self, times, monkeypatch):
        def spoil(plan, result):
            if len(times.timed) >= 4 and plan.candidate == times.timed[0]:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")

        after_each_plan(monkeypatch, spoil)
        times.kernel_us = lambda plan: 100 + times.timed.index(plan.candidate)
        assert self.tune(4)[0].config == times.timed[1].config

    def test_blames_no_config_if_its_trial_tensors_have_no_room(self, times, monkeypatch, tmp_path):
        def no_memory(*arguments):
            raise torch.OutOfMemoryError("no room")

        with Measuring(CUDA) as tuner:
            with monkeypatch.context() as patch, pytest.raises(KernelError, match="no room"):
                patch.setattr(ConvTask, "make_inputs", no_memory)
                tuner.tune(TASK, [], 5, journal=tmp_path / "s.log")
            tuner.tune(TASK, [], 5, journal=tmp_path / "s.log")
        assert times.timed.index(None) == 5


@pytest.mark.slow
def test_the_spill_check_reads_real_compiled_code():
    """256 float32 sums for each thread cannot stay in its 255 registers."""
    task = task_of(parse_layer({"input": [2, 32, 20], "weight": [32, 16, 3], "groups": 2}).problem("forward"))
    name, config = worker_calls.named(task.default(CARD))
    assert worker_calls.spill_bytes(task, (name, config), CARD) == 0
    greedy = {**config, "block_m": 256, "block_n": 32, "block_k": 16, "warps": 1, "stages": 2}
    assert worker_calls.spill_bytes(task, (name, greedy), CARD) > 0
