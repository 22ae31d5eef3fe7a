"""What `tconv tune` keeps of a failure, and how it treats its GPU."""

import threading

import pytest
import torch

from tconv.cache import crashes
from tconv.cache.store import Store
from tconv.errors import TransientError
from tconv.launch.family import Candidate
from tconv.tuning import gpu_lock, worker_calls
from tconv.tuning.timing import Quartiles
from tconv.tuning.tuner import Estimating
from tconv.tuning.workers import Failure, Pool
from tconv.workloads import jobs, workload
from tests.commands import rows, tconv
from tests.kernels.contract import family_named
from tests.runtime.support import CARD, DEFAULT, forward


def failing_once(patch, call, failure):
    """The first of these worker calls fails. Returns the candidates that they have been given."""
    run, kernels = Pool.map, []

    def spoilt(pool, function, calls, seconds):
        for position, result in run(pool, function, calls, seconds):
            if function is call:
                kernels.append(calls[position][1])
            yield position, failure if function is call and len(kernels) == 1 else result

    patch.setattr(Pool, "map", spoilt)
    return kernels


@pytest.mark.cuda
@pytest.mark.parametrize("budget", [[], ["--budget", "1h"]])
@pytest.mark.parametrize(
    ("call", "failure", "is_kept"),
    [
        (worker_calls.spill_bytes, Failure("ptxas has no room", "machine"), False),
        (worker_calls.spill_bytes, Failure("it ran past the time limit", "time"), False),
        (worker_calls.quick_time, Failure("OutOfMemoryError", "machine"), False),
        (worker_calls.quick_time, Failure("it ran past the time limit", "time"), True),
        (worker_calls.quick_time, Failure("1 of 9 values differ"), True),
    ],
)
def test_only_a_configs_own_fault_outlives_its_run(
    call, failure, is_kept, budget, layers, times, monkeypatch, cache
):
    monkeypatch.setattr(jobs, "_BATCH_TRIALS", 2)
    kernels = failing_once(monkeypatch, call, failure)
    (row,) = rows("tune", layers, "--trials", 3, *budget)
    assert (row["trials"], len(row["failures"]), Store(cache).entries()[0].trials) == (3, 1, 2 + is_kept)
    assert rows("tune", layers, "--trials", 3)[0]["trials"] == (not is_kept)
    assert kernels.count(kernels[0]) == (1 if is_kept else 2)
    assert rows("tune", layers, "--trials", 3)[0]["trials"] == 0


@pytest.mark.cuda
@pytest.mark.parametrize("call", [worker_calls.spill_bytes, worker_calls.quick_time])
def test_a_crash_in_a_search_is_not_met_again_in_training(call, layers, times, monkeypatch):
    failing_once(monkeypatch, call, Failure("its process died", "crash"))
    (row,) = rows("tune", layers, "--trials", 2)
    times.timed.clear()
    forward(batch=32)
    assert times.timed == [None, (family_named(row["family"]), row["config"])] and DEFAULT not in times.timed


@pytest.mark.cuda
def test_a_winner_that_has_crashed_in_training_is_replaced(layers, times, cache):
    rows("tune", layers, "--trials", 3)
    (entry,) = Store(cache).entries()
    kernel = Candidate(family_named(entry.family), entry.config)
    crashes.note(Store(cache), entry.device, entry.key, str(kernel), "an illegal access")
    (row,) = rows("tune", layers, "--trials", 3)
    assert Store(cache).entries()[0].config == row["config"] != entry.config


@pytest.mark.cuda
def test_a_hang_is_tried_again_under_another_time_limit(layers, times, monkeypatch):
    kernels = failing_once(
        monkeypatch, worker_calls.quick_time, Failure("it ran past the time limit", "time")
    )
    rows("tune", layers, "--trials", 2, "--timeout", "1s")
    rows("tune", layers, "--trials", 3)
    assert kernels.count(kernels[0]) == 2


@pytest.mark.cuda
@pytest.mark.parametrize("fault", ["full disk", "no memory", "busy", "busy in the final"])
def test_a_run_on_a_troubled_machine_stores_no_entry(fault, layers, times, cache, monkeypatch):
    def fail(*arguments):
        raise TransientError("No space left") if fault == "full disk" else torch.OutOfMemoryError("no room")

    with monkeypatch.context() as patch:
        if fault.startswith("busy"):
            clock = "kernel_us" if fault == "busy" else "torch_us"
            patch.setattr(times, clock, lambda call: Quartiles(100, 200, 300))
        elif fault == "full disk":
            patch.setattr(worker_calls, "spill_bytes", fail)
        else:
            patch.setattr(worker_calls, "quick_time", fail)
        cause = {"full disk": "No space left", "no memory": "no room"}.get(fault, "other work shares the GPU")
        assert cause in tconv("tune", layers, "--trials", 2, status=1).stderr
    assert not Store(cache).entries()
    assert rows("tune", layers, "--trials", 2)[0]["family"] == DEFAULT.family.name


@pytest.mark.cuda
def test_the_rival_is_cudnn_with_its_trials_and_the_entry_says_so(layers, times, cache):
    seen = set()
    times.torch_us = lambda call: seen.add(torch.backends.cudnn.benchmark) or 1
    rows("tune", layers, "--trials", 1)
    assert seen == {entry.cudnn_benchmark for entry in Store(cache).entries()} == {True}
    assert not torch.backends.cudnn.benchmark


def test_below_sm_80_a_layer_that_only_dots_can_serve_gets_one_trial(cache):
    layer = workload.parse_layer({"input": [2, 32, 20], "weight": [32, 16, 3], "groups": 2})
    with Estimating(CARD._replace(arch="sm_75"), 1) as tuner:
        run = jobs.TuningRun(jobs.share_of([(layer, "forward")], jobs.Rank()), tuner, Store(cache), None)
    assert [job.wanted for job in run.jobs] == [1]


@pytest.mark.cuda
def test_a_rank_that_sees_one_gpu_uses_it_and_takes_turns_with_any_other(
    layers, times, monkeypatch, tmp_path
):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    device, others, entered = torch.device("cuda", 0), [], []
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    def other_rank():
        with gpu_lock.sole_use(device):
            entered.append(True)

    def time(plan):
        if not others:
            others.append(threading.Thread(target=other_rank))
            others[0].start()
            others[0].join(0.2)
            assert not entered
        return 1

    times.kernel_us = time
    (row,) = rows("tune", layers, "--trials", 1)
    others[0].join()
    assert (row["kind"], row["failures"], entered) == ("measured", [], [True])
