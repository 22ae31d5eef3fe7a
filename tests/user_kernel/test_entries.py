"""When a decorated kernel searches, and what it keeps."""

import importlib.util
import itertools
import shutil
import threading

import pytest
import torch
import triton
import triton.language as tl

import tconv
from tconv import memos
from tconv.cache.store import Store
from tests import commands
from tests.user_kernel.kernels import add_to, double, doubled, faulty, grid_for, run, tuned
from tests.user_kernel.spy import ones, randn, zeros

pytestmark = [pytest.mark.cuda, pytest.mark.oldest]


def searches(rig, kernel, *arguments):
    rig.timed.clear()
    run(kernel, *arguments)
    return bool(rig.timed)


def give_entries_to(name, cache):
    """Makes the cache's entries those of another card of the architecture."""
    entries = Store(cache).entries()
    shutil.rmtree(cache)
    for entry in entries:
        Store(cache).write(entry._replace(device=name))
    memos.forget()


def captured(kernel, n=100):
    """Captures a launch, checks its replay, and gives the BLOCK that served."""
    x, out = randn(n), zeros(n)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[grid_for(n)](x, out, n)
    graph.replay()
    assert torch.equal(out, x * 2)
    return kernel.best_config.kwargs["BLOCK"]


def test_the_fastest_config_serves_and_then_costs_one_launch(rig, cache):
    kernel = tuned()
    assert (kernel.best_config, kernel.study, run(kernel)) == (None, None, 64)
    for decorated in (kernel, tuned()):
        rig.launches.clear()
        assert (run(decorated), len(rig.launches)) == (64, 1)
    (entry,) = Store(cache).entries()
    assert (entry.kind, entry.config["BLOCK"], entry.triton_us, entry.trials) == ("measured", 64, 15.625, 3)


def test_its_study_can_be_read(rig):
    run(kernel := tuned())
    problem = "double n=100 x=float32 out=float32"
    assert kernel.study.study_name.endswith(f"{problem} on Simulated H100")
    assert kernel.study.user_attrs == {
        "problem": problem,
        "device": "Simulated H100",
        "unit": "microseconds on the device",
        "baseline": "the default config",
    }
    assert (kernel.study.best_params["BLOCK"], kernel.study.best_value) == (64, 15.625)


def test_keys_and_dtypes_tune_apart_and_a_bucket_together(rig):
    exact, rounded = tuned(), tuned(bucket=["n"])
    assert [searches(rig, exact, n) for n in (100, 101, 100)] == [True, True, False]
    assert searches(rig, exact, 100, torch.float16)
    assert [searches(rig, rounded, n) for n in (100, 65, 128, 129)] == [True, False, False, True]


def test_trials_bounds_a_search_which_starts_from_other_sizes_and_gpus(rig, cache):
    configs = {"BLOCK": [16, 32, 64], "num_warps": [2, 4, 8], "num_stages": [1, 2]}
    rig.time = lambda config: 1000 / config["BLOCK"] + abs(config["num_warps"] - 4) + config["num_stages"] % 2
    run(whole := tuned(configs))
    for size in (200, 100):
        run(brief := tuned(configs, trials=2), size)
        assert (len(brief.study.trials), brief.best_config) == (2, whole.best_config)
        give_entries_to("Another GPU", cache)


@pytest.mark.long
def test_a_list_is_tried_in_full_and_a_product_is_searched(rig):
    rig.time = lambda config: 1000 - config["num_stages"]
    listed = tuned([triton.Config({"BLOCK": 128}, num_stages=stages) for stages in range(50)])
    product = tuned({"BLOCK": [128], "num_stages": range(50)}, key=[])
    for kernel, trials in ((listed, 50), (product, 48)):
        run(kernel)
        assert len(kernel.study.trials) == trials
    assert listed.best_config.num_stages == 49


def test_on_a_busy_gpu_the_fastest_serves_and_nothing_is_stored(rig, cache):
    noise = itertools.cycle([1, 1.5, 0.5, 1.4, 0.6])
    rig.time = lambda config: next(noise) * 1e9 / config["BLOCK"] ** 3
    with pytest.warns(UserWarning, match="stores no winner .* times vary too much"):
        assert run(tuned()) == 64
    assert not Store(cache).entries()


def test_a_new_config_or_reference_means_a_new_search(rig):
    assert run(tuned()) == 64
    assert run(tuned({"BLOCK": [16, 32, 64, 128]})) == 128
    references = [lambda given: {}, doubled, doubled]
    assert [searches(rig, tuned(reference=reference)) for reference in references] == [True, True, False]


def test_so_does_an_edit_to_a_heuristic(rig):
    heuristics = [lambda given: "", lambda given: "", lambda given: "none"]
    kernels = [tuned(function=triton.heuristics({"FAULT": rule})(double)) for rule in heuristics]
    assert [searches(rig, kernel) for kernel in kernels] == [True, False, True]


