"""`--length` and `--size`: what the commands print, and that a step then waits for nothing."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tconv.hardware import gpu
from tconv.launch import estimate
from tconv.launch.figures import Estimate
from tconv.launch.plan import Plan
from tests.cli import varying_steps
from tests.commands import rows, tconv
from tests.rigged import plant_estimates, plant_times

LINE = {"name": "line", "input": [2, 8, 16], "weight": [8, 1, 3], "groups": 8, "passes": "forward"}
IMAGE = LINE | {"name": "image", "input": [2, 8, 32, 32], "weight": [8, 1, 3, 3], "padding": 1}
INNER = IMAGE | {"name": "inner", "input": [2, 8, 16, 16], "bias": True}


@pytest.fixture
def save(inline_workers, tmp_path):
    def save(*layers):
        (path := tmp_path / "layers.json").write_text(json.dumps(layers))
        return path

    return save


@pytest.fixture
def tune(save, monkeypatch):
    plant_estimates(monkeypatch)
    return lambda layers, *more: ("tune", save(*layers), "--trials", 1, "--target", "sm_90", *more)


def sizes_in(found):
    return [(row["name"], *row["size"]) for row in found]


def test_ranges_repeat_and_each_reaches_its_own_layers(tune):
    found = rows(*tune([LINE, IMAGE], "--length", "20-40", "--length", 512, "--size", "24x48"))
    assert sizes_in(found) == [("line", 31), ("line", 39), ("line", 512), ("image", 24, 48)]
    assert sizes_in(rows(*tune([LINE, IMAGE], "--length", 50))) == [("line", 50), ("image", 32, 32)]


def test_inner_layers_follow_the_models_input(tune):
    command = tune([IMAGE, INNER], "--size", "24:32", "--only", "inner")
    assert sizes_in(rows(*command)) == [("inner", 16, 16)]
    assert "to have been recorded at 32x32" in tconv(*command).stderr
    command = tune([IMAGE, INNER], "--size", 96)
    assert "add --recorded-at" in tconv(*command, status=2).stderr
    assert sizes_in(rows(*command, "--recorded-at", 64)) == [("image", 48, 48), ("inner", 24, 24)]


@pytest.mark.parametrize("command", ["tune", "compile"])
@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ([IMAGE], ["--length", "8:16"], "--length 8:16 applies to no layer: they are 2D, so use --size"),
        ([LINE], ["--size", "8:16"], "applies to no layer: they are 1D, so use --length"),
        ([LINE, IMAGE], ["--size", "8:16", "--only", "line"], "applies to no layer"),
        ([IMAGE], ["--size", "8x8x8"], "it has three axes"),
        ([LINE], ["--length", "1:2"], "no input from 1 to 2 fits its filter"),
        ([IMAGE], ["--recorded-at", "64"], "--recorded-at needs --size or --length"),
        ([IMAGE], ["--size", "8", "--recorded-at", "8:9"], "must be one size"),
        ([IMAGE], ["--size", "1:1000000"], "limit of 8192"),
        ([IMAGE | {"input": [1, 8, 8, 8, 8], "weight": [8, 1, 3, 3, 3]}], ["--size", "1:8192"], "of 50000"),
    ],
)
def test_a_range_that_cannot_be_meant_is_refused(command, layers, options, message, save):
    assert message in tconv(command, save(*layers), *options, status=2).stderr


def test_rows_and_progress_show_the_size_and_the_same_bound(tune, monkeypatch):
    command = tune([LINE], "--length", "20:40", "--batch", 2, "--batch", 4)
    monkeypatch.setattr(estimate, "estimate", lambda *_: Estimate(32, 0, 0, 1.0, 7.0, strain_us=2.0))
    result = tconv(*command)
    for name in ("line n2 i31", "line n2 i39", "line n4 i31", "line n4 i39"):
        assert f"{name} forward: 1 of 1 trials; bound 7.0 us, estimated" in result.stderr
        assert re.search(rf"^{name} +forward +7\.0 ", result.stdout, re.MULTILINE)
    assert "9.0" not in result.stderr


@pytest.mark.cuda
def test_rows_and_progress_show_the_same_times(save, simulator, monkeypatch):
    def timing_of(call):
        """The GPU gets slower, so the final's times are not the trials'."""
        laps.append(call)
        return gpu.Timing(len(laps) / 10 + (100 if isinstance(getattr(call, "func", 0), Plan) else 900), 10.0)

    laps = []
    plant_times(monkeypatch, timing_of)
    result = tconv("tune", save(LINE), "--trials", 2, "--length", 20)
    best, default, torch = re.search(r"best (\S+), default (\S+), torch (\S+) us", result.stderr).groups()
    assert re.search(rf"^line i20 +forward +tconv +{default} +{best} +{torch} ", result.stdout, re.MULTILINE)


def test_compile_shows_sizes_and_says_what_is_not_tuned(save, monkeypatch):
    monkeypatch.setattr("tconv.workloads.compiling.launches_of", lambda *_: [])
    command = ("compile", save(LINE | {"layout": "channels_last"}), "--length", "20:40", "--target", "sm_90")
    assert {row["size"][0] for row in rows(*command)} >= {32, 40}
    result = tconv(*command)
    assert "1 passes at --length 20:40" in result.stdout
    assert "line: some sizes have no entry" in result.stderr


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "served_from"),
    [
        pytest.param(name, ("folder", "file")[at % 2], marks=pytest.mark.slow if at else pytest.mark.long)
        for at, name in enumerate(varying_steps.KINDS)
    ],
)
def test_forty_steps_within_the_range_neither_race_nor_compile(name, served_from, simulator, tmp_path):
    environment = os.environ | {"TCONV_CACHE": str(tmp_path / "tuned"), "TRITON_HOME": str(tmp_path / "a")}
    environment.pop("TRITON_CACHE_DIR", None)

    def output_of(*arguments):
        command = [sys.executable, "-m", *map(str, arguments)]
        return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)

    path, options = tmp_path / "layers.json", varying_steps.KINDS[name].options
    output_of(varying_steps.__name__, name, path)
    output_of("tconv", "tune", path, "--trials", 2, *options)
    if served_from == "file":
        output_of("tconv", "cache", "export", file := tmp_path / "tuned.json")
        environment["TCONV_CACHE"] = str(file)
    environment["TRITON_HOME"] = str(tmp_path / "b")  # Without what the search has compiled.
    output_of("tconv", "compile", path, *options)
    found = json.loads(output_of(varying_steps.__name__, name))
    assert found == {"races": 0, "compiles": 0, "stalled": 0, "served": 40}
