import pickle

import pytest
import torch
import torch.nn.functional as F

import tconv
from tests.models.support import PASSES, SHORT_PASSES, assert_same_step, depthwise, step
from tests.oracle import Case

pytestmark = pytest.mark.usefixtures("triton_backend")


def pair(name, *arguments, **keywords):
    torchs = getattr(torch.nn, name)(*arguments, **keywords).double()
    ours = getattr(tconv.nn, name)(*arguments, **keywords).double()
    ours.load_state_dict(torchs.state_dict())
    assert isinstance(ours, type(torchs))
    return ours, torchs


@pytest.mark.parametrize("name", tconv.nn.__all__)
def test_each_layer_takes_torchs_arguments_in_torchs_order(name, launched):
    rest = (1, 2, True, 2) if "Transpose" in name else (2, 2, True)
    ours, torchs = pair(name, 4, 2, 2, 2, 1, *rest)
    assert ours.extra_repr() == torchs.extra_repr()
    assert_same_step(ours, torchs, torch.randn(1, 4, *[3] * int(name[-2])).double())
    assert sorted(launched.kinds) == sorted(PASSES)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2), "same"])
def test_padding_modes(mode, padding, launched):
    ours, torchs = pair("Conv2d", 2, 2, (2, 3), padding=padding, groups=2, padding_mode=mode)
    assert_same_step(ours, torchs, torch.randn(2, 4, 5).double())
    assert launched.kinds == PASSES


@pytest.mark.parametrize(
    ("shape", "output_size"),
    [((1, 2, 3, 3), [5, 6]), ((1, 2, 3, 3), torch.Size([9, 9, 6, 5])), ((2, 3, 3), (7, 5, 5))],
)
def test_output_size_overrides_output_padding_and_only_its_spatial_part_is_read(shape, output_size, launched):
    ours, torchs = pair("ConvTranspose2d", 2, 2, 3, stride=2, padding=1, output_padding=1)
    assert_same_step(ours, torchs, torch.randn(shape).double(), output_size=output_size)
    assert len(launched) == 3


@pytest.mark.parametrize("output_size", [[7, 5], [5], [2, 5, 5, 5, 5]])
def test_an_impossible_output_size_is_refused(output_size):
    with pytest.raises(ValueError, match="output_size"):
        tconv.nn.ConvTranspose2d(2, 2, 3, 2, 1)(torch.randn(1, 2, 3, 3), output_size)


@pytest.mark.parametrize("name", ["Conv1d", "ConvTranspose1d"])
@pytest.mark.parametrize(
    ("extras", "after"),
    [
        ({"activation": "silu"}, torch.nn.SiLU()),
        ({"activation": "leaky_relu", "slope": 0.2}, torch.nn.LeakyReLU(0.2)),
    ],
)
def test_an_activation_is_fused_and_survives_pickling(name, extras, after, launched):
    ours, torchs = depthwise(getattr(tconv.nn, name), **extras), depthwise(getattr(torch.nn, name))
    torchs.load_state_dict(ours.state_dict())
    assert_same_step(
        pickle.loads(pickle.dumps(ours)), torch.nn.Sequential(torchs, after), torch.randn(2, 4, 6)
    )
    assert launched[0].problem.activation.name == extras["activation"]
    assert repr(ours).startswith(f"tconv.{name}(4, 4")
    assert f"activation={extras['activation']}" in repr(ours)


@pytest.mark.parametrize(
    ("extras", "cause"),
    [
        ({"activation": "prelu"}, "torch.nn.PReLU"),
        ({"activation": "mish"}, "choose from"),
        ({"activation": torch.nn.ReLU()}, "choose from"),
        ({"activation": "relu", "slope": 0.1}, "slope is only for"),
        ({"activation": "leaky_relu", "slope": torch.ones(1)}, "must be a number"),
    ],
)
def test_a_bad_activation_is_refused_by_the_constructor(extras, cause):
    with pytest.raises(ValueError, match=cause):
        depthwise(tconv.nn.Conv1d, **extras)


