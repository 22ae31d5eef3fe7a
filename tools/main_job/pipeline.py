"""One model's way from a recorded step to a training job, by tconv's public commands, and its verdict."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import tconv
from tconv.workloads.workload import PASSES
from tools.main_job import losses
from tools.main_job.job import Outcome
from tools.main_job.models import STEPS, TASKS, fresh_model, is_for_tconv, train

ROOT = Path(__file__).parents[2]


class StageError(Exception):
    """A command has failed."""


class Result(NamedTuple):
    outcome: Outcome
    due: int
    """The passes of the model's depthwise, grouped and transposed layers, over all steps."""
    by_torch: list[float]
    """The plain model's losses."""
    wrong_gap: float

    @property
    def gap(self) -> float:
        return losses.gap(self.outcome.losses, self.by_torch)

    def objections(self) -> list[str]:
        _, passes, tuned_passes, launches, ptx_runs, torch_calls = self.outcome
        checks = {
            f"the kernels computed {passes} of {self.due} passes": passes == self.due,
            f"{passes - tuned_passes} passes ran a config that was not exported": tuned_passes == passes,
            f"{ptx_runs} of {launches} launches executed their PTX": ptx_runs in (None, launches),
            f"PyTorch served {torch_calls} calls": torch_calls == 0,
            f"the losses {self.outcome.losses} leave PyTorch's {self.by_torch}": self.gap <= losses.TOLERANCE,
            "a wrong gradient would pass too": self.wrong_gap > losses.TOLERANCE,
        }
        return [objection for objection, holds in checks.items() if not holds]


def export_tuned(name: str, where: torch.device, folder: Path, trials: int) -> Path:
    """Records a step of the plain model, tunes its layers, and gives the exported cache."""
    layers, cache, tuned = (folder / f"{name}.{end}" for end in ("layers.json", "cache", "tuned.json"))
    with tconv.record(layers):
        train(TASKS[name], fresh_model(TASKS[name], where), steps=1)
    _run("tconv", "tune", layers, "--cache", cache, "--trials", trials)
    _run("tconv", "cache", "export", tuned, "--cache", cache)
    return tuned


def deploy(name: str, tuned: Path) -> Outcome:
    """Trains in a new process. Under `auto`, a GPU would leave layers this small to PyTorch."""
    variables = {"TCONV_CACHE": str(tuned), "TCONV_ON_MISS": "error", "TCONV_BACKEND": "triton"}
    return Outcome(**json.loads(_run("tools.main_job.job", name, **variables).splitlines()[-1]))


def judge(name: str, where: torch.device, outcome: Outcome) -> Result:
    task = TASKS[name]
    model = fresh_model(task, where)
    due = STEPS * len(PASSES) * sum(map(is_for_tconv, model.modules()))
    by_torch = train(task, model)
    return Result(outcome, due, by_torch, losses.least_wrong_gap(task, where, by_torch))


def _run(module: str, *arguments: object, **variables: str) -> str:
    words = ["-m", module, *map(str, arguments)]
    line = " ".join([*(f"{name}={value}" for name, value in variables.items()), "python", *words])
    print("$", line, file=sys.stderr, flush=True)
    environment = {**os.environ, **variables}
    done = subprocess.run([sys.executable, *words], cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        last_lines = "\n".join(done.stderr.splitlines()[-12:])
        raise StageError(f"`{line}` exited with status {done.returncode}:\n{last_lines}")
    return done.stdout
