"""The figures of a workload's default configs, from their compiled code."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tconv import ops
from tconv.hardware.device import DeviceInfo
from tconv.launch import estimate
from tconv.launch.floor import floor_us
from tconv.runtime.layer import Layer

_COMPILE_BATCH = 16


def compiled_ahead(passes: Sequence[tuple[Layer, str]], info: DeviceInfo) -> Iterator[tuple[Layer, str]]:
    """Yields the passes, with their default configs compiled several at a time."""
    for start in range(0, len(passes), _COMPILE_BATCH):
        batch = passes[start : start + _COMPILE_BATCH]
        problems = [layer.problem(pass_name) for layer, pass_name in batch]
        estimate.prepare([(problem, ops.task_of(problem).default(info)) for problem in problems], info)
        yield from batch


def inspect_pass(
    layer: Layer, pass_name: str, info: DeviceInfo, dump_stem: Path | None = None
) -> dict[str, object]:
    """The figures of a pass's default config, from its compiled code."""
    problem = layer.problem(pass_name)
    candidate = ops.task_of(problem).default(info)
    figures = estimate.estimate(problem, candidate, info, layer.saves_preact)
    if dump_stem:
        estimate.dump(problem, candidate, info, dump_stem)
    return {
        **layer.named(pass_name),
        "family": candidate.family.name,
        "config": candidate.config,
        "kind": "estimated",
        "target": info.arch,
        "registers": figures.registers,
        "spill_bytes": figures.spill_bytes,
        "shared_bytes": figures.shared_bytes,
        "instructions_per_element": figures.instructions / layer.elements(pass_name),
        "floor_us": floor_us(problem, info),
        "bound_us": figures.bound_us,
        "round_trips": None if info.is_amd else figures.round_trips,
        "bytes_in_flight": None if info.is_amd else round(figures.bytes_in_flight),
        "latency_us": None if info.is_amd else figures.latency_us,
    }
