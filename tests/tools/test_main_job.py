"""The main job on its smallest model, and that its verdict notices each way of going wrong."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("torchvision")

import tconv
from tconv.launch.plan import Plan
from tools.main_job import __main__ as command
from tools.main_job import job, losses, pipeline
from tools.main_job.models import TASKS

NAME, CPU = "resnext_block", torch.device("cpu")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The command's output, and the cache that it exported."""
    folder = tmp_path_factory.mktemp("main_job")
    words = [sys.executable, "-m", "tools.main_job", NAME, "--trials", "1", "--out", folder]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(words, cwd=pipeline.ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, folder / f"{NAME}.tuned.json"


def objections(**options):
    with tconv.options(**options):
        return pipeline.judge(NAME, CPU, job.run(TASKS[NAME], CPU)).objections()


@pytest.mark.ptx
@pytest.mark.long
class TestOnCompiledKernels:
    def test_every_pass_executes_its_ptx_and_the_loss_follows_torchs(self, finished):
        title, _, row, *_ = finished[0].splitlines()
        assert title.endswith("as sm_90 PTX on the CPU")
        name, _, passes, _, due, ptx_runs, by_torch, first, _, last, gap, wrong_gap, verdict = row.split()
        assert (name, passes, due, by_torch, verdict) == (NAME, "12", "12", "0", "ok")
        assert int(ptx_runs) >= 12
        assert float(last) < 0.8 * float(first)
        assert float(gap) <= losses.TOLERANCE < float(wrong_gap) / 5

    @pytest.mark.parametrize("kind", ["dgrad", "wgrad"])
    def test_a_kernel_with_a_wrong_gradient_fails_it(self, kind, finished, monkeypatch):
        def mirrored(plan, *operands, run=Plan.__call__):
            result, *others = run(plan, *operands)
            return result.copy_(result.flip(-1)) if plan.problem.kind == kind else result, *others

        monkeypatch.setattr(Plan, "__call__", mirrored)
        (objection,) = objections(backend="triton", on_miss="error", cache=str(finished[1]))
        assert "leave PyTorch's" in objection

    def test_passes_that_torch_serves_fail_it(self):
        assert objections(backend="torch") == [
            "the kernels computed 0 of 12 passes",
            "PyTorch served 8 calls",
        ]

    def test_configs_that_were_not_exported_fail_it(self, finished):
        assert objections(backend="triton") == ["12 passes ran a config that was not exported"]

    def test_a_miss_fails_the_command(self, finished, tmp_path, monkeypatch, capsys):
        exported = json.loads(finished[1].read_text())
        del exported["entries"][0]
        (tmp_path / "fewer.json").write_text(json.dumps(exported))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(pipeline, "export_tuned", lambda *arguments: tmp_path / "fewer.json")
        assert command.main([NAME]) == 1
        output = capsys.readouterr().out
        assert output.splitlines()[2].endswith("FAILED")
        assert "has no entry for" in output


@pytest.mark.parametrize(
    ("own", "by_torch", "gap"),
    [([3, 2.5, 1], [3, 2, 1], 0.25), ([3, math.nan, 1], [3, 2, 1], math.inf), ([1, 1], [1, 1], math.inf)],
)
def test_the_gap_is_a_share_of_the_fall_and_needs_one(own, by_torch, gap):
    assert losses.gap(own, by_torch) == gap


def test_a_launch_without_its_ptx_and_a_blind_tolerance_are_objections():
    outcome = job.Outcome([2.0, 1.0], passes=3, tuned_passes=3, launches=4, ptx_runs=3, torch_calls=0)
    found = pipeline.Result(outcome, 3, [2.0, 1.0], wrong_gap=losses.TOLERANCE).objections()
    assert found == ["3 of 4 launches executed their PTX", "a wrong gradient would pass too"]


@pytest.mark.parametrize(("word", "cause"), [("vgg", "no model is named vgg"), ("--trials=0", "at least 1")])
def test_bad_arguments_are_named(word, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([word])
    assert cause in capsys.readouterr().err
