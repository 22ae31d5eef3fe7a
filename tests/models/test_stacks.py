"""A converted model among the rest of PyTorch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tconv
from tests.models.support import SHORT_PASSES, assert_same_step, depthwise, network, step


@pytest.fixture
def models():
    """Converted, and as it was."""
    original = network().double()
    tconv.convert(model := copy.deepcopy(original))
    return model, original


@pytest.fixture
def x():
    return torch.randn(2, 3, 4, 4).double()


def test_a_gradient_penalty_trains_every_weight(models, x, triton_backend, launched):
    def gradients(model):
        point = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(point).tanh().sum(), point, create_graph=True)
        return torch.autograd.grad((slope.flatten(1).norm(dim=1) - 1).square().mean(), model.parameters())

    ours, torchs = map(gradients, models)
    torch.testing.assert_close(ours, torchs)
    assert all(gradient.abs().sum() > 0 for gradient in ours)
    assert len(launched) > 15


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize("shape", [(2, 4, 5), (4, 5)])
def test_an_in_place_activation_may_follow(kind, shape, triton_backend, launched):
    original = nn.Sequential(depthwise(kind), nn.ReLU(inplace=True))
    tconv.convert(model := copy.deepcopy(original))
    assert_same_step(model, original, torch.randn(shape))
    assert len(launched) == (2 if kind is nn.Conv1d else 3)


def test_autocast_with_a_scaler_skips_an_overflow_and_then_trains(triton_backend, launched):
    def trained(convert):
        torch.manual_seed(0)
        convert(layer := depthwise())
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=2.0**-12)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = layer(torch.randn(2, 4, 6)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**8
        return layer.state_dict()

    torch.testing.assert_close(trained(tconv.convert), trained(id), rtol=0, atol=2**-11)
    assert [plan.problem.dtype for plan in launched] == 6 * [torch.float16]


def test_inference_mode_does_not_spoil_later_training(models, x, triton_backend, launched):
    model, original = models
    with torch.inference_mode():
        torch.testing.assert_close(model(x), original(x))
    assert_same_step(model, original, x)
    assert len(launched) == 3 + 9


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_kernels(reentrant, launched):
    tconv.configure(backend="triton")
    original, x = nn.Sequential(depthwise(), nn.Tanh()), torch.randn(1, 4, 5, requires_grad=True)
    tconv.convert(model := copy.deepcopy(original))
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(original(x).sum(), [x, original[0].weight])
    torch.testing.assert_close((x.grad, model[0].weight.grad), expected)
    assert launched.kinds == ["fprop", *SHORT_PASSES]


def test_a_model_converted_on_the_meta_device_runs_there_and_once_it_is_loaded(models, x, launched):
    with torch.device("meta"):
        tconv.convert(model := network().double())
    expected = step(models[1], x)
    assert [tensor.shape for tensor in step(model, x.to("meta"))] == [tensor.shape for tensor in expected]
    model.load_state_dict(models[1].state_dict(), assign=True)
    with tconv.options(backend="triton"):
        torch.testing.assert_close(step(model, x), expected)
    assert len(launched) == 9


@pytest.mark.cuda
def test_per_sample_gradients_and_ensembles_go_through_torch(models, x, device, launched):
    models, x = [model.to(device) for model in models], x.to(device)

    def results(model):
        def loss(parameters, sample):
            return torch.func.functional_call(model, parameters, (sample,)).square().sum()

        parameters = dict(model.named_parameters())
        stacked = {name: torch.stack([tensor, 2 * tensor]) for name, tensor in parameters.items()}
        per_sample = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, x)
        return per_sample, torch.vmap(loss, in_dims=(0, None))(stacked, x)

    torch.testing.assert_close(*map(results, models))
    assert not launched


@pytest.mark.oldest
def test_torch_compile_takes_the_whole_graph_and_keeps_the_kernels(models, x, triton_backend, launched):
    model, original = models
    torch.compiler.reset()
    assert_same_step(torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True), original, x)
    assert len(launched) == 9


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_an_exported_model_holds_only_torchs_operators(models, x, triton_backend):
    model, original = models
    program = torch.export.export(model, (x,))
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {call.namespace for call in calls} == {"aten"}
    torch.testing.assert_close(program.module()(x), original(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv1d(4, 4, 3, stride=2, padding=1, groups=4, padding_mode="reflect")
        self.up = nn.ConvTranspose1d(4, 2, 3, stride=2, padding=1)

    def forward(self, x):
        return self.up(self.down(x), output_size=x.size())


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.oldest
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_gets_torchs_operators(how, tmp_path):
    original, x = Decoder(), torch.randn(1, 4, 6)
    tconv.convert(model := copy.deepcopy(original))
    (torch.jit.script(model) if how == "script" else torch.jit.trace(model, x)).save(tmp_path / "model.pt")
    assert_same_step(torch.jit.load(tmp_path / "model.pt"), original, x)
    assert type(model.up) is tconv.nn.ConvTranspose1d


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_a_fused_activation_fails_with_the_remedy():
    with pytest.raises(RuntimeError, match=r"activation='relu'; use torch.export"):
        torch.jit.script(nn.Sequential(depthwise(tconv.nn.Conv1d, activation="relu")))


@pytest.mark.parametrize("first", ["convert", "trace"])
def test_an_fx_graph_keeps_the_kernels(first, triton_backend, launched):
    original, x = Decoder(), torch.randn(1, 4, 6)
    model = copy.deepcopy(original)
    if first == "convert":
        tconv.convert(model)
    model = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    tconv.convert(model)
    assert_same_step(model, original, x)
    assert len(launched) == 6
