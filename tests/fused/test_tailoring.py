"""The options that the backend gives Inductor."""

import pytest
import torch
from torch import nn

import tconv
from tconv import dynamo_api
from tconv.graphs.tailoring import RECOMPUTING
from tconv.workloads import workload
from tests.dispatch.support import plant_times
from tests.fused.support import block, images
from tools.inductor_schedule import schedule


@pytest.fixture
def given(monkeypatch):
    """The options of the last graph. It runs as it is, without Inductor."""
    options = {}

    def backend(mode, patches):
        options.clear()
        options.update(patches)
        return lambda module, inputs: module.forward

    monkeypatch.setattr(dynamo_api, "inductor_backend", backend)
    torch.compiler.reset()
    return options


@pytest.mark.parametrize(("other_norms", "is_raised"), [(1, True), (2, False)])
def test_the_thresholds_rise_only_if_most_norms_are_fused(other_norms, is_raised, given, triton_backend):
    model = nn.Sequential(block(), *(nn.BatchNorm2d(4) for _ in range(other_norms))).double()
    torch.compile(model, backend="tconv")(images(2, 4, 5, 6))
    assert (RECOMPUTING.items() <= given.items()) == is_raised


def grouped():
    return nn.Conv2d(16, 16, 3, padding=1, groups=2, bias=False).to("cuda", torch.bfloat16)


def rows():
    return images(2, 16, 6, 6, last=False, device="cuda", dtype=torch.bfloat16)


@pytest.mark.cuda
@pytest.mark.long
@pytest.mark.parametrize("last_us", [50, 200])
def test_the_entries_of_grouped_layers_pick_a_training_graphs_layout(last_us, simulator, monkeypatch):
    plant_times(monkeypatch, lambda problem: last_us if "x" in problem.call.channels_last else 100)
    found = schedule(grouped(), rows(), True, backend="tconv")
    assert found.layers_last == {last_us < 100}


@pytest.mark.cuda
def test_without_entries_inductor_picks_and_a_record_has_both_layouts(given, simulator, tmp_path):
    model = torch.compile(grouped(), backend="tconv")
    with tconv.options(on_miss="torch"), tconv.record(tmp_path / "layers.json"):
        model(rows()).sum().backward()
    assert "force_layout_optimization" not in given
    assert {layer.is_channels_last for layer in workload.read(tmp_path / "layers.json")} == {False, True}
