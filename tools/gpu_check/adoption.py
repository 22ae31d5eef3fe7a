"""Times a layer of other people's kernels under Triton and under `tconv run`, each in a new process.

`python -m tools.gpu_check.adoption gated_delta_rule` needs fla-core. Prints Markdown tables.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from tools.gpu_check.adopted_layers import LAYERS
from tools.gpu_check.steps import Argument

# Of a result's largest value. Two right configs round bfloat16 in other places.
MOST_DIFFERENCE = 0.02
# For a trial in flight, the export and the last process.
WIND_DOWN_SECONDS = 50

_TCONV = ("-m", "tconv")


def python(*arguments: Argument, **variables: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def compare(layer: list[Argument], trials: int, deadline: float, folder: Path) -> None:
    program = ["-m", "tools.gpu_check.adopted_layers", *layer, results := folder / "results.pt"]
    expected: list[torch.Tensor] = []

    def row(side: str, *before: Argument, **variables: str) -> dict[str, float]:
        figures = json.loads(python(*before, *program, **variables).splitlines()[-1])
        tensors = [tensor.float() for tensor in torch.load(results)]
        expected[:] = expected or tensors
        gap = max(
            float((got - own).abs().max() / own.abs().max())
            for got, own in zip(tensors, expected, strict=True)
        )
        cells = f"{figures['first']:.2f} | {1e3 * figures['later']:.3f} | {figures['peak'] / 2**20:.0f}"
        print(f"| {side} | {cells} | {gap:.1g} |", flush=True)
        if not gap <= MOST_DIFFERENCE:
            sys.exit(f"{side} gives other values")
        return figures

    print("| Process | First step, s | Later steps, ms | First step's peak, MiB | Difference |")
    print("|---|--:|--:|--:|--:|")
    row("Triton, which also compiles every config", TRITON_CACHE_AUTOTUNING="1")
    row("Triton, searching", TRITON_CACHE_AUTOTUNING="0", FLA_CACHE_RESULTS="0")
    row("Triton, from TRITON_CACHE_AUTOTUNING", TRITON_CACHE_AUTOTUNING="1")
    row("tconv run, searching", *_TCONV, "run")
    row("tconv run, from its cache", *_TCONV, "run")
    python(*_TCONV, "run", "--record", calls := folder / "calls", *program)
    budget = max(deadline - time.monotonic() - WIND_DOWN_SECONDS, 1)
    tuned = json.loads(
        python(*_TCONV, "tune", calls, "--wider", "--trials", trials, "--budget", round(budget), "--json")
    )
    python(*_TCONV, "cache", "export", exported := folder / "tuned.json")
    if row("tconv run, from an export after --wider", *_TCONV, "run", TCONV_CACHE=str(exported))[
        "has_optuna"
    ]:
        sys.exit("the process that serves from the export has imported Optuna")
    print(f"\n| Kernel | Gain of --wider, in {trials} trials | Outcome |\n|---|--:|---|")
    for own in tuned:
        gain = f"{own['wider_gain']:.2f}" if own["wider_gain"] else ""
        print(f"| {own['kernel']} | {gain} | {own['note']} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layer", choices=LAYERS)
    for name, default in {"tokens": 16384, "heads": 16, "steps": 10, "trials": 10, "seconds": 3600}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    deadline = time.monotonic() + given.seconds
    print(
        f"{given.layer}, {given.tokens} tokens, {given.heads} heads, on the {torch.cuda.get_device_name()}:\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TCONV_CACHE=f"{folder}/cache", TRITON_CACHE_DIR=f"{folder}/triton")
        compare([given.layer, given.tokens, given.heads, given.steps], given.trials, deadline, Path(folder))


if __name__ == "__main__":
    main()
