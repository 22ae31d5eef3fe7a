"""`python -m tools.tf32_report`: the figures of results/tf32.md, for float32 layers' default configs."""

import math
from pathlib import Path

import torch

from tconv.hardware.device import DeviceInfo, target
from tconv.ops import task_of
from tconv.ops.conv.problem import ConvProblem
from tconv.ops.conv.task import ConvTask
from tconv.workloads import inspection, workload
from tools import ptxrun
from tools.ptxrun.check import shrunken

_CPU = torch.device("cpu")
_MOST_MULTIPLY_ADDS = 2e8


def scale_error(problem: ConvProblem, info: DeviceInfo) -> float:
    """By how much the PTX's result is scaled, on a smaller copy of the layer."""
    small = shrunken(problem, _MOST_MULTIPLY_ADDS)
    task = ConvTask(small)
    inputs = task.make_inputs(_CPU)
    with ptxrun.compiled(info.arch):
        results = task.bind(task_of(problem).default(info), info, _CPU).trial(inputs)
    pairs = [(results[name][part], expected) for name, expected, part, *_ in task.expected(inputs)]
    products = math.fsum(float((got * expected).sum()) for got, expected in pairs)
    return products / math.fsum(float(expected.square().sum()) for _, expected in pairs) - 1


def main() -> None:
    print("| Layer | Pass | Error, sm_80 | Error, sm_90 | Instr. | Registers | Spilled bytes | bound_us |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for layer in workload.read(Path(__file__).parents[1] / "kernels" / "tf32_layers.json"):
        for name in layer.passes:
            errors = [f"{scale_error(layer.problem(name), target(arch)):+.0e}" for arch in ("sm_80", "sm_90")]
            row = inspection.inspect_pass(layer, name, target("sm_90"))
            counts = [f"{row[key]:.0f}" for key in ("instructions_per_element", "registers", "spill_bytes")]
            print(
                "|",
                " | ".join([layer.name, name, *errors, *counts, f"{row['bound_us']:.0f}"]),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
