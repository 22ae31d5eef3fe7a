"""The figures of a workload's default configs, from their compiled code."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from tconv.hardware.device import DeviceInfo
from tconv.launch import estimate
from tconv.ops.causal.problem import BACKWARD, can_recompute
from tconv.ops.conv.kernels import default_candidate
from tconv.ops.conv.problem import ROLES, floor_us, shape_of
from tconv.workloads.workload import Layer

_COMPILE_BATCH = 16


def compiled_ahead(passes: Sequence[tuple[Layer, str]], device: DeviceInfo) -> Iterator[tuple[Layer, str]]:
    """Yields the passes, with their default configs compiled several at a time."""
    for start in range(0, len(passes), _COMPILE_BATCH):
        batch = passes[start : start + _COMPILE_BATCH]
        problems = [layer.work(pass_name) for layer, pass_name in batch]
        estimate.prepare([(problem, default_candidate(problem, device)) for problem in problems], device)
        yield from batch


def inspect_pass(
    layer: Layer, pass_name: str, device: DeviceInfo, dump_stem: Path | None = None
) -> dict[str, object]:
    """The figures of a pass's default config, from its compiled code."""
    problem = layer.work(pass_name)
    candidate = default_candidate(problem, device)
    keeps_no_sums = can_recompute(layer.spec) and BACKWARD in layer.passes
    figures = estimate.estimate(problem, candidate, device, lean=keeps_no_sums)
    if dump_stem:
        estimate.dump(problem, candidate, device, dump_stem)
    input_role, _, output_role = ROLES[layer.spec.kind]
    elements = math.prod(shape_of(problem.geometry, output_role if pass_name == "forward" else input_role))
    return {
        **layer.named(pass_name),
        "family": candidate.family.name,
        "config": candidate.config,
        "kind": "estimated",
        "target": device.arch,
        "registers": figures.registers,
        "spill_bytes": figures.spill_bytes,
        "shared_bytes": figures.shared_bytes,
        "instructions_per_element": figures.instructions / elements,
        "floor_us": floor_us(problem, device),
        "bound_us": figures.bound_us,
    }
