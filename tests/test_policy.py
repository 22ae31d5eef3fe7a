"""Who serves a call on a GPU. A fake one runs the kernels in the interpreter, against a set clock."""

import json
import logging
import math
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tconv
from tconv import call, gpu, kernels, policy
from tconv.cache.entry import dump_export
from tconv.cache.store import Store
from tconv.device import target
from tconv.errors import KernelError
from tconv.kernels import all_choices, default_choice, triton_api
from tconv.kernels.plan import Plan, launches_for
from tconv.tuning import race, tuner
from tconv.tuning.entries import entry_for
from tests.kernels.contract import problems
from tests.oracle import Case, check

CASE = Case((4, 4, 12), (4, 1, 3), padding=1, groups=4, layout="contiguous")
FORWARD = problems(CASE)[0]._replace(tf32=False)


def forward(batch=4, length=12):
    x, w, bias = (tensor.detach() for tensor in CASE.tensors("cpu"))
    x = x.new_ones(batch, 4, length)
    torch.testing.assert_close(CASE.run(x, w, bias), CASE.reference(x, w, bias))


def restart():
    """Forgets what a new process would not know."""
    call._sites.clear()
    call._shortcuts.clear()
    policy._decisions.clear()
    policy._verdicts.clear()
    policy.open_store.cache_clear()


def stored(cache):
    return Store(cache).entries()


def rewrite(cache, **changes):
    for path in cache.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    restart()


@pytest.fixture
def wrong_kernels(monkeypatch):
    """Every plan gets one element wrong."""
    run = Plan.__call__

    def wrong(plan, *operands, **named):
        result = run(plan, *operands, **named)
        result[(0,) * result.dim()] += 0.5
        return result

    return lambda: monkeypatch.setattr(Plan, "__call__", wrong)


def test_a_race_stores_the_winner_of_each_pass_and_runs_once(fake_gpu, launched, cache):
    check(CASE, "cpu")
    entries = stored(cache)
    assert [entry.key.identity.kind for entry in entries] == ["dgrad", "fprop", "wgrad"]
    summaries = {
        (entry.device, entry.kind, entry.winner, entry.triton_us, entry.torch_us) for entry in entries
    }
    assert summaries == {("Fake GPU", "measured", "triton", 100.0, 1000.0)}
    restart()
    fake_gpu.timed.clear()
    launched.clear()
    check(CASE, "cpu")
    assert launched.kinds == ["fprop", "dgrad", "wgrad"]
    assert not fake_gpu.timed


@pytest.mark.parametrize(
    ("kernel", "rival", "winner"),
    [
        ((94, 5), (100, 5), "triton"),
        ((96, 5), (100, 5), "torch"),
        ((2, 8), (15, 8), "torch"),  # The host could not launch it fast enough.
        ((2, 8), (15, 60), "triton"),
    ],
)
def test_torch_keeps_the_entry_unless_clearly_beaten(kernel, rival, winner, fake_gpu, launched, cache):
    fake_gpu.kernel_time, fake_gpu.torch_time = lambda plan: gpu.Timing(*kernel), gpu.Timing(*rival)
    forward()
    (entry,) = stored(cache)
    assert (entry.winner, entry.config) == (winner, default_choice(FORWARD, fake_gpu.device).config)
    assert len(launched) == (2 if winner == "triton" else 1)  # One is the check.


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


def test_running_out_of_memory_means_torch_serves(fake_gpu, monkeypatch, launched, cache):
    def no_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(race, "Scratch", no_memory)
    with pytest.warns(UserWarning, match="not enough free GPU memory"):
        forward()
    assert not launched
    assert not stored(cache)


def test_on_miss_torch_writes_nothing(fake_gpu, launched, cache):
    with tconv.options(on_miss="torch"):
        check(CASE, "cpu")
    assert (launched, fake_gpu.timed, cache.exists()) == ([], [], False)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_on_miss_error_names_the_problem_and_the_cache(backend, fake_gpu, cache):
    with tconv.options(backend=backend, on_miss="error"), pytest.raises(RuntimeError) as caught:
        forward()
    assert f"{cache} has no entry for fprop float32 contiguous batch<=4 size<=16" in str(caught.value)


def test_on_miss_tune_finds_the_fastest_config(fake_gpu, launched, cache, monkeypatch):
    choices = all_choices(FORWARD, fake_gpu.device)[:12]
    choices += [default] if (default := default_choice(FORWARD, fake_gpu.device)) not in choices else []
    monkeypatch.setattr(tuner, "all_choices", lambda *arguments: choices)
    fake_gpu.kernel_time = lambda plan: gpu.Timing(50 if plan.choice == choices[4] else 200, 1)
    with tconv.options(on_miss="tune"):
        forward()
    assert launched[-1].choice == choices[4]
    assert [(entry.config, entry.trials) for entry in stored(cache)] == [(choices[4].config, len(choices))]
    assert fake_gpu.timed[0] == default
    assert fake_gpu.timed[len(choices) : len(choices) + 2] == [None, choices[4]]  # The final, beside torch.


