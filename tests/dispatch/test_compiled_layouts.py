"""Under Inductor a converted model lies as the plain one does, and moves no more bytes."""

import copy

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch._prims_common import suggest_memory_format
from torch.utils.checkpoint import checkpoint

import tconv
from tconv import memos
from tconv.cache.entry import dump_export
from tconv.cache.store import Store
from tconv.compiler import conv_passes
from tconv.ops.conv.key import ConvKey
from tests.dispatch.support import plant_times
from tools.inductor_schedule import schedule

LONG, SLOW = pytest.mark.long, pytest.mark.slow


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def unit(inputs, outputs, taps, stride=1, groups=1, rank=2, then=nn.ReLU6):
    layer, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm"))
    return layer(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False), norm(outputs), then()


def bottleneck(outer=16, inner=96, groups=None, stride=1, rank=2):
    """MobileNetV2's block, or with fewer groups ResNeXt's."""
    return (Residual if stride == 1 else nn.Sequential)(
        *unit(outer, inner, 1, rank=rank),
        *unit(inner, inner, 3, stride, groups or inner, rank),
        *unit(inner, outer, 1, rank=rank, then=nn.Identity),
    )


def decoder():
    return nn.Sequential(
        *unit(16, 96, 1),
        nn.ConvTranspose2d(96, 80, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(80, 80, 3, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(80, 72, 3, 2, 1, output_padding=1),
        nn.Tanh(),
        nn.Conv2d(72, 3, 1),
    )


def biased(activation):
    return nn.Sequential(
        nn.Conv2d(16, 96, 1),
        activation(),
        nn.Conv2d(96, 96, 3, padding=1, groups=96),
        activation(),
        nn.Conv2d(96, 16, 1),
    )


MODELS = {
    "mobilenet": bottleneck,
    "stride 2": lambda: bottleneck(stride=2),
    "two blocks": lambda: nn.Sequential(bottleneck(stride=2), bottleneck()),
    "narrow": lambda: bottleneck(inner=32),
    "resnext": lambda: bottleneck(groups=24),
    "decoder": decoder,
    "bias and relu": lambda: biased(nn.ReLU),
    "bias and silu": lambda: biased(nn.SiLU),
    "nothing dense": lambda: nn.Sequential(*unit(16, 80, 3, groups=16), *unit(80, 80, 3, groups=80)),
    "last layer": lambda: nn.Sequential(nn.Conv2d(16, 96, 1), nn.Conv2d(96, 96, 3, groups=96)),
    "even filter": lambda: nn.Sequential(
        nn.Conv2d(16, 96, 1), nn.Conv2d(96, 96, 2, padding="same", groups=96), nn.Conv2d(96, 16, 1)
    ),
    "1d": lambda: bottleneck(rank=1),
    "3d": lambda: bottleneck(rank=3),
}


def converted(plain):
    """A copy on tconv's layers. A depthwise one takes in the ReLU or SiLU that directly follows it."""
    model = copy.deepcopy(plain)
    tconv.convert(model)
    for at, (layer, after) in enumerate(zip(list(model), list(model)[1:], strict=False)):
        if isinstance(layer, tconv.nn.Conv2d) and isinstance(after, (nn.ReLU, nn.SiLU)):
            layer._extend(None, type(after).__name__.lower(), None, False)
            model[at + 1] = nn.Identity()
    return model


def example(name, channels_last=False, size=12):
    model, rank = MODELS[name](), {"1d": 1, "3d": 3}.get(name, 2)
    x = torch.randn(2, 16, *[size] * rank)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        model.to(memory_format=suggest_memory_format(x))
    return model, x


@pytest.fixture(autouse=True)
def as_for_cuda(monkeypatch):
    """With oneDNN, Inductor runs every CPU model channels-last. Without it, it decides as for a GPU."""
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with config.patch(compile_threads=1):
        yield


def cases(*rows):
    """Of a model's name, the words that a test looks for, and marks."""
    return [
        pytest.param(name, set(flags.split()), marks=marks, id=f"{name} {flags}".strip())
        for name, flags, *marks in rows
    ]


@pytest.mark.parametrize(
    ("name", "flags"),
    cases(
        ("mobilenet", "", LONG),
        ("mobilenet", "training", LONG, pytest.mark.oldest),
        *[(name, "", SLOW) for name in MODELS if name != "mobilenet"],
        *[(name, "training", SLOW) for name in MODELS if name not in ("mobilenet", "last layer")],
        *[
            (name, f"{flag} {mode}", SLOW)
            for name, flag in [("mobilenet", "last"), ("resnext", "last"), ("stride 2", "dynamic")]
            for mode in ("", "training")
        ],
    ),
)
def test_a_converted_model_moves_no_more_bytes(name, flags, triton_backend):
    plain, x = example(name, "last" in flags)
    model, training = converted(plain), "training" in flags
    theirs, ours = (schedule(network, x, training, "dynamic" in flags) for network in (plain, model))
    layers = sum(type(layer).__module__ == "tconv.nn" for layer in model.modules())
    (convolutions,) = theirs.count("aten.convolution")
    assert layers > 0
    assert ours.count("tconv.one_pass", "tconv.gradients") == (layers, layers * training)
    assert ours.count("aten.convolution") == (convolutions - layers,)
    assert ours.is_channels_last == theirs.is_channels_last
    # A transposing copy that fuses with a norm adds no bytes, so the count alone would miss it.
    assert ours.layers_last == {"last" in flags or (ours.is_channels_last and x.dim() == 4)}
    assert 0 < ours.bytes <= theirs.bytes


@SLOW
@pytest.mark.parametrize("name", ["last layer", "decoder"])
def test_a_gradient_from_outside_is_copied_at_most_once(name, triton_backend):
    """It arrives in NCHW. cuDNN copies it too, but on torch 2.11 within its operator, where none counts."""
    plain, x = example(name)
    plain = plain[:-1] if name == "decoder" else plain
    theirs, ours = (schedule(network, x, training=True) for network in (plain, converted(plain)))
    assert ours.is_channels_last
    assert ours.bytes <= theirs.bytes + 2 * plain(x).nbytes


@SLOW
def test_without_the_pattern_matcher_a_layer_keeps_its_layout_and_the_count_shows_it(triton_backend):
    plain, x = example("resnext")
    with config.patch(pattern_matcher=False):
        theirs, ours = (schedule(network, x, training=False) for network in (plain, converted(plain)))
    assert (ours.is_channels_last, ours.layers_last) == (True, {False})
    assert ours.bytes > theirs.bytes


def step(run, model, x):
    """The output and the gradients. The gradient that goes in is NCHW, and is not uniform."""
    x = x.detach().requires_grad_()
    y = run(x)
    gradient = torch.linspace(-1, 1, y.numel(), device=y.device).view(y.shape)
    return y, *torch.autograd.grad(y, [x, *model.parameters()], gradient)


def layouts_of(problem):
    return {ConvKey.of(problem).bucket[at] for at in (-3, -1)}


def layouts(plans):
    return {layout for plan in plans for layout in layouts_of(plan.problem)}


class Viewed(nn.Sequential):
    """Takes a view of its output that only NCHW allows."""

    def forward(self, x):
        y = super().forward(x)
        return y + y.view(len(y), -1).flip(1).view(y.shape)


@pytest.mark.parametrize(
    ("name", "flags"),
    cases(
        ("mobilenet", "moved", LONG),
        ("last layer", "moved viewed", SLOW),
        ("bias and silu", "moved", SLOW),
        ("even filter", "moved", SLOW),
        ("decoder", "moved", SLOW),
        ("resnext", "", SLOW),
    ),
)
def test_the_kernels_serve_and_the_caller_sees_what_the_plain_model_gives(name, flags, launched):
    plain, x = example(name, size=4)
    plain = Viewed(*plain) if "viewed" in flags else plain
    model = converted(plain)
    with tconv.options(backend="triton"):
        ours = step(torch.compile(model, fullgraph=True), model, x)
    expected = step(plain, plain, x)
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)
    assert ours[0].stride() == expected[0].stride()
    # Inductor keeps the strides of an output, but not those of a gradient.
    theirs = step(torch.compile(plain, fullgraph=True), plain, x)
    assert [tensor.squeeze().stride() for tensor in ours] == [tensor.squeeze().stride() for tensor in theirs]
    assert sorted(launched.kinds) == sorted(["fprop", "dgrad", "wgrad"] * (2 if name == "decoder" else 1))
    assert layouts(launched) == {"channels_last" if "moved" in flags else "contiguous"}


@SLOW
@torch._dynamo.config.patch(error_on_recompile=True)
def test_the_reference_does_not_tie_a_graph_to_its_sizes(launched, triton_backend):
    def layer(x, w):
        return tconv.conv2d(x, w, stride=2, padding="same", groups=4)

    compiled, w = torch.compile(layer, fullgraph=True, dynamic=True), torch.randn(4, 1, 3, 3)
    for size in [(9, 12), (12, 7), (14, 16)]:
        x = torch.randn(2, 4, *size)
        torch.testing.assert_close(compiled(x, w), layer(x, w))
    assert len(launched) == 6


def depthwise(x, w, **more):
    return tconv.conv2d(x, w, padding=1, groups=4, **more)


UNUSUAL = {
    "slice": lambda x, w: depthwise(torch.cat([x, x * 2], 1).sin()[:, 2:6], w),
    "prelu": lambda x, w: depthwise(x, w, activation="prelu", slope=w[:, 0, 0, 0]),
    "checkpoint": lambda x, w: checkpoint(lambda x: depthwise(x, w).sin(), x, use_reentrant=False),
    "batch from data": lambda x, w: depthwise(x[x[:, 0, 0, 0] > -9], w),
    "no batch": lambda x, w: depthwise(x[:0], w).sum() + depthwise(x[0], w),
    "cropped": lambda x, w: tconv.conv_transpose2d(x, w, stride=2, padding="same", groups=4),
    "weight's gradient": lambda x, w: tconv.grad.conv2d_weight(x, w.shape, depthwise(x, w), 1, 1, 1, 4),
}


@SLOW
@pytest.mark.parametrize("name", UNUSUAL)
@config.patch(force_layout_optimization=True)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_an_unusual_call_is_right_when_it_is_moved(name, launched):
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(2, 4, 5, 6), (4, 1, 3, 3)]]
    results = []
    for backend, run in [("triton", torch.compile(UNUSUAL[name], fullgraph=True)), ("torch", UNUSUAL[name])]:
        tconv.configure(backend=backend)
        y = run(*tensors)
        results.append((y, y.stride(), torch.autograd.grad(y.sin().sum(), tensors)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    assert set(launched.kinds) == {"fprop", "dgrad", "wgrad"}


class Program:
    """A small NCHW model on a GPU, which Inductor runs channels-last."""

    def __init__(self, device, cache):
        self.plain = nn.Sequential(nn.Conv2d(72, 72, 3, padding=1, groups=72), nn.ReLU()).to(device)
        self.model, self.cache = converted(self.plain), cache
        self.x = torch.randn(2, 72, 4, 4, device=device)

    def run(self, compiled=True, channels_last=False):
        """A step as a new process would make it, with Inductor's graphs still on disk."""
        torch.compiler.reset()
        memos.forget()
        x = self.x.contiguous(memory_format=torch.channels_last) if channels_last else self.x
        run = torch.compile(self.model, fullgraph=True) if compiled else self.model
        results = step(run, self.model, x)
        torch.testing.assert_close(results, step(self.plain, self.plain, x), rtol=1e-4, atol=1e-4)

    def release(self):
        exported = self.cache.with_name("released.json")
        exported.write_text(dump_export(Store(self.cache).entries()))
        tconv.configure(cache=exported, on_miss="error")


@pytest.fixture
def timed(monkeypatch):
    return plant_times(monkeypatch)


@pytest.fixture
def program(device, cache, timed):
    return Program(device, cache)


@pytest.fixture
def operated(monkeypatch):
    """The passes that tconv's operators have run, whoever served them."""
    kinds, run = [], conv_passes._bind_pass

    def recorded(*arguments):
        bound = run(*arguments)
        return lambda *given: (kinds.append(arguments[4]), bound(*given))[1]

    monkeypatch.setattr(conv_passes, "_bind_pass", recorded)
    return kinds


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("backend", "on_miss"),
    [
        pytest.param("auto", "torch", marks=LONG),
        pytest.param("auto", "error", marks=SLOW),
        pytest.param("triton", "error", marks=SLOW),
    ],
)
def test_a_cache_tuned_in_nchw_is_no_miss(backend, on_miss, program, timed, launched, caplog):
    program.run(compiled=False)
    program.release()
    tconv.configure(backend=backend, on_miss=on_miss)
    launched.clear()
    timed.clear()
    program.run()
    assert len(launched) == (3 if backend == "triton" else 0)
    assert not timed
    assert caplog.text.count("record and tune the model channels-last") == (3 if on_miss == "error" else 1)


@pytest.mark.cuda
@SLOW
def test_a_layer_that_was_never_tuned_is_still_a_miss(program):
    tconv.configure(on_miss="error")
    with pytest.raises(RuntimeError, match=r"has no entry for .* forward float32 contiguous"):
        program.run()


@pytest.mark.cuda
@SLOW
@pytest.mark.parametrize("how", [{"compiled": True}, {"compiled": False, "channels_last": True}])
def test_a_cache_tuned_channels_last_serves_the_compiled_nchw_model(how, program, launched, caplog):
    program.run(**how)
    program.release()
    launched.clear()
    program.run()
    assert launched.kinds == ["fprop", "fprop", "dgrad", "wgrad", "dgrad", "wgrad"]  # Each is checked first.
    assert layouts(launched) == {"channels_last"}
    assert "channels-last" not in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("lost", "moves"),
    [
        pytest.param("channels_last", True, marks=LONG),
        pytest.param("channels_last", False, marks=SLOW),
        pytest.param("contiguous", True, marks=SLOW),
        pytest.param("contiguous", False, marks=SLOW),
    ],
)
def test_torchs_own_operators_run_if_torch_has_won_in_the_layout_that_runs(
    lost, moves, program, operated, monkeypatch
):
    plant_times(monkeypatch, lambda problem: 1e6 if layouts_of(problem) == {lost} else 1)
    with config.patch(layout_optimization=moves):
        program.run()
        assert operated == ["fprop", "dgrad", "wgrad"]
        program.run(compiled=False, channels_last=not moves)
        operated.clear()
        program.run()
    assert operated == ([] if moves == (lost == "channels_last") else ["fprop", "dgrad", "wgrad"])
