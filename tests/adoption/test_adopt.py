"""`tconv.adopt` in one process. The library's fastest config, a BLOCK of 64, is wrong."""

import warnings

import pytest
import torch
import triton
from triton.runtime import Autotuner, Heuristics

import tconv
from tconv import memos
from tconv.cache.store import Store
from tconv.errors import ArgumentError, CacheMissError
from tconv.ops.user_kernel.choosing import Chooser

pytestmark = [pytest.mark.cuda, pytest.mark.oldest]


def block_by_triton(library, kernel, n=100):
    library.doubled(kernel, library.randn(n))
    return kernel.best_config.kwargs["BLOCK"]


def test_the_fastest_right_config_serves_until_release(library, as_run):
    def methods():
        return Autotuner.run, triton.JITFunction.__getitem__, Heuristics.__getitem__

    before, stock = library.tuned(), methods()
    rows = as_run()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*tconv")
        assert library.served(before) == (4, 4)
    timings = len(library.TIMINGS)
    assert (library.served(library.tuned()), len(library.TIMINGS)) == ((4, 4), timings)
    (row,) = rows()
    assert (row.kernel, row.tried, row.disagreed, row.config["BLOCK"], row.gain) == ("plain", 3, 1, 32, 7 / 4)
    assert list(before.cache.values()) == [before.best_config]
    tconv.release()
    assert (methods(), block_by_triton(library, before)) == (stock, 64)


def test_a_subclass_keeps_its_run_and_its_pruning(library):
    class Own(Autotuner):
        def run(self, *arguments, **keywords):
            self.has_run = True
            return super().run(*arguments, **keywords)

        def prune_configs(self, keywords):
            return [config for config in self.configs if config.kwargs["BLOCK"] != 32]

    tconv.adopt()
    configs = library.blocks(8, 16, 32, 64)
    kernel = Own(library.plain, library.plain.arg_names, configs, ["n"], None, None, do_bench=library.timer)
    assert (library.served(triton.heuristics({})(kernel)), kernel.has_run) == ((7, 4), True)


@pytest.mark.parametrize(
    ("scope", "block"),
    [
        ({"include": ["tests.adoption"]}, 32),
        ({"include": "plain"}, 32),
        ({"include": ["tests.adopt"]}, 64),
        ({"include": []}, 64),
        ({"include": ["tests.*"], "exclude": ["*.library.pl*"]}, 64),
    ],
)
def test_patterns_name_packages_and_kernels(scope, block, library):
    tconv.adopt(**scope)
    assert block_by_triton(library, library.tuned()) == block


@pytest.mark.parametrize(
    "scope", [{"include": [3]}, {"exclude": 3}, {"bucket": ["n"]}, {"bucket": {"*": [""]}}]
)
def test_a_bad_scope_is_refused(scope):
    with pytest.raises(ArgumentError, match=next(iter(scope))):
        tconv.adopt(**scope)


def test_a_bucket_spares_new_lengths_a_search(library, cache):
    tconv.adopt(bucket={"tests.*": ["n", "of_another_kernel"]})
    library.served(kernel := library.tuned())
    timings = len(library.TIMINGS)
    assert [library.served(kernel, n) for n in (99, 128)] == [(4, 4)] * 2
    assert len(library.TIMINGS) == timings
    assert [entry.key.sizes for entry in Store(cache).entries()] == [(128,)]


def test_a_config_that_the_library_has_put_into_the_cache_stays(library, as_run):
    rows, kernel = as_run(), library.tuned()
    kernel.cache[100, "torch.float32", "torch.float32"] = kernel.configs[0]
    assert (library.served(kernel), library.TIMINGS) == ((7, 4), [])
    assert "in the autotuner's cache already" in rows()[0].note


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_another_librarys_wrapper_still_runs(is_first, library, monkeypatch):
    def wrap():
        inner = Autotuner.run
        monkeypatch.setattr(
            Autotuner, "run", lambda *given, **named: calls.append(1) or inner(*given, **named)
        )

    calls, kernel = [], library.tuned()
    monkeypatch.setattr(Autotuner, "run", Autotuner.run)
    for step in (wrap, tconv.adopt) if is_first else (tconv.adopt, wrap):
        step()
    assert ([library.served(kernel) for _ in range(2)], calls) == ([(4, 4)] * 2, [1, 1])
    tconv.release()
    assert (block_by_triton(library, kernel), calls) == (64, [1] * 3)


