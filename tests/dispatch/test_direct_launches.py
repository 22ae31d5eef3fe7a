"""A warm compiled graph launches kernels on Inductor's buffers, without torch's dispatcher."""

import copy
import importlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

import tconv
from tconv.compiler.binding import DirectCall
from tconv.tuning.race import Race
from tests.fused.support import block, images, scrambled
from tools import cudasim

pytestmark = [pytest.mark.cuda, pytest.mark.long, pytest.mark.usefixtures("simulator")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        yield


def layer():
    return nn.Conv2d(4, 4, 3, padding=1, groups=4).cuda()


def batch(size=2):
    return images(size, 4, 5, 6, device="cuda", dtype=torch.float32).requires_grad_()


def step(run, x):
    y = run(x)
    return y.clone(), *torch.autograd.grad(y, [x, *run.parameters()], y.detach())


def ours_among_the_launches():
    return [launch.kernel for launch in cudasim.launches if not launch.kernel.startswith("triton_")]


def warm_step(compiled, plain, x):
    """Returns the kernels of tconv's that it launched. torch watches a graph's first run through a mode."""
    step(compiled, x)
    cudasim.launches.clear()
    with mock.patch.object(DirectCall, "_dispatched", side_effect=AssertionError("the dispatcher ran")):
        found = step(compiled, x)
    torch.testing.assert_close(found, step(plain, x), rtol=1e-4, atol=1e-4)
    return ours_among_the_launches()


@pytest.mark.oldest
def test_a_warm_step_needs_no_dispatcher_and_its_code_has_no_path(cache):
    plain = nn.Sequential(scrambled(block(4)), layer()).cuda()
    compiled = torch.compile(copy.deepcopy(plain), backend="tconv")
    _, sources = run_and_get_code(step, compiled, batch())
    assert len(sources) == 2
    assert all("DirectCall(" in source and str(cache) not in source for source in sources)
    assert warm_step(compiled, plain, batch()) == [
        *("depthwise_slide", "merge_moments", "depthwise_tile"),
        *("depthwise_tile", "depthwise_wgrad", "fused_backward", "reduce_splits"),
    ]


def test_where_torch_wins_after_the_graph_was_built_it_serves_in_the_same_call(torch_us):
    torch_us(0)
    compiled = torch.compile(plain := layer(), backend="tconv")
    step(compiled, batch())
    assert warm_step(compiled, plain, batch()) == []


def test_a_kernel_serves_that_saves_less_than_an_eager_call_costs(torch_us):
    torch_us(10)
    tconv.convert(converted := copy.deepcopy(plain := layer()))
    step(converted, batch())
    assert warm_step(converted, plain, batch()) == []
    step(compiled := torch.compile(converted), batch())
    assert warm_step(compiled, plain, batch())[0] == "depthwise_tile"


def test_each_size_and_alignment_gets_its_own_plan():
    compiled = torch.compile(plain := layer(), backend="tconv", dynamic=True)
    shifted = torch.randn(1 + batch().numel(), device="cuda")[1:].view(2, 5, 6, 4).permute(0, 3, 1, 2)
    batches = [batch(2), batch(3), shifted.requires_grad_()]
    for x in batches:
        step(compiled, x)
    for x in batches:
        assert len(warm_step(compiled, plain, x)) >= 3


def test_a_step_of_decoding_updates_its_state_before_the_graph_reads_it():
    def decode(x, state, weight):
        before = state.sum()
        return tconv.causal.causal_conv1d_update(x, state, weight) + state.sum() - before

    x, state, weight = (torch.randn(shape, device="cuda") for shape in ((2, 8), (2, 8, 4), (8, 4)))
    compiled, other = torch.compile(decode, fullgraph=True), state.clone()
    for _ in range(3):
        expected = decode(x, other, weight)
        cudasim.launches.clear()
        torch.testing.assert_close((compiled(x, state, weight), state), (expected, other))
        assert len(ours_among_the_launches()) == 1


@pytest.mark.oldest
def test_no_race_takes_memory_from_a_cuda_graphs_pool(torch_us, monkeypatch):
    pools, final = set(), Race.final

    def watched(race, *arguments):
        at = race._inputs[0].data_ptr()
        segments = torch.cuda.memory_snapshot()
        pools.update(
            each["segment_pool_id"] for each in segments if 0 <= at - each["address"] < each["total_size"]
        )
        return final(race, *arguments)

    torch_us(10)
    monkeypatch.setattr(Race, "final", watched)
    compiled = torch.compile(plain := layer(), backend="tconv", mode="reduce-overhead")
    for _ in range(3):
        step(compiled, batch())
    assert pools == {(0, 0)}
    assert len(warm_step(compiled, plain, batch())) >= 3


@pytest.mark.oldest
def test_a_thread_without_cuda_graphs_races_beside_one_that_has_them():
    importlib.import_module("torch._inductor.cudagraph_trees")
    tconv.convert(converted := layer())
    with ThreadPoolExecutor() as pool:
        pool.submit(converted, batch()).result()
    assert ours_among_the_launches()[-1] == "depthwise_tile"
