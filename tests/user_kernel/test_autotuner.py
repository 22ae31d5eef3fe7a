"""A decorated kernel stands in for Triton's `Autotuner`, with libraries and with torch.compile."""

import pytest
import torch
import torch._functorch.config
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

import tconv
from tconv.cache.store import Store
from tests.user_kernel.kernels import count_by_table, double, faulty, grid_for, run
from tests.user_kernel.spy import blocks, randn, said, served, zeros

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


@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    """torch takes neither a default nor text for a constant. This one is wrong from a BLOCK of 32 on."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * (2 + BLOCK // 32), at < n)


def launching(kernel, wrap=lambda kernel: kernel):
    def twice(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        wrap(kernel)[grid_for(100)](x, out, 100)
        return out

    return twice


def operator_of(kernel):
    return torch.library.triton_op(
        "own::wrapped", launching(kernel, torch.library.wrap_triton), mutates_args=()
    )


@pytest.mark.filterwarnings("ignore:tconv rejects")
@pytest.mark.parametrize("way", ["wrap_triton", "triton_op", "compile", "compile beneath a heuristic"])
def test_outside_a_graph_the_check_holds(way, spy):
    torch.compiler.reset()
    kernel, x, graphs = spy.tuned(scale, blocks(8, 16, 32), ["n"]), randn(100), []
    twice = operator_of(kernel) if way == "triton_op" else launching(kernel, torch.library.wrap_triton)
    if way.startswith("compile"):
        inner = launching(kernel if way == "compile" else triton.heuristics({})(kernel))
        backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
        twice = torch.compile(lambda x: inner(x * 1) * 1, backend=backend)
    assert (twice(x).equal(2 * x), served(kernel)) == (True, 1)
    assert all(len(own.graph.nodes) <= 4 for own in graphs) and len(graphs) <= 3, "the search was traced"


@pytest.mark.filterwarnings("ignore:tconv rejects")
@pytest.mark.parametrize("way", ["function", "checkpoint"])
def test_so_it_does_within_what_dynamo_traces_as_a_graph_of_its_own(way, spy):
    torch.compiler.reset()
    twice = launching(kernel := spy.tuned(scale, blocks(8, 16, 32), ["n"]))

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return twice(x)

        @staticmethod
        def backward(context, gradient):
            return twice(gradient.contiguous())

    def step(x):
        return Twice.apply(x) if way == "function" else checkpoint(Twice.apply, x, use_reentrant=False)

    result = torch.compile(step, backend="aot_eager")(x := randn(100).requires_grad_())
    result.sum().backward()
    assert (result.equal(2 * x), x.grad.tolist(), served(kernel)) == (True, [2] * 100, 1)


@pytest.mark.long
@torch._functorch.config.patch(enable_autograd_cache=False)
@pytest.mark.parametrize("way", ["fullgraph", "cond", "triton_op", "export"])
def test_within_a_graph_it_runs_as_tritons_does_and_says_that_nothing_is_checked(way):
    torch.compiler.reset()
    kernel, x = tconv.autotune(blocks(8, 16), ["n"])(scale), randn(100)

    class Twice(torch.nn.Module):
        def forward(self, x):
            return twice(x)

    twice = launching(kernel) if way in ("fullgraph", "cond") else operator_of(kernel)
    with said() as messages:
        if way == "export":
            result = torch.export.export(Twice(), (x,)).run_decompositions().module()(x)
        elif way == "cond":
            result = torch.compile(lambda x: torch.cond(x.abs().sum() > 0, twice, lambda x: -x, (x,)))(x)
        else:
            result = torch.compile(twice, fullgraph=way == "fullgraph")(x)
    (message,) = messages
    assert result.equal(2 * x) and "tconv checks none" in message
