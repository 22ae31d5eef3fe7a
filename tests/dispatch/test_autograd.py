"""Gradients of every order through the kernels, and what else users do around a Function."""

import dataclasses
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tconv
from tests.kernels.contract import CASES, family_named, only, pairs
from tests.oracle import Case

pytestmark = pytest.mark.kernel

SMALL = {
    "depthwise": Case((1, 2, 5, 4), (2, 1, 3, 2), stride=2, padding=[(1, 0), 1], groups=2, dtype="float64"),
    "line": Case((2, 2, 5), (2, 1, 3), padding="causal", groups=2, dtype="float64"),
    "long": Case((1, 1, 34), (1, 1, 33), dtype="float64"),
    "transposed": Case(
        (2, 4, 3), (4, 3, 2), "conv_transpose", dilation=2, output_padding=1, groups=2, dtype="float64"
    ),
}
CASE = SMALL["depthwise"]


def test_every_family_that_takes_float64_has_a_case_for_gradcheck():
    in_float64 = {name: dataclasses.replace(case, dtype="float64") for name, case in CASES.items()}
    assert {family for family, _ in pairs(SMALL)} == {family for family, _ in pairs(in_float64)}


@pytest.mark.parametrize(
    ("family", "case"),
    [
        pytest.param(
            family,
            case,
            marks=[] if case == ("transposed" if "gemm" in family else "line") else pytest.mark.slow,
        )
        for family, case in pairs(SMALL)
        if case != "long" or "loop" in family
    ],
)
def test_gradcheck_and_gradgradcheck(family, case, device, launched):
    tensors = SMALL[case].tensors(device)
    with only(family_named(family)):
        assert torch.autograd.gradcheck(SMALL[case].run, tensors, fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(SMALL[case].run, tensors, fast_mode=True)
    assert family in launched.kernels


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        *((name, None) for name in SMALL if name != "long"),
        *(("transposed", name) for name in ("elu", "silu", "gelu", "prelu")),
    ],
)
def test_third_order_gradients(name, activation, device, launched, triton_backend):
    case = dataclasses.replace(SMALL[name], activation=activation)
    tensors = case.tensors(device)

    def third_order(convolve):
        value = convolve(*tensors).sin().sum()
        for _ in range(3):
            gradients = torch.autograd.grad(value, tensors, create_graph=True)
            value = sum(gradient.sin().sum() for gradient in gradients)
        return gradients

    torch.testing.assert_close(third_order(case.run), third_order(case.reference))
    assert len(launched) > 20


@pytest.mark.parametrize(
    ("position", "kinds"), [(0, ["fprop", "dgrad"]), (1, ["fprop", "wgrad"]), (2, ["fprop"])]
)
def test_only_the_gradients_that_are_needed_run(position, kinds, device, launched, triton_backend):
    tensors = [tensor.detach() for tensor in CASE.tensors(device)]
    leaf = tensors[position].requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*tensors).sum(), leaf) for f in (CASE.run, CASE.reference))
    )
    assert launched.kinds == kinds


def test_the_output_may_be_changed_in_place(device, launched, triton_backend):
    tensors = CASE.tensors(device)
    ours, theirs = (
        torch.autograd.grad(f(*tensors).relu_().sum(), tensors) for f in (CASE.run, CASE.reference)
    )
    torch.testing.assert_close(ours, theirs)
    assert len(launched) == 3


def test_backward_follows_its_forwards_options_on_another_thread(device, launched):
    with tconv.options(backend="triton"):
        loss = CASE.run(*CASE.tensors(device)).sum()
    thread = threading.Thread(target=loss.backward)
    thread.start()
    thread.join()
    assert launched.kinds == ["fprop", "dgrad", "wgrad"]


def test_checkpointing(device, launched):
    tconv.configure(backend="triton")
    tensors = CASE.tensors(device)
    ours = torch.autograd.grad(
        checkpoint(lambda: CASE.run(*tensors).sin(), use_reentrant=False).sum(), tensors
    )
    torch.testing.assert_close(ours, torch.autograd.grad(CASE.reference(*tensors).sin().sum(), tensors))
    assert launched.kinds == ["fprop", "fprop", "dgrad", "wgrad"]


def test_inference_mode(device, launched, triton_backend):
    tensors = CASE.tensors(device)
    with torch.inference_mode():
        torch.testing.assert_close(CASE.run(tensors[0] * 1, *tensors[1:]), CASE.reference(*tensors))
    assert launched.kinds == ["fprop"]
