"""A block of options holds for whatever its backward passes call, though a GPU's has a thread of its own."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tconv
from tconv import settings

pytestmark = pytest.mark.oldest


@pytest.fixture
def layer(device):
    return torch.nn.Sequential(tconv.nn.Conv2d(8, 8, 3, groups=8), torch.nn.Tanh()).to(device)


@pytest.fixture
def x(device):
    return torch.randn(2, 8, 6, 6, device=device, requires_grad=True)


@pytest.mark.cuda
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("outside", "inside"), [("triton", "torch"), ("torch", "triton")])
def test_a_recomputation_follows_the_block(outside, inside, reentrant, nested, layer, x, launched):
    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant=reentrant)

    recomputed = checkpointed(checkpointed(layer)) if nested else checkpointed(layer)
    backends = []
    layer[0].register_forward_pre_hook(lambda *_: backends.append(settings.current().backend))
    tconv.configure(backend=outside)
    with tconv.options(backend=inside):
        recomputed(x).sum().backward()
    assert len(backends) > 1 and set(backends) == {inside}
    assert launched.kinds == (["fprop"] * len(backends) + ["dgrad", "wgrad"]) * (inside == "triton")


@pytest.mark.cuda
def test_a_hook_follows_the_block_and_a_later_pass_does_not(x):
    seen = []
    y = 2 * x
    y.register_hook(lambda _: seen.append(settings.current().backend))
    with tconv.options(backend="torch"):
        torch.autograd.grad(y.sum(), x, retain_graph=True)
    y.sum().backward()
    assert seen == ["torch", "auto"]


@pytest.mark.parametrize("enabled", [False, True])
def test_autograds_threads_come_back_when_the_last_block_ends(enabled):
    seen = []

    async def block(pauses):
        with tconv.options(backend="torch"):
            for _ in range(pauses):
                await asyncio.sleep(0)
            seen.append(torch.autograd.is_multithreading_enabled())

    async def overlapping():
        await asyncio.gather(block(1), block(3))

    with torch.autograd.set_multithreading_enabled(enabled):
        asyncio.run(overlapping())
        with pytest.raises(KeyError), tconv.options(backend="torch"):
            raise KeyError
        assert (seen, torch.autograd.is_multithreading_enabled()) == ([False, False], enabled)


def streaming():
    with tconv.options(backend="torch"):
        yield


def test_a_block_that_outlives_inference_mode_leaves_them_on():
    with torch.inference_mode():
        next(stream := streaming())
    list(stream)
    assert torch.autograd.is_multithreading_enabled()


def test_a_block_that_ends_on_another_thread_leaves_that_threads_switch_alone():
    stream = streaming()

    def finish():
        with torch.autograd.set_multithreading_enabled(False):
            list(stream)
            return torch.autograd.is_multithreading_enabled()

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(next, stream).result()
        assert not second.submit(finish).result()
        first.submit(list, streaming()).result()
        assert first.submit(torch.autograd.is_multithreading_enabled).result()
