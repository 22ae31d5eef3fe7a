"""The main job's smallest real parts, and that its verdict notices each way of going wrong."""

import json
import math
import re
import subprocess
import sys
import warnings

import pytest
import torch

pytest.importorskip("timm")

import tconv
from tconv import memos
from tconv.launch.plan import Plan
from tools.main_job import __main__ as command
from tools.main_job import gaps, job, models, pipeline
from tools.main_job.training import COMPILED, CONVERTED, Record

BLOCK, TAIL = "resnext_block", "mobilenet_v2_tail"
MILITARY_UNIFORM = 652


def rows_of(output):
    headings, *rows = (re.split(" {2,}", line) for line in output.splitlines()[1:] if "  " in line)
    return [dict(zip(headings, row, strict=True)) for row in rows if len(row) == len(headings)]


@pytest.mark.cuda
@pytest.mark.long
def test_a_pretrained_models_tail_is_tuned_and_trained_by_both_routes(device):
    words = [sys.executable, "-m", "tools.main_job", TAIL, "--trials", "1"]
    done = subprocess.run(words, cwd=pipeline.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = rows_of(done.stdout)
    assert [row["route"] for row in rows] == [CONVERTED, COMPILED]
    for row in rows:
        assert (row["passes"], row["by PyTorch"], row["verdict"]) == ("13 of 13", "0", "ok")
        assert float(row["gap"]) <= gaps.TOLERANCE < float(row["wrong gap"]) / 5
        if row["weights"] == "pretrained":
            assert row["classes"].startswith(f"{MILITARY_UNIFORM},")
        else:
            warnings.warn(re.search(".*random ones serve.*", done.stderr)[0], stacklevel=1)


@pytest.mark.cuda
@pytest.mark.long
def test_the_verdict_notices_each_fault(device, tmp_path, monkeypatch, capsys):
    """One test, since its parts share a tuning run."""
    task = models.task_named(BLOCK)
    tuned, reference = pipeline.export_tuned(task, tmp_path / BLOCK, 1), pipeline.Reference.of(task)
    deployed = {"backend": "triton", "on_miss": "error", "cache": tuned}

    def objections(**options):
        memos.forget()
        with tconv.options(**options):
            return pipeline.objections(job.run(task, CONVERTED), CONVERTED, reference)

    assert objections(**deployed) == []
    assert objections(backend="torch") == ["the kernels computed 0 of 12 passes", "PyTorch served 8 calls"]
    assert objections(backend="triton") == ["12 passes ran a config that was not exported"]

    for kind in ("dgrad", "wgrad"):

        def mirrored(plan, *operands, run=Plan.__call__, kind=kind):
            result, *others = run(plan, *operands)
            return result.copy_(result.flip(-1)) if plan.problem.kind == kind else result, *others

        with monkeypatch.context() as patch:
            patch.setattr(Plan, "__call__", mirrored)
            (objection,) = objections(**deployed)
        assert "leave PyTorch's" in objection

    exported = json.loads(tuned.read_text())
    # In every layout, since one that differs in a single tensor's would stand in.
    lost = exported["entries"][0]["problem"]
    exported["entries"] = [entry for entry in exported["entries"] if entry["problem"] != lost]
    (fewer := tmp_path / "fewer.json").write_text(json.dumps(exported))
    monkeypatch.setattr(pipeline, "export_tuned", lambda *arguments: fewer)
    assert command.main([BLOCK]) == 1
    output = capsys.readouterr().out
    assert [row["verdict"] for row in rows_of(output)] == ["FAILED"]
    assert "has no entry for" in output


@pytest.fixture
def no_network(monkeypatch):
    def offline(name, pretrained=False, create=models.timm.create_model):
        if pretrained:
            raise OSError("no network\nand more")
        return create(name)

    monkeypatch.setattr(models.timm, "create_model", offline)


@pytest.mark.cuda
@pytest.mark.long
def test_a_wrong_gradient_shows_with_random_weights_too(device, no_network):
    assert pipeline.Reference.of(models.task_named(TAIL)).wrong_gap > 5 * gaps.TOLERANCE


def test_random_weights_serve_where_the_trained_ones_cannot_be_had(no_network, capsys):
    task = models.task_named("mobilenet_v2")
    assert capsys.readouterr().err.endswith("so random ones serve. OSError: no network\n")
    assert task.weights == "random"
    with torch.no_grad():
        assert task.model(task.batch).shape == (2, 1000)


@pytest.mark.parametrize(
    ("own", "by_torch", "gap"),
    [([3, 2.5, 1], [3, 2, 1], 0.25), ([3, math.nan, 1], [3, 2, 1], math.inf), ([1, 1], [1, 1], math.inf)],
)
def test_the_gap_is_a_share_of_the_fall_and_needs_one(own, by_torch, gap):
    assert gaps.gap(own, by_torch) == gap


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        ({"executed": 3}, "3 of 4 launches executed their PTX"),
        ({"fused_passes": 0}, "0 of 3 passes were fused"),
        ({"logits": [[1.0, 1.0001]]}, "the classes [1] are not PyTorch's [0]"),
        ({"logits": [[1.0, 0.9]]}, "the logits differ from PyTorch's by 1.0e-01"),
        ({"logits": [[1.0, math.nan]]}, "the logits differ from PyTorch's by nan"),
        ({"wrong_gap": gaps.TOLERANCE}, "a wrong gradient would pass too"),
    ],
)
def test_each_figure_has_its_objection(change, objection):
    record = Record([[1.00005, 1.00004]], [2.0, 1.0])
    right = job.Outcome(*record, 3, 3, 3, launches=4, executed=4, torch_calls=0)
    assert pipeline.objections(right, COMPILED, pipeline.Reference(record, 3, 1.0)) == []
    change = dict(change)
    reference = pipeline.Reference(record, 3, change.pop("wrong_gap", 1.0))
    assert pipeline.objections(right._replace(**change), COMPILED, reference) == [objection]


@pytest.mark.parametrize(("word", "cause"), [("vgg", "no model is named vgg"), ("--trials=0", "at least 1")])
def test_bad_arguments_are_named(word, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([word])
    assert cause in capsys.readouterr().err