@triton.jit
def mapped(x, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(x, tl.load(x) + 1)


def test_a_jitted_argument_is_part_of_the_key(rig, cache):
    kernel = tuned(function=mapped, key=[])
    for function in (double, add_to, double):
        kernel[1,](zeros(1), function)
    assert sorted(entry.key.identity.values[0].split("@")[0] for entry in Store(cache).entries()) == [
        "FUNCTION=add_to",
        "FUNCTION=double",
    ]


MODULE = '''
import triton
import triton.language as tl
import tconv

GAIN = tl.constexpr(2)

@triton.jit
def helper(values):
    return values * GAIN

@tconv.autotune({"BLOCK": [16, 32]}, ["n"])
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    """Doubles."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # A tile.
    tl.store(out + at, helper(tl.load(x + at, at < n)), at < n)
'''


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [
        ("helper(tl.load(x + at,", "helper(tl.load(at + x,", True),
        ("values * GAIN", "values + values", True),
        ("constexpr(2)", "constexpr(2.0)", True),
        ("# A tile.", "# One tile.\n", False),
        ("Doubles.", "Twice.", False),
        ("import tconv", "import tconv\n\n\n", False),
    ],
)
def test_an_edit_to_the_code_makes_entries_stale(old, new, is_stale, rig, tmp_path):
    searched = []
    for number, text in enumerate([MODULE, MODULE.replace(old, new)]):
        (path := tmp_path / f"version{number}.py").write_text(text)
        module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("user", path))
        spec.loader.exec_module(module)
        searched.append(searches(rig, module.kernel))
    assert searched == [True, is_stale]


def test_the_commands_show_merge_export_and_keep_its_entries(rig, cache, tmp_path):
    run(tuned(bucket=["n"]))
    (row,) = commands.rows("cache", "show")
    assert (row["name"], row["family"]) == ("double n<=128 x=float32 out=float32", "double")
    assert (row["config"]["BLOCK"], row["triton_us"]) == (64, 15.625)
    assert "BLOCK=64" in commands.tconv("cache", "show").stdout
    commands.tconv("cache", "prune", "--stale")
    commands.tconv("cache", "merge", cache, "--cache", tmp_path / "merged")
    commands.tconv("cache", "export", tmp_path / "tuned.json", "--cache", tmp_path / "merged")
    rig.timed.clear()
    with tconv.options(cache=tmp_path / "tuned.json"):
        assert [run(tuned(bucket=["n"]), n) for n in (100, 1000)] == [64, 64]
        assert run(tuned(bucket=["n"]), 100, torch.float16) == 16
    assert not rig.timed


def test_a_borrowed_winner_that_is_wrong_at_this_size_does_not_serve(rig):
    kernel = tuned(bucket=["n"], reference=doubled)
    assert run(kernel, 64) == 64
    x, out = ones(160), zeros(160)
    with tconv.options(on_miss="torch"), pytest.warns(UserWarning, match="passes over the cached .*BLOCK=64"):
        kernel[lambda config: (160 // config["BLOCK"],)](x, out, 160)
    assert (kernel.best_config.kwargs, out.tolist()) == ({"BLOCK": 16}, [2] * 160)


def test_on_miss_applies(rig, cache):
    kernel = tuned(faulty("wrong", "", ""), reference=doubled)
    with tconv.options(on_miss="torch"):
        assert run(kernel) == 16
    with tconv.options(on_miss="error"), pytest.raises(RuntimeError, match="no entry for double n=100"):
        run(kernel)
    assert (rig.timed, Store(cache).entries()) == ([], [])
    with tconv.options(on_miss="tune"):
        assert run(kernel) == 32
    with tconv.options(on_miss="error"):
        assert run(kernel) == 32


def test_nothing_is_tried_during_graph_capture(rig):
    assert (captured(kernel := tuned()), len(rig.launches)) == (16, 1)
    assert run(kernel) == 64
    assert captured(tuned()) == 64


def test_a_capture_takes_another_buckets_winner_and_warns_that_it_is_unchecked(rig):
    assert run(tuned(faulty("wrong", ""), bucket=["n"], reference=doubled)) == 16
    with pytest.warns(UserWarning, match="captured unchecked"):
        assert captured(tuned(faulty("wrong", ""), bucket=["n"], reference=doubled), 300) == 16


def test_another_card_of_the_architecture_borrows_and_strict_refuses_an_untuned_config(rig, cache):
    run(tuned())
    give_entries_to("Its sibling", cache)
    with tconv.options(on_miss="torch", strict=True):
        assert run(tuned()) == 64
        with pytest.raises(RuntimeError, match=r"strict is set.*values n=100 \(here n=7\)"):
            run(tuned(), 7)


def test_threads_that_miss_together_search_once(rig):
    kernel, served = tuned(), []
    threads = [threading.Thread(target=lambda: served.append(run(kernel))) for _ in range(3)]
    for step, thread in itertools.product(("start", "join"), threads):
        getattr(thread, step)()
    assert (served, len(rig.timed)) == ([64] * 3, 6)


def launching(kernel):
    def twice(x):
        out = torch.empty_like(x)
        kernel[grid_for(100)](x, out, 100)
        return out

    return twice


def test_within_a_custom_op_it_is_part_of_one_graph(rig):
    schema, x = "(Tensor x) -> Tensor", randn(100)
    twice = torch.library.custom_op(
        "user::twice", launching(kernel := tuned()), mutates_args=(), schema=schema
    )
    twice.register_fake(torch.empty_like)
    assert torch.equal(
        torch.compile(lambda x: twice(x) + 1, backend="aot_eager", fullgraph=True)(x), x * 2 + 1
    )
    assert kernel.best_config.kwargs == {"BLOCK": 64}
