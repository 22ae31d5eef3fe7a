"""The pass `backward` in workloads, and in the commands and functions that read or write them."""

import json

import pytest
import torch

import tconv as library
from tconv import memos
from tconv.errors import ArgumentError
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.launch.plan import Plan, fitted_launches
from tconv.workloads import workload
from tests.commands import rows, tconv
from tests.oracle import Case, check
from tests.rigged import plant_times
from tests.tasks import default_candidate

CASE = Case((2, 8, 21), (8, 1, 4), padding="causal", groups=8, activation="silu")


def mamba(batch=8, channels=2048, tokens=4096, width=4, **changes):
    layouts = dict.fromkeys(("layout", "output_layout"), "channels_last")
    shapes = {"input": [batch, channels, tokens], "weight": [channels, 1, width], "groups": channels}
    epilogue = {"bias": True, "activation": "silu"}
    return {
        **shapes,
        **layouts,
        **epilogue,
        "padding": "causal",
        "passes": ["forward", "backward"],
        **changes,
    }


def written(tmp_path, *records):
    (tmp_path / "layers.json").write_text(json.dumps(records))
    return tmp_path / "layers.json"


def test_passes_default_to_the_three():
    assert workload.parse_layer(mamba(passes=None)).passes == ("forward", "input_grad", "weight_grad")


@pytest.mark.parametrize(
    "change", [{"stride": 2}, {"width": 9}, {"groups": 1, "weight": [8, 2048, 4]}], ids=str
)
def test_a_layer_without_one_is_refused(change):
    with pytest.raises(ArgumentError, match='"backward" is for depthwise 1D layers'):
        workload.parse_layer(mamba(**change))


@pytest.mark.parametrize(("shape", "most"), [((8, 2048, 4096), 5.5), ((2, 64, 1024), 5.9)])
def test_a_training_step_moves_few_tensors(shape, most):
    layer, device = workload.parse_layer(mamba(*shape)), target("sm_90")
    launches = [
        launch
        for problem in map(layer.problem, layer.passes)
        for launch in fitted_launches(problem, default_candidate(problem, device), device)
    ]
    moved = [spec for launch in launches for spec in launch.tensors if not spec.stand_in]
    tensors = sum(spec.elements * spec.dtype.itemsize for spec in moved) / (2 * torch.Size(shape).numel())
    assert 5 < tensors <= most


@pytest.mark.long
def test_both_passes_are_bound_by_memory_and_do_not_spill(tmp_path):
    found = rows("inspect", written(tmp_path, *(mamba(width=width) for width in (2, 3, 4))))
    assert [row["pass"] for row in found] == ["forward", "backward"] * 3
    assert all(row["spill_bytes"] == 0 and row["bound_us"] < 1.02 * row["floor_us"] for row in found)


@pytest.fixture
def timed(simulator, inline_workers, monkeypatch):
    """The calls that were timed. A kernel takes a tenth of torch's time."""
    calls = []

    def timing_of(call):
        calls.append(call)
        return gpu.Timing(100.0 if isinstance(getattr(call, "func", None), Plan) else 1000.0, 10.0)

    plant_times(monkeypatch, timing_of)
    return calls


@pytest.mark.cuda
def test_a_recorded_and_tuned_layer_is_served_from_an_exported_file(timed, launched, tmp_path):
    path, exported = tmp_path / "layers.json", tmp_path / "tuned.json"
    with library.options(backend="torch"), library.record(path):
        output = CASE.run(*CASE.tensors("cuda"))
        output.backward(CASE.gradient_for(output))
    tuned = rows("tune", path, "--trials", 2)
    assert [row["pass"] for row in tuned] == ["forward", "input_grad", "weight_grad", "backward"]
    tconv("cache", "export", exported)
    memos.forget()
    timed.clear()
    with library.options(cache=exported, on_miss="error"):
        check(CASE, "cuda")
    assert launched.kinds[-1] == "backward"
    assert launched[-1].candidate.config == tuned[-1]["config"]
    assert not timed


@pytest.mark.cuda
def test_after_warm_up_a_step_races_nothing(timed, launched):
    model = torch.nn.Sequential(torch.nn.Conv1d(4, 8, 1), torch.nn.Conv1d(8, 8, 3, groups=8)).cuda()
    library.convert(model)
    report = library.warm_up(model, x := torch.randn(2, 4, 20, device="cuda"))
    assert "depthwise_backward" in str(report)
    assert "weight_grad" not in str(report)
    timed.clear()
    model(x).sum().backward()
    assert (launched.kinds[-1], timed) == ("backward", [])
