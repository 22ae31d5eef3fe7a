"""What the commands print, and which layers and entries they pick."""

import json

import pytest

import tconv as library
from tconv import terminal
from tconv.cache.store import Store
from tconv.hardware.device import target
from tconv.ops import task_of
from tconv.tuning.entries import entry_for
from tconv.workloads.workload import parse_layer
from tests.commands import rows, tconv
from tests.rigged import plant_estimates, plant_kernel_times
from tests.tasks import default_candidate

LAYER = {"input": [2, 8, 16], "weight": [8, 1, 3], "groups": 8, "bias": True}
LONG = "backbone.stages.3.blocks.11.token_mixer.reparam_conv.depthwise"


@pytest.fixture
def save(inline_workers, tmp_path):
    def save(*layers, name="layers.json"):
        (path := tmp_path / name).write_text(
            json.dumps([LAYER | {"passes": "forward"} | layer for layer in layers])
        )
        return path

    return save


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.cuda
def test_tables_fit_the_terminal_with_a_line_for_each_entry(width, save, simulator, monkeypatch):
    plant_kernel_times(
        monkeypatch, lambda plan: 300 if plan.candidate == default_candidate(plan.problem, plan.info) else 250
    )
    monkeypatch.setenv("COLUMNS", str(width))
    path = save(
        {"modules": ["stem.conv"], "passes": ["forward", "weight_grad"]}, {"modules": [LONG], "bias": False}
    )
    tuned, shown = tconv("tune", path, "--trials", 2).stdout, tconv("cache", "show").stdout
    for text in (tuned, shown):
        assert all(len(line) <= width or " " not in line for line in text.splitlines())
        assert [line.split().count("4.00x") for line in text.splitlines() if "250.0  1000.0" in line] == [
            1
        ] * 3
    assert LONG in tuned.split() and "stem.conv" in tuned.split()
    assert tuned.count("300.0  250.0") == 3
    assert "\nstem.conv forward bf16 CF n2 i16 p0 b  " in shown


def batch_in(row):
    return int(row["name"].split("batch<=")[1].split()[0])


def test_no_cell_is_ever_cut():
    lines, dropped = terminal.table(
        ["name", "us", "more"], [["a" * 9, 1.25, "x"], ["b", 10.0, None]], ["more"], 10
    )
    assert (lines, dropped) == (["name    us", "aaaaaaaaa", "       1.2", "b     10.0"], ["more"])


def test_an_estimate_has_no_ratio(save, monkeypatch):
    plant_estimates(monkeypatch)
    (row,) = rows("tune", save({}), "--trials", 1, "--target", "sm_90")
    assert "ratio" not in row and "ratio" not in tconv("cache", "show").stdout.split()


def test_tune_takes_several_workloads_batches_and_names(save, monkeypatch):
    plant_estimates(monkeypatch)
    first, second = (
        save({"name": "stem"}, {"name": "block"}),
        save({"name": "head", "bias": False}, name="more.json"),
    )
    found = rows(
        "tune", first, second, "--trials", 1, "--only", "st*", "--only", "he*", "--batch", 2, "--batch", 4
    )
    assert [row["name"] for row in found] == ["stem", "stem", "head", "head"]
    assert sorted(map(batch_in, rows("cache", "show"))) == [2, 2, 4, 4]
    assert len(rows("cache", "show", "--only", "batch<=2*bias", "--only", "n4")) == 3
    assert "the names are stem, block, head" in tconv("tune", first, second, "--only", "x", status=2).stderr
    assert "--batch must be at least 1" in tconv("tune", first, "--batch", 0, status=2).stderr


def test_diff_lists_what_two_caches_do_not_share(tmp_path, monkeypatch):
    card = target("sm_90")._replace(name="A card")

    def store(cache, *batches, position=0, winner="triton"):
        for batch in batches:
            task = task_of(parse_layer(LAYER | {"input": [batch, 8, 16]}).problem("forward"))
            entry = entry_for(task, card, "measured", task.candidates(card)[position], 1)
            torch_us = 1000.0 if winner == "triton" else 1.0
            Store(tmp_path / cache).write(entry._replace(winner=winner, triton_us=300.0, torch_us=torch_us))

    store("a", 1, 2, 4, 8)
    tconv("cache", "export", first := tmp_path / "a.json", "--cache", tmp_path / "a")
    store("b", 2, 16)
    store("b", 4, position=1)
    store("b", 8, winner="torch")
    found = {batch_in(row): row["change"] for row in rows("cache", "diff", first, tmp_path / "b")}
    assert found == {1: "only in A", 4: "config", 8: "winner", 16: "only in B"}
    assert "4 of 5 entries differ" in tconv("cache", "diff", first, tmp_path / "b").stdout
    assert tconv("cache", "diff", first, tmp_path / "a").stdout.startswith("0 of 4 entries differ")
    assert "does not exist" in tconv("cache", "diff", first, tmp_path / "c", status=2).stderr

    monkeypatch.setenv("COLUMNS", "80")
    text = tconv("cache", "diff", first, tmp_path / "b").stdout
    one, other = task_of(parse_layer(LAYER).problem("forward")).candidates(card)[:2]
    assert all(len(line) <= 80 or " " not in line for line in text.splitlines())
    assert f"A: {one} B: {other} " in " ".join(text.split())
    assert f"A: {one} B: torch ({one}) " in " ".join(text.split())


def test_version():
    assert tconv("--version").stdout == f"tconv {library.__version__}\n"
