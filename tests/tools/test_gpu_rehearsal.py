"""`make gpu-check` on the simulator: whole, and in a Python that has only the packages that it asks for."""

import json
import re
import subprocess
import sys

import pytest

from tconv.cache.store import Store
from tconv.hardware.device import SIMULATION_NOTE
from tconv.ops.conv.layer import PASSES
from tconv.workloads import workload
from tests.tools import bare
from tests.tools.test_gpu_check import STEPS
from tools.gpu_check import steps as gpu_steps
from tools.gpu_check.steps import ROOT


def steps_of(piece, folder):
    """Runs every piece. Gives each step's record by its name."""
    for _ in range(6):
        run = piece()
        assert run.returncode == 0, run.stdout + run.stderr
    assert f"{folder} is complete." in run.stdout
    return {step["name"]: step for step in json.loads((folder / "run.json").read_text())["steps"]}


@pytest.mark.cuda
@pytest.mark.slow
def test_every_step_passes_and_no_time_is_called_a_timing(simulator, tmp_path):
    command = [sys.executable, "-m", "tools.gpu_check", out := tmp_path / "out"]
    steps = steps_of(lambda: subprocess.run(command, cwd=ROOT, text=True, capture_output=True), out)
    assert {name: step["status"] for name, step in steps.items()} == dict.fromkeys(STEPS, 0)
    for name in ("each family", "race and graph capture", "other kernel tests", "64-bit offsets"):
        assert re.match(r"\d+ passed(, \d+ warnings?)? in", steps[name]["last_line"]), name
    assert re.match(r"The [1-9]\d kernels of 30 passes", steps["the model's kernels"]["last_line"])
    assert "Kernels serve 17 of 17" in (out / "log.txt").read_text()
    assert [len(row["trials"]) for row in steps["estimates"]["estimates"]] == [2] * 3

    rows = [row for row in json.loads((out / "bench.json").read_text())["rows"] if row["speedup"]]
    assert len({row["class"] for row in rows}) == 10
    assert len({(row["layout"], row["pass"]) for row in rows}) == 6
    keys = [entry.key for entry in Store(out / "tuned.json").entries()]
    raced = [key.kind for key in keys]
    assert "fused_backward" in raced
    assert sum(key.kind == "fused_forward" and key.identity.groups == 1 for key in keys) == 2
    assert sum(kind in ("fprop", "dgrad", "wgrad") for kind in raced) >= len(
        workload.read(gpu_steps.MODEL_LAYERS)
    ) * len(PASSES)

    pages = [(out / name).read_text() for name in ("README.md", "bench.md")]
    assert re.search(r"^    mobilenet_v2 .* \d+\.\d\d$", pages[0], re.M)
    assert re.search(r"^    efficientnet_b0 (.* to .*){4} \d+\.\d\d$", pages[0], re.M)
    assert "| tconv run, from an export after --wider |" in pages[0]
    assert all(SIMULATION_NOTE in page for page in pages)
    assert not re.search("GPU timing|Measured", "".join([*pages, (out / "log.txt").read_text()]))


@pytest.mark.cuda
@pytest.mark.slow
def test_the_check_runs_from_wheels_without_optuna_and_says_what_it_lacks(simulator, tmp_path):
    python, wheels = bare.python(tmp_path / "bare"), bare.wheels(tmp_path / "wheels", *bare.CARRIED)
    arguments = (python, bare.checkout(tmp_path), "gpu-check", f"WHEELS={wheels}", f"OUT={tmp_path}/out")
    steps = steps_of(lambda: bare.make(*arguments), tmp_path / "out")
    lacks = (
        "Missing packages: tuning needs optuna, colorlog; estimates needs optuna, colorlog; "
        "other kernel tests skips some without expecttest, optuna, colorlog; "
        "adopted kernels needs optuna, colorlog."
    )
    assert lacks in (tmp_path / "out/README.md").read_text()
    assert [name for name, step in steps.items() if step["status"] != 0] == [
        "tuning",
        "estimates",
        "adopted kernels",
    ]
    assert re.match(r"\d+ passed, \d+ skipped", steps["other kernel tests"]["last_line"])


@pytest.mark.slow
def test_the_steps_select_every_quick_kernel_test_once(tmp_path):
    def collected(*arguments):
        output = subprocess.check_output([sys.executable, *map(str, arguments), "--co"], cwd=ROOT, text=True)
        return [line for line in output.splitlines() if re.match(r"tests/\S+::", line)]

    phases = gpu_steps.quick_phases(
        gpu_steps.Machine("cpu", 1, 0), tmp_path, tmp_path, gpu_steps.full_sizes()
    )
    steps = [step for phase in phases for step in phase]
    found = [test for step in steps if "pytest" in step.needs for test in collected(*step.arguments(60))]
    assert sorted(found) == sorted(collected("-m", "pytest", "-q", "-m", "kernel and not (long or slow)"))
