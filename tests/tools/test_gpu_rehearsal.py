"""`make gpu-check` on the fake GPU, in a Python that has only the packages that the check asks for."""

import json
import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tconv.cache.store import Store
from tconv.workloads import workload
from tools.gpu_check import steps as gpu_steps
from tools.gpu_check.steps import ROOT

pytestmark = pytest.mark.slow

PACKAGES = ["torch", "triton", "numpy", "rich", "typer", "pytest", "pytest-xdist", "hypothesis"]
PACKAGES += ["matplotlib", "timm", "torchvision", "transformers"]


def with_their_needs(names):
    waiting, found = [(name, "") for name in names], {}
    while waiting:
        name, extra = wanted = waiting.pop()
        if wanted not in found:
            found[wanted] = metadata.distribution(name)
            for need in map(Requirement, found[wanted].requires or []):
                if need.marker is None or need.marker.evaluate({"extra": extra}):
                    waiting += [(need.name, extra) for extra in ("", *need.extras)]
    return found.values()


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """A virtual environment of links to this one's packages."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for package in with_their_needs(PACKAGES):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    python = folder / "bin" / "python"
    for name in ("optuna", "colorlog", "expecttest", "tconv"):
        assert subprocess.run([python, "-I", "-c", f"import {name}"], capture_output=True).returncode == 1
    return python


def test_the_check_runs_without_optuna_and_says_what_it_lacks(bare_python, tmp_path):
    command = [bare_python, "-m", "tests.tools.gpu_rehearsal", tmp_path / "out"]
    run = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
    assert run.returncode == 0, run.stdout + run.stderr
    lacks = (
        "Missing packages: tuning needs optuna, colorlog; estimates needs optuna, colorlog; "
        "other kernel tests skips some without expecttest, optuna, colorlog."
    )
    assert run.stdout.splitlines()[0] == lacks

    steps = {step["name"]: step for step in json.loads((tmp_path / "out/run.json").read_text())["steps"]}
    assert [name for name, step in steps.items() if step["status"] != 0] == ["tuning", "estimates"]
    assert steps["each family"]["last_line"].startswith("2 passed in")
    assert steps["the model's kernels"]["last_line"] == "compiled 30 of 30 passes"
    assert re.match(r"1 passed, \d+ skipped in", steps["other kernel tests"]["last_line"])
    assert steps["64-bit offsets"]["last_line"].startswith("3 passed in")

    rows = json.loads((tmp_path / "out/bench.json").read_text())["rows"]
    assert len({(row["class"], row["layout"], row["pass"]) for row in rows if row["speedup"]}) == 60
    raced = [entry.key.kind for entry in Store(tmp_path / "out/tuned.json").entries()]
    assert raced.count("fused_forward") == 1
    assert len(raced) - 1 - raced.count("fused_backward") == len(workload.read(gpu_steps.MODEL_LAYERS)) * len(
        workload.PASSES
    )
    readme = (tmp_path / "out/README.md").read_text()
    assert lacks in readme
    assert re.search(r"^    mobilenet_v2 .* \d+\.\d\d$", readme, re.M)


def test_the_steps_select_every_quick_kernel_test_once(tmp_path):
    def collected(*arguments):
        output = subprocess.check_output([sys.executable, *map(str, arguments), "--co"], cwd=ROOT, text=True)
        return [line for line in output.splitlines() if re.match(r"tests/\S+::", line)]

    steps = gpu_steps.quick_steps(gpu_steps.Machine("cpu", 1, 0), tmp_path, tmp_path)
    found = [test for step in steps if "pytest" in step.needs for test in collected(*step.arguments(60))]
    assert sorted(found) == sorted(collected("-m", "pytest", "-q", "-m", "kernel and not (long or slow)"))
