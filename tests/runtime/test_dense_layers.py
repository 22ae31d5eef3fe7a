"""PyTorch runs a dense, untransposed convolution by every route, unless backend="triton" is set."""

import json

import pytest
import torch
import torch.nn.functional as F

import tconv
from tests import commands
from tests.runtime.support import stored


@pytest.fixture
def operands():
    return torch.randn(2, 4, 6, 6, requires_grad=True), torch.randn(4, 4, 3, 3, requires_grad=True)


@pytest.mark.parametrize("on_miss", ["race", "error"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_and_its_gradients_are_not_raced(compiled, on_miss, operands, fake_gpu, launched, cache):
    tconv.configure(on_miss=on_miss, strict=True)
    torch.compiler.reset()

    def layer(x, w):
        return tconv.conv2d(x, w, activation="relu")

    ours = (torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer)(*operands)
    results = [(y, *torch.autograd.grad(y.sum(), operands)) for y in (ours, F.conv2d(*operands).relu())]
    torch.testing.assert_close(*results)
    assert (fake_gpu.timed, launched, stored(cache)) == ([], [], [])


def test_nor_are_the_functions_of_grad(operands, fake_gpu, launched):
    x, w = (own.detach() for own in operands)
    dy = torch.randn(2, 4, 4, 4)
    for name, arguments in {"conv2d_input": (x.shape, w, dy), "conv2d_weight": (x, w.shape, dy)}.items():
        torch.testing.assert_close(*(getattr(own, name)(*arguments) for own in (tconv.grad, torch.nn.grad)))
    assert (fake_gpu.timed, launched) == ([], [])


def test_a_dense_transposed_layer_is(operands, fake_gpu, cache):
    fake_gpu.skip_the_interpreter(in_calls_too=True)
    tconv.conv_transpose2d(*operands).sum().backward()
    assert sorted(entry.key.kind for entry in stored(cache)) == ["dgrad", "fprop", "wgrad"]


def test_the_triton_backend_runs_the_kernels(operands, launched, triton_backend):
    torch.testing.assert_close(tconv.conv2d(*operands), F.conv2d(*operands))
    assert launched.kinds == ["fprop"]


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_explain_says_so(target, operands, fake_gpu):
    report = tconv.explain(tconv.nn.Conv2d(4, 4, 3), operands[0], target=target)
    assert {(row.is_ours, row.reason) for row in report.rows} == {
        (False, "it is dense, and so left to torch")
    }


@pytest.mark.parametrize("words", [("tune", "--trials", 1), ("compile",), ("bench",)], ids=lambda own: own[0])
def test_and_so_do_the_commands(words, tmp_path, fake_gpu):
    fake_gpu.skip_the_interpreter()
    layer = {"name": "stem", "input": [2, 4, 6], "weight": [4, 4, 3], "passes": ["forward"]}
    (layers := tmp_path / "layers.json").write_text(json.dumps([layer]))
    said = commands.tconv(*words, layers).stderr
    assert 'PyTorch runs dense layers unless backend="triton" is set: stem' in said
