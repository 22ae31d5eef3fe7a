"""`with tconv.explain()` and `with tconv.warm_up()`, around a step of the user's own."""

import copy
import io
import json
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tconv
from tconv.cache.store import Store
from tconv.tuning.race import Race
from tests.dispatch.support import plant_times
from tests.fused.support import without_inductor
from tests.models.support import depthwise

pytestmark = pytest.mark.cuda

ALL = ["forward", "input_grad", "weight_grad"]


@pytest.fixture(autouse=True)
def timed(simulator, monkeypatch):
    """Every kernel wins."""
    torch.compiler.reset()
    return plant_times(monkeypatch, lambda problem: 100)


@pytest.fixture
def no_more_races(monkeypatch):
    return lambda: monkeypatch.setattr(Race, "__init__", lambda *_: pytest.fail("a race or a check"))


def layer(**extras):
    return nn.Conv2d(4, 4, 3, padding=1, groups=4, **extras)


def converted(*layers):
    tconv.convert(model := nn.Sequential(*layers).cuda())
    return model


def images():
    return torch.randn(2, 4, 6, 6, device="cuda", requires_grad=True)


def tokens():
    return torch.randn(2, 4, 16, device="cuda", requires_grad=True)


def train(model, x):
    model(x).square().sum().backward()


class Checkpointed(nn.Sequential):
    keywords = {"use_reentrant": False}  # noqa: RUF012

    def forward(self, x):
        return checkpoint(super().forward, x, **self.keywords)


class Reentrant(Checkpointed):
    keywords = {"use_reentrant": True}  # noqa: RUF012


class Selective(Checkpointed):
    keywords = {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts([])}  # noqa: RUF012


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = depthwise()

    def forward(self, x):
        return tconv.causal.causal_conv1d_fn(x, self.conv.weight.squeeze(1), activation="silu")


class TokenMajor(nn.Module):
    def forward(self, x):
        return x.mT.contiguous()


STEPS = {
    "eager": lambda: (converted(layer(), nn.Tanh(), layer()), images()),
    "checkpointed": lambda: (converted(Checkpointed(layer(), nn.Tanh())), images()),
    "reentrant": lambda: (converted(Reentrant(layer(), nn.Tanh())), images()),
    "compiled": lambda: (
        torch.compile(converted(layer(), nn.Tanh(), layer()), backend="aot_eager"),
        images(),
    ),
    "backend": lambda: (torch.compile(nn.Sequential(layer(), nn.Tanh()).cuda(), backend="tconv"), images()),
    "causal": lambda: (nn.Sequential(Causal()).cuda(), tokens()),
    "compiled causal": lambda: (torch.compile(nn.Sequential(Causal()).cuda(), backend="aot_eager"), tokens()),
    "one-pass backward": lambda: (converted(depthwise()), tokens()),
    "recomputed": lambda: (converted(depthwise(tconv.nn.Conv1d, activation="silu"), TokenMajor()), tokens()),
}


@pytest.fixture(params=STEPS)
def case(request):
    with without_inductor():
        yield STEPS[request.param]()


def kernels_of(report):
    return sorted(
        finding.row.kernel
        for finding in report._findings
        for _ in range(finding.calls)
        if finding.row.is_ours
    )


def test_the_report_has_each_launch_of_a_step_that_was_compiled_before(case, launched):
    train(*case)
    launched.clear()
    with tconv.explain() as report, torch.compiler.set_stance("fail_on_recompile"):
        train(*case)
    assert kernels_of(report) == sorted(launched.kernels) != []
    assert all(row.is_ours and row.layer[0].isdigit() for row in report.rows)


