"""The one-pass backward of plain depthwise 1D layers: when it serves, and what the forward pass keeps."""

import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tconv
from tconv import memos
from tconv.cache.store import Store
from tests.dispatch.support import plant_times
from tests.kernels.contract import check_family, family_named, the_pair_serves
from tests.oracle import ACTIVATIONS, Case, check

PLAIN = Case((2, 8, 21), (8, 1, 4), padding="causal", groups=8)
SILU = dataclasses.replace(PLAIN, activation="silu")
EXACT = dataclasses.replace(SILU, input=(2, 2, 5), weight=(2, 1, 3), groups=2, dtype="float64")
ONE, PAIR = ["fprop", "backward"], ["fprop", "dgrad", "wgrad"]

SHAPES = {
    "centred": {"weight": (8, 1, 7), "padding": 3, "dtype": "bfloat16"},
    "valid": {"padding": 0, "dtype": "float16", "layout": "contiguous"},
    "padded past the filter": {"padding": [(6, 5)], "bias": False},
    "padded after": {"padding": [(0, 3)], "dtype": "float64"},
    "shorter than the filter": {"input": (3, 8, 2)},
    "one tap": {"weight": (8, 1, 1)},
    "odd channels": {"input": (1, 5, 150), "weight": (5, 1, 2), "groups": 5, "dtype": "bfloat16"},
    "long rows": {"input": (1, 2, 700), "weight": (2, 1, 8), "groups": 2, "layout": "contiguous"},
}


@pytest.mark.kernel
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_any_padding_and_layout_is_right(shape, seed, device, launched):
    case = dataclasses.replace(SILU if seed is None else PLAIN, **SHAPES[shape])
    assert check_family(family_named("depthwise_backward"), case, device, launched, seed)


@pytest.mark.ptx
@pytest.mark.parametrize(
    ("shape", "way", "seed"),
    [
        pytest.param("centred", "sm_80", None, marks=pytest.mark.oldest),
        pytest.param("valid", "sm_90", None, marks=pytest.mark.oldest),
        ("odd channels", "sm_90", 1),
        ("shorter than the filter", "sm_80", 2),
        *(pytest.param(shape, "sm_90", seed, marks=pytest.mark.slow) for shape in SHAPES for seed in (3, 4)),
    ],
)
def test_the_compiled_kernel_is_right(shape, seed, device, launched):
    case = dataclasses.replace(SILU, **SHAPES[shape])
    assert check_family(family_named("depthwise_backward"), case, device, launched, seed)


