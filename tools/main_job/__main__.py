"""Records a training step, tunes it, exports the cache, and trains on it in a new process.

Without a GPU every pass of a depthwise, grouped or transposed layer executes its sm_90 PTX on the CPU. The
exit status is 1 unless the tuned kernels compute every such pass and the loss follows plain PyTorch's.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tconv.conv.problem import dtype_name
from tconv.hardware import gpu
from tools import ptxrun
from tools.main_job import losses, pipeline
from tools.main_job.job import TARGET, prepare_device
from tools.main_job.models import STEPS, TASKS

_HEADINGS = ["model", "dtype", "passes", "PTX runs", "by PyTorch", "loss", "gap", "wrong gap", "verdict"]
_NOTE = f"""\
gap: the largest difference from plain PyTorch's loss, as a share of its fall. Limit: {losses.TOLERANCE}.
wrong gap: the least that a fault planted in the plain model gives ({"; ".join(losses.FAULTS)})."""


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

    where, rows, objections = prepare_device(), [_HEADINGS], []
    if where.type == "cpu":
        _require_ptxrun()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.out or Path(scratch)).resolve()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder {folder}: {error.strerror}")
        for name in given.models:
            try:
                outcome = pipeline.deploy(name, pipeline.export_tuned(name, where, folder, given.trials))
            except pipeline.StageError as error:
                cells, found = ["-"] * (len(_HEADINGS) - 3), [str(error)]
            else:
                result = pipeline.judge(name, where, outcome)
                cells, found = _cells(result), result.objections()
            rows.append([name, dtype_name(TASKS[name].dtype), *cells, "FAILED" if found else "ok"])
            objections += [f"{name}: {objection}" for objection in found]
    place = f"as {TARGET} PTX on the CPU" if where.type == "cpu" else f"on {gpu.describe(where).name}"
    print(f"{STEPS} training steps, with the tuned kernels {place}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(_NOTE, *objections, sep="\n")
    return int(bool(objections))


def _require_ptxrun() -> None:
    """Without a C++ compiler the job should fail now, and not after minutes of tuning."""
    try:
        with ptxrun.compiled(TARGET):
            pass
    except ptxrun.CoreError as error:
        sys.exit(str(error))


def _cells(result: pipeline.Result) -> list[str]:
    outcome = result.outcome
    return [
        f"{outcome.passes} of {result.due}",
        "-" if outcome.ptx_runs is None else str(outcome.ptx_runs),
        str(outcome.torch_calls),
        f"{outcome.losses[0]:.4f} to {outcome.losses[-1]:.4f}",
        f"{result.gap:.1e}",
        f"{result.wrong_gap:.1e}",
    ]


if __name__ == "__main__":
    sys.exit(main())
