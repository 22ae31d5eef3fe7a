"""Which stored entry serves a problem, and what happens when none can."""

import dataclasses
import functools

import pytest
import torch

import tconv
from tconv.cache.store import Store
from tconv.errors import CacheMissError
from tconv.launch import triton_api
from tconv.launch.plan import launches_for
from tconv.launch.triton_api import compiler
from tconv.ops import task_of
from tconv.ops.conv.op import CONV
from tconv.ops.conv.task import ConvTask
from tconv.runtime.fallback import warn_of_miss
from tconv.settings import current
from tests.kernels.contract import problems
from tests.oracle import Case, check
from tests.runtime.support import (
    CARD,
    CASE,
    DEFAULT,
    FORWARD,
    OTHER,
    SIMULATED,
    decide,
    deploy,
    estimated,
    forward,
    measured,
    sized,
)
from tests.tasks import all_candidates, default_candidate, families_for


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:tconv")
def test_on_miss_torch_writes_and_says_nothing(times, launched, cache):
    with tconv.options(on_miss="torch"):
        check(CASE, "cuda")
    assert (launched, times.timed, cache.exists()) == ([], [], False)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_on_miss_error_names_the_problem_and_the_cache(backend, cache):
    with pytest.raises(CacheMissError) as caught:
        decide(backend=backend, on_miss="error")
    name = "depthwise_c4_k3_s1_i12 forward float32 contiguous batch<=4 size<=16"
    assert f"{cache} has no entry for {name}" in str(caught.value)


def test_the_triton_backend_takes_the_best_kernel_even_where_torch_won(cache):
    Store(cache).write(measured(candidate=OTHER, torch_us=50.0))
    assert [decide(backend=backend).candidate for backend in ("auto", "triton")] == [None, OTHER]


def test_an_estimate_is_raced_first_and_never_trusted(cache):
    Store(cache).write(estimated())
    assert decide().to_race == [OTHER, DEFAULT]
    assert "an estimate for sm_90 and no timing" in decide(on_miss="torch").miss_reason
    with pytest.raises(CacheMissError):
        decide(on_miss="error")
    assert decide(backend="triton", on_miss="error").candidate == OTHER


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("torch.use_deterministic_algorithms", torch.use_deterministic_algorithms),
        ("cudnn.deterministic", functools.partial(setattr, torch.backends.cudnn, "deterministic")),
    ],
)
def test_under_determinism_entries_serve_and_a_miss_names_the_switch(name, switch, cache):
    switch(True)
    try:
        decision = decide()
        assert not decision.to_race
        with pytest.warns(UserWarning, match=f"races nothing while .*{name} is set"):
            warn_of_miss(decision, CONV, FORWARD, current())
        with pytest.raises(CacheMissError, match=name):
            decide(strict=True)
        with pytest.raises(CacheMissError, match="has no entry"):
            decide(on_miss="error")
        Store(cache).write(measured(sized(batch=1), OTHER, CARD._replace(name="H200")))
        assert decide(strict=True).candidate == OTHER
        Store(cache).write(measured())
        assert decide(on_miss="error").candidate == DEFAULT
    finally:
        switch(False)


@pytest.mark.cuda
def test_an_exported_file_serves_any_batch_without_timing_or_writing(times, launched, tmp_path):
    text = (file := deploy(tmp_path, measured(card=SIMULATED))).read_text()
    forward(batch=33, length=100)
    with pytest.warns(UserWarning, match="no entry"):
        check(CASE, "cuda")
    # Each binary's check, and its call.
    assert [plan.problem.geometry.batch for plan in launched] == [2, 33, 2, 4]
    assert (set(launched.kinds), times.timed, file.read_text()) == ({"fprop"}, [], text)


@pytest.mark.parametrize("changes", [{"revision": 0}, {"family": "gone"}, {"config": {"warps": 10**9}}])
def test_an_entry_that_names_no_legal_config_is_a_miss(changes, cache):
    Store(cache).write(measured(**changes))
    assert decide().to_race == [DEFAULT]
    with pytest.raises(CacheMissError, match="no entry"):
        decide(on_miss="error")


def test_a_failed_compile_that_format_1_stored_is_raced_again(cache):
    failed = measured()._replace(winner="torch", family=None, revision=None, config=None, clock="slower")
    Store(cache).write(failed._replace(note="depthwise_tile does not compile for sm_90: No space left"))
    assert (decide(backend="triton").candidate, decide().to_race) == (DEFAULT, [DEFAULT])
    Store(cache).write(entry := measured())
    assert Store(cache).entries() == [entry]