def kept_by(run, tensors):
    """How many tensors as large as the input the forward pass keeps."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
    ):
        output = run(*tensors)
    return output, sum(size >= tensors[0].numel() for size in sizes)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_smooth_activation_is_recomputed(activation, launched, triton_backend):
    case, is_smooth = dataclasses.replace(PLAIN, activation=activation), activation[:4] in ("silu", "gelu")
    check(case, "cpu")
    assert launched.kinds == ONE
    assert kept_by(case.run, case.tensors("cpu"))[1] == 2 - is_smooth


@pytest.mark.parametrize(
    "change", [{"stride": 2}, {"dilation": 2}, {"weight": (8, 1, 9)}, {"weight": (16, 1, 4)}], ids=str
)
def test_other_layers_keep_the_pair(change, launched, triton_backend):
    check(dataclasses.replace(SILU, **change), "cpu")
    assert launched.kinds == PAIR


def test_a_converted_layer_gets_it(launched, triton_backend):
    plain = torch.nn.Conv1d(8, 8, 4, padding=3, groups=8)
    x = torch.randn(2, 8, 21, requires_grad=True)
    expected = torch.autograd.grad(plain(x).sin().sum(), [x, *plain.parameters()])
    tconv.convert(model := torch.nn.Sequential(plain))
    torch.testing.assert_close(torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()]), expected)
    assert launched.kinds == ONE


@pytest.mark.parametrize(
    ("wanted", "kinds"), [(0, ["fprop", "dgrad"]), (1, ["fprop", "wgrad"]), (2, ["fprop"])]
)
def test_one_gradient_alone_recomputes_the_preact(wanted, kinds, launched, triton_backend):
    tensors = SILU.tensors("cpu")
    got, expected = (
        torch.autograd.grad(run(*tensors).sin().sum(), tensors[wanted]) for run in (SILU.run, SILU.reference)
    )
    torch.testing.assert_close(got, expected)
    assert launched.kinds == ["fprop", *kinds]


@pytest.mark.oldest
def test_gradients_of_the_second_order_are_right(launched, triton_backend):
    def penalty(run):
        gradients = torch.autograd.grad(run(*tensors).sin().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), tensors)

    tensors = EXACT.tensors("cpu")
    torch.testing.assert_close(penalty(EXACT.run), penalty(EXACT.reference))
    assert {*ONE, *PAIR} == set(launched.kinds)


def test_the_bias_and_the_output_may_change_before_the_backward_pass(launched, triton_backend):
    def gradients(run):
        x, w, bias = tensors
        output = run(x, w, copy := bias.clone()).mul_(2)
        copy.detach().zero_()
        return torch.autograd.grad(output.sin().sum(), tensors)

    tensors = EXACT.tensors("cpu")
    torch.testing.assert_close(gradients(EXACT.run), gradients(EXACT.reference))
    assert launched.kinds == ONE


@pytest.mark.oldest
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backends", [("triton", "triton"), ("triton", "torch"), ("torch", "triton")])
def test_a_checkpoint_may_recompute_by_another_route(backends, reentrant):
    def run(*leaves):
        with tconv.options(backend=next(turns)):
            return SILU.run(*leaves).sin()

    tensors, turns = SILU.tensors("cpu"), iter(backends)
    checkpoint(run, *tensors, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(SILU.reference(*tensors).sin().sum(), tensors)
    torch.testing.assert_close(tuple(tensor.grad for tensor in tensors), expected)


@pytest.mark.oldest
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", [PLAIN, SILU], ids=["plain", "silu"])
def test_a_compiled_layer_gets_it_and_keeps_one_tensor(case, dynamic, launched, triton_backend):
    torch.compiler.reset()
    compiled = torch.compile(case.run, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for length in (21, 26)[: 1 + dynamic]:
        x, *terms = dataclasses.replace(case, input=(2, 8, length)).tensors("cpu")
        tensors = [x, *map(torch.nn.Parameter, terms)]
        compiled(*tensors)
        launched.clear()
        output, kept = kept_by(compiled, tensors)
        got, expected = (
            torch.autograd.grad(y.sin().sum(), tensors) for y in (output, case.reference(*tensors))
        )
        torch.testing.assert_close(got, expected)
        assert (launched.kinds, kept) == (ONE, 1)


def test_a_compiled_layer_is_right_if_the_pair_serves_after_all(launched, triton_backend):
    torch.compiler.reset()
    tensors = SILU.tensors("cpu")
    with the_pair_serves():
        compiled = torch.compile(SILU.run, backend="aot_eager", fullgraph=True)
        got, expected = (
            torch.autograd.grad(run(*tensors).sin().sum(), tensors) for run in (compiled, SILU.reference)
        )
    torch.testing.assert_close(got, expected)
    assert launched.kinds == ["fprop", *PAIR]


def warm_kinds(case, launched, **options):
    with tconv.options(**options):
        check(case, "cuda")
        launched.clear()
        check(case, "cuda")
    return launched.kinds


@pytest.mark.cuda
@pytest.mark.parametrize("case", [PLAIN, SILU], ids=["plain", "silu"])
@pytest.mark.parametrize(("microseconds", "kinds"), [(150, ONE), (250, PAIR), (5000, PAIR)])
def test_it_is_raced_against_the_pair(case, microseconds, kinds, launched, cache, monkeypatch):
    timed = plant_times(monkeypatch, lambda problem: microseconds if problem.kind == "backward" else 100)
    assert warm_kinds(case, launched) == kinds
    assert "backward" in [entry.key.identity.kind for entry in Store(cache).entries()]
    memos.forget()
    timed.clear()
    assert warm_kinds(case, launched, on_miss="error") == kinds
    assert not timed


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [{}, {"on_miss": "error"}, {"on_miss": "error", "backend": "triton"}], ids=str
)
def test_a_cache_with_only_the_pair_lacks_nothing(options, launched, recwarn, monkeypatch):
    timed = plant_times(monkeypatch)
    with the_pair_serves():
        check(SILU, "cuda")
    memos.forget()
    timed.clear()
    assert warm_kinds(SILU, launched, **options) == PAIR
    assert not timed
    assert not recwarn
