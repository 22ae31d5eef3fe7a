"""A warm call skips its checks, so each change that matters must take it off the shortcut."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import tconv
from tconv import dispatch
from tests.dispatch.support import plant_times

pytestmark = pytest.mark.oldest


class Seen(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        return function(*arguments, **(named or {}))


class Subclass(torch.Tensor):
    pass


@pytest.fixture
def warm(device, launched, monkeypatch):
    """Tensors for which the kernels have won, and a shortcut stands."""
    plant_times(monkeypatch)
    tensors = [torch.randn(shape, device=device) for shape in ((2, 2, 8), (2, 1, 3), (2,))]
    tconv.conv1d(*tensors, groups=2)
    assert launched.kinds == ["fprop"] * 2  # Its check, and the call.
    launched.clear()
    return tensors


@pytest.mark.cuda
def test_a_warm_call_checks_nothing_again(warm, launched, monkeypatch):
    monkeypatch.setattr(dispatch, "_check_and_run", None)
    tensors = [torch.randn_like(tensor) for tensor in warm]
    torch.testing.assert_close(tconv.conv1d(*tensors, groups=2), F.conv1d(*tensors, groups=2))
    assert len(launched) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    ("change", "by_kernels"),
    [
        (torch._neg_view, False),
        (lambda tensor: torch._efficientzerotensor(tensor.shape, device=tensor.device), False),
        (lambda tensor: tensor.as_subclass(Subclass), False),
        (lambda tensor: torch.stack([tensor, -tensor], -1)[..., 0], True),
        (lambda tensor: torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape), True),
    ],
    ids=["negated", "zero", "subclass", "strided", "unaligned"],
)
def test_another_kind_of_tensor(change, by_kernels, position, warm, launched):
    warm[position] = change(warm[position])
    for _ in range(2):  # The first may check a new binary.
        launched.clear()
        torch.testing.assert_close(tconv.conv1d(*warm, groups=2), F.conv1d(*warm, groups=2))
    assert len(launched) == by_kernels


@pytest.mark.cuda
@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    "change", [torch.Tensor.double, lambda tensor: tensor.to("meta"), lambda tensor: tensor[None], id]
)
def test_a_bad_tensor_is_still_refused(change, position, warm):
    warm[position] = change(warm[position])
    with pytest.raises((ValueError, TypeError), match=r"must|needs"):
        tconv.conv1d(*warm, groups=2)


def test_the_stride_of_a_unit_axis_still_picks_the_layout():
    x, w = torch.randn(2, 4, 5, 5), torch.randn(4, 1, 3, 3)
    for weight in (w, w.as_strided(w.shape, (9, 1, 3, 1))) * 2:
        assert tconv.conv2d(x, weight, groups=4).is_contiguous() == (weight is w)


@pytest.mark.cuda
def test_a_call_of_another_rank_is_still_refused(warm):
    with pytest.raises(ValueError, match="a 2D convolution needs"):
        tconv.conv2d(*warm, groups=2)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("mode", ["dispatch", "vmap", "trace", "options"])
def test_another_mode(mode, warm, launched):
    def run(*_):
        return tconv.conv1d(*warm, groups=2)

    with {"dispatch": Seen(), "options": tconv.options(backend="torch")}.get(mode, contextlib.nullcontext()):
        if mode == "trace":
            output = torch.jit.trace(
                lambda x: tconv.conv1d(x, *warm[1:], groups=2), warm[0], check_trace=False
            )(warm[0])
        else:
            output = torch.vmap(run)(torch.ones(1))[0] if mode == "vmap" else run()
    torch.testing.assert_close(output, F.conv1d(*warm, groups=2))
    assert not launched


@pytest.mark.cuda
def test_each_dtype_of_autocast_is_followed(device):
    x, w = torch.randn(1, 2, 8).to(device, torch.bfloat16), torch.randn(2, 1, 3).to(device, torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        with torch.autocast("cuda", dtype), tconv.options(on_miss="torch"):
            assert tconv.conv1d(x, w, groups=2).dtype == dtype


def test_a_warm_call_under_autocast_or_with_lists_checks_nothing_again(launched, triton_backend, monkeypatch):
    x, w = torch.randn(1, 2, 8), torch.randn(2, 1, 3, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        cold = tconv.conv1d(x, w, None, [2], [[1, 0]], groups=2)
        monkeypatch.setattr(dispatch, "_check_and_run", None)
        assert torch.equal(tconv.conv1d(x, w, None, [2], [[1, 0]], groups=2), cold)
    assert [plan.problem.dtype for plan in launched] == [torch.float16] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("torch_wins", [False, True])
def test_where_torch_has_won_it_makes_autocasts_casts_itself(torch_wins, device, launched, monkeypatch):
    plant_times(monkeypatch, lambda problem: 1e6 if torch_wins else 1)
    x, w = torch.randn(1, 2, 8, device=device), torch.randn(2, 1, 3, device=device)
    with torch.autocast("cuda"):
        cold = tconv.conv1d(x, w, groups=2, activation="relu")
        launched.clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            warm = tconv.conv1d(x, w, groups=2, activation="relu")
    assert torch.equal(warm, cold) and warm.dtype == torch.float16
    from_python = {event.name for event in profile.events() if event.cpu_parent is None}
    assert ("aten::to" in from_python, len(launched)) == ((False, 0) if torch_wins else (True, 1))


def test_an_argument_that_is_a_tensor_is_read_each_time():
    x, w, stride = torch.randn(1, 1, 9), torch.randn(1, 1, 1), torch.tensor(1)
    assert [tconv.conv1d(x, w, None, stride.add_(1)).shape[-1] for _ in range(2)] == [5, 3]


def test_the_triton_backend_refuses_a_mode_that_would_miss_its_kernels(triton_backend):
    x, w = torch.randn(1, 2, 8), torch.randn(2, 1, 3)
    with Seen():
        tconv.conv1d(x, w, groups=2)
    with pytest.raises(RuntimeError, match="traces or fakes"):
        make_fx(lambda x, w: tconv.conv1d(x, w, groups=2))(x, w)
    with pytest.raises(RuntimeError, match="traces or fakes"), FakeTensorMode(allow_non_fake_inputs=True):
        tconv.conv1d(x, w, groups=2)


def test_one_tensor_may_be_both_operands(launched, triton_backend):
    x = torch.randn(2, 2, 3)
    for _ in range(2):
        torch.testing.assert_close(tconv.conv1d(x, x), F.conv1d(x, x))
    assert len(launched) == 2
