"""What the commands print, and which layers and entries they pick."""

import json

import pytest

import tconv as library
from tconv import terminal
from tconv.hardware import gpu
from tests.commands import rows, tconv
from tests.tasks import default_candidate

LAYER = {"input": [128, 96, 2, 2], "weight": [96, 1, 7, 7], "padding": 3, "groups": 96, "bias": True}
LONG = "backbone.stages.3.blocks.11.token_mixer.reparam_conv.depthwise"


@pytest.fixture
def save(fake_gpu, tmp_path):
    fake_gpu.skip_the_interpreter()
    fake_gpu.kernel_time = lambda plan: gpu.Timing(
        300 if plan.candidate == default_candidate(plan.problem, plan.info) else 250, 0
    )

    def save(*layers, name="layers.json"):
        (path := tmp_path / name).write_text(
            json.dumps([LAYER | {"passes": "forward"} | own for own in layers])
        )
        return path

    return save


@pytest.mark.parametrize("width", [80, 120])
def test_tables_fit_the_terminal_with_a_line_for_each_entry(width, save, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    path = save(
        {"modules": ["stem.conv"], "passes": ["forward", "weight_grad"]}, {"modules": [LONG], "bias": False}
    )
    tuned, shown = tconv("tune", path, "--trials", 2).stdout, tconv("cache", "show").stdout
    for text in (tuned, shown):
        assert all(len(line) <= width or " " not in line for line in text.splitlines())
        assert [
            line.split().count("4.00x") for line in text.splitlines() if "300.0  250.0  1000.0" in line
        ] == [1] * 3
    assert LONG in tuned.split() and "stem.conv" in tuned.split()
    assert "\nfprop bf16 CF n128 i2 c96 k7 b  tconv" in shown


def test_no_cell_is_ever_cut():
    lines, dropped = terminal.table(
        ["name", "us", "more"], [["a" * 9, 1.25, "x"], ["b", 10.0, None]], ["more"], 10
    )
    assert (lines, dropped) == (["name    us", "aaaaaaaaa", "       1.2", "b     10.0"], ["more"])


def test_an_estimate_has_no_ratio(save):
    (row,) = rows("tune", save({"input": [2, 96, 2, 2]}), "--trials", 1, "--target", "sm_90")
    assert "ratio" not in row and "ratio" not in tconv("cache", "show").stdout.split()


def test_tune_takes_several_workloads_batches_and_names(save):
    first, second = (
        save({"name": "stem"}, {"name": "block"}),
        save({"name": "head", "bias": False}, name="more.json"),
    )
    found = rows(
        "tune", first, second, "--trials", 1, "--only", "st*", "--only", "he*", "--batch", 2, "--batch", 4
    )
    assert [row["name"] for row in found] == ["stem", "stem", "head", "head"]
    assert (
        sorted(row["name"].split()[3] for row in rows("cache", "show")) == ["batch<=2"] * 2 + ["batch<=4"] * 2
    )
    assert len(rows("cache", "show", "--only", "batch<=2*bias", "--only", "n4")) == 3
    assert "the names are stem, block, head" in tconv("tune", first, second, "--only", "x", status=2).stderr
    assert "--batch must be at least 1" in tconv("tune", first, "--batch", 0, status=2).stderr


def test_diff_lists_what_two_caches_do_not_share(save, fake_gpu, tmp_path):
    def tune(cache, *batches, trials=1):
        tconv(
            "tune",
            save({}),
            "--cache",
            tmp_path / cache,
            "--trials",
            trials,
            *(f"--batch={n}" for n in batches),
        )

    tune("a", 1, 2, 4, 8)
    tconv("cache", "export", first := tmp_path / "a.json", "--cache", tmp_path / "a")
    tune("b", 2, 16), tune("b", 4, trials=2)
    fake_gpu.torch_time = gpu.Timing(1.0, 1.0)
    tune("b", 8)
    found = {
        row["name"].split()[3][7:]: row["change"] for row in rows("cache", "diff", first, tmp_path / "b")
    }
    assert found.pop("4") in ("config", "winner")
    assert found == {"1": "only in A", "8": "winner", "16": "only in B"}
    assert "4 of 5 entries differ" in tconv("cache", "diff", first, tmp_path / "b").stdout
    assert tconv("cache", "diff", first, tmp_path / "a").stdout.startswith("0 of 4 entries differ")
    assert "does not exist" in tconv("cache", "diff", first, tmp_path / "c", status=2).stderr


def test_version():
    assert tconv("--version").stdout == f"tconv {library.__version__}\n"
