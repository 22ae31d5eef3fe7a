"""The examples on whole models, and the script that records workloads."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tconv
from examples import deploy
from tconv.cache.store import open_store
from tconv.ops.conv.key import ConvKey
from tconv.workloads import workload

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_a_new_process_trains_on_the_exported_cache_without_a_miss(tmp_path, launched):
    command = [sys.executable, "-m", "examples.deploy", tmp_path, "--trials", "1"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    *_, job, result = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    assert "TCONV_ON_MISS=error TCONV_BACKEND=triton" in job
    losses = [float(word) for word in result.split()[1:]]
    assert losses == pytest.approx(deploy.train("cpu", steps=5), rel=0.02)
    assert losses[-1] < 0.6 * losses[0]

    tuned = str(tmp_path / "tuned.json")
    with tconv.options(backend="triton", on_miss="error", cache=tuned):
        deploy.train("cpu", steps=1)
        trained = list(launched)
        layer = tconv.nn.ConvTranspose2d(16, 16, 2, stride=2, dtype=torch.bfloat16)
        x = torch.ones(2, 16, 4, 4, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
        report = tconv.explain(layer, x)
        with pytest.raises(RuntimeError, match="has no entry"):
            layer.half()(x.half())
    stored = {entry.key: entry.config for entry in open_store(tuned).entries()}
    assert {ConvKey.of(plan.problem): plan.candidate.config for plan in trained} == stored
    assert len(stored) == 5
    assert all(row.reason == "estimated entry" and row.bound_us > 0 for row in report.rows)
    assert "not a timing" in str(report)


def test_a_cpu_timing_is_labelled_as_one_and_its_second_side_is_converted(capsys, monkeypatch, observed):
    from examples import time_models

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    time_models.main(["mobilenet_v2", "--device", "cpu", "--size", "32", "--steps", "1"])
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.startswith("CPU timing")
    name, before, *_, after, _, _, _, ratio = last.split()
    assert (name, float(ratio)) == ("mobilenet_v2", pytest.approx(float(before) / float(after), abs=0.02))
    assert sum(not call.is_backward for call in observed) == 17 * (time_models.WARM_STEPS + 1)


@pytest.mark.slow
def test_a_part_is_timed_with_both_compilers(capsys, monkeypatch, launched, triton_backend):
    from examples import time_models

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(time_models, "WARM_STEPS", 0)
    time_models.main(["mobilenet_v2", "--size", "8", "--steps", "1", "--compile", "--part", "features.2"])
    *_, headings, row = capsys.readouterr().out.splitlines()
    assert headings.endswith("inductor / backend") and row.count(" to ") == 4
    assert launched.kinds[-9:] == [
        "fprop",
        "dgrad",
        "wgrad",
        *["fused_forward"] * 3,
        "fused_backward",
        *["statistics_backward"] * 2,
    ]


@pytest.mark.parametrize(
    ("script", "arguments", "cause"),
    [
        ("examples/time_models.py", ["mobilenet_v9"], "no classifier named mobilenet_v9"),
        ("examples/time_models.py", ["--steps", "0"], "at least 1"),
        ("tuning/record_models.py", ["timm/nothing"], "is named timm/nothing"),
    ],
)
def test_bad_arguments_are_named(script, arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(ROOT / script))["main"](arguments)
    assert cause in capsys.readouterr().err


def test_the_kept_workloads_are_valid():
    counts = {path.stem: len(workload.read(path)) for path in ROOT.glob("tuning/workloads/*.json")}
    assert (counts["mobilenet_v2"], counts["convnext_tiny"], counts["resnext50_32x4d"]) == (10, 4, 7)


@pytest.mark.long
@pytest.mark.parametrize("name", ["mobilenet_v2", "timm/tf_efficientnet_b0"])
def test_the_script_gives_the_kept_workload_again(name, tmp_path):
    runpy.run_path(str(ROOT / "tuning/record_models.py"))["main"]([name, "--out", str(tmp_path)])
    (path,) = tmp_path.glob("*.json")
    assert workload.read(path) == workload.read(ROOT / "tuning/workloads" / path.name)
    assert {layer["input"][0] for layer in json.loads(path.read_text())["layers"]} == {128}
