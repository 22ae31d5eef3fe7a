"""Whichever routes a checkpoint's two runs and the backward passes take, the gradients are torch's."""

import contextlib
import dataclasses
import random
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tconv
from tests.dispatch.support import plant_times
from tests.oracle import ACTIVATIONS, Case

ROUTES = ("kernels", "raced", "torch has won", "torch", "flop counter", "record")
PADDINGS = (0, 1, "same", "causal", "pairs")
AFTERWARDS = {
    "nothing": lambda y, other: y,
    "relu_": lambda y, other: y.relu_(),
    "add_": lambda y, other: y.add_(other),
    "mul_, and more saves": lambda y, other: y.mul_(-2).sin(),
}


class Routes:
    """Each route is a block. "raced" has torch win the passes that are drawn for it, and kernels the rest."""

    def __init__(self, monkeypatch, folder):
        plant_times(monkeypatch, lambda problem: 1e6 if problem.kind in self._losers else 1)
        self._folder, self._losers = folder, ()

    @contextlib.contextmanager
    def taking(self, route, losers=()):
        self._losers = losers = ("fprop", "dgrad", "wgrad") if route == "torch has won" else losers
        backend = {"kernels": "triton", "torch": "torch"}.get(route, "auto")
        with contextlib.ExitStack() as block:
            block.enter_context(
                tconv.options(backend=backend, cache=self._folder / "-".join(["lost", *losers]))
            )
            if route == "flop counter":
                block.enter_context(FlopCounterMode(display=False))
            if route == "record":
                block.enter_context(tconv.record(self._folder / "layers.json"))
            yield


@pytest.fixture
def routes(simulator, monkeypatch, tmp_path):
    return Routes(monkeypatch, tmp_path)


def drawn_case(draw):
    rank, is_transposed = draw.choice((1, 1, 2, 3)), draw.random() < 0.3
    padding = draw.choice([form for form in PADDINGS if not (is_transposed and form == "causal")])
    if padding == "pairs":
        padding = [(draw.randint(0, 1), draw.randint(0, 2)) for _ in range(rank)]
    return Case(
        (draw.randint(1, 2), 4, *(draw.randint(4, 6) for _ in range(rank))),
        (4, draw.choice((1, 2)) if is_transposed else 1, *(draw.randint(2, 3) for _ in range(rank))),
        "conv_transpose" if is_transposed else "conv",
        stride=draw.choice((1, 2)),
        padding=padding,
        groups=4,
        dtype="float64",
        layout=draw.choice(("contiguous", "channels_last")),
        activation=draw.choice([None, *ACTIVATIONS]),
    )


