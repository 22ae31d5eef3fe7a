"""A config that is wrong or fails costs one trial, and never serves."""

import pytest
import torch
import triton
import triton.language as tl

import tconv
from tconv.cache.store import Store
from tconv.ops.user_kernel.arguments import Arguments
from tests.user_kernel.kernels import add_to, double, doubled, faulty, grid_for, run, tuned
from tests.user_kernel.spy import ones, randn, zeros

pytestmark = [pytest.mark.cuda, pytest.mark.oldest, pytest.mark.filterwarnings("ignore:tconv rejects")]

REASONS = {
    "wrong": "in out, 100 of 100 values differ from the reference's",
    "idle": "in out, 100 of 100 values differ from the reference's",
    "stray": "it writes outside its tensors",
    "assert": "CompileTimeAssertionFailure: a fault",
}


def reasons_of(kernel):
    return [
        trial.user_attrs.get("reason")
        for trial in sorted(kernel.study.trials, key=lambda trial: trial.params["BLOCK"])
    ]


@pytest.mark.parametrize("reference", [None, doubled])
@pytest.mark.parametrize("fault", REASONS)
def test_a_faulty_config_costs_one_trial_and_is_never_timed(fault, reference, rig):
    kernel = tuned(faulty("", "", fault), reference=reference)
    assert run(kernel) == 16
    assert reasons_of(kernel) == [None, None, REASONS[fault]]
    assert [launch["FAULT"] for launch in rig.launches].count(fault) == (fault != "assert")


@pytest.mark.parametrize(("fault", "reference"), [("assert", None), ("stray", None), ("wrong", doubled)])
def test_the_first_config_may_be_the_faulty_one(fault, reference, rig):
    kernel = tuned(faulty(fault, "", "", "idle"), reference=reference)
    assert run(kernel) == 32
    assert reasons_of(kernel) == [REASONS[fault], None, None, REASONS["idle"]]
    assert [launch["FAULT"] for launch in rig.launches].count(fault) == (fault != "assert")


def test_a_config_may_not_write_what_the_first_leaves_alone(rig):
    kernel = tuned(faulty("", "spoil"))
    assert run(kernel) == 8
    assert "in x, 100 of 100 values differ" in reasons_of(kernel)[1]


@pytest.mark.parametrize("reference", [None, doubled])
def test_an_output_that_already_holds_the_answer_hides_no_idle_config(reference, rig):
    kernel, x = tuned(faulty("", "idle"), reference=reference), randn(100)
    kernel[grid_for(100)](x, x * 2, 100)
    assert kernel.best_config.kwargs["FAULT"] == ""


def test_if_none_is_right_each_reason_is_given_and_nothing_changes(rig, cache):
    kernel, out = tuned(faulty(*REASONS), reference=doubled), zeros(100)
    with pytest.raises(RuntimeError, match="none of 4 configs is right") as caught:
        kernel[grid_for(100)](ones(100), out, 100)
    for line, (fault, reason) in zip(str(caught.value).splitlines()[1:], REASONS.items(), strict=True):
        assert f"FAULT={fault}" in line and line.endswith(reason)
    assert not out.any() and not Store(cache).entries()


@triton.jit
def nudged(x, out, BY: tl.constexpr, BLOCK: tl.constexpr, unused=None):
    at = tl.arange(0, 16)
    tl.store(out + at, (tl.load(x + at).to(tl.float64) * (2 + 2 * BY)).to(out.dtype.element_ty))


@pytest.mark.parametrize(
    ("dtype", "options", "allowed"),
    [
        (torch.float32, {}, 1e-5),
        (torch.float16, {}, 1e-3),
        (torch.float64, {}, 0),
        (torch.int32, {}, 0),
        (torch.float32, {"rtol": 0.2}, 0.1),
        (torch.float32, {"rtol": 0, "atol": 0}, 0),
        (torch.float32, {"rtol": 0, "atol": 3000}, 1e-3),
    ],
)
def test_the_tolerance_follows_the_dtype_unless_it_is_given(dtype, options, allowed, rig):
    kernel = tuned({"BY": [0, 1e-5, 1e-3, 0.1], "BLOCK": [1]}, nudged, [], reference=doubled, **options)
    rig.time = lambda config: 1 / (config["BY"] + 1e-3)
    x = torch.full((16,), 1024 if dtype == torch.float16 else 2**20, dtype=dtype, device="cuda")
    kernel[1,](x, torch.zeros_like(x))
    assert kernel.best_config.kwargs["BY"] == allowed


