"""The commands of ptxrun, its way into the library, and pytest's --device."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tconv
from tconv.workloads import workload
from tools import ptxrun
from tools.ptxrun import hook
from tools.ptxrun.__main__ import main

ROOT = Path(__file__).parents[2]
LARGE_FILTER = {
    "name": "large_filter_with_bias",
    "input": [32, 64, 56, 56],
    "weight": [64, 1, 13, 13],
    "bias": True,
    "padding": 6,
    "groups": 64,
    "dtype": "bfloat16",
    "layout": "contiguous",
    "passes": ["weight_grad"],
}
LABEL = {"name", "pass", "family", "config"}

pytestmark = pytest.mark.ptx


@pytest.fixture
def command(tmp_path, capsys):
    """Runs a command on the layer above. Returns its status and what it printed."""
    (path := tmp_path / "layers.json").write_text(json.dumps([LARGE_FILTER]))
    return lambda name, *flags: (main([name, str(path), *flags]), capsys.readouterr().out)


@pytest.mark.oldest
def test_check_runs_the_whole_layers_binaries_on_a_smaller_one(command):
    status, output = command("check", "--json")
    row = json.loads(output)
    assert (status, row["family"]) == (0, "depthwise_banded_wgrad")
    verdict = {name: value for name, value in row.items() if name not in LABEL}
    assert verdict == {"outcome": "right", "fault": None, "same_binaries": True, "ran": True}


def test_check_gives_tf32_its_own_tolerance(tmp_path, capsys):
    layer = {"input": [2, 32, 16], "weight": [16, 32, 3], "dtype": "float32", "passes": ["forward"]}
    (path := tmp_path / "layers.json").write_text(json.dumps(layer))
    torch.backends.cudnn.allow_tf32 = True
    assert workload.read(path)[0].problem("forward").tf32
    assert main(["check", str(path)]) == 0
    assert "gemm_gather" in capsys.readouterr().out


def test_check_fails_on_a_fault(command, monkeypatch):
    monkeypatch.setattr(hook, "parse", lambda ptx: ptxrun.parse(ptx.replace("bar.sync", "bar.arrive")))
    status, output = command("check")
    assert status == 1
    assert "FAILED depthwise_banded_wgrad: not supported" in output


def test_profile_counts_each_launch(command, tmp_path):
    few_channels = {
        "input": [32, 16, 56, 56],
        "weight": [16, 1, 13, 13],
        "groups": 16,
    }  # So the sums are split.
    (tmp_path / "layers.json").write_text(json.dumps([LARGE_FILTER | few_channels]))
    status, output = command("profile", "--json", "--blocks", "2")
    row = json.loads(output)
    assert status == 0
    assert row.keys() == LABEL | {"floor_us", "bound_us", "least_us", "rough_us", "launches"}
    assert 0 < row["least_us"] <= row["rough_us"]
    summing, reducing = row["launches"]
    assert (summing["kernel"], reducing["kernel"]) == ("depthwise_banded_wgrad", "reduce_splits")
    assert summing.keys() > {*ptxrun.Counts._fields, "issue_us", "l1_us", "dram_us", "tensor_us", "l2_us"}
    assert summing["trips"] == summing["claimed_trips"]
    assert "banded_wgrad.py:" in command("profile", "--blocks", "2", "--lines", "9")[1]


def test_an_unknown_target_is_refused(command):
    with pytest.raises(SystemExit, match="'sm_12' is not one of"):
        command("check", "--target", "sm_12")


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [(None, "there is none on PATH"), ("echo 'g++: error: too old' >&2; exit 1", "error: too old")],
)
def test_a_missing_or_unfit_compiler_is_one_line(compiler, reason, command, tmp_path, monkeypatch):
    if compiler:
        (tmp_path / "g++").write_text(f"#!/bin/sh\n{compiler}\n")
        (tmp_path / "g++").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    ptxrun.require_core.cache_clear()
    with pytest.raises(SystemExit, match=rf"\Aptxrun needs g\+\+ 12 or later, .*{reason}\Z"):
        command("check")


def test_no_plan_passes_into_or_out_of_the_block(triton_backend, launched):
    x, w = torch.randn(2, 8, 40), torch.randn(8, 1, 3)
    interpreted = tconv.conv1d(x, w, groups=8)
    with ptxrun.compiled("sm_80") as runs:
        executed = tconv.conv1d(x, w, groups=8)
    tconv.conv1d(x, w, groups=8)
    assert len({id(plan) for plan in launched}) == 3
    assert [run.kernel.name for run in runs] == [launched[1].candidate.family.name]
    torch.testing.assert_close(executed, interpreted)


@pytest.mark.parametrize(
    ("device", "reason"), [("gfx942", "--device must be cpu"), ("sm_90", "ptxrun needs g++")]
)
def test_pytest_refuses_a_device_that_it_cannot_run(device, reason, monkeypatch):
    monkeypatch.setenv("PATH", "")
    command = [sys.executable, "-m", "pytest", "--device", device, "--collect-only", __file__]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    (line,) = done.stderr.strip().splitlines()
    assert reason in line
