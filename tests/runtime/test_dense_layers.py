"""PyTorch runs a dense, untransposed convolution by every route, unless backend="triton" is set."""

import json

import pytest
import torch
import torch.nn.functional as F

import tconv
from tconv.bench import roofline
from tests import commands
from tests.runtime.support import stored


@pytest.fixture
def operands(device):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 4, 6, 6), (4, 4, 3, 3))]


@pytest.mark.cuda
@pytest.mark.parametrize("on_miss", ["race", "error"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_and_its_gradients_are_not_raced(compiled, on_miss, operands, times, launched, cache):
    tconv.configure(on_miss=on_miss, strict=True)
    torch.compiler.reset()

    def layer(x, w):
        return tconv.conv2d(x, w, activation="relu")

    ours = (torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer)(*operands)
    results = [(y, *torch.autograd.grad(y.sum(), operands)) for y in (ours, F.conv2d(*operands).relu())]
    torch.testing.assert_close(*results)
    assert (times.timed, launched, stored(cache)) == ([], [], [])


@pytest.mark.cuda
def test_nor_are_the_functions_of_grad(operands, times, launched):
    x, w = (operand.detach() for operand in operands)
    dy = torch.randn(2, 4, 4, 4, device="cuda")
    for name, arguments in {"conv2d_input": (x.shape, w, dy), "conv2d_weight": (x, w.shape, dy)}.items():
        torch.testing.assert_close(*(getattr(grad, name)(*arguments) for grad in (tconv.grad, torch.nn.grad)))
    assert (times.timed, launched) == ([], [])


@pytest.mark.cuda
def test_a_dense_transposed_layer_is(operands, times, cache):
    tconv.conv_transpose2d(*operands).sum().backward()
    assert sorted(entry.key.kind for entry in stored(cache)) == ["dgrad", "fprop", "wgrad"]


def test_the_triton_backend_runs_the_kernels(operands, launched, triton_backend):
    torch.testing.assert_close(tconv.conv2d(*operands), F.conv2d(*operands))
    assert launched.kinds == ["fprop"]


@pytest.mark.cuda
@pytest.mark.parametrize("target", [None, "sm_90"])
def test_explain_says_so(target, operands, times):
    report = tconv.explain(tconv.nn.Conv2d(4, 4, 3).cuda(), operands[0], target=target)
    assert {(row.is_ours, row.reason) for row in report.rows} == {
        (False, "it is dense, and so left to torch")
    }


@pytest.mark.cuda
@pytest.mark.parametrize(
    "words", [("tune", "--trials", 1), ("compile",), ("bench",)], ids=lambda words: words[0]
)
def test_and_so_do_the_commands(words, tmp_path, times, inline_workers, monkeypatch):
    monkeypatch.setitem(roofline._SIZES, True, (2**12, 16))
    layer = {"name": "stem", "input": [2, 4, 6], "weight": [4, 4, 3], "passes": ["forward"]}
    (layers := tmp_path / "layers.json").write_text(json.dumps([layer]))
    said = commands.tconv(*words, layers).stderr
    assert 'stem: it is dense, and so left to torch, unless backend="triton" is set' in said