def test_a_library_that_forces_the_first_config_is_not_tuned(library, monkeypatch):
    def run(self, *arguments, **keywords):
        return self.fn.run(*arguments, **keywords, **self.configs[0].all_kwargs())

    monkeypatch.setattr(Autotuner, "run", run)
    tconv.adopt()
    assert (library.served(library.tuned()), library.TIMINGS) == ((7, 4), [])


@pytest.mark.parametrize("error", [KeyError("a fault of tconv's"), torch.OutOfMemoryError("no room")])
def test_where_tconv_fails_triton_decides(error, library, as_run, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(Chooser, "_tried", fail)
    rows, kernel = as_run(), library.tuned((16, 32))
    assert [library.served(kernel) for _ in range(2)] == [(4, 4)] * 2
    assert (len(library.TIMINGS), str(error) in rows()[0].note) == (2, True)


def test_tritons_own_errors_stay_its_own(library):
    tconv.adopt()
    with pytest.raises(ValueError, match="Conflicting meta-parameters"):
        library.served(library.tuned(), BLOCK=16)


def test_the_user_may_ask_for_an_error_at_a_miss(library):
    tconv.adopt()
    with tconv.options(on_miss="error"):
        assert library.served(library.plain, BLOCK=32) == (4, 4)
        with pytest.raises(CacheMissError):
            library.served(library.tuned())


def test_trials_leave_the_callers_tensors_alone(library):
    @triton.autotune(library.blocks(16, 32), ["n"], do_bench=library.timer)
    @triton.jit
    def add_one(x, n, BLOCK: triton.language.constexpr):
        at = triton.language.program_id(0) * BLOCK + triton.language.arange(0, BLOCK)
        triton.language.store(x + at, triton.language.load(x + at, at < n) + 1, at < n)

    tconv.adopt()
    add_one[library.over(40)](x := torch.ones(40, device="cuda"), 40)
    assert x.tolist() == [2] * 40


def test_a_warm_up_and_a_lone_config_are_tritons(library, as_run, cache):
    rows, x = as_run(), library.randn(100)
    assert len(library.tuned().warmup(x, x, 100, grid=(1,))) == 3
    assert library.served(library.tuned([32])) == library.served(library.plain, BLOCK=32) == (4, 4)
    assert ([row.note[:33] for row in rows()], cache.exists()) == (
        ["left to Triton: it has one config"],
        False,
    )


def test_a_config_that_is_edited_launches_as_best_config_shows_it(library):
    tconv.adopt()
    library.served(kernel := library.tuned())
    kernel.best_config.kwargs["BLOCK"] = 8
    assert library.served(kernel) == (13, 4)


def test_tritons_attributes_are_there_also_without_a_search(library):
    def hook(given):
        lengths.append(kernel.nargs["n"])

    tconv.adopt()
    for _ in range(2):
        configs, lengths = library.blocks(16, 32, 64, pre_hook=hook), []
        library.served(kernel := triton.autotune(configs, ["n"], do_bench=library.timer)(library.plain))
    assert (lengths, kernel.configs_timings, kernel.bench_time) == ([100], {configs[1]: [4.0] * 3}, 0)


def test_a_subclass_that_judges_configs_by_itself_is_left_alone(library):
    class Own(Autotuner):
        def _bench(self, *arguments, config, **keywords):
            return [config.kwargs["BLOCK"]] * 3

    tconv.adopt()
    assert library.served(
        Own(library.plain, library.plain.arg_names, library.blocks(32, 16), ["n"], None, None)
    ) == (7, 4)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_search_stays_out_of_a_jit_trace(library):
    def twice(x):
        kernel[library.over(100)](x, out := torch.empty_like(x), 100)
        return out

    tconv.adopt()
    kernel = library.tuned()
    traced = torch.jit.trace(twice, library.randn(100), check_trace=False)
    assert (str(traced.graph).count("aten::"), kernel.best_config.kwargs) == (1, {"BLOCK": 32})


def test_a_winner_outlives_the_memos(library):
    tconv.adopt()
    library.served(kernel := library.tuned())
    timings = len(library.TIMINGS)
    memos.forget()
    tconv.adopt(exclude=["others"])
    assert (library.served(kernel), len(library.TIMINGS)) == ((4, 4), timings)
