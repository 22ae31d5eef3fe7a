"""What torch's own layer leaves to its caller, tconv's does too: its input, its layout and its precision."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import tconv
from tconv import torch_api
from tests.dispatch.support import plant_times
from tests.oracle import lay_out

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def converted(layer):
    tconv.convert(layer := copy.deepcopy(layer))
    return layer


@pytest.mark.cuda
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("winner", ["kernels", "torch", "nobody races"])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.mT, lambda x: x[..., ::2]], ids=["x", "turned", "gaps"]
)
def test_the_input_of_an_uneven_same_padding_may_be_changed(
    view, winner, is_checkpointed, device, launched, monkeypatch
):
    plant_times(monkeypatch, lambda problem: 1 if winner == "kernels" else 1e6)
    tconv.configure(backend="torch" if winner == "nobody races" else "auto")
    plain = nn.Conv2d(2, 2, (2, 3), padding="same", groups=2, device=device)
    x = torch.randn(1, 2, 4, 4, device=device, requires_grad=True)

    def block(layer, x):
        x = view(x * 2)
        x += layer(x)
        return x.sin()

    def gradients(layer):
        y = checkpoint(block, layer, x, use_reentrant=False) if is_checkpointed else block(layer, x)
        return torch.autograd.grad(y.sum(), [x, *layer.parameters()])

    for _ in range(2):
        launched.clear()
        torch.testing.assert_close(gradients(converted(plain)), gradients(plain))
    assert set(launched.kinds) == ({"fprop", "dgrad", "wgrad"} if winner == "kernels" else set())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("by_kernel", [False, True])
def test_elu_has_its_gradient_far_below_zero(dtype, by_kernel, launched, differentiated, triton_backend):
    x = torch.linspace(-30, -3, 32).to(dtype).view(1, 2, 16).requires_grad_()
    w, bias = torch.ones(2, 1, 1, dtype=dtype), torch.zeros(2, dtype=dtype, requires_grad=by_kernel)
    tconv.conv1d(x, w, bias, groups=2, activation="elu").sum().backward()
    torch.testing.assert_close(x.grad, x.detach().exp(), atol=0, rtol=1e-5 + torch.finfo(dtype).eps)
    assert (launched.kinds, len(differentiated)) == (["fprop", "dgrad"], by_kernel)


def layers(rank):
    forward, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    yield forward(4, 4, 3, padding=1, groups=4)
    yield forward(4, 4, 2, padding="same", groups=2)
    yield transposed(4, 4, 3, 2, 1)
    yield transposed(4, 4, 2, 1, 0, 1, groups=2, dilation=2)


def assert_lies_as_torchs(rank, device, dtype, call=lambda layer, x: layer(x)):
    for plain, input_last, weight_last in itertools.product(layers(rank), (False, True), (False, True)):
        x = lay_out(torch.randn(1, 4, *[4] * rank).to(device, dtype), input_last)
        plain.weight.data = lay_out(plain.to(device, dtype).weight.data, weight_last)
        with torch.no_grad():
            found, expected = call(converted(plain), x), plain(x)
        case = plain, input_last, weight_last
        assert found.stride()[1:] == expected.stride()[1:], case
        assert found.dtype is torch.float16 or torch.allclose(found, expected, atol=1e-5), case


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_on_a_cpu_the_result_lies_as_torchs(rank, dtype):
    assert_lies_as_torchs(rank, "cpu", dtype)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("rank", "dtype"),
    [
        pytest.param(2, torch.float32, marks=[pytest.mark.long, pytest.mark.oldest]),
        *[
            pytest.param(*values, marks=pytest.mark.slow)
            for values in itertools.product((1, 2, 3), (torch.float16, torch.float64))
        ],
    ],
)
def test_on_a_gpu_a_kernels_result_lies_as_torchs(rank, dtype, device, launched, triton_backend, monkeypatch):
    for is_enabled in (True, False):
        monkeypatch.setattr(torch.backends.cudnn, "enabled", is_enabled)
        assert_lies_as_torchs(rank, device, dtype)
    assert len(launched) == 32


@pytest.mark.cuda
def test_a_compiled_kernels_result_lies_as_torchs(device, launched, triton_backend):
    plain = nn.Conv2d(4, 4, 3, groups=4).to(device, torch.float64)
    x = lay_out(torch.randn(2, 4, 4, 4).to(device, torch.float64), True)
    found = torch.compile(converted(plain), backend="aot_eager", fullgraph=True)(x)
    assert (found.stride(), launched.kinds) == (plain(x).stride(), ["fprop"])


@pytest.mark.parametrize("switch", ["none", "cudnn", "variable"])
def test_tf32_is_off_wherever_cudnns_is(switch, launched, triton_backend, monkeypatch):
    monkeypatch.setattr(torch_api, "_is_tf32_overridden", torch_api._is_tf32_overridden.__wrapped__)
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    torch.backends.cudnn.allow_tf32 = True
    layer, x = tconv.nn.Conv1d(4, 4, 2, groups=2), torch.randn(1, 4, 3)
    layer(x)
    if switch == "cudnn":
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    if switch == "variable":
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    layer(x)
    assert [plan.problem.tf32 for plan in launched] == [True, switch == "none"]


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_autocast_is_followed_on_any_device(name):
    with FakeTensorMode():
        x, w = torch.empty(1, 4, 6, dtype=torch.float16, device="mps"), torch.empty(4, 1, 3, device="mps")
        torch.set_autocast_enabled("mps", True)
        try:
            found, expected = (getattr(module, name)(x, w, groups=4) for module in (tconv, F))
        finally:
            torch.set_autocast_enabled("mps", False)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
