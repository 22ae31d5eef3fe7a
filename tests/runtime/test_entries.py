"""Which stored entry serves a call on a fake GPU, and what happens when none can."""

import dataclasses

import pytest
import torch

import tconv
from tconv.cache.entry import dump_export
from tconv.cache.store import Store
from tconv.errors import KernelError
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.launch import triton_api
from tconv.launch.plan import launches_for
from tconv.ops import task_of
from tconv.ops.conv import kernels
from tconv.ops.conv.task import ConvTask
from tconv.tuning.entries import entry_for
from tests.kernels.contract import problems
from tests.oracle import Case, check
from tests.tasks import all_candidates, default_candidate
from tests.runtime.support import CASE, FORWARD, forward, restart, rewrite, stored


def test_on_miss_torch_writes_nothing(fake_gpu, launched, cache):
    with tconv.options(on_miss="torch"):
        check(CASE, "cpu")
    assert (launched, fake_gpu.timed, cache.exists()) == ([], [], False)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_on_miss_error_names_the_problem_and_the_cache(backend, fake_gpu, cache):
    with tconv.options(backend=backend, on_miss="error"), pytest.raises(RuntimeError) as caught:
        forward()
    assert f"{cache} has no entry for fprop float32 contiguous batch<=4 size<=16" in str(caught.value)


def test_the_triton_backend_takes_the_best_kernel_even_where_torch_won(fake_gpu, launched, cache):
    candidate = all_candidates(FORWARD, fake_gpu.info)[0]
    Store(cache).write(
        entry_for(task_of(FORWARD), fake_gpu.info, "measured", candidate, 8)._replace(winner="torch")
    )
    with tconv.options(backend="triton"):
        forward()
    assert [plan.candidate for plan in launched] == [candidate]
    assert not fake_gpu.timed


def test_another_gpus_entries_are_not_used(fake_gpu):
    forward()
    restart()
    fake_gpu.info = fake_gpu.info._replace(name="Other GPU")
    with tconv.options(on_miss="error"), pytest.raises(RuntimeError, match="on Other GPU"):
        forward()


def test_an_exported_file_serves_any_batch_without_timing_or_writing(fake_gpu, launched, cache, tmp_path):
    forward()
    exported = tmp_path / "tuned.json"
    exported.write_text(text := dump_export(stored(cache)))
    fake_gpu.timed.clear()
    launched.clear()
    with tconv.options(cache=exported):
        forward(batch=33, length=100)
        check(CASE, "cpu")
    served = [(plan.problem.kind, plan.problem.geometry.batch) for plan in launched]
    assert served == [
        ("fprop", 2),
        ("fprop", 33),
        ("fprop", 2),
        ("fprop", 4),
    ]  # Each binary's check, and its call.
    assert (fake_gpu.timed, exported.read_text()) == ([], text)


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
    monkeypatch.setattr(ConvTask, "bind", fail)
    with tconv.options(on_miss="torch"), pytest.warns(UserWarning, match=f"not compile: {error}") as caught:
        for batch, length in ((4, 12), (4, 13), (64, 12), (1, 500)):
            forward(batch, length)
    assert (len(caught), len(attempts)) == (1, 1)


def test_an_exported_entry_of_other_libraries_is_checked_once_for_all_batches(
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


def test_a_decision_does_not_carry_over_to_a_problem_that_its_family_refuses(fake_gpu, launched, monkeypatch):
    general = kernels.families_for(FORWARD)[-1]
    picky = dataclasses.replace(
        general, name="even", fits=lambda problem: problem.geometry.x_size[0] % 2 == 0
    )
    monkeypatch.setattr(kernels, "FAMILIES", (picky, general))
    with tconv.options(backend="triton"):
        forward(length=12)
        forward(length=13)
    assert [plan.candidate.family for plan in launched] == [picky, general]


def test_a_config_is_checked_against_the_space_of_each_alignment(fake_gpu, launched, monkeypatch):
    general = kernels.families_for(FORWARD)[-1]
    configs, listed = general.space(FORWARD, fake_gpu.info)[:2], []

    def space(problem, device):
        listed.append(problem)
        return [configs[problem.geometry.x_size[0] % 2]]

    picky = dataclasses.replace(general, space=space, default=lambda *arguments: space(*arguments)[0])
    monkeypatch.setattr(kernels, "FAMILIES", (picky,))
    with tconv.options(backend="triton"):
        for length in (10, 11, 13, 15):
            listed.clear()
            forward(length=length)
    assert [plan.candidate.config for plan in launched] == [configs[0], *[configs[1]] * 3]
    assert not listed


def test_lengths_and_batches_cause_few_compiles():
    case, device = Case((4, 64, 12), (64, 1, 4), padding="causal", groups=64), target("sm_90")
    binaries = set()
    for length in range(100, 4000, 13):
        for problem in problems(case, input=(2 + length % 5, 64, length)):
            launches = launches_for(problem, default_candidate(problem, device), device)
            binaries.update(triton_api.specialisation(launch).key for launch in launches)
    assert 3 <= len(binaries) <= 30  # For 900 problems.


@pytest.mark.parametrize(("family", "without"), [("gemm_gather", {"convert": 0}), ("narrow_stream", {})])
def test_an_entry_serves_a_gradient_that_needs_no_conversion(family, without, cache, launched):
    case = Case((2, 32, 6, 6), (32, 16, 3, 3), bias=False, groups=2, dtype="bfloat16", layout="contiguous")
    dgrad, device = problems(case)[1], target("sm_90")
    candidate = next(
        own
        for own in all_candidates(dgrad, device)
        if own.family.name == family and own.config.get("convert")
    )
    Store(cache).write(entry_for(task_of(dgrad), device, "estimated", candidate, 8))
    x, w = case.tensors("cpu")
    with tconv.options(backend="triton"):
        output = case.run(x, w.detach())
    output.backward(torch.ones_like(output, memory_format=torch.channels_last))
    others = {key: value for key, value in candidate.config.items() if key != "convert"}
    assert launched[-1].candidate == (candidate.family, others | without)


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
