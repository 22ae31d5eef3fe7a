"""For every operator, the config that the tools report is the one that a call launches."""

import json

import pytest
import torch
import triton
from torch import nn

import tconv
from tconv import memos, ops
from tconv.cache.entry import write_export
from tconv.cache.store import Store, open_store
from tconv.hardware import gpu
from tconv.launch.triton_api import compiler
from tconv.ops.user_kernel.op import USER_KERNEL
from tconv.tuning.entries import entry_for
from tconv.workloads import workload
from tests import commands
from tests.fused.support import without_inductor
from tests.user_kernel import kernels

pytestmark = pytest.mark.cuda


class Filtering(nn.Module):
    """bfloat16 tokens and float32 weights, as under Mamba's mixed precision."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 4)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return tconv.causal.causal_conv1d_fn(x.mT, self.weight, self.bias, activation="silu")


class Decoding(Filtering):
    def forward(self, x):
        state = x.new_zeros(len(x), 8, 4)
        with torch.no_grad():
            return tconv.causal.causal_conv1d_update(x[:, 0], state, self.weight, self.bias, "silu")


def converted(layer):
    tconv.convert(model := nn.Sequential(layer).cuda())
    return model


def fused(*more):
    layers = nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8)
    model = nn.Sequential(*layers, *more).to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    return torch.compile(model, backend="tconv")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


MODELS = {
    "convolution": (
        lambda: (converted(nn.Conv2d(8, 8, 3, groups=8)), randn(2, 8, 8, 8)),
        ["forward", "input_grad", "weight_grad"],
    ),
    "one-pass backward": (
        lambda: (converted(nn.Conv1d(8, 8, 3, groups=8)), randn(2, 8, 32)),
        ["forward", "backward"],
    ),
    "causal": (lambda: (Filtering().cuda(), randn(2, 32, 8, dtype=torch.bfloat16)), ["forward", "backward"]),
    "decoding": (lambda: (Decoding().cuda(), randn(2, 1, 8, dtype=torch.bfloat16)), ["forward"]),
    "fused": (
        lambda: (fused(), randn(2, 8, 8, 8, dtype=torch.bfloat16).permute(0, 3, 1, 2)),
        ["fused_forward", "fused_backward"],
    ),
    "pointwise": (
        lambda: (fused(nn.Conv2d(8, 8, 1)), randn(2, 8, 8, 8, dtype=torch.bfloat16).permute(0, 3, 1, 2)),
        ["fused_forward", "statistics_backward", "fused_forward", "fused_backward"],
    ),
}


@pytest.fixture(autouse=True)
def traced_afresh(simulator):
    torch.compiler.reset()
    with without_inductor():
        yield


def step(model, x):
    y = model(x.detach().requires_grad_())
    if y.requires_grad:
        y.backward(torch.ones_like(y))


def recorded(name, path):
    model, x = MODELS[name][0]()
    with tconv.record(path), tconv.options(backend="torch"):
        step(model, x)
    return model, x


def exported(layers, path, card):
    """Every pass has won with a config that is not its default, a fused one by the most."""
    info, entries = gpu.describe(torch.device("cuda", 0)), []
    for layer in workload.read(layers):
        for pass_name in layer.passes:
            task = ops.task_of(layer.problem(pass_name))
            family, default = task.default(info)
            other = next(
                each for each in task.candidates(info) if each.family == family and each.config != default
            )
            entry = entry_for(task, info._replace(name=card or info.name), "measured", other, 48)
            torch_us = (5000.0 if layer.remark else 500.0) if task.has_rival else None
            entries.append(entry._replace(triton_us=10.0, torch_us=torch_us))
    write_export(path, entries)
    return [(entry.family, entry.config) for entry in entries]


@pytest.mark.parametrize("card", [None, "Another H100"], ids=["its own entries", "borrowed entries"])
@pytest.mark.parametrize("name", MODELS)
def test_the_reported_config_is_launched_and_was_compiled(name, card, launched, tmp_path, monkeypatch):
    model, x = recorded(name, layers := tmp_path / "layers.json")
    tuned = exported(layers, cache := tmp_path / "tuned.json", card)
    monkeypatch.setattr(compiler, "_binaries", {})
    listed = [(row["family"], row["config"]) for row in commands.rows("compile", layers, "--cache", cache)]
    compiled = {key[-1] for key in compiler._binaries}
    with tconv.options(cache=cache, strict=True):
        rows = tconv.explain(model, x.detach().requires_grad_()).rows
        step(model, x)
        launched.clear()
        step(model, x)
    reported = [(row.kernel, row.config) for row in rows]
    assert [row.pass_ for row in rows] == MODELS[name][1]
    by_layer = sorted(launched, key=lambda plan: plan.candidate.family.name.startswith("pointwise"))
    assert [(plan.candidate.family.name, plan.candidate.config) for plan in by_layer] == reported
    assert all(config in tuned and config in listed for config in reported)
    assert {key[-1] for key in compiler._binaries} <= compiled


@pytest.mark.parametrize("name", ["causal", "decoding"])
def test_a_causal_call_is_seen_in_a_compiled_graph(name, launched):
    inner, x = MODELS[name][0]()
    model = torch.compile(nn.Sequential(inner), backend="tconv", fullgraph=True)
    rows = tconv.explain(model, x.requires_grad_()).rows
    step(model, x)
    launched.clear()
    step(model, x)
    assert [row.pass_ for row in rows] == MODELS[name][1]
    assert [(row.kernel, row.config) for row in rows] == [
        (plan.candidate.family.name, plan.candidate.config) for plan in launched
    ]


def test_a_fused_graph_follows_cudnns_switches(launched, tmp_path, monkeypatch):
    model, x = recorded("fused", layers := tmp_path / "layers.json")
    exported(layers, cache := tmp_path / "tuned.json", None)
    write_export(cache, [entry._replace(cudnn_benchmark=False) for entry in Store(cache).entries()])
    with tconv.options(cache=cache):
        step(model, x)
        assert "fused_forward" in launched.kinds
        launched.clear()
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        with pytest.warns(UserWarning, match="no entry that holds .* cudnn.benchmark=False"):
            step(model, x)
    assert launched == []


def test_a_warm_call_and_explain_agree_after_the_cache_has_changed(launched, cache, tmp_path):
    model, x = recorded("decoding", layers := tmp_path / "layers.json")
    step(model, x)
    exported(layers, file := tmp_path / "tuned.json", None)
    open_store(str(cache)).put(*Store(file).entries())
    (row,) = tconv.explain(model, x).rows
    step(model, x)
    assert row.config == launched[-1].candidate.config


def test_an_untuned_causal_call_does_not_read_the_whole_cache(launched, monkeypatch):
    monkeypatch.setattr(Store, "entries", None)
    step(*MODELS["decoding"][0]())
    assert launched.kernels[-1] == "causal_update"


def test_the_models_have_every_operator_that_has_layers(tmp_path):
    seen = {USER_KERNEL}
    for name in MODELS:
        recorded(name, path := tmp_path / "layers.json")
        seen |= {ops.op_of(layer.problem(each)) for layer in workload.read(path) for each in layer.passes}
    assert seen == set(ops.OPS)


@pytest.mark.parametrize("card", [None, "Another H100"], ids=["its own entry", "a borrowed entry"])
def test_a_users_kernel_launches_the_reported_config(card, simulator, cache, tmp_path):
    def grid_of_a_call():
        kernel = tconv.autotune([triton.Config({"BLOCK": block}) for block in (16, 32, 64)], ["n"])(
            kernels.double
        )
        kernels.run(kernel, device="cuda")
        return kernel.best_config.kwargs["BLOCK"], simulator.launches[-1].grid[0]

    grid_of_a_call()
    (entry,) = Store(cache).entries()
    entry = entry._replace(device=card or entry.device, config=entry.config | {"BLOCK": 32}, binaries=None)
    write_export(file := tmp_path / "tuned.json", [entry])
    (row,) = commands.rows("cache", "show", "--cache", file)
    with tconv.options(cache=file):
        assert grid_of_a_call() == (row["config"]["BLOCK"], 4) == (32, 4)


@pytest.mark.parametrize("name", ["causal", "decoding", "fused"])
def test_causal_and_fused_layers_are_tuned_and_benchmarked(
    name, inline_workers, launched, tmp_path, monkeypatch
):
    recorded(name, layers := tmp_path / "layers.json")
    only = ("--only", "fused*") if name == "fused" else ()
    tuned = commands.rows("tune", layers, "--trials", 2, *only)
    assert [(row["pass"], row["kind"], row["trials"]) for row in tuned] == [
        (pass_name, "measured", 2) for pass_name in MODELS[name][1]
    ]
    monkeypatch.setattr("tconv.bench.roofline._SIZES", {True: (2**12, 16)})
    launched.clear()
    timed = commands.rows("bench", layers, *only)[: len(tuned)]
    assert [(row["entrant"], row["config"], row["failures"]) for row in timed] == [
        ("tuned", row["config"], {}) for row in tuned
    ]
    dtypes = {spec.name: spec.dtype for plan in launched for spec in plan.problem.tensors if spec.is_present}
    assert dtypes["x"] == torch.bfloat16
    assert dtypes["first_weight"] == torch.bfloat16 if name == "fused" else dtypes["weight"] == torch.float32


def test_on_miss_tune_searches_a_causal_kernel(inline_workers, launched, cache):
    model, x = MODELS["decoding"][0]()
    step(model, x)
    assert not Store(cache).entries()
    with tconv.options(on_miss="tune"):
        step(model, x)
    (entry,) = Store(cache).entries()
    assert (entry.family, entry.trials, entry.torch_us) == ("causal_update", 4, None)
    assert launched[-1].candidate.config == entry.config


def test_a_causal_backward_takes_the_config_of_the_plain_layers(launched, tmp_path):
    """Releases that could not tune causal calls tuned them so."""
    layer = {"input": [2, 8, 32], "weight": [8, 1, 4], "groups": 8, "padding": "causal", "bias": True}
    layer |= {"activation": "silu", "layout": "NLC", "output_layout": "NLC", "passes": "backward"}
    (layers := tmp_path / "layers.json").write_text(json.dumps(layer))
    (tuned,) = exported(layers, cache := tmp_path / "tuned.json", None)
    memos.forget()
    with tconv.options(cache=cache, on_miss="error"):
        step(*MODELS["causal"][0]())
    assert (launched[-1].candidate.family.name, launched[-1].candidate.config) == tuned
