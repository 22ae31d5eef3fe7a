"""What `tconv tune` keeps of a failure, and how it treats its GPU."""

import itertools
import json
import threading

import pytest
import torch

from tconv import conv1d
from tconv.cache import crashes
from tconv.cache.store import Store
from tconv.errors import TransientError
from tconv.hardware import gpu
from tconv.launch.family import Candidate
from tconv.tuning import gpu_lock, worker_calls
from tconv.tuning.workers import Failure, Pool
from tconv.workloads import workload
from tests.commands import rows, tconv
from tests.kernels.contract import family_named
from tests.tasks import default_candidate

LAYER = {"name": "a", "input": [2, 32, 20], "weight": [32, 16, 3], "groups": 2, "passes": ["forward"]}


@pytest.fixture
def layers(tmp_path, fake_gpu):
    fake_gpu.skip_the_interpreter()
    (path := tmp_path / "layers.json").write_text(json.dumps(LAYER))
    return path


def failing_once(patch, task, failure):
    """The first run of the task fails. Returns the kernels that it has been given."""
    run, kernels = Pool.map, []

    def spoilt(pool, function, problem, seconds):
        for position, result in run(pool, function, problem, seconds):
            if function is task:
                kernels.append(problem[position][1])
            yield position, failure if function is task and len(kernels) == 1 else result

    patch.setattr(Pool, "map", spoilt)
    return kernels


@pytest.mark.parametrize("budget", [[], ["--budget", "1h"]])
@pytest.mark.parametrize(
    ("task", "failure", "is_kept"),
    [
        (worker_calls.spill_bytes, Failure("ptxas has no room", "machine"), False),
        (worker_calls.spill_bytes, Failure("it ran past the time limit", "time"), False),
        (worker_calls.quick_time, Failure("OutOfMemoryError", "machine"), False),
        (worker_calls.quick_time, Failure("it ran past the time limit", "time"), True),
        (worker_calls.quick_time, Failure("1 of 9 values differ"), True),
    ],
)
def test_only_a_configs_own_fault_outlives_its_run(
    task, failure, is_kept, budget, layers, monkeypatch, cache
):
    kernels = failing_once(monkeypatch, task, failure)
    (row,) = rows("tune", layers, "--trials", 10, *budget)
    assert (row["trials"], len(row["failures"]), Store(cache).entries()[0].trials) == (10, 1, 9 + is_kept)
    assert rows("tune", layers, "--trials", 10)[0]["trials"] == (not is_kept)
    assert kernels.count(kernels[0]) == (1 if is_kept else 2)
    assert rows("tune", layers, "--trials", 10)[0]["trials"] == 0


@pytest.mark.parametrize("task", [worker_calls.spill_bytes, worker_calls.quick_time])
def test_a_crash_in_a_search_is_not_met_again_in_training(task, layers, fake_gpu, monkeypatch):
    failing_once(monkeypatch, task, Failure("its process died", "crash"))
    rows("tune", layers, "--trials", 3)
    (layer,) = workload.read(layers)
    fake_gpu.timed.clear()
    conv1d(torch.ones(16, 32, 20, dtype=layer.dtype), torch.ones(32, 16, 3, dtype=layer.dtype), groups=2)
    raced = [candidate for candidate in fake_gpu.timed if candidate]
    assert len(raced) == 1
    assert raced != [default_candidate(layer.problem("forward"), fake_gpu.info)]


def test_a_winner_that_has_crashed_in_training_is_replaced(layers, cache):
    rows("tune", layers, "--trials", 3)
    (entry,) = Store(cache).entries()
    kernel = Candidate(family_named(entry.family), entry.config)
    crashes.note(Store(cache), entry.device, entry.key, str(kernel), "an illegal access")
    (row,) = rows("tune", layers, "--trials", 3)
    assert Store(cache).entries()[0].config == row["config"] != entry.config


def test_a_hang_is_tried_again_under_another_time_limit(layers, monkeypatch):
    kernels = failing_once(
        monkeypatch, worker_calls.quick_time, Failure("it ran past the time limit", "time")
    )
    rows("tune", layers, "--trials", 2, "--timeout", "1s")
    rows("tune", layers, "--trials", 3)
    assert kernels.count(kernels[0]) == 2


@pytest.mark.parametrize("fault", ["full disk", "no memory", "busy", "busy in the final"])
def test_a_run_on_a_troubled_machine_stores_no_entry(fault, layers, fake_gpu, cache, monkeypatch):
    def fail(*arguments):
        raise TransientError("No space left") if fault == "full disk" else torch.OutOfMemoryError("no room")

    times = itertools.cycle((100, 300))
    with monkeypatch.context() as patch:
        if fault.startswith("busy"):
            clock = "kernel_time" if fault == "busy" else "call_time"
            patch.setattr(fake_gpu, clock, lambda call: gpu.Timing(next(times), 1))
        elif fault == "full disk":
            patch.setattr(fake_gpu, "spill_bytes", fail)
        else:
            patch.setattr(worker_calls, "quick_time", fail)
        cause = {"full disk": "No space left", "no memory": "no room"}.get(fault, "other work shares the GPU")
        assert cause in tconv("tune", layers, "--trials", 2, status=1).stderr
    assert not Store(cache).entries()
    assert rows("tune", layers, "--trials", 2)[0]["family"] == "gemm_gather"


def test_the_rival_is_cudnn_with_its_trials_and_the_entry_says_so(layers, fake_gpu, cache):
    seen = set()
    fake_gpu.call_time = lambda call: seen.add(torch.backends.cudnn.benchmark) or gpu.Timing(1, 1)
    rows("tune", layers, "--trials", 1)
    assert seen == {entry.cudnn_benchmark for entry in Store(cache).entries()} == {True}
    assert not torch.backends.cudnn.benchmark


def test_below_sm_80_a_layer_that_only_dots_can_serve_gets_one_trial(layers, fake_gpu):
    fake_gpu.info = fake_gpu.info._replace(arch="sm_75")
    assert rows("tune", layers)[0]["trials"] == 1


def test_a_rank_that_sees_one_gpu_uses_it_and_takes_turns_with_any_other(
    layers, fake_gpu, monkeypatch, tmp_path
):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    device, others, entered = torch.device("cpu", 0), [], []
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(gpu, "on_this_host", lambda: [device])
    monkeypatch.setattr(gpu, "uuid", lambda device: "GPU-1234")

    def other_rank():
        with gpu_lock.sole_use(device):
            entered.append(True)

    def time(plan):
        if not others:
            others.append(threading.Thread(target=other_rank))
            others[0].start()
            others[0].join(0.2)
            assert not entered
        return gpu.Timing(1, 1)

    fake_gpu.kernel_time = time
    (row,) = rows("tune", layers, "--trials", 1)
    others[0].join()
    assert (row["kind"], row["failures"], entered) == ("measured", [], [True])