def test_an_estimate_is_raced_first_and_never_trusted(fake_gpu, launched, cache):
    choice = all_choices(FORWARD, fake_gpu.device)[0]
    Store(cache).write(entry_for(FORWARD, target("sm_90"), "estimated", choice, 8))
    with tconv.options(on_miss="torch"):
        forward()
    assert not launched
    forward()
    assert fake_gpu.timed == [None, choice, default_choice(FORWARD, fake_gpu.device)]


def test_the_triton_backend_takes_the_best_kernel_even_where_torch_won(fake_gpu, launched, cache):
    choice = all_choices(FORWARD, fake_gpu.device)[0]
    Store(cache).write(entry_for(FORWARD, fake_gpu.device, "measured", choice, 8)._replace(winner="torch"))
    with tconv.options(backend="triton"):
        forward()
    assert [plan.choice for plan in launched] == [choice]
    assert not fake_gpu.timed


def test_another_gpus_entries_are_not_used(fake_gpu):
    forward()
    restart()
    fake_gpu.device = fake_gpu.device._replace(name="Other GPU")
    with tconv.options(on_miss="error"), pytest.raises(RuntimeError, match="on Other GPU"):
        forward()


def test_lengths_cause_few_races(fake_gpu, cache):
    for length in range(9, 130, 6):
        forward(length=length)
    assert [entry.key.bucket.length for entry in stored(cache)] == [16, 64, 256]


def test_an_exported_file_serves_any_batch_without_timing_or_writing(fake_gpu, launched, cache, tmp_path):
    forward()
    exported = tmp_path / "tuned.json"
    exported.write_text(text := dump_export(stored(cache)))
    fake_gpu.timed.clear()
    launched.clear()
    with tconv.options(cache=exported):
        forward(batch=33, length=100)
        check(CASE, "cpu")
    assert launched.kinds == ["fprop", "fprop"]
    assert (fake_gpu.timed, exported.read_text()) == ([], text)


def test_nothing_is_timed_during_graph_capture_but_later(fake_gpu, launched):
    fake_gpu.capturing = True
    forward()
    assert (launched, fake_gpu.timed) == ([], [])
    fake_gpu.capturing = False
    forward()
    assert len(fake_gpu.timed) == 2


def test_nothing_is_timed_in_deterministic_mode_but_later(fake_gpu, launched):
    torch.use_deterministic_algorithms(True)
    try:
        forward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert (launched, fake_gpu.timed) == ([], [])
    forward()
    assert len(fake_gpu.timed) == 2


def test_after_an_upgrade_an_entry_is_raced_again(fake_gpu, cache):
    forward()
    rewrite(cache, versions={"torch": "1.0", "triton": "1.0"})
    fake_gpu.torch_time = gpu.Timing(1, 1)
    forward()
    assert [(entry.winner, entry.versions["torch"]) for entry in stored(cache)] == [
        ("torch", torch.__version__)
    ]


def test_after_an_upgrade_an_entry_is_checked_even_where_nothing_is_timed(fake_gpu, wrong_kernels, cache):
    forward()
    rewrite(cache, versions={"torch": "1.0", "triton": "1.0"})
    fake_gpu.timed.clear()
    wrong_kernels()
    with tconv.options(on_miss="torch"), pytest.warns(UserWarning, match="values differ"):
        forward()
    assert not fake_gpu.timed


@pytest.mark.parametrize("changes", [{"revision": 0}, {"family": "gone"}, {"config": {"warps": 10**9}}])
def test_an_entry_that_names_no_legal_config_is_a_miss(changes, fake_gpu, cache):
    forward()
    rewrite(cache, **changes)
    with tconv.options(on_miss="error"), pytest.raises(RuntimeError, match="no entry"):
        forward()


@pytest.mark.parametrize(
    "error", [KernelError("bad syntax"), RuntimeError("no C compiler"), OSError("disk full")]
)
def test_a_cached_config_that_stops_compiling_falls_back_with_one_warning(
    error, fake_gpu, monkeypatch, cache
):
    attempts = []

    def fail(*arguments):
        attempts.append(arguments)
        raise error

    forward()
    restart()
    monkeypatch.setattr(policy, "Plan", fail)
    with tconv.options(on_miss="torch"), pytest.warns(UserWarning, match=f"not compile: {error}") as caught:
        for batch, length in ((4, 12), (4, 13), (64, 12), (1, 500)):
            forward(batch, length)
    assert (len(caught), len(attempts)) == (1, 1)


