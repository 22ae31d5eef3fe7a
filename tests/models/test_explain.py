import copy
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tconv
from tests.dispatch.support import plant_times
from tests.models.support import depthwise, network, step


class Mixer(nn.Module):
    """Owns a layer but passes its weight to the function, as Mamba does."""

    def __init__(self):
        super().__init__()
        self.conv, self.spare = depthwise(), depthwise()

    def forward(self, x):
        return F.conv1d(x, self.conv.weight.squeeze(1).unsqueeze(1), groups=4)


def converted(model):
    tconv.convert(model)
    return model


def test_the_kernels_and_configs_are_those_that_a_step_runs(triton_backend, launched):
    model, x = converted(network()), torch.randn(1, 3, 8, 8)
    report = tconv.explain(model, x)
    seen = [plan.candidate for plan in launched]
    launched.clear()
    step(model, x)
    assert seen == [plan.candidate for plan in launched]
    assert [(row.layer, row.pass_) for row in report.rows] == [
        (name, pass_name) for name in "134" for pass_name in ("forward", "input_grad", "weight_grad")
    ]
    ran = [launched[position].candidate for position in (0, 7, 8, 1, 5, 6, 2, 3, 4)]
    assert [(row.kernel, row.config) for row in report.rows] == [
        (candidate.family.name, candidate.config) for candidate in ran
    ]
    lines = str(report).splitlines()
    assert lines[0].startswith("The time saved in a step is unknown")
    assert lines[1].split() == ["layer", "calls", "pass", "kernel", "config"]
    assert lines[2].split() == ["1", "1", "forward", *str(ran[0]).split()]
    assert lines[-2] == "Why: default config"
    assert lines[-1] == "tconv's kernels serve 9 of 9 passes."


@pytest.mark.cuda
def test_a_race_is_shown_with_its_winner_and_both_times(device, monkeypatch):
    plant_times(monkeypatch, lambda problem: 100 if problem.kind == "fprop" else 2000)
    report = tconv.explain(converted(depthwise(device=device)), torch.randn(1, 4, 5, device=device))
    forward, weight_grad = report.rows
    assert forward.kernel.startswith("depthwise")
    assert forward[4:] == (100.0, 1000.0, None, "just measured")
    assert weight_grad[1:] == ("weight_grad", "torch", None, 2000.0, 1000.0, None, "just measured: torch won")
    assert "100.0    1000.0  10.00x" in str(report)


@pytest.mark.parametrize(
    ("options", "dtype", "kernel", "reason"),
    [
        ({}, torch.float32, "torch", "the tensors are on cpu, not a GPU"),
        ({"backend": "torch"}, torch.float32, "torch", 'backend="torch"'),
        ({}, torch.complex64, "torch", "no kernel takes this complex64 [1, 4, 5]"),
        (
            {"backend": "triton", "on_miss": "error"},
            torch.float32,
            "error",
            "has no entry for depthwise_c4_k3_s1_i5 forward",
        ),
    ],
)
def test_a_pass_without_a_kernel_says_why(options, dtype, kernel, reason):
    with tconv.options(**options), torch.no_grad():
        (row,) = tconv.explain(converted(depthwise(dtype=dtype)), torch.randn(1, 4, 5, dtype=dtype)).rows
    assert row[:3] == ("(model)", "forward", kernel)
    assert reason in row.reason


@torch.no_grad()
def test_layers_that_tconv_does_not_reach_come_with_the_remedy(triton_backend):
    model, x = nn.Sequential(depthwise(), converted(Mixer())), torch.randn(1, 4, 5)

    def rows():
        return [(row.layer, row.kernel, row.reason.split(":")[0]) for row in tconv.explain(model, x).rows]

    assert rows() == [
        ("0", "torch", "not converted; tconv.convert takes it"),
        ("1.conv", "torch", "a call of torch's function; tconv.enable() reaches it"),
        ("1.spare", None, "converted, but never ran"),
    ]
    tconv.enable()
    assert [(name, reason) for name, _, reason in rows()] == [
        ("0", "default config"),
        ("1.conv", "default config"),
        ("1.spare", "converted, but never ran"),
    ]


def test_a_dense_model_says_that_there_is_nothing_to_show():
    assert str(tconv.explain(nn.Conv1d(4, 4, 1), torch.randn(4, 5))).startswith("No depthwise")


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(depthwise(), nn.BatchNorm1d(4), nn.Dropout())
        self.calls = 0

    def forward(self, x, fail=False):
        self.calls += 1
        self.register_buffer(f"seen{self.calls}", x.detach())
        y = self.layers(x) * random.random() * numpy.random.rand()
        if fail:
            raise KeyError("from the model")
        return y


