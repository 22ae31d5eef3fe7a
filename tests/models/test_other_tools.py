"""A tool that catches a model's calls has the same effect after `convert`, on cold and on warm layers."""

import contextlib
import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tconv
from tests.dispatch.support import plant_times

FUNCTIONS = ("conv2d", "conv_transpose2d")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 2, 3, 2, 1, groups=2), nn.ConvTranspose2d(2, 2, 3, 2, 1)

    def forward(self, x):
        return self.up(self.down(x), output_size=x.shape)


class CoarseFunctions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (F.conv2d, F.conv_transpose2d):
            arguments = (arguments[0], (arguments[1] * 4).round() / 4, *arguments[2:])
        return function(*arguments, **keywords or {})


class CoarseOperators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten.convolution.default:
            arguments = (arguments[0], (arguments[1] * 4).round() / 4, *arguments[2:])
        return function(*arguments, **keywords or {})


@contextlib.contextmanager
def doubling(*places, wraps=False):
    def doubled(stock):
        def run(*arguments, **named):
            return 2 * stock(*arguments, **named)

        return functools.wraps(stock)(run) if wraps else run

    with contextlib.ExitStack() as block:
        for owner, name in places:
            block.enter_context(mock.patch.object(owner, name, doubled(getattr(owner, name))))
        yield


METHODS = (nn.Conv2d, "_conv_forward"), (nn.ConvTranspose2d, "forward")
TOOLS = {
    "function mode": CoarseFunctions,
    "dispatch mode": CoarseOperators,
    "functions": lambda: doubling(*[(F, name) for name in FUNCTIONS]),
    "methods": lambda: doubling(*METHODS),
    "wrapped methods": lambda: doubling(*METHODS, wraps=True),
}


@pytest.fixture
def models(device, monkeypatch):
    plant_times(monkeypatch)
    tconv.convert(model := copy.deepcopy(plain := Model().to(device)))
    return plain, model, torch.randn(1, 2, 4, 4, device=device)


@pytest.mark.cuda
@pytest.mark.oldest
@pytest.mark.parametrize("tool", TOOLS)
@torch.no_grad()
def test_a_tool_acts_on_a_converted_model(tool, models, launched):
    plain, model, x = models
    untouched = plain(x)
    for _ in range(2):
        launched.clear()
        with TOOLS[tool]():
            found, expected = model(x), plain(x)
        assert torch.equal(found, expected) and not torch.allclose(expected, untouched, atol=0.01)
        assert not launched
        torch.testing.assert_close(model(x), untouched)
        assert set(launched.kinds) == {"fprop", "dgrad"}


@pytest.mark.cuda
@pytest.mark.oldest
@pytest.mark.parametrize("tool", ["function mode", "functions", "methods"])
@torch.no_grad()
def test_a_tool_acts_on_a_compiled_one(tool, models, launched):
    plain, model, x = models
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), plain(x))
    assert set(launched.kinds) == {"fprop", "dgrad"}
    torch.compiler.reset()
    with TOOLS[tool]():
        torch.testing.assert_close(compiled(x), plain(x))


@pytest.mark.cuda
@pytest.mark.parametrize("padding", [1, "causal"])
def test_a_function_mode_sees_the_call_of_a_function(padding, device):
    x, w = torch.randn(1, 2, 4, 4, device=device), torch.randn(2, 1, 3, 3, device=device)
    expected = tconv.conv2d(x, (w * 4).round() / 4, padding=padding, groups=2, activation="silu")
    with CoarseFunctions():
        found = tconv.conv2d(x, w, padding=padding, groups=2, activation="silu")
    torch.testing.assert_close(found, expected)


@pytest.mark.cuda
def test_a_default_device_is_no_such_tool(models, launched):
    plain, model, x = models
    with x.device:
        torch.testing.assert_close(model(x), plain(x))
    assert set(launched.kinds) == {"fprop", "dgrad"}


@pytest.mark.cuda
def test_torchs_function_may_be_replaced_with_tconvs(models, launched, monkeypatch):
    plain, model, x = models
    with CoarseFunctions():
        expected = plain.down(x)
    monkeypatch.setattr(F, "conv2d", tconv.conv2d)
    with torch.overrides.BaseTorchFunctionMode():
        assert model.down(x).shape == expected.shape
    assert not launched
    model.down(x)
    assert set(launched.kinds) == {"fprop"}


@pytest.mark.cuda
def test_a_mode_sees_a_warm_backward_pass(models, launched):
    plain, model, x = models
    model(x).sum().backward()
    counts = []
    for module in (plain, model):
        loss = module(x).sum()
        launched.clear()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        counts.append(counter.get_total_flops())
    assert (counts[1], launched) == (counts[0], [])


def hook(layer):
    """As accelerate does."""
    layer._old_forward = layer.forward
    layer.forward = functools.partial(call_the_old_forward, layer)


def call_the_old_forward(layer, *arguments, **named):
    return layer._old_forward(*arguments, **named)


def hook_and_unhook(layer):
    layer.forward = layer.forward


@pytest.mark.parametrize("keep", [hook, hook_and_unhook])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_layer_may_keep_its_bound_forward(keep, when, launched, triton_backend):
    model, x = Model(), torch.randn(1, 2, 4, 4)
    expected = model(x)
    if when == "after":
        tconv.convert(model)
    keep(model.down), keep(model.up)
    tconv.convert(model)
    torch.testing.assert_close(model(x), expected)
    tconv.revert(model)
    assert torch.equal(model(x), expected)
    assert launched.kinds == ["fprop", "dgrad"]
    assert b"tconv" not in pickle.dumps(model.up).replace(__name__.encode(), b"")


def test_a_bound_method_that_is_kept_elsewhere_outlives_revert():
    model, x = Model(), torch.randn(1, 2, 4, 4)
    tconv.convert(model)
    forward, convolve = model.up.forward, model.down._conv_forward
    tconv.revert(model)
    assert torch.equal(forward(x), model.up(x))
    assert torch.equal(convolve(x, model.down.weight, model.down.bias), model.down(x))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_function_mode_may_cover_one_run_of_a_checkpoint(device, launched, monkeypatch):
    plant_times(monkeypatch)
    plain = nn.Conv1d(2, 2, 4, padding="same", groups=2, device=device)
    x = torch.randn(1, 2, 6, device=device, requires_grad=True)
    tconv.convert(layer := copy.deepcopy(plain))
    with torch.overrides.BaseTorchFunctionMode():
        found = torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).sin().sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(plain(x).sin().sum(), x))
    assert set(launched.kinds) == {"fprop"}


@pytest.mark.cuda
def test_a_replaced_method_gets_only_the_arguments_that_were_given(models, monkeypatch):
    monkeypatch.setattr(nn.ConvTranspose2d, "forward", lambda self, x, **named: named)
    _, model, x = models
    assert (model.up(x), model.up(x, output_size=[7, 7])) == ({}, {"output_size": [7, 7]})
