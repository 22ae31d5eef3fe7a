"""`install`, with real models of transformers."""

import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tconv
from tconv.causal import transformers_models
from tests.causal.support import assert_onnx_has_all_of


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

    expected = results(torch.cat([model(part).logits for part in tokens.split(lengths, 1)], 1))
    tconv.causal.install()
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    seq_idx = torch.arange(3, dtype=torch.int32).repeat_interleave(torch.tensor(lengths))[None]
    got = results(model(tokens, position_ids=positions, seq_idx=seq_idx).logits)
    assert launched.kernels == ["causal_forward", "depthwise_backward"]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def stand_ins():
    def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None, dilation=1, **others):
        return "theirs"

    def causal_conv1d_update(hidden_states, conv_state, weight, bias=None, activation=None):
        return "theirs"

    return [
        transformers_models.adapted(function.__name__, function)
        for function in (causal_conv1d_fn, causal_conv1d_update)
    ]


def test_without_kernels_a_model_keeps_its_own_function_unless_its_sequences_are_packed():
    (whole, step), x, weight = stand_ins(), torch.ones(1, 1, 3), torch.ones(1, 2)
    assert whole(x, weight) == step(x, torch.ones(1, 1, 2), weight) == "theirs"
    packings = {"seq_idx": [[0, 0, 1]], "cu_seqlens": [0, 2, 3], "cu_seq_lens_q": [0, 2, 3, 0]}
    for name, values in packings.items():
        assert whole(x, weight, **{name: torch.tensor(values)}).tolist() == [[[1, 2, 1]]]


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ([0, 1, 3, 5, 6], [[1, 1, 2], [1, 2, 1]]),
        ([0, 1, 4], [[1, 2, 2], [1, 2, 2]]),  # These count no padding, whose place is unknown.
        ([0, 2, 4], [[1, 2, 1, 2, 2, 2]]),
    ],
)
def test_bounds_run_through_all_rows_and_leave_no_token_out(bounds, expected):
    x = torch.ones(len(expected), 1, len(expected[0]))
    y = stand_ins()[0](x, torch.ones(1, 2), cu_seq_lens_q=torch.tensor(bounds))
    assert y[:, 0].tolist() == expected


@pytest.mark.cuda
@pytest.mark.parametrize(
    "mode", [torch.overrides.BaseTorchFunctionMode, lambda: FlopCounterMode(display=False)]
)
def test_a_mode_may_cover_one_run_of_a_checkpoint(mode, device, launched):
    def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None, **others):
        return F.silu(F.conv1d(hidden_states, weight[:, None], bias, padding=2, groups=4)[..., :-2])

    ours = transformers_models.adapted("causal_conv1d_fn", causal_conv1d_fn)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 4, 6), (4, 3), 4)]
    with mode():
        y = checkpoint(lambda: ours(*leaves, "silu").sin(), use_reentrant=False)
    found, expected = (
        torch.autograd.grad(output.sum(), leaves) for output in (y, causal_conv1d_fn(*leaves).sin())
    )
    torch.testing.assert_close(found, expected)
    assert "causal_forward" in launched.kernels


@pytest.mark.cuda
def test_a_tool_that_catches_the_convolution_still_gets_it(launched, device, monkeypatch):
    class Quantized(torch.Tensor):
        pass

    whole, x, weight = stand_ins()[0], torch.ones(1, 1, 3, device=device), torch.ones(1, 2, device=device)
    with device:
        assert whole(x, weight).tolist() == [[[1, 2, 2]]]
    with torch.overrides.BaseTorchFunctionMode():
        assert whole(x, weight) == "theirs"
    assert whole(x, weight.as_subclass(Quantized)) == "theirs"
    monkeypatch.setattr(torch.nn.functional, "conv1d", lambda *given, **named: torch.conv1d(*given, **named))
    assert whole(x, weight) == "theirs"
    assert launched.kernels == ["causal_forward"] * 2  # The first is the check.


def short_conv():
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2, "conv_L_cache": 4}
    config = transformers.Lfm2Config(**sizes, num_hidden_layers=1, layer_types=["conv"], conv_bias=True)
    layer = transformers.models.lfm2.modeling_lfm2.Lfm2ShortConv(config, 0)
    return layer, lambda: transformers.DynamicCache(config=config)


@pytest.mark.long
def test_decoding_keeps_its_gradients(launched, triton_backend):
    (layer, new_cache), x = short_conv(), torch.randn(2, 5, 8, requires_grad=True)

    def results():
        cache = new_cache()
        y = torch.cat([layer(part, cache) for part in x.split([3, 1, 1], 1)], 1)
        return y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    expected = results()
    tconv.causal.install()
    torch.testing.assert_close(results(), expected)
    assert launched.kernels == ["causal_forward"] * 3 + ["depthwise_backward"] * 3


@pytest.mark.long
@pytest.mark.parametrize("seen", [0, 5])
@pytest.mark.parametrize("lengths", [[1, 2], [2, 4, 1]], ids=str)
@torch.no_grad()
def test_bounds_count_from_the_first_token_after_a_cache(lengths, seen, launched, triton_backend):
    (layer, new_cache), x = short_conv(), torch.randn(1, seen + sum(lengths), 8)
    expected = torch.cat([layer(part) for part in x.split([seen + lengths[0], *lengths[1:]], 1)], 1)
    cache = new_cache()
    if seen:
        layer(x[:, :seen], cache)
    tconv.causal.install()
    y = layer(x[:, seen:], cache, cu_seq_lens_q=torch.tensor([0, *lengths]).cumsum(0))
    torch.testing.assert_close(y, expected[:, seen:])
    assert launched.kernels == ["causal_forward"]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_model_still_exports_traces_compiles_and_pickles(launched, triton_backend):
    torch.compiler.reset()
    layer, x = short_conv()[0], torch.randn(2, 5, 8)
    expected = layer(x)
    tconv.causal.install()
    for traced in (torch.export.export(layer, (x,)).module(), torch.jit.trace(layer, x, check_trace=False)):
        assert_onnx_has_all_of(traced.graph)
        assert "conv" in str(traced.graph)
        torch.testing.assert_close(traced(x), expected)
    assert not launched
    for run in (torch.compile(layer, backend="aot_eager", fullgraph=True), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(run(x), expected)
    assert launched.kernels == ["causal_forward"] * 2


LATER_IMPORT = """
import torch, tconv
from tconv.launch.plan import Plan
ran, call = [], Plan.__call__
Plan.__call__ = lambda plan, *given: ran.append(plan.candidate.family.name) or call(plan, *given)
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
    inner = (cell for cell in cells if callable(cell))
    return function is tconv.causal.causal_conv1d_fn or any(map(holds_ours, inner))
print(ran, holds_ours(file.causal_conv1d_fn))
"""


@pytest.mark.long
def test_a_model_that_is_imported_later_is_reached_and_let_go():
    done = subprocess.run([sys.executable, "-c", LATER_IMPORT], capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "['causal_forward'] False", done.stderr