@triton.jit
def step(p, g, RATE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(p + at, tl.load(p + at) - RATE * tl.load(g + at))


@pytest.mark.parametrize("reference", [None, lambda given: {"p": given["p"] - 1e-5 * given["g"]}])
def test_a_config_that_skips_part_of_a_small_update_is_wrong(reference, rig):
    rig.time = lambda config: config["BLOCK"] + config["num_warps"]
    kernel = tuned({"BLOCK": [256, 64], "num_warps": [4, 2]}, step, [], reference=reference)
    kernel[1,](randn(256), randn(256), 1e-5)
    assert (kernel.best_config.kwargs, kernel.best_config.num_warps) == ({"BLOCK": 256}, 2)


@pytest.mark.parametrize("reference", [None, doubled])
@pytest.mark.parametrize("masked", [1, 90])
def test_a_masks_huge_fill_does_not_widen_the_tolerance(masked, reference, rig):
    kernel, x = tuned(faulty("", "wrong"), reference=reference), randn(100)
    x[:masked] = -1e9
    kernel[grid_for(100)](x, zeros(100), 100)
    assert kernel.best_config.kwargs["FAULT"] == ""


@pytest.mark.parametrize("reference", [None, doubled])
def test_a_store_beside_a_view_is_a_stray_one(reference, rig):
    kernel, memory = tuned(faulty("", "stray"), reference=reference), torch.full((110,), 7.0, device="cuda")
    kernel[grid_for(100)](ones(100), memory[:100], 100)
    assert memory.tolist() == [2] * 100 + [7] * 10
    assert "into the memory that they are views of" in reasons_of(kernel)[1]


@pytest.mark.parametrize(
    ("x", "out", "options"),
    [
        (torch.arange(1000, 1100), torch.zeros(100, dtype=torch.int64), {"rtol": 0.1, "atol": 5}),
        (torch.arange(100), torch.arange(100) * 2, {}),
        (torch.arange(100), torch.arange(100) * 2, {"reference": doubled}),
        (torch.zeros(100), torch.zeros(100), {}),
    ],
)
def test_integers_and_zeros_hide_no_fault(x, out, options, rig):
    kernel = tuned(faulty("", "idle", "wrong"), **options)
    kernel[grid_for(100)](x.cuda(), out.cuda(), 100)
    assert kernel.best_config.kwargs["FAULT"] == ""


def test_an_8_bit_input_does_not_set_a_float32_outputs_tolerance(rig):
    kernel = tuned(
        {"BY": [0, 0.1], "BLOCK": [1]},
        nudged,
        [],
        reference=lambda given: {"out": torch.full((16,), 2.0, device="cuda")},
    )
    rig.time = lambda config: 1 / (config["BY"] + 1e-3)
    kernel[1,](ones(16), zeros(16), unused=ones(1).to(torch.float8_e5m2))
    assert kernel.best_config.kwargs["BY"] == 0


def test_large_tensors_are_compared_in_parts_to_their_ends(rig, monkeypatch):
    monkeypatch.setattr("tconv.ops.user_kernel.cells._PART_ELEMENTS", 7)
    kernel = tuned(faulty("", "wrong"))
    assert run(kernel) == 8
    assert reasons_of(kernel) == [None, REASONS["wrong"]]


def crash_with(block):
    def before_launch(keywords):
        if keywords["BLOCK"] == block:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    return before_launch


def test_a_crash_in_this_process_names_its_config_which_is_not_met_again(rig):
    rig.before_launch = crash_with(64)
    with pytest.raises(RuntimeError, match=r"BLOCK=64.* crashed.*After a restart tconv skips"):
        run(tuned())
    rig.launches.clear()
    assert run(tuned()) == 32
    assert {launch["BLOCK"] for launch in rig.launches} == {16, 32}


def no_memory(*arguments, **named):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize("function", [double, add_to])
def test_without_memory_for_copies_configs_are_timed_in_place_and_nothing_is_stored(
    function, rig, cache, monkeypatch
):
    monkeypatch.setattr(Arguments, "copies", lambda arguments, names, *rest: no_memory() if names else {})
    kernel, out = tuned(function=function), ones(100)
    with pytest.warns(UserWarning, match="cannot check .* too little free memory"):
        kernel[grid_for(100)](ones(100), out, 100)
    assert (kernel.best_config.kwargs, out.tolist()) == ({"BLOCK": 64}, [2] * 100)
    assert not Store(cache).entries()


def test_so_they_are_if_the_check_itself_fails(rig, cache, monkeypatch):
    monkeypatch.setattr("tconv.ops.user_kernel.comparison.count_wrong", lambda *given: torch.ones(2).item())
    with pytest.warns(UserWarning, match="cannot check .* the check fails with RuntimeError"):
        assert run(tuned()) == 64
    assert not Store(cache).entries()


def test_with_a_reference_and_no_memory_the_first_config_serves(rig, cache, monkeypatch):
    monkeypatch.setattr(tconv.launch.guards.Guards, "allocate", no_memory)
    with pytest.warns(UserWarning, match="cannot tune .* no room"):
        assert run(tuned(reference=doubled)) == 16
    assert not Store(cache).entries()


def test_trials_bounds_a_search_in_which_every_config_fails(rig):
    kernel = tuned(
        {"BLOCK": [128], "num_stages": range(40)}, trials=3, reference=lambda given: {"out": given["x"]}
    )
    with pytest.raises(RuntimeError, match="none of 6 configs is right"):
        run(kernel)
    assert len({launch["num_stages"] for launch in rig.launches}) == 6


def test_a_config_that_was_chosen_unchecked_and_fails_is_not_kept(rig, monkeypatch):
    def reference(given):
        if is_full:
            raise torch.OutOfMemoryError("no room")
        return doubled(given)

    kernel, is_full = tuned(faulty("assert", ""), reference=reference), True
    with pytest.warns(UserWarning, match="no room"), pytest.raises(triton.TritonError):
        run(kernel)
    is_full = False
    assert run(kernel) == 16
