"""The simulated device computes right values, and refuses what a GPU refuses."""

import threading

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.testing import assert_close

from tests.tools.cudasim.support import doubled
from tools import cudasim

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("simulator"), pytest.mark.oldest]

LAST = torch.channels_last


def test_a_model_trains_as_on_the_cpu():
    def step(device):
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(4, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Conv2d(8, 8, 3, groups=8)]
        model = torch.nn.Sequential(*layers, torch.nn.ConvTranspose2d(8, 2, 2, 2), torch.nn.LayerNorm(8)).to(
            device
        )
        loss = F.cross_entropy(
            model(torch.randn(2, 4, 8, 8).to(device)).flatten(1), torch.tensor([3, 5]).to(device)
        )
        return [loss, *torch.autograd.grad(loss, list(model.parameters())), *model.buffers()]

    ours = step("cuda")
    assert {str(own.device) for own in ours} == {"cuda:0"}
    assert_close(ours, step("cpu"), check_device=False)


def test_results_may_be_resized_and_indexed():
    x = torch.arange(6.0, device="cuda").view(2, 3)
    assert torch.add(x.T, 1, out=x.new_empty(0)).tolist() == [[1, 4], [2, 5], [3, 6]]
    assert x[x > 3].tolist() == [4, 5]
    assert x[torch.tensor([1]), 0].item() == 3


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    x, y = torch.ones(2, 2, device="cuda"), torch.ones(2, 2, device=other)
    for mix in (torch.add, torch.mm, lambda *both: torch.cat(both)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(x, y)
    assert (x + torch.tensor(1.0)).sum() == 8


def test_the_generators_are_cudas():
    before = torch.get_rng_state()
    torch.cuda.manual_seed(1)
    first, second = (torch.randn(9, device="cuda") for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(first, torch.randn(9, device="cuda", generator=torch.Generator("cuda").manual_seed(1)))
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(9, device="cuda", generator=torch.Generator())


def test_torch_picks_the_convolution_and_so_the_layout():
    x, w = torch.ones(2, 8, 5, 5, device="cuda"), torch.ones(8, 8, 3, 3, device="cuda")
    assert F.conv2d(x, w).is_contiguous()
    assert F.conv2d(x, w.to(memory_format=LAST)).is_contiguous(memory_format=LAST)
    assert F.conv2d(x.double().to(memory_format=LAST), w.double()).is_contiguous()
    with torch.autocast("cuda"):
        assert F.conv2d(x, w).dtype == torch.float16


def test_triton_runs_on_the_current_device_and_stream():
    with torch.cuda.device(1), torch.cuda.stream(stream := torch.cuda.Stream()):
        x = torch.randn(3, 200, device="cuda")
        assert torch.equal(doubled(x), 2 * x)
    assert cudasim.launches[-1] == ("double", 1, stream.cuda_stream, (2, 3, 1))
    with pytest.raises(ValueError, match="cpu tensor"):
        doubled(x.cpu())


@triton.jit
def choose(out, first):
    tl.store(out, tl.where(first, 3, 5))


def test_a_kernel_takes_a_bool():
    out = torch.zeros(2, dtype=torch.int32, device="cuda")
    choose[(1,)](out[0], True)
    choose[(1,)](out[1], False)
    assert out.tolist() == [3, 5]


def test_backward_runs_on_another_thread():
    x, threads = torch.ones(1, device="cuda", requires_grad=True), []
    (y := x * 2).register_hook(lambda _: threads.append(threading.get_ident()))
    y.backward()
    assert threads not in ([], [threading.get_ident()])


def test_events_read_the_streams_clock():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(1_755_000)
    end.record()
    assert start.elapsed_time(end) == pytest.approx(1)


def test_a_graph_runs_at_its_replay_and_not_before():
    x, count, graph = (
        torch.ones(3, 200, device="cuda"),
        torch.zeros((), device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    doubled(x)
    with torch.cuda.graph(graph):
        y, noise = doubled(x.neg()), torch.rand(4, device="cuda")
        count += 1
    assert count == 0
    assert y.isnan().all()
    graph.replay()
    first = noise.clone()
    x.fill_(3)
    graph.replay()
    assert (count, y[0, 0]) == (2, -6)
    assert not torch.equal(first, noise)


def test_memory_runs_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**40, dtype=torch.uint8, device="cuda")


@pytest.mark.long
def test_inductors_kernels_run():
    def function(x, rows):
        return F.gelu(x.T.contiguous()[rows]).softmax(1), x.floor().int()

    x, rows = torch.randn(20, 30, device="cuda"), torch.tensor([4, 2], device="cuda")
    assert_close(torch.compile(function)(x, rows), function(x, rows))
    assert cudasim.launches[-1].kernel.startswith("triton_")


@triton.jit
def number_blocks(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tl.store(
        out + (z * tl.num_programs(1) + y) * tl.num_programs(0) + x, 100 * z + 10 * y + x + tl.num_programs(2)
    )


def test_a_grid_has_three_axes():
    out = torch.zeros(4, 3, 2, dtype=torch.int32, device="cuda")
    number_blocks[2, 3, 4](out)
    assert out.tolist() == [
        [[100 * z + 10 * y + x + 4 for x in range(2)] for y in range(3)] for z in range(4)
    ]


def test_a_dry_run_launches_nothing():
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    with cudasim.dry_run():
        number_blocks[1,](out)
    assert (out.item(), cudasim.launches) == (0, [])
    number_blocks[1,](out)
    assert (out.item(), len(cudasim.launches)) == (1, 1)
