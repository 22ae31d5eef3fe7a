"""A decorated kernel stands in for Triton's `Autotuner`."""

import pytest
import torch
import torch._functorch.config
import triton

import tconv
from tconv.cache.store import Store
from tests.user_kernel.kernels import count_by_table, double, faulty, run
from tests.user_kernel.spy import blocks, served, zeros

pytestmark = [pytest.mark.cuda, pytest.mark.oldest]


def test_it_has_tritons_attributes_and_keys(spy):
    options = {"restore_value": ["out"], "do_bench": lambda call, quantiles: [1.0] * 3}
    ours, theirs = (
        own(blocks(16, 32), ["n"], **options)(double) for own in (tconv.autotune, triton.autotune)
    )
    for kernel in (ours, theirs):
        assert [run(kernel, n, device="cuda") for n in (20, 50)] == [16, 16]
    assert isinstance(ours, triton.runtime.Autotuner)
    assert [name for name in vars(theirs) if not hasattr(ours, name)] in ([], ["restore_copies"])
    for name in ("cache", "keys", "configs", "configs_timings", "restore_value", "base_fn", "nargs"):
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize("is_warm", [False, True])
def test_assigning_configs_takes_the_others_away(is_warm, spy):
    kernel = spy.tuned(double, every := blocks(16, 32, 64), ["n"])
    assert not is_warm or run(kernel, device="cuda") == 64
    for configs, block in [(every[:2], 32), (every[:1], 16), (every, 64)]:
        kernel.configs = configs
        assert run(kernel, device="cuda") == block
    del kernel.configs[2]
    assert run(kernel, device="cuda") == 32


@pytest.mark.parametrize(("cache_results", "block"), [(False, 16), (True, 32)])
def test_clearing_the_cache_asks_for_a_new_search(cache_results, block, spy, cache):
    kernel = spy.tuned(double, blocks(16, 32), ["n"], cache_results=cache_results)
    assert run(kernel, device="cuda") == 32
    kernel.do_bench = spy.tuned(double, blocks(16, 32), sign=1).do_bench
    kernel.cache.clear()
    assert (run(kernel, device="cuda"), len(kernel.cache)) == (block, 1)
    assert [entry.config["BLOCK"] for entry in Store(cache).entries()] == [block]


def test_keys_may_be_assigned(spy):
    run(kernel := spy.tuned(double, blocks(16, 32)), device="cuda")
    kernel.keys = ["n"]
    assert [run(kernel, n, device="cuda") for n in (20, 50)] == [32, 32] and len(kernel.cache) == 3


def test_a_config_that_is_put_into_the_cache_serves(spy):
    kernel = spy.tuned(double, blocks(16, 32), ["n"])
    for block in (8, 4):
        kernel.cache[100, "torch.float32", "torch.float32"] = triton.Config({"BLOCK": block})
        assert run(kernel, device="cuda") == block
    assert (spy.timings, len(spy.launches)) == (0, 2)


def test_a_warm_up_compiles_and_runs_nothing(spy):
    kernel = spy.tuned(double, faulty("assert", ""), ["n"])
    binary = triton.heuristics({})(kernel).warmup(torch.float32, torch.float32, 100, grid=(1,))
    assert (binary.name, spy.launches) == ("double", [])
    assert len(spy.tuned(double, blocks(16, 32)).warmup(torch.float32, torch.float32, 100, grid=(1,))) == 2


def test_if_no_config_fits_the_error_is_tritons_too(spy):
    kernel = spy.tuned(double, blocks(16, 32, num_warps=64))
    with pytest.raises(triton.OutOfResources, match="none of 2 configs is right") as caught:
        run(kernel, device="cuda")
    assert isinstance(caught.value, RuntimeError)


class Wrapper(triton.KernelInterface):
    """Another library's, which launches whatever it is told."""

    def __init__(self, fn):
        self.fn, self.arg_names = fn, fn.arg_names

    def run(self, *arguments, warmup, **keywords):
        return self.fn.run(*arguments, warmup=False, **keywords)


def test_a_kernel_whose_ir_is_hidden_is_checked_on_copies_of_all_its_tensors(spy):
    with pytest.warns(UserWarning, match="rejects 1"):
        assert run(spy.tuned(Wrapper(double), faulty("", "", "wrong")), device="cuda") == 16
    kernel, pool = spy.tuned(Wrapper(count_by_table), blocks(8, 16), restore_value=["pool"]), zeros(8)
    kernel[1,](torch.tensor([pool.data_ptr()]).cuda(), pool, zeros(1, dtype=torch.int32), 8)
    assert (served(kernel), pool.tolist()) == (1, [1] * 8)
