"""A backward pass runs only what it is asked for, and tracing a converted model is no worse."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import tconv
from tests.oracle import Case

pytestmark = pytest.mark.oldest

CASE = Case((2, 4, 8), (4, 1, 3), groups=4, dtype="float64")


@pytest.mark.parametrize("way", ["grad", "backward"])
@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize("activation", [None, "prelu"])
@pytest.mark.parametrize(
    ("wanted", "kinds"),
    [
        ([0], ["dgrad"]),
        ([1], ["wgrad"]),
        ([2], []),
        ([-1], []),
        ([0, 2], ["dgrad"]),
        ([0, 1], ["backward"]),
    ],
)
def test_only_the_passes_that_are_asked_for_run(
    wanted, kinds, activation, is_leaf, way, launched, triton_backend
):
    case = dataclasses.replace(CASE, activation=activation)
    tensors = [tensor if is_leaf else tensor * 1 for tensor in case.tensors("cpu")]
    inputs = [tensors[position] for position in wanted]
    loss = case.run(*tensors).sin().sum()
    found = torch.autograd.grad(loss, inputs) if way == "grad" else loss.backward(inputs=inputs)
    found = found or tuple(tensor.grad.clone() for tensor in inputs)
    torch.testing.assert_close(found, torch.autograd.grad(case.reference(*tensors).sin().sum(), inputs))
    assert launched.kinds == ["fprop", *kinds]


def test_a_gradient_penalty_pays_no_weight_gradient_that_it_drops(launched, triton_backend):
    tensors = CASE.tensors("cpu")

    def penalty(convolve):
        (gradient,) = torch.autograd.grad(convolve(*tensors).sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), tensors[1])

    torch.testing.assert_close(penalty(CASE.run), penalty(CASE.reference))
    assert launched.kinds == ["fprop", "dgrad", "wgrad"]


@pytest.mark.long
@pytest.mark.parametrize("activation", [None, "elu"])
def test_compiled_autograd_loses_no_gradient(activation, triton_backend):
    case = dataclasses.replace(CASE, activation=activation)
    tensors = case.tensors("cpu")
    loss = case.run(*tensors).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    expected = torch.autograd.grad(case.reference(*tensors).sin().sum(), tensors)
    torch.testing.assert_close(tuple(tensor.grad for tensor in tensors), expected)


@pytest.mark.parametrize("number", [np.int32, np.uint8, np.int64])
def test_a_layer_with_numpys_integers_compiles_to_one_graph(number, launched, triton_backend):
    torch.compiler.reset()
    one, two = number(1), number(2)
    model = nn.Sequential(
        nn.Conv1d(4, 4, 3, two, one, one, number(4), padding_mode="reflect"),
        tconv.nn.ConvTranspose1d(4, 2, 3, two, one, one),
    )
    tconv.convert(model)
    x = torch.randn(1, 4, 7)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
    assert launched.kinds == ["fprop", "dgrad"] * 2


@pytest.mark.parametrize("number", [np.int32, np.int64])
def test_a_function_with_numpys_integers_makes_one_graph_as_torchs_does(number):
    torch.compiler.reset()
    x, w, counter = torch.randn(1, 2, 9), torch.randn(2, 1, 3), CompileCounter()
    compiled = torch.compile(lambda stride: tconv.conv1d(x, w, None, stride, groups=2).sin(), backend=counter)
    for stride in (2, 3):
        torch.testing.assert_close(compiled(number(stride)), torch.conv1d(x, w, None, stride, groups=2).sin())
        assert counter.frame_count == 1 or stride == 3


@pytest.mark.parametrize("shape", [(1, 4, 5, 5), (4, 5, 5)])
def test_jit_trace_warns_no_more_than_for_the_plain_model(shape):
    model = nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=1, groups=4),
        nn.Conv2d(4, 4, (2, 3), padding="same", groups=2),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    )
    tconv.convert(model)
    model.append(tconv.nn.Conv2d(2, 2, 3, groups=2, activation="silu"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = torch.jit.trace(model, torch.randn(shape))
    assert not [own for own in caught if own.category is torch.jit.TracerWarning]
    x = torch.randn(*shape[:-2], 7, 6)
    torch.testing.assert_close(traced(x), model(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: tconv.conv2d(x, w, groups=4, activation="prelu", slope=w[:, 0, 0, 0]),
        lambda x, w: tconv.conv2d(x, w, groups=4, activation="prelu", slope=w[0, 0]),
    ],
)
def test_jit_trace_does_not_warn_of_a_slope(call):
    x, w = torch.randn(1, 4, 5, 5), torch.randn(4, 1, 3, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        torch.testing.assert_close(torch.jit.trace(call, (x, w))(-x, w), call(-x, w))


def test_no_pass_runs_for_the_gradient_of_the_output_itself(launched, triton_backend):
    y = CASE.run(*CASE.tensors("cpu"))
    y.sin().sum().backward(inputs=[y])
    assert launched.kinds == ["fprop"]


def test_convert_keeps_lists_and_mends_a_layer_from_an_old_pickle():
    layer = nn.Conv1d(4, 4, 3, groups=4)
    tconv.convert(layer)
    layer.padding, layer.stride = [1], (np.int32(2),)
    tconv.convert(layer)
    assert (layer.padding, type(layer.stride[0])) == ([1], int)


def test_a_function_with_numpys_int64_needs_no_graph_break():
    torch.compiler.reset()
    x, w, two = torch.randn(1, 2, 9), torch.randn(2, 1, 3), np.int64(2)
    compiled = torch.compile(
        lambda: tconv.conv1d(x, w, None, two, groups=two), backend="eager", fullgraph=True
    )
    torch.testing.assert_close(compiled(), torch.conv1d(x, w, None, 2, groups=2))


@pytest.mark.parametrize(("taps", "stride", "dilation"), [((3, 2), 2, 1), ((1, 4), (3, 1), 2)])
def test_jit_trace_fits_a_strided_same_padding_to_each_size(taps, stride, dilation):
    layer = tconv.nn.Conv2d(4, 4, taps, stride, "same", dilation, groups=4, activation="relu")
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(layer, torch.randn(1, 4, 9, 8))
    for size in range(5, 9):
        torch.testing.assert_close(traced(x := torch.randn(2, 4, size, 14 - size)), layer(x))
