"""`install`, with real models of transformers."""

import importlib
import subprocess
import sys
import types

import pytest
import torch

import tconv
from tconv.causal import functions, transformers_models
from tests.causal.support import assert_right, doubled, draw, exact


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    tconv.causal.uninstall()


def test_the_package_is_there_only_while_installed():
    finders = list(sys.meta_path)
    tconv.causal.install()
    tconv.causal.install()
    from causal_conv1d import causal_conv1d_fn
    from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states

    assert causal_conv1d_fn is tconv.causal.causal_conv1d_fn
    assert causal_conv1d_varlen_states is tconv.causal.causal_conv1d_varlen_states
    assert importlib.util.find_spec("causal_conv1d")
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


@pytest.mark.long
def test_mamba_generates_the_same_tokens(launched, triton_backend):
    import transformers

    config = transformers.MambaConfig(
        vocab_size=50, hidden_size=8, num_hidden_layers=2, initializer_range=1.0
    )
    model, prompt = transformers.MambaForCausalLM(config).eval(), torch.randint(3, 50, (2, 6))
    how = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **how)
    tconv.causal.install()
    got = model.generate(prompt, **how)
    assert launched.kernels == ["causal_forward"] * 2 + ["causal_update"] * 6
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-4)
    tconv.causal.uninstall()
    model.generate(prompt, **how)
    assert len(launched) == 8


@pytest.mark.long
def test_packed_lfm2_trains_as_its_sequences_do_apart(launched, triton_backend):
    import transformers

    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "initializer_range": 0.5}
    model = transformers.Lfm2ForCausalLM(transformers.Lfm2Config(**sizes, **layers, use_cache=False))
    tokens, lengths = torch.randint(50, (1, 12)), [5, 1, 6]

    def results(logits):
        return logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    expected = results(torch.cat([model(own).logits for own in tokens.split(lengths, 1)], 1))
    tconv.causal.install()
    positions = torch.cat([torch.arange(own) for own in lengths])[None]
    seq_idx = torch.arange(3, dtype=torch.int32).repeat_interleave(torch.tensor(lengths))[None]
    got = results(model(tokens, position_ids=positions, seq_idx=seq_idx).logits)
    assert launched.kernels == ["causal_forward", "depthwise_backward"]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_without_kernels_a_model_keeps_its_own_function_unless_its_sequences_are_packed():
    whole, step = (adapt(lambda *_, **__: "theirs") for adapt in transformers_models.ADAPTERS.values())
    x, weight, seq_idx = torch.ones(1, 1, 3), torch.ones(1, 2), torch.tensor([[0, 0, 1]])
    assert whole(x, weight) == step(x, torch.ones(1, 1, 2), weight) == "theirs"
    assert whole(x, weight, seq_idx=seq_idx).tolist() == [[[1, 2, 1]]]


LATER_IMPORT = """
import torch, tconv
from tconv.launch.plan import Plan
ran, call = [], Plan.__call__
Plan.__call__ = lambda plan, *given: ran.append(plan.choice.family.name) or call(plan, *given)
tconv.configure(backend="triton")
tconv.causal.install()
from transformers.models.mamba import modeling_mamba as file
import causal_conv1d
x, weight = torch.randn(1, 4, 6), torch.randn(4, 3)
ours = file.causal_conv1d_fn(x, weight, activation="silu", use_cache=True)
file.causal_conv1d_fn(x, weight, activation="gelu"), file.causal_conv1d_fn(x, weight, dilation=2)
tconv.causal.uninstall()
torch.testing.assert_close(ours, file.causal_conv1d_fn(x, weight, activation="silu"))
def holds_ours(function):
    function = type(function).forward if isinstance(function, torch.nn.Module) else function
    cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    return function is tconv.causal.causal_conv1d_fn or any(holds_ours(own) for own in cells if callable(own))
print(ran, holds_ours(file.causal_conv1d_fn))
"""


@pytest.mark.long
def test_a_model_that_is_imported_later_is_reached_and_let_go():
    done = subprocess.run([sys.executable, "-c", LATER_IMPORT], capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "['causal_forward'] False", done.stderr