def test_a_machine_that_cannot_build_kernels_trains_with_torch_and_stores_nothing(
    fake_gpu, monkeypatch, cache
):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(race, "Plan", fail)
    with pytest.warns(UserWarning, match="C compiler"):
        forward()
    assert not stored(cache)


def test_an_exported_entry_of_other_libraries_is_checked_once_for_all_sizes(
    fake_gpu, launched, cache, tmp_path
):
    forward()
    rewrite(cache, versions={"torch": "1.0", "triton": "1.0"})
    (exported := tmp_path / "tuned.json").write_text(dump_export(stored(cache)))
    launched.clear()
    with tconv.options(cache=exported):
        for batch in (1, 2, 9):
            forward(batch)
    assert [plan.problem.geometry.batch for plan in launched] == [1, 1, 2, 9]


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
    choice = all_choices(FORWARD, fake_gpu.device)[0]
    tuned = entry_for(FORWARD, fake_gpu.device, "measured", choice, 48)
    fake_gpu.kernel_time = lambda plan: Store(cache).write(tuned) or gpu.Timing(100, 1)
    forward()
    assert (stored(cache), launched[-1].choice) == ([tuned], choice)


def test_a_decision_does_not_carry_over_to_a_problem_that_its_family_refuses(fake_gpu, launched, monkeypatch):
    general = kernels.families_for(FORWARD)[-1]
    picky = general._replace(name="even", supports=lambda problem: problem.geometry.x_size[0] % 2 == 0)
    monkeypatch.setattr(kernels, "FAMILIES", (picky, general))
    with tconv.options(backend="triton"):
        forward(length=12)
        forward(length=13)
    assert [plan.choice.family for plan in launched] == [picky, general]


def test_a_config_is_checked_against_the_space_of_each_alignment(fake_gpu, launched, monkeypatch):
    general = kernels.families_for(FORWARD)[-1]
    configs, listed = general.space(FORWARD, fake_gpu.device)[:2], []

    def space(problem, device):
        listed.append(problem)
        return [configs[problem.geometry.x_size[0] % 2]]

    picky = general._replace(space=space, default=lambda *arguments: space(*arguments)[0])
    monkeypatch.setattr(kernels, "FAMILIES", (picky,))
    with tconv.options(backend="triton"):
        for length in (10, 11, 13, 15):
            listed.clear()
            forward(length=length)
    assert [plan.choice.config for plan in launched] == [configs[0], *[configs[1]] * 3]
    assert not listed


def test_decisions_go_to_the_logger(fake_gpu, caplog):
    with caplog.at_level(logging.INFO, "tconv"):
        forward()
        forward()
        restart()
        forward(batch=8)
    choice = default_choice(FORWARD, fake_gpu.device)
    assert [(record.name, record.getMessage().split(": ")[1]) for record in caplog.records] == [
        ("tconv", f"{choice} (just measured)"),
        ("tconv", f"{choice} (nearest measured entry)"),
    ]


def test_lengths_and_batches_cause_few_compiles():
    case, device = Case((4, 64, 12), (64, 1, 4), padding="causal", groups=64), target("sm_90")
    binaries = set()
    for length in range(100, 4000, 13):
        for problem in problems(case, input=(2 + length % 5, 64, length)):
            launches = launches_for(problem, default_choice(problem, device), device)
            binaries.update(triton_api.specialisation(launch).key for launch in launches)
    assert 3 <= len(binaries) <= 30  # For 900 problems.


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


def test_an_entry_serves_a_gradient_that_needs_no_conversion(cache, launched):
    case = Case((2, 32, 6, 6), (32, 16, 3, 3), bias=False, groups=2, dtype="bfloat16", layout="contiguous")
    dgrad, device = problems(case)[1], target("sm_90")
    choice = next(choice for choice in all_choices(dgrad, device) if choice.config.get("convert"))
    Store(cache).write(entry_for(dgrad, device, "estimated", choice, 8))
    x, w = case.tensors("cpu")
    with tconv.options(backend="triton"):
        output = case.run(x, w.detach())
    output.backward(torch.ones_like(output, memory_format=torch.channels_last))
    assert launched[-1].choice == (choice.family, choice.config | {"convert": 0})


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_an_entry_for_another_layout_is_no_miss_even_if_its_config_cannot_serve(
    backend, fake_gpu, cache, launched
):
    case = Case((1, 16, 4, 4), (16, 1, 3, 3), groups=16, bias=False, dtype="bfloat16")
    tensors = x, w = [tensor.detach() for tensor in case.tensors("cpu")]
    case.run(*tensors)
    (entry,) = stored(cache)
    rewrite(cache, config=entry.config | {"vector": 3})
    launched.clear()
    with tconv.options(backend=backend, on_miss="error"):
        with pytest.raises(RuntimeError, match="no entry"):
            case.run(x, w)
        torch.testing.assert_close(case.run(x.contiguous(), w), case.reference(x, w))
    assert len(launched) == (backend == "triton")