def test_a_decision_does_not_carry_over_to_a_problem_that_its_family_refuses(
    launched, triton_backend, monkeypatch
):
    general = families_for(FORWARD)[-1]
    picky = dataclasses.replace(
        general, name="even", fits=lambda problem: problem.geometry.x_size[0] % 2 == 0
    )
    monkeypatch.setattr(ConvTask, "FAMILIES", (picky, general))
    for length in (12, 13):
        tconv.conv1d(torch.ones(1, 2, length), torch.ones(2, 1, 3), groups=2)
    assert [plan.candidate.family for plan in launched] == [picky, general]


def test_a_config_is_checked_against_the_space_of_each_alignment(cache, monkeypatch):
    general = families_for(FORWARD)[-1]
    configs, listed = general.space(FORWARD, CARD)[:2], []

    def space(problem, device):
        listed.append(problem.geometry.x_size[0])
        return [configs[problem.geometry.x_size[0] % 2]]

    picky = dataclasses.replace(general, space=space)
    monkeypatch.setattr(ConvTask, "FAMILIES", (picky,))
    Store(cache).write(measured(candidate=(picky, configs[1])))
    served = [
        length for length in (11, 10, 13, 15) if decide(sized(length=length), on_miss="torch").candidate
    ]
    assert (served, listed) == ([11, 13, 15], [11, 10])


def test_lengths_and_batches_cause_few_compiles():
    case = Case((4, 64, 12), (64, 1, 4), padding="causal", groups=64)
    binaries = set()
    for length in range(100, 4000, 13):
        for problem in problems(case, input=(2 + length % 5, 64, length)):
            launches = launches_for(problem, default_candidate(problem, CARD), CARD)
            binaries.update(triton_api.specialisation(launch).key for launch in launches)
    assert 3 <= len(binaries) <= 30  # For 900 problems.


def test_what_is_compiled_into_a_relative_folder_is_found_from_another(tmp_path, monkeypatch):
    (launch,), binaries = launches_for(FORWARD, DEFAULT, CARD), tmp_path / "kernels"
    (elsewhere := tmp_path / "elsewhere").mkdir()
    stamps = []
    for folder, name in ((tmp_path, binaries.name), (elsewhere, str(binaries))):
        monkeypatch.chdir(folder)
        monkeypatch.setenv("TRITON_CACHE_DIR", name)
        monkeypatch.setattr(compiler, "_binaries", {})
        triton_api.compile_launch(launch, CARD)
        stamps.append([(path.stat().st_ino, path.stat().st_mtime_ns) for path in binaries.rglob("*.cubin")])
    assert stamps[0] == stamps[1] != []


@pytest.mark.parametrize(("family", "without"), [("gemm_gather", {"convert": 0}), ("narrow_stream", {})])
def test_an_entry_serves_a_gradient_that_needs_no_conversion(family, without, cache, launched):
    case = Case((2, 32, 6, 6), (32, 16, 3, 3), bias=False, groups=2, dtype="bfloat16", layout="contiguous")
    dgrad = problems(case)[1]
    candidate = next(
        candidate
        for candidate in all_candidates(dgrad, CARD)
        if candidate.family.name == family and candidate.config.get("convert")
    )
    Store(cache).write(estimated(dgrad, candidate))
    x, w = case.tensors("cpu")
    with tconv.options(backend="triton"):
        output = case.run(x, w.detach())
    output.backward(torch.ones_like(output, memory_format=torch.channels_last))
    others = {key: value for key, value in candidate.config.items() if key != "convert"}
    assert launched[-1].candidate == (candidate.family, others | without)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_an_entry_for_another_layout_is_no_miss_even_if_its_config_cannot_serve(backend, cache):
    problem = problems(Case((1, 16, 4, 4), (16, 1, 3, 3), groups=16, bias=False, dtype="bfloat16"))[0]
    Store(cache).write(measured(problem, config=default_candidate(problem, CARD).config | {"vector": 3}))
    with pytest.raises(CacheMissError, match="no entry"):
        decide(problem, backend=backend, on_miss="error")
    moved = problem._replace(x=problem.x._replace(strides=(256, 16, 4, 1)))
    default = task_of(moved).default(CARD) if backend == "triton" else None
    assert decide(moved, backend=backend, on_miss="error").candidate == default