@pytest.mark.parametrize("fail", [False, True])
def test_the_model_its_gradients_and_the_generators_are_left_as_they_were(fail):
    model, x = converted(Restless()), torch.randn(2, 4, 5)
    model(x).sum().backward()
    pending = model(x).sum()

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        generators = (torch.get_rng_state(), random.getstate()[1], numpy.random.get_state()[1:3])
        return copy.deepcopy((model.state_dict(), model.calls, model.training, gradients, generators))

    before, buffers = state(), list(model.buffers())
    if fail:
        with pytest.raises(KeyError, match="from the model"):
            tconv.explain(model, (x, True))
    else:
        assert len(tconv.explain(model, x).rows) == 2
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(now is then for now, then in zip(model.buffers(), buffers, strict=True))
    assert not tconv.runtime.observers.observers
    pending.backward()


class TakesTwo(nn.Sequential):
    def forward(self, x, scale):
        return self[0](x) * scale


class TakesOne(nn.Sequential):
    def forward(self, batch):
        return self[0](batch["x"] if isinstance(batch, dict) else batch[0])


@pytest.mark.parametrize(
    ("kind", "pack"),
    [
        (TakesTwo, lambda x: (x, 2)),
        (TakesTwo, lambda x: {"scale": 2, "x": x}),
        (TakesOne, lambda x: (x, 2)),
        (TakesOne, lambda x: {"x": x}),
        (TakesOne, lambda x: [x]),
        (TakesOne, lambda x: ((x,),)),
    ],
)
def test_a_batch_is_spread_over_the_arguments_if_it_fits_them(kind, pack):
    report = tconv.explain(kind(depthwise()), pack(torch.randn(1, 4, 5)))
    assert [row[:2] for row in report.rows] == [("0", "forward"), ("0", "weight_grad")]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda layer: torch.compile(nn.Sequential(layer), backend="eager"), "0"),
        (lambda layer: torch.jit.script(nn.Sequential(layer, nn.BatchNorm1d(4))), "(model)"),
        (lambda layer: nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyConv1d(4, 1), layer), "2"),
    ],
)
def test_compiled_scripted_and_lazy_models_are_explained(wrap, name):
    model, x = wrap(converted(depthwise())), torch.randn(2, 4, 5)
    assert tconv.explain(model, x).rows[0][:2] == (name, "forward")
    assert model(x).shape == x.shape


@pytest.mark.cuda
def test_it_opens_with_the_saving_and_folds_like_layers_largest_first(simulator, monkeypatch):
    plant_times(monkeypatch, lambda problem: 100 if problem.geometry.taps == 3 else 2000)
    twice = depthwise()
    model = converted(
        nn.Sequential(nn.Conv1d(4, 4, 5, padding=2, groups=4), twice, twice, depthwise())
    ).cuda()
    with torch.no_grad():
        caveat, answer, _, first, second, *_ = str(
            tconv.explain(model, torch.randn(1, 4, 6).cuda())
        ).splitlines()
        assert "is unknown" in str(tconv.explain(model, torch.randn(1, 4, 7).cuda()))
    assert "not timings" in caveat
    assert answer == (
        "tconv saves 2,700 us of GPU time in a step: these layers take 1,300 us, against 4,000 us in torch "
        "(3.08x), as modelled one by one on Simulated H100."
    )
    assert first.split()[:4] + first.split()[5:8] == ["1", "+1", "3", "forward", "100.0", "1000.0", "10.00x"]
    assert second.split()[:4] == ["0", "1", "forward", "torch"]


def test_without_a_gpu_it_says_once_why_and_can_plan_for_a_target(launched):
    model, x = converted(network()), torch.randn(1, 3, 8, 8)
    assert str(tconv.explain(model, x)).count("not a GPU") == 1
    planned = tconv.explain(model, x, target="sm_80")
    assert all(row.is_ours and row.reason == "default config" for row in planned.rows)
    assert "saves" not in str(planned) and "On sm_80, 9 of 9 passes have a kernel" in str(planned)
    assert not launched
    with pytest.raises(ValueError, match="'sm_1' is not one of"):
        tconv.explain(model, x, target="sm_1")


def test_a_layer_that_appears_after_convert_is_flagged():
    model = converted(nn.Sequential(depthwise(), depthwise()))
    model[1] = depthwise()
    assert "Not converted: 1. If they appeared after tconv.convert" in str(
        tconv.explain(model, torch.ones(4, 5))
    )


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = depthwise(), nn.ConvTranspose1d(4, 1, 4, stride=2)

    def decode(self, codes, gain):
        return self.up(codes) * gain


@torch.no_grad()
def test_a_bound_method_is_explained():
    report = tconv.explain(converted(Codec()).decode, {"codes": torch.ones(1, 4, 5), "gain": 2})
    assert [row[:2] for row in report.rows] == [("up", "forward")]
    with pytest.raises(TypeError, match="not function; a bound method of one serves too"):
        tconv.explain(lambda x: x, torch.ones(1))
