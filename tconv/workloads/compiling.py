"""Compiles the kernels of many passes ahead of their first calls. Imports Triton."""

from collections.abc import Iterable, Sequence

from tconv import ops, terminal
from tconv.hardware.device import DeviceInfo
from tconv.launch import triton_api
from tconv.launch.family import Candidate
from tconv.launch.launch import Launch
from tconv.launch.plan import launches_for
from tconv.runtime.layer import Layer
from tconv.runtime.select import lenient, select
from tconv.settings import Options


def due_candidates(layer: Layer, pass_name: str, info: DeviceInfo, options: Options) -> Sequence[Candidate]:
    """Those that a first call compiles: the entrants of its race, or else the winner on the device."""
    problem = layer.problem(pass_name)
    decision = select(ops.op_of(problem), problem, info, lenient(options)._replace(objective="device"))
    return decision.to_race or list(filter(None, [decision.candidate]))


def launches_of(
    layer: Layer, pass_name: str, candidates: Sequence[Candidate], info: DeviceInfo
) -> list[Launch]:
    """With those of the kernels that run beside them."""
    pairs = [(layer.problem(pass_name), candidate) for candidate in candidates]
    pairs += [
        (problem, ops.task_of(problem).default(info)) for problem in layer.companions(pass_name) if pairs
    ]
    return [launch for problem, candidate in pairs for launch in launches_for(problem, candidate, info)]


def compile_all(launches: Iterable[Launch], info: DeviceInfo) -> None:
    """On all cores, with a progress bar. A failure is left for `triton_api.compile_launch` to report."""
    distinct = list({triton_api.binaries([launch]): launch for launch in launches}.values())
    with terminal.progress_bar(shown=bool(distinct)) as bar:
        task = bar.add_task(f"compiling {len(distinct)} kernels for {info.arch}", total=len(distinct))
        for _ in triton_api.precompile(distinct, info):
            bar.advance(task)
