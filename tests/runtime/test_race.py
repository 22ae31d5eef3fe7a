"""When a call is raced, and who wins."""

import logging
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tconv
from tconv.cache.store import Store
from tconv.ops import task_of
from tconv.ops.conv.task import ConvTask
from tconv.tuning import waiting
from tests.oracle import Case, check
from tests.rigged import after_each_plan
from tests.runtime.support import (
    CASE,
    DEFAULT,
    FORWARD,
    OTHER,
    SIMULATED,
    forward,
    measured,
    restart,
    sized,
    stored,
)

pytestmark = pytest.mark.cuda


def test_a_race_stores_the_winner_of_each_pass_and_runs_once(times, launched, cache):
    check(CASE, "cuda")
    entries = stored(cache)
    assert [entry.key.identity.kind for entry in entries] == ["backward", "dgrad", "fprop", "wgrad"]
    summaries = {
        (entry.device, entry.kind, entry.winner, entry.triton_us, entry.torch_us) for entry in entries
    }
    assert summaries == {("Simulated H100", "measured", "triton", 100.0, 1000.0)}
    restart()
    times.timed.clear()
    check(CASE, "cuda")
    launched.clear()
    check(CASE, "cuda")
    assert launched.kinds == ["fprop", "backward"]
    assert not times.timed


def test_each_pass_has_its_own_winner(times, launched):
    times.kernel_us = lambda plan: 1 if plan.problem.kind == "wgrad" else 1e6
    check(CASE, "cuda")
    launched.clear()
    check(CASE, "cuda")
    assert launched.kinds == ["wgrad"]


def test_once_torch_has_won_every_pass_the_call_is_torchs_own(times):
    times.torch_us = lambda call: 1
    assert isinstance(check(CASE, "cuda").grad_fn, torch.autograd.function.BackwardCFunction)
    assert check(CASE, "cuda").grad_fn.name() == "ConvolutionBackward0"


@pytest.mark.parametrize("padding", [1, "causal"])
def test_checkpointing_survives_torch_winning_in_mid_step(padding, times):
    times.torch_us = lambda call: 1
    case = Case((4, 4, 12), (4, 1, 3), padding=padding, groups=4, layout="contiguous")
    x, *parameters = tensors = case.tensors("cuda")

    def loss(convolve):
        y = x
        for _ in range(2):
            y = checkpoint(lambda y: convolve(y, *parameters).sin(), y, use_reentrant=False)
        return y.square().sum()

    torch.testing.assert_close(*(torch.autograd.grad(loss(f), tensors) for f in (case.run, case.reference)))


def test_a_wrong_kernel_is_never_timed_or_used(times, cache, monkeypatch):
    after_each_plan(monkeypatch, lambda plan, result: result[0, 0, 0].add_(0.5))
    with pytest.warns(UserWarning, match="1 of 192 values differ"):
        forward()
    assert times.timed == [None]
    assert [(entry.winner, entry.family) for entry in stored(cache)] == [("torch", None)]
    with tconv.options(backend="triton"), pytest.raises(RuntimeError, match="no kernel passed its check"):
        forward()
    with tconv.options(strict=True), pytest.raises(RuntimeError, match="strict is set"):
        forward()


def test_a_race_leaves_the_callers_state_alone(times):
    tensors = CASE.tensors("cuda")
    copies, state = (
        [tensor.clone() for tensor in tensors],
        torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state()]),
    )
    with torch.autocast("cuda", torch.float16):
        CASE.run(*tensors)
    assert len(times.timed) == 2
    assert torch.equal(torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state()]), state)
    assert all(torch.equal(*pair) and pair[0].grad is None for pair in zip(tensors, copies, strict=True))


def test_on_miss_tune_finds_the_fastest_config(times, inline_workers, launched, cache, monkeypatch):
    monkeypatch.setattr(ConvTask, "candidates", lambda task, device: [OTHER, DEFAULT])
    times.kernel_us = lambda plan: 50 if plan.candidate == OTHER else 200
    with tconv.options(on_miss="tune"):
        forward()
    assert launched[-1].candidate == OTHER
    assert [(entry.config, entry.trials) for entry in stored(cache)] == [(OTHER.config, 2)]
    assert times.timed == [DEFAULT, OTHER, None, OTHER, DEFAULT]  # The trials, and the final beside torch.


def test_lengths_cause_few_races(times, cache):
    for length in range(12, 140, 16):
        forward(length=length)
    assert [entry.key.bucket.length for entry in stored(cache)] == [16, 64]


def test_nothing_is_timed_during_graph_capture_but_later(times, launched):
    forward(capture=True)
    assert (launched, times.timed) == ([], [])
    forward()
    assert times.timed == [None, DEFAULT]


def test_nothing_is_timed_in_deterministic_mode_but_later(times, launched, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="cudnn.deterministic is set"):
        patch.setattr(torch.backends.cudnn, "deterministic", True)
        forward()
    assert (launched, times.timed) == ([], [])
    forward()
    assert times.timed == [None, DEFAULT]


def test_threads_that_miss_together_race_once(times, cache):
    barrier, done = threading.Barrier(4), []

    def step():
        barrier.wait()
        done.append(forward())

    threads = [threading.Thread(target=step) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(done), len(times.timed), len(stored(cache))) == (4, 2, 1)


def test_a_race_yields_to_an_entry_that_another_process_tuned_meanwhile(times, launched, cache):
    tuned = measured(candidate=OTHER, card=SIMULATED, trials=48)
    times.kernel_us = lambda plan: Store(cache).write(tuned) or 100
    forward()
    assert (stored(cache), launched[-1].candidate) == ([tuned], OTHER)


def test_decisions_go_to_the_logger(times, caplog):
    with caplog.at_level(logging.INFO, "tconv"):
        forward()
        forward()
        restart()
        forward(batch=8)
    first, second = task_of(FORWARD), task_of(sized(batch=8))
    assert {record.name for record in caplog.records} == {"tconv"}
    assert caplog.messages == [
        f"compiling kernels for {first}, to race them",
        f"{first}: {DEFAULT} (just measured)",
        f"{second}: {DEFAULT} (nearest measured entry)",
        f"compiling and checking {DEFAULT} for {second}",
    ]


def test_a_slow_first_call_says_once_what_it_waits_for(times, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(waiting, "_is_explained", threading.Event())
    after_each_plan(monkeypatch, lambda plan, result: waiting._is_explained.wait(10))
    with caplog.at_level(logging.INFO, "tconv"):
        forward(), forward(batch=16)
    said = [(level, text) for _, level, text in caplog.record_tuples if "to race them" in text]
    assert [level for level, _ in said] == [logging.INFO, logging.WARNING, logging.INFO]
    assert (
        said[1][1].startswith(f"tconv is compiling kernels for {task_of(FORWARD)}")
        and "warm_up" in said[1][1]
    )


def test_batched_gradients_go_to_torch(times):
    x, w, bias = CASE.tensors("cuda")
    ours, theirs = (
        torch.autograd.functional.jacobian(lambda w, f=f: f(x, w, bias).sum((0, 2)), w, vectorize=True)
        for f in (CASE.run, CASE.reference)
    )
    torch.testing.assert_close(ours, theirs)