def test_a_subclass_may_keep_an_activation_of_its_own(launched):
    class Block(tconv.nn.Conv1d):
        def forward(self, x):
            return self.activation(super().forward(x))

    block, x = depthwise(Block), torch.randn(1, 4, 5)
    block.activation = torch.nn.Tanh()
    expected = F.conv1d(x, block.weight, block.bias, padding=1, groups=4).tanh()
    torch.testing.assert_close(step(block, x)[0], expected)
    assert launched.kinds == SHORT_PASSES
    assert repr(block).startswith("Block(")


def test_device_and_dtype_reach_the_parameters():
    layer = torch.nn.utils.skip_init(tconv.nn.ConvTranspose2d, 2, 2, 3, dtype=torch.float16)
    assert (type(layer), layer.weight.dtype) == (tconv.nn.ConvTranspose2d, torch.float16)
    assert depthwise(tconv.nn.Conv3d, device="meta").weight.is_meta


def test_per_sample_gradients():
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    layers, x = [kind(2, 2, 3, groups=2) for kind in (torch.nn.Conv1d, tconv.nn.Conv1d)], torch.randn(3, 2, 5)
    for layer in layers:
        call_for_per_sample_grads(layer)(x).sum().backward()
    torch.testing.assert_close(*(layer.weight.grad_sample for layer in layers))


@pytest.mark.parametrize("padding", ["same", "causal", "valid", [(2, 0), (0, 1)], [(1, 2)]])
@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_a_layer_takes_every_padding_of_the_functions(name, padding, launched):
    layer = pickle.loads(pickle.dumps(getattr(tconv.nn, name)(2, 2, 4, 2, padding, groups=2)))
    op = "conv" if name == "Conv2d" else "conv_transpose"
    pairs = padding * 2 if len(padding) == 1 else padding
    case, x = (
        Case((1, 2, 7, 6), (2, 1, 4, 4), op=op, stride=2, padding=pairs, groups=2),
        torch.randn(1, 2, 7, 6),
    )
    for run in (layer, torch.fx.symbolic_trace(torch.nn.Sequential(layer))):
        torch.testing.assert_close(run(x), case.reference(x, layer.weight, layer.bias))
    assert len(launched) == 2
    assert (tconv.revert(layer).rows[0].outcome == "reverted") == (name == "Conv2d" and padding == "valid")


@pytest.mark.parametrize(("padding", "pads"), [("causal", (3, 0)), ("same", (1, 2)), ([(0, 2)], (0, 2))])
def test_those_paddings_take_every_mode(padding, pads):
    layer, x = tconv.nn.Conv1d(2, 2, 4, 2, padding, groups=2, padding_mode="reflect"), torch.randn(1, 2, 7)
    torch.testing.assert_close(
        layer(x), F.conv1d(F.pad(x, pads, "reflect"), layer.weight, layer.bias, 2, groups=2)
    )


def test_a_causal_transposed_layer_crops_the_end_and_so_never_looks_ahead():
    layer, x = (
        tconv.nn.ConvTranspose1d(2, 2, 4, 2, "causal", groups=2, activation="swish"),
        torch.randn(1, 2, 6),
    )
    whole = F.silu(F.conv_transpose1d(x, layer.weight, layer.bias, 2, groups=2))
    torch.testing.assert_close(layer(x), whole[..., :12])
    torch.testing.assert_close(layer(x[..., :4]), whole[..., :8])


@pytest.mark.parametrize("kind", [tconv.nn.Conv1d, tconv.nn.ConvTranspose1d])
def test_keep_layout_returns_the_inputs(kind):
    layer = depthwise(kind, keep_layout=True)
    assert layer(torch.randn(2, 5, 4).mT).mT.is_contiguous()
    assert "keep_layout=True" in repr(layer) and "keep_layout=True" in str(tconv.revert(layer))
    with pytest.raises(ValueError, match="'full' is not"):
        kind(2, 2, 3, padding="full")
