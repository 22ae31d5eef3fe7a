import json
import subprocess
import sys

import pytest
import torch

from tconv.cache.store import Store
from tconv.cli.tune import seconds_in
from tconv.errors import KernelError
from tconv.hardware.device import target
from tconv.launch import triton_api
from tconv.ops import task_of
from tconv.ops.conv import shrinking
from tconv.ops.conv.layer import PASSES
from tconv.workloads import workload
from tests.commands import rows, tconv
from tests.rigged import plant_estimates, plant_kernel_times
from tests.tasks import all_candidates, default_candidate

LAYER = {"name": "[red]up", "op": "conv_transpose", "input": [4, 32, 50], "weight": [32, 16, 4], "stride": 2}


@pytest.fixture
def layers(tmp_path):
    path = tmp_path / "layers.json"
    path.write_text(json.dumps([LAYER, LAYER | {"name": "again", "passes": ["forward"]}]))
    return path


def write_zeros(monkeypatch, *names):
    interpret = triton_api.interpret

    def spoilt(launch, tensors):
        interpret(launch, tensors)
        for name in tensors.keys() & names:
            tensors[name].zero_()

    monkeypatch.setattr(triton_api, "interpret", spoilt)


@pytest.mark.long
def test_tuning_without_a_gpu_estimates_once_and_then_reads_the_cache(layers, inline_workers, launched):
    command = ("tune", layers, "--trials", 2, "--target", "sm_90")
    first = rows(*command)
    assert [(row["name"], row["pass"], row["trials"]) for row in first] == [
        ("[red]up", "forward", 2),
        ("[red]up", "input_grad", 2),
        ("[red]up", "weight_grad", 2),
        ("again", "forward", 0),
    ]
    assert all(row["kind"] == "estimated" and "triton_us" not in row for row in first)
    # Each winner ran in the interpreter.
    assert sorted(str(plan.candidate.config) for plan in launched) == sorted(
        str(row["config"]) for row in first[:3]
    )
    assert rows(*command) == [row | {"trials": 0} for row in first]
    table = tconv(*command).stdout
    assert all(text in table for text in ("[red]up", "nothing was timed", "0 tuned, 4 read from the cache"))
    assert [row["trials"] for row in rows(*command, "--only", "again", "--trials", 3)] == [1]
    assert len(rows("cache", "show")) == 3


@pytest.mark.slow
@pytest.mark.cuda
def test_tuning_on_a_gpu_measures_and_may_name_torch(layers, simulator, inline_workers, monkeypatch):
    plant_kernel_times(monkeypatch, lambda plan: 10.0 if plan.problem.kind == "wgrad" else 5000.0)
    found = rows("tune", layers, "--trials", 2)
    assert [row["family"] for row in found] == ["torch", "torch", "gemm_wgrad", "torch"]
    assert {(row["kind"], row["device"], row["torch_us"]) for row in found} == {
        ("measured", "Simulated H100", 1000.0)
    }
    assert "Modelled on Simulated H100" in tconv("tune", layers, "--trials", 2).stdout


@pytest.mark.slow
def test_a_winner_that_is_wrong_in_the_interpreter_is_not_stored(layers, inline_workers, monkeypatch, cache):
    write_zeros(monkeypatch, "y", "dx", "dw")
    result = tconv("tune", layers, "--trials", 1, "--target", "sm_90", status=1)
    assert "values differ from torch's" in result.stderr
    assert not Store(cache).entries()


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize(
    "layer",
    [pytest.param(layer, marks=[pytest.mark.slow] * (at > 0)) for at, layer in enumerate(workload.read())],
    ids=lambda layer: layer.name,
)
def test_the_shrunken_check_runs_the_candidate_and_sees_an_error(layer, pass_name, launched, monkeypatch):
    candidate = default_candidate(layer.problem(pass_name), target("sm_90"))
    task_of(layer.problem(pass_name)).check_without_gpu(candidate, target("sm_90"))
    assert [(plan.problem.kind, plan.candidate) for plan in launched] == [
        (layer.problem(pass_name).kind, candidate)
    ]
    write_zeros(monkeypatch, "y", "dx", "dw")
    with pytest.raises(KernelError):
        task_of(layer.problem(pass_name)).check_without_gpu(candidate, target("sm_90"))


def test_the_shrunken_check_sees_a_wrong_bias_gradient(monkeypatch):
    layer = workload.parse_layer({"input": [2, 4, 9], "weight": [4, 1, 3], "groups": 4, "bias": True})
    candidate = default_candidate(layer.problem("weight_grad"), target("sm_90"))
    task_of(layer.problem("weight_grad")).check_without_gpu(candidate, target("sm_90"))
    write_zeros(monkeypatch, "dbias")
    with pytest.raises(KernelError, match="of 4 values"):
        task_of(layer.problem("weight_grad")).check_without_gpu(candidate, target("sm_90"))


