"""Fused activations as a caller sees them. The contract suite runs them through every family."""

import contextlib
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tconv
from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.launch.plan import Plan
from tconv.ops import task_of
from tconv.ops.conv.kernels import activation_gradient
from tests.dispatch.support import plant_losses, plant_times
from tests.oracle import ACTIVATIONS, Case, check, lay_out

pytestmark = pytest.mark.kernel

CONV = Case((2, 4, 7, 6), (4, 1, 3, 2), stride=2, padding=1, dilation=(1, 2), groups=4, dtype="float64")
TRANSPOSED = Case((2, 2, 5), (2, 3, 3), "conv_transpose", stride=2, dilation=2, groups=2, dtype="float64")
KINKS = [-math.inf, -200, -20, -3, -1, -0.2, -1e-6, 0, 1e-6, 0.2, 1, 3, 6, 20, 200, math.inf, math.nan]


def with_activation(case, activation, **changes):
    return dataclasses.replace(case, activation=activation, **changes)


def as_precise_as_torch(case, activation, device):
    """On a GPU, torch's hardswish has only float32's sixth, also in float64."""
    is_coarse = activation == "hardswish" and device.type == "cuda"
    return with_activation(case, activation, dtype="float32" if is_coarse else case.dtype)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("case", [CONV, TRANSPOSED], ids=["conv", "transposed"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_both_backends_give_torchs_values_and_gradients(activation, case, backend, device, launched):
    with tconv.options(backend=backend):
        check(as_precise_as_torch(case, activation, device), device)
    assert len(launched) == 3 * (backend == "triton")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_kinks_and_extremes_are_torchs(activation, dtype, device, differentiated, triton_backend):
    x = torch.tensor([[*KINKS, *torch.linspace(-8, 8, 111)]], dtype=dtype, device=device, requires_grad=True)
    one, zero = x.new_ones(1, 1, 1), x.new_zeros(1, requires_grad=True)
    slope = [x.new_full((1,), -0.25)] if activation == "prelu" else []
    ours = tconv.conv_transpose1d(x, one, zero, activation=activation, slope=slope[0] if slope else None)
    # On a GPU, torch's hardswish multiplies by a float32 1/6 in float64 too.
    theirs = ACTIVATIONS[activation](x.cpu().double(), *(tensor.cpu().double() for tensor in slope)).to(
        device
    )
    eps = torch.finfo(dtype).eps
    # GELU's left tail is a difference from 1 in torch too.
    atol = 4 * eps if activation in ("gelu", "hardswish", "gelu_tanh") else 1e-30
    torch.testing.assert_close(ours.double(), theirs, rtol=16 * eps, atol=atol, equal_nan=True)
    # The kernel runs for the sake of the bias's sum.
    got = torch.autograd.grad(ours, (x, zero), torch.ones_like(ours))[0][x.isfinite()]
    wanted = torch.autograd.grad(theirs, x, torch.ones_like(theirs))[0][x.isfinite()]
    torch.testing.assert_close(got, wanted, rtol=16 * eps, atol=16 * eps)
    assert len(differentiated) == 1


@pytest.mark.parametrize(
    "activation", ["silu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("elu", "gelu", "prelu"))]
)
def test_gradcheck_and_gradgradcheck(activation, device, launched, triton_backend):
    case = Case((1, 2, 7), (2, 1, 2), stride=2, dilation=3, groups=2, dtype="float64", activation=activation)
    tensors = case.tensors(device)
    assert torch.autograd.gradcheck(case.run, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(case.run, tensors, fast_mode=True)
    assert launched[0].problem.activation.name == activation


class Reads(TorchDispatchMode):
    """Lists torch's operators that compute on a tensor of some size."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names = size, []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        name = function.overloadpacket.__name__
        is_large = any(isinstance(value, torch.Tensor) and value.numel() == self.size for value in arguments)
        if is_large and not (function.is_view or "empty" in name or name == "fill_"):
            self.names.append(name)
        return function(*arguments, **(named or {}))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("case", [CONV, TRANSPOSED], ids=["conv", "transposed"])
@pytest.mark.parametrize("activation", ["relu", "silu", "prelu"])
def test_backward_makes_one_extra_pass(activation, case, frozen, device, differentiated, triton_backend):
    case = with_activation(case, activation)
    tensors = case.tensors(device)
    tensors[1].requires_grad_(not frozen)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    output = case.run(*tensors)
    gradient = torch.randn_like(output)
    with Reads(output.numel()) as reads:
        ours = torch.autograd.grad(output, leaves, gradient)
    assert len(reads.names) + len(differentiated) == 1, reads.names
    torch.testing.assert_close(ours, torch.autograd.grad(case.reference(*tensors), leaves, gradient))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_no_more_is_saved_than_torch_saves(activation, device, launched):
    case = with_activation(CONV, activation)
    tensors, sizes = case.tensors(device), {}
    for backend in ("triton", "torch"):
        saved = []
        with (
            torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
            tconv.options(backend=backend),
        ):
            output = case.run(*tensors)
        cells = {
            tensor.data_ptr(): tensor.numel() for tensor in saved if tensor.data_ptr() != output.data_ptr()
        }
        sizes[backend] = sum(cells.values())
    assert sizes["triton"] <= sizes["torch"]
    keeps_sums = sizes["triton"] >= tensors[0].numel() + tensors[1].numel() + output.numel()
    assert keeps_sums == (activation != "relu")
    assert len(launched) == 1


@pytest.mark.parametrize("slope", [None, 0.2, 0, -0.5])
def test_leaky_relu_takes_any_slope(slope, device, launched, triton_backend):
    x, w, bias = tensors = CONV.tensors(device)
    ours = tconv.conv2d(x, w, bias, groups=4, activation="leaky_relu", slope=slope)
    theirs = F.leaky_relu(F.conv2d(x, w, bias, groups=4), 0.01 if slope is None else slope)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), tensors)) for y in (ours, theirs)))
    assert launched[0].problem.activation.name == "leaky_relu"


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(
    ("shape", "fused"),
    [((), True), ((1,), True), ((4,), True), ((4, 1, 1), True), ((5,), False), ((4, 5, 1), False)],
)
def test_prelu_takes_any_slope_that_broadcasts(shape, fused, batched, device, launched, triton_backend):
    x, w, bias = CONV.tensors(device)
    x = x if batched else x[0]
    slope = torch.randn(*shape, 2, dtype=x.dtype, device=device)[..., 0].requires_grad_()
    ours = tconv.conv2d(x, w, bias, groups=4, activation="prelu", slope=slope)
    sums = F.conv2d(x, w, bias, groups=4)
    theirs = sums.clamp(min=0) + sums.clamp(max=0) * (slope.view(4, 1, 1) if shape == (4,) else slope)
    leaves = (x, w, bias, slope)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), leaves)) for y in (ours, theirs)))
    assert (launched[0].problem.activation is not None) == fused


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("lies", ["alike", "otherwise", "expanded", "offset"])
def test_the_gradient_may_lie_in_any_way(lies, layout, device, differentiated, triton_backend, monkeypatch):
    def gradient_for(case, output):
        if lies == "expanded":
            return output.new_ones(()).expand(output.shape)
        if lies == "offset":
            return output.new_empty(output.numel() + 1).normal_()[1:].view(output.shape)
        return lay_out(torch.randn_like(output), (layout == "channels_last") == (lies == "alike"))

    monkeypatch.setattr(Case, "gradient_for", gradient_for)
    monkeypatch.setattr(activation_gradient, "_TILE_BYTES", 128)
    monkeypatch.setattr(activation_gradient, "_PROGRAMS_PER_SM", 1)
    if device.type == "cpu":
        few = gpu.info_of(device)._replace(sms=4)
        monkeypatch.setattr(gpu, "info_of", lambda device: few)
    check(
        Case(
            (3, 6, 6, 8),
            (6, 1, 1, 3),
            padding=1,
            groups=6,
            dtype="bfloat16",
            layout=layout,
            activation="prelu",
        ),
        device,
    )
    assert differentiated[0].launches[0].trips > 1 or device.type != "cpu"


def test_saved_sums_may_come_back_in_another_layout(device, differentiated, triton_backend):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach().contiguous(), lambda tensor: tensor
    ):
        # On a GPU a float64 result is contiguous already.
        check(with_activation(CONV, "prelu", dtype="float32"), device)
    assert not differentiated


@pytest.mark.parametrize("routes", [("triton", "torch"), ("torch", "triton")])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_checkpoint_recomputed_on_another_backend_is_right(activation, routes, device, launched):
    case = as_precise_as_torch(CONV, activation, device)
    tensors = case.tensors(device)
    with tconv.options(backend=routes[0]):
        loss = checkpoint(lambda: case.run(*tensors).sin().sum(), use_reentrant=False)
    expected = torch.autograd.grad(case.reference(*tensors).sin().sum(), tensors)
    with tconv.options(backend=routes[1]):
        torch.testing.assert_close(torch.autograd.grad(loss, tensors), expected)
    assert launched[0].problem.activation.name == activation


def test_a_short_causal_convolution_is_one_launch_and_no_copy(device, launched, triton_backend):
    tokens = torch.randn(2, 19, 32, device=device).bfloat16()[..., :16]
    w, bias = (torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in ((16, 1, 4), (16,)))
    with Reads(tokens.numel()) as reads:
        y = tconv.conv1d(tokens.mT, w, bias, padding="causal", groups=16, activation="silu", keep_layout=True)
    expected = F.silu(F.conv1d(tokens.mT.double(), w.double(), bias.double(), padding=3, groups=16)[..., :19])
    torch.testing.assert_close(y, expected.bfloat16())
    assert y.mT.is_contiguous()
    assert not reads.names
    assert [[launch.kernel.__name__ for launch in plan.launches] for plan in launched] == [["depthwise_tile"]]


def test_autocast_casts_the_slope_too(device, launched, triton_backend):
    case = with_activation(CONV, "prelu", dtype="float32")
    tensors = case.tensors(device)
    with torch.autocast(device.type, torch.bfloat16):
        output = case.run(*tensors)
    assert output.dtype == launched[0].problem.dtype == torch.bfloat16
    assert {gradient.dtype for gradient in torch.autograd.grad(output.sum(), tensors)} == {torch.float32}


def test_an_empty_batch_gives_zero_gradients(device, triton_backend):
    case = with_activation(CONV, "prelu", input=(0, 4, 7, 6))
    tensors = case.tensors(device)
    gradients = torch.autograd.grad(case.run(*tensors).sum(), tensors)
    torch.testing.assert_close(gradients, [torch.zeros_like(tensor) for tensor in tensors])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"activation": "tanh"}, "'tanh' is unknown; choose from linear, relu, relu6, elu, .* hardswish"),
        ({"activation": ["relu"]}, "is unknown"),
        ({"activation": F.relu}, "is unknown"),
        ({"activation": "prelu"}, "needs a tensor"),
        ({"activation": "leaky_relu", "slope": torch.ones(1)}, "needs a number"),
        ({"activation": "leaky_relu", "slope": math.nan}, "finite number"),
        ({"activation": "relu", "slope": 0.1}, "slope is only for"),
        ({"slope": 0.1}, "slope is only for"),
        ({"activation": "prelu", "slope": torch.ones(3)}, r"slope \[3\] must .* output \[1, 2, 5\]"),
        ({"activation": "prelu", "slope": torch.ones(1, 1, 1, 1)}, "broadcast"),
        ({"activation": "prelu", "slope": torch.ones(2).double()}, "weight and slope must have one dtype"),
        ({"activation": "prelu", "slope": torch.ones(5).double()}, "the output's dtype"),
        ({"activation": "prelu", "slope": torch.ones(2, device="meta")}, "one device"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        tconv.conv1d(torch.ones(1, 2, 5), torch.ones(2, 2, 1), **arguments)


@pytest.mark.cuda
class TestUnderTheAutoBackend:
    CASE = with_activation(TRANSPOSED, "silu", dilation=1)

    @pytest.fixture(autouse=True)
    def kernels_win(self, simulator, monkeypatch):
        plant_times(monkeypatch)

    def test_the_rival_is_the_convolution_and_the_activation(self, cache, launched):
        with torch.no_grad():
            output = self.CASE.run(*self.CASE.tensors("cuda"))
        (entry,) = Store(cache).entries()
        assert (entry.key.identity.epilogue, entry.winner) == ("bias+silu", "triton")
        task = task_of(launched[-1].problem)
        rival = task.baseline(task.make_inputs(output.device))
        with Reads(output.numel()) as reads:
            rival()
        assert reads.names == ["silu"]

    def test_one_entry_serves_training_and_inference(self, cache, launched):
        check(self.CASE, "cuda")
        launched.clear()
        with tconv.options(on_miss="error"), torch.no_grad():
            self.CASE.run(*self.CASE.tensors("cuda"))
        assert launched.kinds == ["dgrad"]
        assert len(Store(cache).entries()) == 3

    def test_a_wrong_gradient_kernel_leaves_the_gradient_to_torch(self, monkeypatch):
        def negated(plan, first, *rest, run=Plan.__call__, **named):
            return run(plan, -first if plan.problem.kind == "activation_gradient" else first, *rest, **named)

        monkeypatch.setattr(Plan, "__call__", negated)
        with pytest.warns(UserWarning, match="activation_gradient fails its check: .* differ") as caught:
            check(self.CASE, "cuda")
            check(self.CASE, "cuda")
        assert len(caught) == 1

    def test_an_unchecked_gradient_kernel_yields_during_capture(self, differentiated):
        tensors = self.CASE.tensors("cuda")

        def step(run):
            leaves = [tensor.detach().requires_grad_() for tensor in tensors]
            return torch.autograd.grad(run(*leaves).sin().sum(), leaves)

        expected, runs = step(self.CASE.reference), []
        with torch.no_grad():
            self.CASE.run(*tensors)
        for is_captured in (True, False, True):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph) if is_captured else contextlib.nullcontext():
                found = step(self.CASE.run)
            if is_captured:
                graph.replay()
            torch.testing.assert_close(found, expected)
            runs.append(len(differentiated))
        assert runs == [0, 2, 3]  # One is the check.

    @pytest.mark.parametrize("activation", ["relu6", "silu"])
    @pytest.mark.parametrize("losers", [{"dgrad"}, {"fprop", "wgrad"}, {"dgrad", "fprop", "wgrad"}])
    def test_checkpointing_is_right_whoever_wins(self, losers, activation, monkeypatch, cache):
        plant_losses(monkeypatch, losers)
        case = Case((1, 2, 6), (2, 1, 3), "conv_transpose", padding=1, groups=2)
        case = with_activation(case, activation, layout="contiguous")
        x, *rest = tensors = case.tensors("cuda")
        # The second layer's backward pass settles the races before the first layer is recomputed.
        ours = checkpoint(
            case.run, checkpoint(case.run, x, *rest, use_reentrant=False), *rest, use_reentrant=False
        )
        theirs = case.reference(case.reference(*tensors), *rest)
        torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), tensors) for y in (ours, theirs)))
        assert {
            entry.key.identity.kind for entry in Store(cache).entries() if entry.winner == "torch"
        } == losers
        assert len(Store(cache).entries()) == 3
