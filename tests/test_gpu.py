"""What only a real GPU can run. `make gpu-check` does."""

import time

import pytest
import torch

import tconv
from tconv import gpu
from tconv.cache.store import Store
from tconv.tuning.timing import sample_calls
from tests.kernels.contract import CASES
from tests.oracle import check

pytestmark = pytest.mark.kernel

CASE = CASES["depthwise_3x3"]


@pytest.fixture(autouse=True)
def needs_gpu(device):
    if not gpu.is_gpu(device):
        pytest.skip("needs --device cuda")


def test_a_real_race_checks_and_times_every_pass(device, cache):
    check(CASES["transposed_3d"], device)
    entries = Store(cache).entries()
    assert len(entries) == 3
    for entry in entries:
        assert (entry.device, entry.kind, entry.note) == (
            torch.cuda.get_device_name(device),
            "measured",
            None,
        )
        assert entry.triton_us > 0
        assert entry.torch_us > 0


def test_a_captured_graph_replays_the_kernel_on_its_stream(device, launched):
    x, w, bias = (tensor.detach() for tensor in CASE.tensors(device))
    graph = torch.cuda.CUDAGraph()
    with tconv.options(backend="triton"):
        CASE.run(x, w, bias)
        with torch.cuda.graph(graph):
            output = CASE.run(x, w, bias)
        x.neg_()
        graph.replay()
        assert torch.equal(output, CASE.run(x, w, bias))
    assert len(launched) == 3


def test_a_captured_training_step_replays_every_pass(device, launched):
    tensors = CASE.tensors(device)

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = CASE.run(*leaves)
        return torch.autograd.grad(output, leaves, output.detach())

    graph = torch.cuda.CUDAGraph()
    with tconv.options(backend="triton"):
        step()
        with torch.cuda.graph(graph):
            gradients = step()
        tensors[0].detach().neg_()
        graph.replay()
        assert all(map(torch.equal, gradients, step()))
    assert launched.kinds == ["fprop", "dgrad", "wgrad"] * 3


def test_a_miss_during_capture_is_served_by_torch(device, launched, cache):
    x, w, bias = (tensor.detach() for tensor in CASE.tensors(device))
    with tconv.options(backend="torch"):
        expected = CASE.run(x, w, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = CASE.run(x, w, bias)
    graph.replay()
    assert torch.equal(output, expected)
    assert (launched, Store(cache).entries()) == ([], [])


def test_a_head_start_keeps_a_slow_host_out_of_the_devices_time(device):
    def dawdle():
        time.sleep(0.01)
        return torch.ones(2**18, device=device)

    (laps,) = sample_calls([dawdle], device, rounds=5, head_start_us=100_000)
    assert min(lap.device_us for lap in laps) < 10_000 <= min(lap.host_us for lap in laps)
    assert gpu.peak_bytes(device, dawdle) == 2**20
