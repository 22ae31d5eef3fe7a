"""One model's way from a recorded step to a training job, by tconv's public commands, and its verdict."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import tconv
from tconv.ops.conv.layer import PASSES
from tools import cudasim
from tools.main_job import gaps, training
from tools.main_job.job import Outcome
from tools.main_job.training import COMPILED, PLAIN, STEPS, Record, Task

ROOT = Path(__file__).parents[2]


class StageError(Exception):
    """A command has failed."""


class Reference(NamedTuple):
    """What plain PyTorch makes of a task."""

    record: Record
    due: int
    """The passes of the model's depthwise, grouped and transposed layers, over the whole job."""
    wrong_gap: float

    @classmethod
    def of(cls, task: Task) -> "Reference":
        layers, record = sum(map(training.is_for_tconv, task.model.modules())), training.run(task, PLAIN)
        due = layers * (STEPS * len(PASSES) + task.classifies)
        return cls(record, due, gaps.least_wrong_gap(task, record.losses))


def objections(outcome: Outcome, route: str, reference: Reference) -> list[str]:
    logits, losses, passes, tuned, fused, launches, executed, torch_calls = outcome
    (torchs_logits, torchs_losses), due, wrong_gap = reference
    classes, torchs_classes = gaps.classes(logits), gaps.classes(torchs_logits)
    gap, logit_gap = gaps.gap(losses, torchs_losses), gaps.logit_gap(logits, torchs_logits)
    checks = {
        f"the kernels computed {passes} of {due} passes": passes == due,
        f"{passes - tuned} passes ran a config that was not exported": tuned == passes,
        f"{fused} of {passes} passes were fused": fused == (passes if route == COMPILED else 0),
        f"{executed} of {launches} launches executed their PTX": executed in (None, launches),
        f"PyTorch served {torch_calls} calls": torch_calls == 0,
        f"the classes {classes} are not PyTorch's {torchs_classes}": classes == torchs_classes,
        f"the logits differ from PyTorch's by {logit_gap:.1e}": logit_gap <= gaps.LOGIT_TOLERANCE,
        f"the losses {losses} leave PyTorch's {torchs_losses}": gap <= gaps.TOLERANCE,
        "a wrong gradient would pass too": wrong_gap > gaps.TOLERANCE,
    }
    return [objection for objection, holds in checks.items() if not holds]


def export_tuned(task: Task, stem: Path, trials: int) -> Path:
    """Records a step by each route, tunes its layers, and gives the exported cache."""
    layers, cache, tuned = (Path(f"{stem}.{end}") for end in ("layers.json", "cache", "tuned.json"))
    torch.compiler.reset()
    with tconv.record(layers), tconv.options(backend="torch"):
        for route in task.routes:
            training.run(task, route, steps=1)
    _run("tconv", "tune", layers, "--cache", cache, "--trials", trials)
    _run("tconv", "cache", "export", tuned, "--cache", cache)
    return tuned


def deploy(task: Task, route: str, stem: Path, tuned: Path) -> Outcome:
    """Trains in a new process. Under `auto`, a real GPU would leave layers this small to PyTorch."""
    backend = "auto" if cudasim.is_active() else "triton"
    torch.save(task, saved := Path(f"{stem}.pt"))
    variables = {"TCONV_CACHE": str(tuned), "TCONV_ON_MISS": "error", "TCONV_BACKEND": backend}
    return Outcome(**json.loads(_run("tools.main_job.job", saved, route, **variables).splitlines()[-1]))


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
