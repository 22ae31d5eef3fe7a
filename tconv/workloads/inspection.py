"""The figures of a workload's default configs, from their compiled code."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from tconv.conv.problem import ROLES, floor_us, shape_of
from tconv.hardware.device import Device
from tconv.kernels import default_choice
from tconv.launch import estimate
from tconv.short.work import BACKWARD, can_recompute
from tconv.workloads.workload import Layer

_COMPILE_BATCH = 16


def compiled_ahead(passes: Sequence[tuple[Layer, str]], device: Device) -> Iterator[tuple[Layer, str]]:
    """Yields the passes, with their default configs compiled several at a time."""
    for start in range(0, len(passes), _COMPILE_BATCH):
        batch = passes[start : start + _COMPILE_BATCH]
        problems = [layer.work(pass_name) for layer, pass_name in batch]
        estimate.prepare([(problem, default_choice(problem, device)) for problem in problems], device)
        yield from batch


def inspect_pass(
    layer: Layer, pass_name: str, device: Device, dump_stem: Path | None = None
) -> dict[str, object]:
    """The figures of a pass's default config, from its compiled code."""
    problem = layer.work(pass_name)
    choice = default_choice(problem, device)
    keeps_no_sums = can_recompute(layer.operation) and BACKWARD in layer.passes
    figures = estimate.estimate(problem, choice, device, lean=keeps_no_sums)
    if dump_stem:
        estimate.dump(problem, choice, device, dump_stem)
    input_role, _, output_role = ROLES[layer.operation.kind]
    elements = math.prod(shape_of(problem.geometry, output_role if pass_name == "forward" else input_role))
    return {
        **layer.named(pass_name),
        "family": choice.family.name,
        "config": choice.config,
        "kind": "estimated",
        "target": device.arch,
        "registers": figures.registers,
        "spill_bytes": figures.spill_bytes,
        "shared_bytes": figures.shared_bytes,
        "instructions_per_element": figures.instructions / elements,
        "floor_us": floor_us(problem, device),
        "bound_us": figures.bound_us,
    }
