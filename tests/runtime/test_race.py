"""When a call is raced and who wins. A fake GPU runs the kernels in the interpreter, against a set clock."""

import functools
import logging
import math
import re
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tconv
from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.launch import triton_api
from tconv.ops import task_of
from tconv.tuning.entries import entry_for
from tests.oracle import Case, check
from tests.tasks import all_candidates, default_candidate
from tests.runtime.support import CASE, FORWARD, forward, restart, stored


def test_a_race_stores_the_winner_of_each_pass_and_runs_once(fake_gpu, launched, cache):
    check(CASE, "cpu")
    entries = stored(cache)
    assert [entry.key.identity.kind for entry in entries] == ["backward", "dgrad", "fprop", "wgrad"]
    summaries = {
        (entry.device, entry.kind, entry.winner, entry.triton_us, entry.torch_us) for entry in entries
    }
    assert summaries == {("Fake GPU", "measured", "triton", 100.0, 1000.0)}
    restart()
    fake_gpu.timed.clear()
    check(CASE, "cpu")
    launched.clear()
    check(CASE, "cpu")
    assert launched.kinds == ["fprop", "backward"]
    assert not fake_gpu.timed


def test_each_pass_has_its_own_winner(fake_gpu, launched):
    fake_gpu.kernel_time = lambda plan: gpu.Timing(1 if plan.problem.kind == "wgrad" else 1e6, 1)
    check(CASE, "cpu")
    launched.clear()
    check(CASE, "cpu")
    assert launched.kinds == ["wgrad"]


def test_once_torch_has_won_every_pass_the_call_is_torchs_own(fake_gpu):
    fake_gpu.torch_time = gpu.Timing(1, 1)
    assert isinstance(check(CASE, "cpu").grad_fn, torch.autograd.function.BackwardCFunction)
    assert check(CASE, "cpu").grad_fn.name() == "ConvolutionBackward0"


@pytest.mark.parametrize("padding", [1, "causal"])
def test_checkpointing_survives_torch_winning_in_mid_step(padding, fake_gpu):
    fake_gpu.torch_time = gpu.Timing(1, 1)
    case = Case((2, 4, 12), (4, 1, 3), padding=padding, groups=4, layout="contiguous")
    x, *parameters = tensors = case.tensors("cpu")

    def loss(convolve):
        y = x
        for _ in range(2):
            y = checkpoint(lambda y: convolve(y, *parameters).sin(), y, use_reentrant=False)
        return y.square().sum()

    torch.testing.assert_close(*(torch.autograd.grad(loss(f), tensors) for f in (case.run, case.reference)))


def test_a_wrong_kernel_is_never_timed_or_used(fake_gpu, wrong_kernels, cache):
    wrong_kernels()
    with pytest.warns(UserWarning, match="1 of 192 values differ"):
        forward()
    assert fake_gpu.timed == [None]
    assert [(entry.winner, entry.family) for entry in stored(cache)] == [("torch", None)]
    with tconv.options(backend="triton"), pytest.raises(RuntimeError, match="no kernel passed its check"):
        forward()


def test_a_race_leaves_the_callers_state_alone(fake_gpu):
    tensors = CASE.tensors("cpu")
    copies, state = [tensor.clone() for tensor in tensors], torch.get_rng_state()
    with torch.autocast("cpu", torch.float16):
        CASE.run(*tensors)
    assert len(fake_gpu.timed) == 2
    assert torch.equal(torch.get_rng_state(), state)
    assert all(torch.equal(*pair) and pair[0].grad is None for pair in zip(tensors, copies, strict=True))


def test_on_miss_tune_finds_the_fastest_config(fake_gpu, launched, cache, monkeypatch):
    candidates = all_candidates(FORWARD, fake_gpu.info)[:12]
    candidates += (
        [default] if (default := default_candidate(FORWARD, fake_gpu.info)) not in candidates else []
    )
    monkeypatch.setattr("tconv.ops.conv.kernels.all_candidates", lambda *arguments: candidates)
    fake_gpu.kernel_time = lambda plan: gpu.Timing(50 if plan.candidate == candidates[4] else 200, 1)
    with tconv.options(on_miss="tune"):
        forward()
    assert launched[-1].candidate == candidates[4]
    assert [(entry.config, entry.trials) for entry in stored(cache)] == [
        (candidates[4].config, len(candidates))
    ]
    assert fake_gpu.timed[0] == default
    assert fake_gpu.timed[len(candidates) : len(candidates) + 2] == [
        None,
        candidates[4],
    ]  # The final, beside torch.