def test_every_config_is_legal_on_its_shrunken_copy(request):
    device = target("sm_90")
    for layer in workload.read(request.config.rootpath / "kernels/reference_layers.json"):
        for pass_name in layer.passes:
            candidates = all_candidates(layer.problem(pass_name), device)
            for candidate in (candidates[0], candidates[len(candidates) // 2], candidates[-1]):
                copies = filter(candidate.family.supports, shrinking.copies(layer.problem(pass_name)))
                assert any(candidate.config in candidate.family.space(copy, device) for copy in copies)


WRITER = """
import sys
from tconv.cli import app
from tconv.tuning import tuner
tuner.starting_candidates = lambda task, device, *rest, **named: task.candidates(device)[:1]
app(sys.argv[1:])
"""
READER = """
import json, sys, torch, tconv
from tconv.launch.plan import Plan
run = Plan.__call__
Plan.__call__ = lambda plan, *tensors: print(json.dumps(plan.candidate.config)) or run(plan, *tensors)
x, w = torch.ones(1, 32, 9).bfloat16(), torch.ones(32, 16, 4).bfloat16()
assert tconv.conv_transpose1d(x, w, stride=2)[0, 0].tolist() == [32] * 2 + [64] * 16 + [32] * 2
assert "optuna" not in sys.modules
"""


@pytest.mark.parametrize(
    "exported", [pytest.param(False, marks=pytest.mark.long), pytest.param(True, marks=pytest.mark.slow)]
)
def test_one_process_launches_the_config_that_another_stored(exported, layers, cache, tmp_path, monkeypatch):
    command = ["tune", layers, "--only", "again", "--trials", "1", "--target", "sm_90", "--json"]
    (row,) = json.loads(subprocess.check_output([sys.executable, "-c", WRITER, *command]))
    problem = workload.read(layers)[0].problem("forward")
    assert row["config"] == all_candidates(problem, target("sm_90"))[0].config
    assert row["config"] != default_candidate(problem, target("sm_90")).config
    if exported:
        tconv("cache", "export", tmp_path / "tuned.json")
        monkeypatch.setenv("TCONV_CACHE", str(tmp_path / "tuned.json"))
    monkeypatch.setenv("TCONV_BACKEND", "triton")
    monkeypatch.setenv("TCONV_ON_MISS", "error")
    assert json.loads(subprocess.check_output([sys.executable, "-c", READER])) == row["config"]


@pytest.mark.parametrize(
    ("arch", "binary", "listing"), [("sm_90", "cubin", "sass"), ("gfx942", "hsaco", "amdgcn")]
)
def test_inspect_reports_and_dumps_the_compiled_code(arch, binary, listing, layers, tmp_path):
    (row,) = rows("inspect", layers, "--only", "again", "--target", arch, "--dump", tmp_path / "dump")
    assert (row["family"], row["kind"], row["spill_bytes"]) == ("gemm_gather", "estimated", 0)
    assert min(row["registers"], row["shared_bytes"], row["instructions_per_element"]) > 0
    assert row["bound_us"] >= row["floor_us"] > 0
    assert (tmp_path / "dump" / f"again.forward.gemm_gather.{binary}").read_bytes().startswith(b"\x7fELF")
    assert "gemm_gather" in (tmp_path / "dump" / f"again.forward.gemm_gather.{listing}").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "missing.json"], "missing.json: No such file"),
        (["tune", "--trials", "0"], "--trials must be at least 1"),
        (["tune", "--cache", "tests/data/exported_v1.json"], "read-only"),
        (["tune", "--budget", "soon"], "--budget must be a time such as 90s"),
        (["tune", "--timeout", "0"], "--timeout must be a time"),
        (["tune", "--cache", "pyproject.toml/cache"], "cannot write to the cache"),
        (["cache", "merge", "missing"], "the cache missing does not exist"),
        (["cache", "merge", "pyproject.toml"], "is not a folder or an exported cache"),
        (["cache", "merge", "tests/data/cache_v1", "--cache", "tests/data/exported_v1.json"], "read-only"),
        (["cache", "prune", "--cache", "tests/data/exported_v1.json"], "read-only"),
        (["inspect", "--target", "sm_1"], "target 'sm_1' is not one of sm_80"),
        (["inspect", "--only", "nothing"], "no layer's name matches"),
        (["cache", "export", "out.json"], "has no entries"),
    ],
)
def test_bad_input_exits_with_status_2_and_one_line(arguments, message, request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    result = tconv(*arguments, status=2)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert message in result.stderr


def test_export_does_not_overwrite_another_file(layers, request):
    before = layers.read_text()
    tconv("cache", "export", layers, "--cache", request.config.rootpath / "tests/data/cache_v1", status=2)
    assert layers.read_text() == before


def test_float32_layers_are_tuned_at_torchs_precision(tmp_path):
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    assert workload.parse_layer(LAYER | {"dtype": "float32"}).problem("forward").tf32


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("0.5s", 0.5), ("10m", 600), ("10 Min", 600), ("1h30m", 5400), ("8 hours", 28800)],
)
def test_durations(text, seconds):
    assert seconds_in("--budget", text) == seconds


@pytest.mark.parametrize("text", ["", "-1", "0m", "1h30", "10ms", "inf", "nan", "1e9", "1.2.3", "9" * 400])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="--budget must be a time"):
        seconds_in("--budget", text)


def test_names_print_as_plain_text(inline_workers, tmp_path, monkeypatch):
    plant_estimates(monkeypatch)
    name = "[bold]a[/x] :smile: \x1b[2J\n\ud800"
    (path := tmp_path / "w.json").write_text(json.dumps(LAYER | {"name": name, "passes": "forward"}))
    result = tconv("tune", path, "--trials", 1)
    assert r"[bold]a[/x] :smile: \x1b[2J\n\ud800" in result.stdout
    assert "\x1b" not in result.stdout + result.stderr
    assert rows("tune", path, "--trials", 1)[0]["name"] == name