def test_torch_serves_the_warming_step_and_the_next_waits_for_nothing(case, launched, timed, no_more_races):
    model, x = case
    with tconv.warm_up() as report:
        train(model, x)
        assert not launched and not timed
    first = [tensor.grad.clone() for tensor in (x, *model.parameters()) if tensor.grad is not None]
    no_more_races()
    launched.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        train(model, x)
    assert kernels_of(report) == sorted(launched.kernels) != []
    assert "from the next step on" in str(report)
    both = [tensor.grad for tensor in (x, *model.parameters()) if tensor.grad is not None]
    torch.testing.assert_close(both, [2 * gradient for gradient in first], rtol=1e-4, atol=1e-4)


def test_it_races_what_a_first_step_would(case, cache, tmp_path):
    with tconv.warm_up():
        train(*case)
    with tconv.options(cache=tmp_path / "cold"):
        train(*case)
    warmed, cold = ({entry.key for entry in Store(path).entries()} for path in (cache, tmp_path / "cold"))
    assert warmed == cold


def test_a_recorded_step_has_what_ran(case, launched, tmp_path):
    train(*case)
    launched.clear()
    with tconv.record(path := tmp_path / "layers.json"):
        train(*case)
    layers = tconv.workloads.workload.read(path)
    written = {layer.problem(name).tensors for layer in layers for name in layer.passes}
    assert written >= {plan.problem.tensors for plan in launched} != set()
    assert all(layer["modules"] for layer in json.loads(path.read_text())["layers"])


def test_the_saving_counts_every_launch():
    model, x = converted(Checkpointed(layer(), nn.Tanh())), images()
    with tconv.explain() as report:
        assert "when its block ends" in str(report)
        train(model, x)
    assert [row[:2] for row in report.rows] == [("0.0", name) for name in ALL]
    assert "tconv saves 3,600 us" in str(report)  # The forward pass runs twice.


def test_layers_whose_weights_a_graph_has_cast_keep_their_names():
    model = torch.compile(converted(layer(), nn.Conv2d(4, 4, 1), layer()), backend="aot_eager")
    with tconv.explain() as report, torch.autocast("cuda", torch.bfloat16):
        train(model, images().detach())
    assert [row[:2] for row in report.rows] == [
        ("0", "forward"),
        ("0", "weight_grad"),
        *(("2", name) for name in ALL),
    ]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.Sequential(layer()).cuda(), "not converted; tconv.convert takes it"),
        (
            lambda: torch.compile(nn.Sequential(layer()).cuda(), backend="aot_eager"),
            'torch.compile(backend="tconv") takes it',
        ),
        (lambda: converted(Selective(layer())), "selective checkpoint"),
        (lambda: Selective(layer()).cuda(), "selective checkpoint"),
    ],
)
def test_what_torch_served_comes_with_its_cause(build, cause, launched):
    with tconv.explain() as report:
        train(build(), images())
    assert [(row.pass_, row.kernel) for row in report.rows] == [(name, "torch") for name in ALL]
    assert all(cause in row.reason for row in report.rows)
    assert "saves no time" in str(report) and not launched


def test_a_graph_from_which_torchs_win_has_removed_the_layer_says_so(monkeypatch):
    plant_times(monkeypatch, lambda problem: 2000)
    model = converted(nn.Conv1d(4, 4, 3, stride=2, groups=4))
    train(model, tokens())
    with tconv.explain() as report:
        train(torch.compile(model, backend="aot_eager"), tokens())
    assert [(row.layer, row.pass_, row.torch_us) for row in report.rows] == [
        ("0", name, 1000) for name in ALL
    ]
    assert all(row.reason.endswith("torch won") for row in report.rows)


@pytest.mark.long
def test_mamba_is_told_of_install():
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1)
    model, ids = transformers.MambaModel(config).cuda(), torch.randint(20, (1, 8), device="cuda")
    with tconv.explain() as report, torch.no_grad():
        model(ids, use_cache=False)
    (row,) = report.rows
    assert row.layer == "layers.0.mixer.conv1d" and "tconv.causal.install()" in row.reason


