"""The race and graph capture, on `cuda` tensors. `make gpu-check` runs these on a real GPU."""

import copy
import time

import pytest
import torch

import tconv
from tconv.cache.entry import Entry
from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.tuning.timing import sample_calls
from tests.kernels.contract import CASES
from tests.oracle import check
from tests.runtime.support import restart

pytestmark = [pytest.mark.kernel, pytest.mark.cuda]

CASE = CASES["depthwise_3x3"]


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


@pytest.fixture
def kernels_win(monkeypatch):
    """Every race is run, and whatever its times the kernel serves under capture, and only there."""
    monkeypatch.setattr(Entry, "kernel_wins", lambda entry, objective: objective == "device")


def test_a_kernel_that_wins_only_under_capture_is_checked_before_and_replayed(device, launched, kernels_win):
    x, w, bias = (tensor.detach() for tensor in CASE.tensors(device))
    CASE.run(x, w, bias)
    launched.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = CASE.run(x, w, bias)
    x.neg_()
    graph.replay()
    torch.testing.assert_close(output, CASE.run(x, w, bias), rtol=2**-6, atol=2**-4)
    assert launched.kinds == ["fprop"]


def test_an_unchecked_binary_yields_to_torch_during_capture(device, launched, kernels_win):
    x, w, bias = (tensor.detach() for tensor in CASE.tensors(device))
    expected = CASE.run(x, w, bias)
    restart()
    launched.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = CASE.run(x, w, bias)
    graph.replay()
    assert torch.equal(output, expected)
    assert launched == []


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_runs_the_kernels_in_a_training_step(mode, device, launched, triton_backend):
    plain = torch.nn.Sequential(torch.nn.Conv2d(72, 72, 3, padding=1, groups=72), torch.nn.SiLU()).to(device)
    tconv.convert(model := copy.deepcopy(plain))
    torch.compiler.reset()
    compiled = torch.compile(model, mode=mode, fullgraph=True)
    for _ in range(3):  # A CUDA graph is warmed up, recorded and replayed.
        x = torch.randn(2, 72, 8, 8, device=device, requires_grad=True)
        ours, theirs = (
            torch.autograd.grad(run(x).square().sum(), [x, *module.parameters()])
            for run, module in ((compiled, model), (plain, plain))
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert set(launched.kinds) == {"fprop", "dgrad", "wgrad"}


def test_a_head_start_keeps_a_slow_host_out_of_the_devices_time(device):
    def dawdle():
        time.sleep(0.01)
        return torch.ones(2**18, device=device)

    (laps,) = sample_calls([dawdle], device, rounds=5, head_start_us=100_000)
    assert min(lap.device_us for lap in laps) < 10_000 <= min(lap.host_us for lap in laps)
    held = dawdle()
    assert gpu.peak_bytes(device, dawdle) == held.nbytes == 2**20
