"""The package that `install` offers."""

import importlib
import importlib.metadata
import sys
import types

import pytest
import torch

import tconv
from tconv.causal import functions
from tests.causal.support import assert_right, doubled, draw, exact


def test_the_package_is_there_only_while_installed():
    finders = list(sys.meta_path)
    tconv.causal.install()
    tconv.causal.install()
    from causal_conv1d import causal_conv1d_fn
    from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states

    assert causal_conv1d_fn is tconv.causal.causal_conv1d_fn
    assert causal_conv1d_varlen_states is tconv.causal.causal_conv1d_varlen_states
    assert importlib.util.find_spec("causal_conv1d")
    assert importlib.metadata.version("causal-conv1d") == sys.modules["causal_conv1d"].__version__ == "1.7.0"
    assert "causal_conv1d" not in {own.name for own in importlib.metadata.distributions()}
    tconv.causal.uninstall()
    assert sys.meta_path == finders
    with pytest.raises(ImportError):
        importlib.import_module("causal_conv1d.cpp_functions")


def test_a_real_package_and_its_importers_get_their_own_back(monkeypatch):
    real, user = types.ModuleType("causal_conv1d"), types.ModuleType("mamba_ssm.ops")
    user.causal_conv1d_fwd_function, user.causal_conv1d_update = None, print
    user.causal_conv1d_update_cuda = None
    monkeypatch.setitem(sys.modules, real.__name__, real)
    monkeypatch.setitem(sys.modules, user.__name__, user)
    tconv.causal.install()
    assert user.causal_conv1d_fwd_function is functions.causal_conv1d_fwd_function
    assert user.causal_conv1d_update_cuda is functions.causal_conv1d_update
    assert user.causal_conv1d_update is print and sys.modules["causal_conv1d"] is not real
    tconv.causal.uninstall()
    assert user.causal_conv1d_fwd_function is None and sys.modules["causal_conv1d"] is real


@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_the_low_level_functions_write_into_slices(backend, launched):
    tconv.causal.install()
    from causal_conv1d import cpp_functions as low

    x, dy = (draw((2, 8, 10), torch.float32, "cpu", "slice") for _ in range(2))
    weight, bias, initial, dfinal = (torch.randn(own) for own in ((8, 4), (8,), (2, 8, 3), (2, 8, 3)))
    final, whole, state = torch.empty(2, 8, 3), torch.zeros(2, 10, 20), initial.clone()
    dx = whole[..., 4:12].mT
    with tconv.options(backend=backend):
        y = low.causal_conv1d_fwd_function(x, weight, bias, None, initial, final, True)
        gradients = low.causal_conv1d_bwd_function(x, weight, bias, dy, None, initial, dfinal, dx, True, True)
        step = low.causal_conv1d_update_function(x, state, weight, bias, True, None, None)
    wide = [doubled(own) for own in (x, weight, bias, initial)]
    expected = exact(*wide[:3], initial=wide[3], activation="silu")
    right = (*expected, *expected, *torch.autograd.grad(expected, wide, (dy.double(), dfinal.double())))
    for pair in zip((y, final, step, state, *gradients), right, strict=True):
        assert_right(*pair)
    assert gradients[0] is dx and not whole[..., :4].any() and not whole[..., 12:].any()
    assert launched.kernels == ["causal_forward", "depthwise_backward", "causal_update"] * (
        backend == "triton"
    )


def test_every_public_name_of_the_real_package_is_there():
    usual = {"causal_conv1d_fn", "causal_conv1d_update"}
    low = {f"causal_conv1d_{own}_function" for own in ("fwd", "bwd", "update")}
    public = {
        "": usual | {"causal_conv1d_interface", "cpp_functions"},
        ".causal_conv1d_interface": usual
        | low
        | {"CausalConv1dFn", "causal_conv1d_ref", "causal_conv1d_update_ref"},
        ".causal_conv1d_varlen": {"causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"},
        ".cpp_functions": low | {"LIBRARY_NAME"},
        "_cuda": {"causal_conv1d_fwd", "causal_conv1d_bwd", "causal_conv1d_update"},
    }
    tconv.causal.install()
    for end, names in public.items():
        assert names <= vars(importlib.import_module(f"causal_conv1d{end}")).keys()


def test_the_references_take_the_real_ones_arguments_and_run_no_kernel(launched, triton_backend):
    tconv.causal.install()
    from causal_conv1d.causal_conv1d_interface import causal_conv1d_ref, causal_conv1d_update_ref
    from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states_ref

    leaves = [torch.randn(shape, requires_grad=True) for shape in ((1, 4, 5), (4, 3), (4,), (1, 4, 2))]
    x, weight, bias, initial = leaves
    wide, ids = [doubled(own) for own in leaves], torch.tensor([[3, 4, 4, -1, 5]])
    whole, final = exact(*wide[:3], initial=wide[3], activation="silu")
    packed = exact(*wide[:3], ids, initial=wide[3])[0]
    out, ring = torch.empty(1, 4, 2), initial.detach().flip(2)
    pairs = [
        (causal_conv1d_ref(*leaves, True, out, "swish")[0], whole),
        (out, final),
        (causal_conv1d_update_ref(x, ring, weight, bias, "silu", torch.tensor([7])), whole),
        (ring, final),
        (causal_conv1d_update_ref(x[..., 0], initial.clone(), weight, bias, "silu"), whole[..., 0]),
        (causal_conv1d_varlen_states_ref(x[0].mT, torch.tensor([0, 5]), 2), final),
        (y := causal_conv1d_ref(*leaves, False, None, None, ids), packed),
        *zip(torch.autograd.grad(y.sum(), leaves), torch.autograd.grad(packed.sum(), wide), strict=True),
    ]
    for pair in pairs:
        assert_right(*pair)
    assert not launched
