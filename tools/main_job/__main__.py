"""Records a training step, tunes it, exports the cache, and trains on it in a new process.

It runs on the GPU, or else on tools/cudasim. The exit status is 1 unless tuned kernels compute every pass of
the depthwise, grouped and transposed layers, and the classes, logits and losses are plain PyTorch's.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tconv import terminal
from tconv.hardware import gpu
from tconv.launch.tensors import dtype_name
from tools import cudasim
from tools.cudasim import command
from tools.main_job import gaps, pipeline
from tools.main_job.job import Outcome
from tools.main_job.models import TASKS, task_named
from tools.main_job.training import STEPS

_FIGURES = ["passes", "by PyTorch", "classes", "logit gap", "loss", "gap", "wrong gap"]
_NOTE = f"""\
logit gap: the largest difference from PyTorch's, as a share of its largest. Limit: {gaps.LOGIT_TOLERANCE}.
gap: the largest difference from plain PyTorch's loss, as a share of its fall. Limit: {gaps.TOLERANCE}.
wrong gap: the least that a fault planted in the plain model gives ({"; ".join(gaps.FAULTS)})."""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.main_job", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TASKS), help=f"default: {' '.join(TASKS)}")
    parser.add_argument("--trials", type=int, default=2, help="configs to try for each pass; default: 2")
    parser.add_argument("--out", type=Path, help="a folder in which to keep the workloads and the caches")
    given = parser.parse_args(arguments)
    if unknown := [name for name in given.models if name not in TASKS]:
        parser.error(f"no model is named {unknown[0]}; there are {', '.join(TASKS)}")
    if given.trials < 1:
        parser.error("--trials must be at least 1")
    if (device := gpu.current()) is None:
        if cudasim.is_active():
            sys.exit("the simulator shows no card: check CUDA_VISIBLE_DEVICES and CUDASIM_DEVICES")
        command.restart()

    rows, objections = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.out or Path(scratch)).resolve()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder {folder}: {error.strerror}")
        for name in given.models:
            for cells, found in _judged(name, folder, given.trials):
                rows.append([name, *cells, "FAILED" if found else "ok"])
                objections += [f"{name}, {cells[0]}: {objection}" for objection in found]
    print(f"{STEPS} training steps, with the tuned kernels on the {gpu.describe(device).name}")
    lines, _ = terminal.table(["model", "route", "weights", "dtype", *_FIGURES, "verdict"], rows)
    print(*lines, _NOTE, *objections, sep="\n")
    return int(bool(objections))


def _judged(name: str, folder: Path, trials: int) -> Iterator[tuple[list[str], list[str]]]:
    """Each route's cells and objections. A command that fails ends the model's run."""
    task, route = task_named(name), "-"
    try:
        tuned, reference = pipeline.export_tuned(task, folder / name, trials), pipeline.Reference.of(task)
        for route in task.routes:
            outcome = pipeline.deploy(task, route, folder / name, tuned)
            cells = [route, task.weights, dtype_name(task.dtype), *_figures(outcome, reference)]
            yield cells, pipeline.objections(outcome, route, reference)
    except pipeline.StageError as error:
        yield [route, task.weights, dtype_name(task.dtype), *["-"] * len(_FIGURES)], [str(error)]


def _figures(outcome: Outcome, reference: pipeline.Reference) -> list[str]:
    torchs = reference.record
    return [
        f"{outcome.passes} of {reference.due}",
        str(outcome.torch_calls),
        ",".join(map(str, gaps.classes(outcome.logits))) or "-",
        f"{gaps.logit_gap(outcome.logits, torchs.logits):.1e}" if outcome.logits else "-",
        f"{outcome.losses[0]:.4f} to {outcome.losses[-1]:.4f}",
        f"{gaps.gap(outcome.losses, torchs.losses):.1e}",
        f"{reference.wrong_gap:.1e}",
    ]


if __name__ == "__main__":
    sys.exit(main())