def test_an_estimate_is_raced_first_and_never_trusted(fake_gpu, launched, cache):
    candidate = all_candidates(FORWARD, fake_gpu.info)[0]
    Store(cache).write(entry_for(task_of(FORWARD), target("sm_90"), "estimated", candidate, 8))
    with tconv.options(on_miss="torch"):
        forward()
    assert not launched
    forward()
    assert fake_gpu.timed == [None, candidate, default_candidate(FORWARD, fake_gpu.info)]


def test_lengths_cause_few_races(fake_gpu, cache):
    for length in range(9, 130, 6):
        forward(length=length)
    assert [entry.key.bucket.length for entry in stored(cache)] == [16, 64, 256]


def test_nothing_is_timed_during_graph_capture_but_later(fake_gpu, launched):
    fake_gpu.capturing = True
    forward()
    assert (launched, fake_gpu.timed) == ([], [])
    fake_gpu.capturing = False
    forward()
    assert len(fake_gpu.timed) == 2


@pytest.mark.parametrize(
    "switch",
    [torch.use_deterministic_algorithms, functools.partial(setattr, torch.backends.cudnn, "deterministic")],
)
def test_nothing_is_timed_in_deterministic_mode_but_later(switch, fake_gpu, launched):
    switch(True)
    try:
        forward()
    finally:
        switch(False)
    assert (launched, fake_gpu.timed) == ([], [])
    forward()
    assert len(fake_gpu.timed) == 2


def test_threads_that_miss_together_race_once(fake_gpu, cache):
    barrier, done = threading.Barrier(4), []

    def step():
        barrier.wait()
        done.append(forward())

    threads = [threading.Thread(target=step) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(done), len(fake_gpu.timed), len(stored(cache))) == (4, 2, 1)


def test_a_race_yields_to_an_entry_that_another_process_tuned_meanwhile(fake_gpu, launched, cache):
    candidate = all_candidates(FORWARD, fake_gpu.info)[0]
    tuned = entry_for(task_of(FORWARD), fake_gpu.info, "measured", candidate, 48)
    fake_gpu.kernel_time = lambda plan: Store(cache).write(tuned) or gpu.Timing(100, 1)
    forward()
    assert (stored(cache), launched[-1].candidate) == ([tuned], candidate)


def test_decisions_go_to_the_logger(fake_gpu, caplog):
    with caplog.at_level(logging.INFO, "tconv"):
        forward()
        forward()
        restart()
        forward(batch=8)
    candidate = default_candidate(FORWARD, fake_gpu.info)
    messages = [re.sub("fprop .*? bias", "KEY", record.getMessage()) for record in caplog.records]
    assert {record.name for record in caplog.records} == {"tconv"}
    assert messages == [
        "compiling kernels for KEY, to race them",
        f"KEY: {candidate} (just measured)",
        f"KEY: {candidate} (nearest measured entry)",
        f"compiling and checking {candidate} for KEY",
    ]


def test_batched_gradients_go_to_torch(fake_gpu):
    x, w, bias = CASE.tensors("cpu")
    ours, theirs = (
        torch.autograd.functional.jacobian(lambda w, f=f: f(x, w, bias).sum((0, 2)), w, vectorize=True)
        for f in (CASE.run, CASE.reference)
    )
    torch.testing.assert_close(ours, theirs)


def test_an_unwritten_element_fails_the_check(fake_gpu, monkeypatch):
    monkeypatch.setattr(triton_api, "interpret", lambda launch, tensors: None)
    with pytest.warns(UserWarning, match=f"{math.prod(CASE.input)} of 192 values differ"):
        forward()
