"""What only a real GPU can run. `make gpu-check` does."""

import pytest
import torch

import tconv
from tconv import gpu
from tconv.cache.store import Store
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
