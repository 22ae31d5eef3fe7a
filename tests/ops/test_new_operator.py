"""An operator needs one folder, here `tally`, and a place in `OPS`. Every tool then takes it."""

import dataclasses
import json

import pytest
import torch

import tconv
from tconv import ops
from tconv.cache.store import Store
from tconv.launch.family import Scope
from tconv.launch.tensors import TensorSpec
from tconv.launch.triton_api import compiler
from tests import commands
from tests.kernels.contract import CASES, problems
from tests.ops.tally import op
from tests.ops.tally.problem import Tally
from tests.ops.tally.task import TallyTask, family
from tests.tasks import families_for


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(ops, "OPS", [*ops.OPS, op.TALLY])


@pytest.fixture
def listed(monkeypatch):
    return lambda planted: monkeypatch.setattr(TallyTask, "FAMILIES", (planted,))


class Model(torch.nn.Module):
    def forward(self, x):
        total = torch.ones(100, device=x.device)
        square, signs = op.tally(x, total)
        assert torch.equal(total, 1 + x.float())
        assert torch.equal(square, (total**2).half())
        assert (signs.dtype, signs.tolist()) == (torch.int32, [-1] * 50 + [1] * 50)


def batch(device="cpu"):
    return torch.arange(-50.0, 50).to(device).half() / 8


def serve(device="cpu", **options):
    with tconv.options(**options):
        Model()(batch(device))


@pytest.fixture
def layers(tmp_path):
    with tconv.record(tmp_path / "layers.json"):
        serve()
    return tmp_path / "layers.json"


@pytest.mark.kernel
def test_it_runs(launched, device):
    serve(device, backend="triton")
    assert launched.kernels == ["tally"]


def test_it_is_recorded_estimated_and_inspected_without_a_gpu(layers, inline_workers):
    assert json.loads(layers.read_text())["layers"] == [
        {"name": "tally", "op": "tally", "input": [100], "passes": ["forward"]}
    ]
    (row,) = commands.rows("tune", layers, "--trials", 2, "--target", "sm_90")
    assert (row["kind"], row["family"], row["trials"]) == ("estimated", "tally", 2)
    (row,) = commands.rows("inspect", layers)
    assert (row["family"], row["spill_bytes"]) == ("tally", 0) and row["bound_us"] > 0


@pytest.mark.cuda
def test_it_is_tuned_cached_explained_compiled_and_benchmarked(
    layers, simulator, launched, inline_workers, cache, tmp_path, monkeypatch
):
    (tuned,) = commands.rows("tune", layers)
    best = {"block": 32}  # By the simulator's clock. It is not the default.
    assert (tuned["kind"], tuned["config"], tuned["trials"]) == ("measured", best, 3)
    (shown,) = commands.rows("cache", "show")
    assert (shown["name"], shown["pass"], shown["config"]) == ("tally forward length<=128", "forward", best)
    commands.tconv("cache", "prune")
    commands.tconv("cache", "export", exported := tmp_path / "tuned.json")
    assert Store(exported).entries() == Store(cache).entries() != []

    with tconv.options(cache=exported, strict=True):
        (row,) = tconv.explain(Model(), batch("cuda")).rows
        launched.clear()
        serve("cuda")
    assert (row.kernel, row.config, row.reason) == ("tally", best, "measured entry")
    assert [plan.candidate.config for plan in launched] == [best]

    monkeypatch.setattr(compiler, "_binaries", {})
    (compiled,) = commands.rows("compile", layers, "--cache", exported)
    assert (compiled["config"], len(compiler._binaries)) == (best, 1)

    monkeypatch.setattr("tconv.bench.roofline._SIZES", {True: (2**12, 16)})
    (timed,) = commands.rows("bench", layers, "--cache", exported)
    assert (timed["entrant"], timed["config"], timed["failures"]) == ("tuned", best, {})
    assert timed["contenders"].keys() == {"torch", "default", "tuned"}


@pytest.mark.cuda
def test_a_wrong_update_fails_its_check_and_the_reference_serves(listed, simulator):
    listed(family(gain=2))
    with pytest.warns(UserWarning, match="of 100 values differ"):
        serve("cuda")


def test_families_get_only_the_passes_and_features_that_they_declare():
    assert families_for(Tally(100)) == list(TallyTask.FAMILIES)
    assert families_for(Tally(100, frozenset({"bias"}))) == []
    forward = problems(CASES["depthwise_3x3"], bias=True)[0]
    general = families_for(forward)[-1]
    assert not dataclasses.replace(general, scope=Scope(("fprop",))).supports(forward)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x": Tally(100).tensors[0]._replace(access="update")}, "where its problem has"),
        ({"x": Tally(100).tensors[0]._replace(name="y")}, "where its problem has None"),
        (
            {name: TensorSpec.scratch("spare", torch.float32, len(name)) for name in ("signs", "square")},
            "where its problem has",
        ),
        ({"WIDTH": 3}, r"differ in \['WIDTH'\]"),
    ],
)
def test_a_launch_that_does_not_match_is_refused(changes, cause, listed):
    listed(family(**changes))
    with pytest.raises(TypeError, match=cause):
        serve(backend="triton")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"is_present": False}, "must be present"), ({"access": "update"}, "x needs a layout")],
)
def test_a_pass_whose_tensors_no_plan_can_take_is_refused(changes, cause, listed, monkeypatch):
    listed(family())
    x, *others = Tally(100).tensors
    monkeypatch.setattr(Tally, "tensors", (x._replace(**changes), *others))
    with pytest.raises(TypeError, match=cause):
        serve(backend="triton")
