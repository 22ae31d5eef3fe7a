"""Trials run on copies of any arguments, and Triton's own options keep their meaning."""

import collections
import inspect

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

import tconv
from tests.user_kernel.kernels import BLOCKS, add_to, double, grid_for, run, tuned
from tests.user_kernel.spy import ones, zeros

pytestmark = [pytest.mark.cuda, pytest.mark.oldest]

Pair = collections.namedtuple("Pair", "left right")


def test_it_takes_tritons_arguments_in_their_order():
    ours, theirs = (inspect.signature(function).parameters for function in (tconv.autotune, triton.autotune))
    assert [(parameter.name, parameter.default) for parameter in ours.values()][: len(theirs)] == [
        (parameter.name, parameter.default) for parameter in theirs.values()
    ]


@pytest.mark.parametrize("reference", [None, lambda given: {"total": given["total"] + given["x"]}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"restore_value": ["total"]},
        {"reset_to_zero": ["total"]},
        {"pre_hook": lambda given, reset_only=False: given["total"].zero_()},
    ],
)
def test_a_kernel_that_accumulates_does_so_once_in_every_call(options, reference, rig):
    kernel = tuned(function=add_to, reference=reference, **options)
    x, total = ones(100), torch.full((100,), 5.0, device="cuda")
    for expected, backend in ((6, "auto"), (7, "auto"), (8, "torch")):
        with tconv.options(backend=backend):
            kernel[grid_for(100)](x, total, 100)
        assert total.tolist() == [expected] * 100
    assert kernel.best_config.kwargs == {"BLOCK": 64}


def test_a_configs_pre_hook_runs_before_every_launch(rig):
    hook = lambda given: given["total"].fill_(2)  # noqa: E731
    kernel = tuned([triton.Config({"BLOCK": block}, pre_hook=hook) for block in (16, 32)], add_to)
    total = zeros(100)
    for _ in range(2):
        kernel[grid_for(100)](ones(100), total=total, n=100)
        assert (total.tolist(), kernel.best_config.kwargs) == ([3] * 100, {"BLOCK": 32})


def test_the_decorators_hooks_surround_each_trial_and_see_only_copies(rig):
    total, events = zeros(100), []

    def before(given, reset_only=False):
        events.append("before")
        assert given["total"].data_ptr() != total.data_ptr()

    kernel = tuned(
        function=add_to, pre_hook=before, post_hook=lambda given, exception: events.append(exception)
    )
    kernel[grid_for(100)](ones(100), total, 100)
    compiles, trials = len(kernel.configs), len(rig.launches) - 1
    assert events == ["before", None] * (compiles + trials)


def test_prune_configs_by_has_tritons_meaning(rig):
    def early(configs, positional, **keywords):
        assert (list(positional), keywords["n"]) == (["x", "out"], 100)
        return [config for config in configs if config.kwargs["BLOCK"] < keywords["n"]]

    pruners = {"early_config_prune": early, "perf_model": lambda BLOCK, **_: abs(BLOCK - 20), "top_k": 2}
    kernel = tuned({"BLOCK": [8, 16, 32, 64, 128]}, prune_configs_by=pruners)
    kernel[grid_for(100)](ones(100), zeros(100), n=100)
    assert {launch["BLOCK"] for launch in rig.launches} == {8, 16}
    assert kernel.best_config.kwargs == {"BLOCK": 16}


def test_a_size_gets_no_config_that_was_pruned_for_it(rig):
    def fitting(configs, given, **_):
        return [config for config in configs if given["n"] % config.kwargs["BLOCK"] == 0]

    kernel = tuned(bucket=["n"], prune_configs_by={"early_config_prune": fitting})
    assert [run(kernel, n) for n in (128, 96, 80, 128)] == [64, 32, 16, 64]


@pytest.mark.parametrize("is_outside", [False, True])
def test_heuristics_work_on_either_side(is_outside, rig):
    heuristics = triton.heuristics({"FAULT": lambda given: "wrong" if given["n"] == 7 else ""})
    inner = tuned(function=double if is_outside else heuristics(double))
    kernel, out = heuristics(inner) if is_outside else inner, zeros(7)
    kernel[grid_for(7)](ones(7), out, 7)
    assert (out.tolist(), inner.best_config.kwargs) == ([3] * 7, {"BLOCK": 64})


