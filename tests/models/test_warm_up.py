import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tconv
from tconv.launch import triton_api
from tconv.tuning.race import Race
from tests.dispatch.support import plant_times
from tests.models.support import depthwise, network


@pytest.fixture
def compiled(simulator, monkeypatch):
    """The binaries that were compiled ahead. None may be compiled once a race has begun."""
    binaries, timed, precompile = set(), plant_times(monkeypatch), triton_api.precompile

    def noted(launches, device):
        assert not timed
        binaries.update(triton_api.binaries(launches))
        return precompile(launches, device)

    monkeypatch.setattr(triton_api, "precompile", noted)
    return binaries


@pytest.mark.cuda
@pytest.mark.parametrize(
    "loss",
    [
        torch.sum,
        *(pytest.param(loss, marks=pytest.mark.slow) for loss in (torch.mean, lambda y: y.square().sum())),
    ],
)
def test_after_it_a_step_compiles_checks_and_races_nothing(loss, compiled, launched, monkeypatch, capsys):
    model = nn.Sequential(
        *network(),
        nn.BatchNorm2d(2),
        tconv.nn.Conv2d(2, 2, 3, groups=2, activation="silu"),
        nn.Conv2d(2, 2, 2, groups=2),
    ).cuda()
    x = torch.randn(1, 3, 6, 6).cuda().contiguous(memory_format=torch.channels_last)
    tconv.convert(model)
    state, seed = copy.deepcopy(model.state_dict()), torch.cuda.get_rng_state()
    report = tconv.warm_up(model, x)
    assert "\ntconv saves" in str(report) and "passes that are ready" in capsys.readouterr().err
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), seed) and all(
        parameter.grad is None for parameter in model.parameters()
    )

    monkeypatch.setattr(Race, "__init__", lambda *_: pytest.fail("a race or a check"))
    launched.clear()
    loss(model(x)).backward()
    assert len(launched) == 15
    assert compiled >= {binary for plan in launched for binary in triton_api.binaries(plan.launches)}


@pytest.mark.cuda
def test_without_gradients_it_warms_only_forward_passes_and_only_of_converted_layers(compiled, cache):
    model = nn.Sequential(depthwise(tconv.nn.Conv1d), nn.Conv1d(4, 4, 2, groups=2)).cuda()
    with torch.no_grad():
        tconv.warm_up(model, torch.randn(1, 4, 5).cuda())
    assert len(list(cache.rglob("*.json"))) == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda y: {"y": y, "bins": y // 0.5}, lambda found: found["y"]),
        (lambda y: torch.distributions.Normal(y, 1.0), lambda found: found.mean),
    ],
)
def test_it_finds_the_outputs_that_have_derivatives(wrap, unwrap, compiled, launched, monkeypatch):
    class Model(nn.Sequential):
        def forward(self, x):
            return wrap(self[0](x))

    tconv.warm_up(model := Model(depthwise(tconv.nn.Conv1d)).cuda(), x := torch.randn(1, 4, 5).cuda())
    monkeypatch.setattr(Race, "__init__", lambda *_: pytest.fail("a race or a check"))
    launched.clear()
    unwrap(model(x)).sum().backward()
    assert launched.kinds == ["fprop", "wgrad"]


def test_on_a_cpu_it_only_explains():
    assert "not a GPU" in str(tconv.warm_up(depthwise(tconv.nn.Conv1d), torch.randn(1, 4, 5)))


@pytest.mark.cuda
def test_a_reentrant_checkpoint_gets_a_warning(compiled):
    class Model(nn.Sequential):
        def forward(self, x):
            return {"y": checkpoint(self[0], x, use_reentrant=True)}

    with pytest.warns(UserWarning, match="cannot run the gradients .* around your own step"):
        tconv.warm_up(
            Model(depthwise(tconv.nn.Conv1d)).cuda(), torch.randn(1, 4, 5, device="cuda", requires_grad=True)
        )