def offloaded():
    """As `save_on_cpu` does with pinned memory, it hands back contiguous copies."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format), lambda tensor: tensor
    )


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:tconv.record wrote nothing")
@pytest.mark.parametrize(
    ("seeds", "layers"),
    [(range(60), 12), pytest.param(range(60, 1500), 40, marks=pytest.mark.slow)],
    ids=["few", "many"],
)
def test_gradients_are_torchs_on_any_routes(seeds, layers, routes):
    """Each layer has binaries of its own to compile, so the seeds share a few."""
    faults = []
    for seed in seeds:
        try:
            compare_on_drawn_routes(routes, drawn_case(random.Random(seed % layers)), random.Random(seed))
        except (AssertionError, RuntimeError) as error:
            faults.append(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:120]}")
    assert not faults, f"{len(faults)} of {len(seeds)}:\n" + "\n".join(faults)


def compare_on_drawn_routes(routes, case, draw):
    # torch's own ReLU keeps its output, so nothing may change that.
    afterwards = AFTERWARDS["nothing" if case.activation == "relu" else draw.choice(list(AFTERWARDS))]
    tensors = case.tensors("cuda")
    for tensor in draw.sample(tensors, draw.randrange(len(tensors))):
        tensor.requires_grad_(False)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    other = torch.randn_like(case.reference(*tensors))
    weights = torch.randn_like(other)
    is_checkpointed, is_offloaded, order = draw.random() < 0.8, draw.random() < 0.3, draw.choice((1, 1, 2))

    def route():
        name = draw.choice(ROUTES)
        return routes.taking(
            name, [kind for kind in ("fprop", "dgrad", "wgrad") if name == "raced" and draw.random() < 0.5]
        )

    def block(convolve, *tensors):
        return afterwards(convolve(*tensors), other)

    def gradients(y, route):
        value, found = (y * weights).sin().sum(), []
        for remaining in reversed(range(order)):
            with route():
                found += torch.autograd.grad(
                    value, leaves, create_graph=bool(remaining), materialize_grads=True
                )
            value = sum(gradient.sin().sum() for gradient in found)
        return y, found

    expected = gradients(block(case.reference, *tensors), contextlib.nullcontext)
    for _ in range(2):  # The second step meets warm sites.
        with route(), offloaded() if is_offloaded else contextlib.nullcontext():
            y = (
                checkpoint(block, case.run, *tensors, use_reentrant=False)
                if is_checkpointed
                else block(case.run, *tensors)
            )
        # The recomputation takes the route of the block that the backward pass runs in.
        torch.testing.assert_close(gradients(y, route), expected, msg=lambda text: f"{case}: {text}")


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:tconv.record wrote nothing")
@pytest.mark.parametrize("covers", ["forward", "recomputation"])
@pytest.mark.parametrize("way", ["record", "enable"])
@pytest.mark.parametrize(("taps", "dilation"), [(3, 1), (4, 1), (4, 2)])
def test_torchs_own_layer_may_be_reached_in_one_run_alone(taps, dilation, way, covers, routes, tmp_path):
    layer = torch.nn.Conv1d(4, 4, taps, padding="same", dilation=dilation, groups=4).to("cuda", torch.float64)
    leaves = [
        x := torch.randn(2, 4, 9, dtype=torch.float64, device="cuda", requires_grad=True),
        *layer.parameters(),
    ]

    @contextlib.contextmanager
    def reached(run):
        with contextlib.ExitStack() as block:
            if run == covers and way == "record":
                block.enter_context(tconv.record(tmp_path / "layers.json"))
            elif run == covers:
                tconv.enable()
                block.callback(tconv.disable)
            yield

    with reached("forward"):
        y = checkpoint(layer, x, use_reentrant=False)
    with reached("recomputation"):
        ours = torch.autograd.grad(y.sin().sum(), leaves)
    torch.testing.assert_close(ours, torch.autograd.grad(layer(x).sin().sum(), leaves))
    if (way, covers) == ("record", "forward"):
        assert '"input": [2, 4, 9]' in (tmp_path / "layers.json").read_text()


@pytest.mark.cuda
@pytest.mark.parametrize("order", [("kernels", "torch"), ("torch", "kernels"), ("flop counter", "raced")])
@pytest.mark.parametrize("padding", [1, "causal"])
@pytest.mark.parametrize("function", ["conv1d_weight", "conv1d_input"])
def test_a_gradient_by_itself_may_be_recomputed_on_another_route(function, padding, order, routes):
    case = Case((2, 4, 8), (4, 1, 3), bias=False, stride=2, padding=padding, groups=4, dtype="float64")
    x, w = case.tensors("cuda")
    y = case.reference(x, w)
    gradient = torch.randn_like(y).requires_grad_()
    operands, of, leaves = (
        ((x, w.shape), w, (x, gradient)) if "weight" in function else ((x.shape, w), x, (w, gradient))
    )
    with routes.taking(order[0]):
        ours = checkpoint(
            getattr(tconv.grad, function), *operands, gradient, 2, padding, 1, 4, use_reentrant=False
        )
    (theirs,) = torch.autograd.grad(y, of, gradient, create_graph=True)
    with routes.taking(order[1]):
        torch.testing.assert_close(
            *(torch.autograd.grad(result.sin().sum(), leaves) for result in (ours, theirs))
        )


@pytest.mark.cuda
@pytest.mark.parametrize("activation", [None, "elu"])
@pytest.mark.parametrize("padding", [1, "causal"])
def test_selective_checkpointing_keeps_a_convolutions_output(padding, activation, routes):
    case = Case((2, 4, 8), (4, 1, 3), padding=padding, groups=4, dtype="float64", activation=activation)
    tensors = case.tensors("cuda")
    policy = lambda: create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])  # noqa: E731
    y = checkpoint(lambda: case.run(*tensors).sin(), use_reentrant=False, context_fn=policy)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours = torch.autograd.grad(y.sum(), tensors)
    names = {event.name for event in profile.events()}
    assert "aten::convolution_backward" in names and "aten::_convolution" not in names
    torch.testing.assert_close(ours, torch.autograd.grad(case.reference(*tensors).sin().sum(), tensors))


@pytest.mark.cuda
@pytest.mark.parametrize("route", ["kernels", "torch has won", "torch"])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: tconv.compat.conv(x, w, 1, "same", activation="relu6"),
        lambda x, w: tconv.compat.conv(x[0], w[0], 2, "same", activation="elu"),
        lambda x, w: tconv.compat.conv(x[None].movedim(-1, 2), w, data_format="NCHW"),
        lambda x, w: tconv.compat.depthwise_conv2d(x, w, 2, "same"),
        lambda x, w: tconv.compat.conv_transpose(x, w, None, 2, "same"),
        lambda x, w: tconv.compat.conv_backprop_input(x.shape, w, x, 1, "same"),
        lambda x, w: tconv.compat.conv_backprop_filter(x, w.shape, x * w.sum(), 1, "same"),
        lambda x, w: tconv.compat.matmul(x, w[0, 0], activation="leaky_relu"),
        lambda x, w: tconv.conv1d(x[0].mT, w[0], None, 2, "causal", keep_layout=True),
        lambda x, w: tconv.conv_transpose1d(x[0, :1, :2], w[0, 0, :, None], padding=[(1, 0)]),
    ],
)
def test_a_result_may_be_changed_in_place(call, is_frozen, route, routes):
    """Also one from `no_grad`, as where an adapter adds to the output of a frozen layer."""
    x, w = (torch.randn(shape, dtype=torch.float64, device="cuda") for shape in ((2, 5, 5, 2), (2, 2, 2, 2)))
    leaves = [extra := x.new_ones((), requires_grad=True), w.requires_grad_()]

    def gradients(change):
        with torch.set_grad_enabled(not is_frozen):
            y = call(x, w)
        return torch.autograd.grad(change(y).sin().sum(), leaves, materialize_grads=True)

    with tconv.options(backend="torch"):
        expected = gradients(lambda y: (y + extra).relu())
    for _ in range(2):
        with routes.taking(route):
            torch.testing.assert_close(gradients(lambda y: y.add_(extra).relu_()), expected)


@pytest.mark.parametrize("activation", ["relu6", "elu", "leaky_relu"])
def test_the_output_and_the_bias_may_be_changed_in_any_way(activation, launched, triton_backend):
    case = dataclasses.replace(Case((2, 4, 8), (4, 1, 3), groups=4), activation=activation)
    tensors = case.tensors("cpu")
    expected = torch.autograd.grad(-case.reference(*tensors).sum(), tensors)
    loss = (y := case.run(*tensors)).neg_().sum()
    y.data.mul_(-7)
    with torch.no_grad():
        tensors[2] += 1
    torch.testing.assert_close(torch.autograd.grad(loss, tensors), expected)
    assert launched.kinds == ["fprop", "backward"]


def penalty_inside(convolve, x, w, bias):
    return torch.autograd.grad(convolve(x, w, bias).sin().sum(), w, create_graph=True)[0]


def tangent_inside(convolve, x, w, bias):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(convolve(forward_ad.make_dual(x, x.cos()), w, bias)).tangent.sin()


@pytest.mark.cuda
@pytest.mark.parametrize("order", [("kernels", "flop counter"), ("torch", "raced")])
@pytest.mark.parametrize("block", [penalty_inside, tangent_inside])
@pytest.mark.parametrize(
    "changes",
    [{"activation": name} for name in (None, *ACTIVATIONS) if name != "prelu"]
    + [{"padding": "causal", "stride": 2}, {"op": "conv_transpose"}],
)
def test_a_derivative_inside_a_checkpoint_may_change_route(changes, block, order, routes):
    case = dataclasses.replace(Case((2, 4, 8), (4, 1, 3), padding=1, groups=4, dtype="float64"), **changes)
    tensors = case.tensors("cuda")
    with routes.taking(order[0]):
        ours = checkpoint(block, case.run, *tensors, use_reentrant=False)
    with routes.taking(order[1]):
        found, expected = (
            torch.autograd.grad(result.square().sum(), tensors, materialize_grads=True)
            for result in (ours, block(case.reference, *tensors))
        )
    torch.testing.assert_close(found, expected)


def after_a_penalty(y, x, bias):
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y.add_(1).sum() + gradient.square().sum()


def with_other_bias_data(y, x, bias):
    bias.data = torch.zeros_like(bias)
    (gradient,) = torch.autograd.grad(y.add_(1).sum(), x, create_graph=True)
    return y.sum() + gradient.square().sum()


@pytest.mark.parametrize("loss", [after_a_penalty, with_other_bias_data])
def test_no_gradient_rests_on_what_the_caller_may_change(loss, launched, triton_backend):
    case = Case((2, 4, 8), (4, 1, 3), groups=4, dtype="float64", activation="elu")
    results = []
    for convolve in (case.run, case.reference):
        torch.manual_seed(0)
        x, w, bias = tensors = case.tensors("cpu")
        results.append(torch.autograd.grad(loss(convolve(x, w, bias), x, bias), tensors))
    torch.testing.assert_close(*results)
    assert launched.kinds[0] == "fprop"


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_an_unbatched_activated_result_may_be_changed_in_place(backend):
    with tconv.options(backend=backend), torch.no_grad():
        y = tconv.conv1d(torch.ones(2, 5), torch.ones(2, 1, 3), groups=2, activation="relu6")
    y += (extra := torch.ones((), requires_grad=True))
    assert torch.autograd.grad(y.sum(), extra) == (6,)


def test_an_offloaded_elu_is_freed_without_a_backward_pass():
    x = torch.ones(1, 2, 5, requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        tconv.conv1d(x, torch.ones(2, 1, 3), groups=2, activation="elu")
    reference = weakref.ref(x)
    del x
    assert reference() is None