@triton.jit
def mixed(pair, bias, out, n, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(pair[0] + at, at < n) + tl.load(pair[1] + at, at < n)
    if bias is not None:
        values += tl.load(bias)
    tl.store(out + at, values.to(TYPE), at < n)


@pytest.mark.parametrize("form", [tuple, Pair._make])
def test_a_tuple_a_none_and_a_dtype_are_arguments(form, rig):
    kernel, pair = (
        tuned(function=mixed, key=["n", "TYPE"]),
        form([ones(50), torch.full((50,), 0.5, device="cuda")]),
    )
    for bias, dtype, expected in [(None, tl.float32, 1.5), (None, tl.int32, 1), (ones(1), tl.int32, 2)]:
        rig.timed.clear()
        kernel[grid_for(50)](pair, bias, out := zeros(50), 50, dtype)
        assert (out.tolist(), kernel.best_config.kwargs) == ([expected] * 50, {"BLOCK": 64})
        assert rig.timed


@triton.jit
def through(first, second, out, n, BLOCK: tl.constexpr):
    """Is right only if `second` is another view of `first`."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(first + 2 * at, tl.load(first + 2 * at, at < n) + 1, at < n)
    tl.store(out + at, tl.load(second + 2 * at, at < n), at < n)


def test_views_alias_and_lie_in_trials_as_the_callers_do(rig):
    memory, out, seen = zeros(103), zeros(50), set()
    first, second = memory[3::2], memory[3:]

    def reference(given):
        seen.add((given["first"].data_ptr() % 16, given["second"].data_ptr() - given["first"].data_ptr()))
        return {"out": given["first"] + 1}

    kernel = tuned(function=through, reference=reference)
    kernel[grid_for(50)](first, second, out, 50)
    assert (memory.tolist(), out.tolist()) == ([0] * 3 + [1, 0] * 50, [1] * 50)
    assert (seen, kernel.best_config.kwargs) == ({(12, 0)}, {"BLOCK": 64})


def test_trials_leave_autograd_and_the_seed_alone(rig):
    x, out = torch.nn.Parameter(ones(100)), zeros(100)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with torch.inference_mode():
        tuned()[grid_for(100)](x, out, 100)
    assert all(map(torch.equal, (torch.get_rng_state(), torch.cuda.get_rng_state()), states))
    assert (out.tolist(), x.grad) == ([2] * 100, None)


def test_a_dispatch_mode_sees_nothing_of_a_search(rig):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    kernel, x, out, seen, counts = tuned(), ones(100), zeros(100), [], []
    for _ in range(2):
        with Counting():
            kernel[grid_for(100)](x, out, 100)
        counts.append(len(seen))
    assert counts[1] == 2 * counts[0]


def test_a_users_timer_ranks_the_configs(rig):
    def do_bench(call, quantiles):
        call()
        return [rig.launches[-1]["BLOCK"]] * len(quantiles)

    assert (run(tuned({"BLOCK": [32, 16, 64]}, do_bench=do_bench)), rig.timed) == (16, [])


def test_a_product_has_tritons_options_and_any_plain_values(rig, cache):
    axes = {"BLOCK": [16, 32], "FAULT": ["", False, 0.5], "num_warps": [1, 2], "num_stages": [4]}
    kernel = tuned(axes, legal=lambda config: config["num_warps"] * 16 == config["BLOCK"])
    rig.time = lambda config: 1 + (config["FAULT"] != 0.5) + (config["BLOCK"] != 32)
    assert (len(kernel.configs), run(kernel)) == (6, 32)
    best = kernel.best_config
    assert (best.kwargs, best.num_warps, best.num_stages) == ({"BLOCK": 32, "FAULT": 0.5}, 2, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"configs": {"BLOCK": 16}}, r"configs\['BLOCK'\] must be a list"),
        ({"configs": [{"BLOCK": 16}]}, "list of triton.Config"),
        ({"configs": dict.fromkeys("abcdefgh", range(100))}, "limit of 100,000"),
        ({"legal": lambda config: False}, "legal refuses all 3"),
        ({"key": 3}, "key must be a list"),
        ({"bucket": ["x"]}, "not among the keys"),
        ({"reset_to_zero": ["total"]}, "no parameter 'total'"),
        ({"trials": 0}, "trials must be"),
        ({"rtol": -1}, "rtol must be"),
        ({"function": print}, "goes above @triton.jit"),
        ({"key": ["x"], "bucket": ["x"]}, "must be a whole number"),
        ({"reference": lambda given: given["x"]}, "must return a dict"),
        ({"reference": lambda given: {"y": given["x"]}}, "some of x, out, not 'y'"),
        ({"reference": lambda given: {"out": given["x"][1:]}}, r"gives \[99\] for out"),
        ({"configs": {**BLOCKS, "n": [1]}}, "set n, so a call may not"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, cause, rig):
    with pytest.raises(ValueError, match=cause):
        run(tuned(**options))
    assert not rig.launches


@pytest.mark.parametrize(
    "view", [lambda: ones(1, 8)[:, 0], lambda: ones().expand(1), lambda: ones(0, 4)[:, 1]]
)
def test_views_of_one_element_or_none_are_arguments(view, rig):
    x = view()
    tuned()[1,](x, out := zeros(len(x), 3)[:, 1], len(x))
    assert out.tolist() == [2] * len(x)


def test_reset_to_zero_gives_the_same_from_a_cold_and_a_warm_cache(rig):
    for _ in range(2):
        tuned(function=add_to, reset_to_zero=["total"])[grid_for(9)](ones(9), total := ones(9), 9)
        assert total.tolist() == [2] * 9


@pytest.mark.parametrize(
    "options",
    [
        {"key": "n"},
        {"configs": {"BLOCK": [64]}, "reset_to_zero": ["gone"]},
        {"prune_configs_by": {"top_k": 2.0}},
        {"prune_configs_by": {"perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 0.01}},
    ],
)
def test_what_triton_lets_pass_is_not_refused(options, rig):
    assert run(tuned(**options)) == 64


def test_only_what_the_kernel_writes_is_copied(rig):
    x, out, seen = ones(100), zeros(100), set()

    def spy(given):
        seen.add((given["x"] is x, given["out"] is out))
        return ""

    tuned(function=triton.heuristics({"FAULT": spy})(double))[7,](x, out, 100)
    assert seen == {(True, False), (True, True)}