def test_a_warming_step_that_raises_races_nothing_and_leaves_nothing_put_off(timed, launched):
    model, x = converted(layer()), images()
    with pytest.raises(KeyError), tconv.warm_up():
        model(x)
        raise KeyError
    assert not timed
    model(x)
    assert launched.kinds[-1] == "fprop"


@torch.no_grad()
def test_a_cuda_graph_that_is_captured_while_warming_holds_the_kernel_and_its_replay_is_owned_up_to(launched):
    model, x, graph = converted(layer()), images(), torch.cuda.CUDAGraph()
    with tconv.warm_up():
        model(x)
        with torch.cuda.graph(graph):
            launched.clear()
            model(x)
    assert launched.kinds == ["fprop"]
    with tconv.explain() as report:
        graph.replay()
    assert str(report).startswith("The launches in the replay of a CUDA graph cannot be seen")


@pytest.mark.parametrize("loser", ["fprop", "backward"])
def test_the_forecast_holds_whichever_pass_of_an_activated_layer_loses(
    loser, launched, monkeypatch, no_more_races
):
    plant_times(monkeypatch, lambda problem: 2000 if problem.kind == loser else 100)
    model, x = STEPS["recomputed"]()
    with tconv.warm_up() as report:
        train(model, x)
    first = x.grad.clone()
    no_more_races()
    launched.clear()
    train(model, x)
    assert kernels_of(report) == sorted(launched.kernels) != [] and loser not in launched.kinds
    torch.testing.assert_close(x.grad, 2 * first)


@pytest.mark.parametrize("reach", [id, tconv.convert])
def test_only_the_gradients_that_ran_are_shown_and_under_their_own_layer(reach):
    class Branches(nn.Sequential):
        def forward(self, x):
            return self[0](x), self[1](x)

    reach(model := Branches(layer(), layer()).cuda())
    with tconv.explain() as report:
        torch.autograd.grad(model(x := images())[0].square().sum(), x)
    assert [row[:2] for row in report.rows] == [("0", "forward"), ("0", "input_grad"), ("1", "forward")]


def test_a_block_keeps_none_of_its_callers_tensors_alive():
    class Trainer:
        def fit(self, model):
            alive = weakref.ref(spare := images())
            with tconv.explain():
                model(images())
            del spare
            return alive()

    assert Trainer().fit(converted(layer())) is None


@pytest.mark.filterwarnings("error")
def test_an_output_can_be_saved_and_a_module_may_probe_before_it_is_built():
    class Probing(nn.Module):
        def __init__(self):
            torch.save(layer().cuda()(images()), io.BytesIO())
            super().__init__()

    with tconv.explain() as report:
        Probing()
    assert [row.pass_ for row in report.rows] == ["forward"]


@pytest.mark.long
def test_compiled_autograd_still_makes_one_graph():
    model, x = nn.Sequential(layer()).cuda(), images()
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    with tconv.explain() as report:
        loss = model(x).square().sum()
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()
    assert [row[:2] for row in report.rows] == [("0", name) for name in ALL]


@pytest.fixture
def sharded():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    model, mesh = converted(layer(), nn.Sequential(layer())), torch.distributed.init_device_mesh("cuda", (1,))
    before = copy.deepcopy(model.state_dict())
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    yield model, before
    torch.distributed.destroy_process_group()


def test_a_sharded_model_is_observed_in_a_block_and_refused_outside_one(sharded, no_more_races):
    (model, before), x = sharded, images()
    for tool in (tconv.warm_up, tconv.explain):
        with pytest.raises(ValueError, match=r"FSDP has sharded .* around your own step"):
            tool(model, x)
    with tconv.warm_up():
        train(model, x)
    no_more_races()
    with tconv.explain() as report:
        train(model, x)
    assert [row[:2] for row in report.rows if row.is_ours] == [
        (path, name) for path in ("0", "1.0") for name in ALL
    ]
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not any(torch.equal(value.to_local(), before[name]) for name, value in model.state_dict().items())
