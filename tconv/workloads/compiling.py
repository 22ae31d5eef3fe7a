"""Compiles the kernels of many passes ahead of their first calls. Imports Triton."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tconv import ops, terminal
from tconv.hardware.device import DeviceInfo
from tconv.launch import triton_api
from tconv.launch.family import Candidate
from tconv.launch.launch import Launch
from tconv.launch.plan import launches_for
from tconv.launch.sizes import Shape
from tconv.runtime.layer import Layer
from tconv.runtime.select import lenient, select
from tconv.settings import Options
from tconv.workloads import sampling
from tconv.workloads.sampling import Cell, LayerAt
from tconv.workloads.varying import Varying


def launches_of(
    layer: Layer, pass_name: str, candidates: Sequence[Candidate], info: DeviceInfo
) -> list[Launch]:
    """With those of the kernels that run beside them."""
    pairs = [(layer.problem(pass_name), candidate) for candidate in candidates]
    pairs += [
        (problem, ops.task_of(problem).default(info)) for problem in layer.companions(pass_name) if pairs
    ]
    return [launch for problem, candidate in pairs for launch in launches_for(problem, candidate, info)]


class Prepared(NamedTuple):
    """What to compile for a pass at one size."""

    layer: Layer
    pass_name: str
    candidate: Candidate | None
    """The one that is expected to serve."""
    launches: Sequence[Launch]
    is_unsettled: bool
    """Whether no entry decides it, so that a call may race, or take another config."""


def prepared(varying: Varying, info: DeviceInfo, options: Options) -> Iterator[Prepared]:
    """Each pass of a layer, at enough of its sizes to meet every binary."""
    for pass_name in varying.layer.with_alternatives().passes:
        found = [] if varying.cells else [_prepare(varying.layer, pass_name, info, options)]
        for layer_at, cell in varying.cells:
            found += _within(cell, layer_at, pass_name, info, options)
        yield from filter(None, found)


def _within(
    cell: Cell, layer_at: LayerAt, pass_name: str, info: DeviceInfo, options: Options
) -> list[Prepared | None]:
    """One for each set of binaries."""
    found: dict[Hashable, Prepared | None] = {}

    @functools.cache
    def outcome(size: Shape) -> Hashable:
        layer = layer_at(size)
        if layer is None or (one := _prepare(layer, pass_name, info, options)) is None:
            return None
        one = one._replace(launches=[*one.launches, *_in_a_built_graph(layer, pass_name, info, options)])
        found.setdefault(binaries := (str(one.candidate), triton_api.binaries(one.launches)), one)
        # A default may change from any size to the next, and the race will keep only one of them.
        return "unsettled" if one.is_unsettled else binaries

    sampling.turning_points(cell, outcome)
    return list(found.values())


def _in_a_built_graph(layer: Layer, pass_name: str, info: DeviceInfo, options: Options) -> list[Launch]:
    """A graph that was built round a fused pass at one size runs it at every other, whoever wins there."""
    op = ops.op_of(problem := layer.problem(pass_name))
    if (unfused := op.unfused(problem)) is None or unfused.is_raced_in_a_step:
        return []
    candidate = select(op, problem, info, lenient(options), compete=False).candidate
    return launches_of(layer, pass_name, [*filter(None, [candidate])], info)


def _prepare(layer: Layer, pass_name: str, info: DeviceInfo, options: Options) -> Prepared | None:
    """None if the layer's other passes serve in this one's place."""
    layer = layer.with_alternatives()
    op = ops.op_of(problem := layer.problem(pass_name))
    on_the_device = lenient(options)._replace(objective="device")
    # A pass with no entry gets the config that a race would start with.
    planned = select(op, problem, info, on_the_device._replace(on_miss="race"))
    winner = [*filter(None, [planned.candidate])]
    due = select(op, problem, info, on_the_device).to_compile if planned.to_race else winner
    if not due and set(layer.replaced_by(pass_name)) & set(layer.passes):
        return None
    candidate = due[0] if due and planned.candidate not in due else planned.candidate
    launches = launches_of(layer, pass_name, due or winner, info)
    return Prepared(layer, pass_name, candidate, launches, bool(planned.to_race))


def compile_all(launches: Iterable[Launch], info: DeviceInfo) -> None:
    """On all cores, with a progress bar. A failure is left for `triton_api.compile_launch` to report."""
    distinct = list({triton_api.binaries([launch]): launch for launch in launches}.values())
    with terminal.progress_bar(shown=bool(distinct)) as bar:
        task = bar.add_task(f"compiling kernels for {info.arch}: {len(distinct)}", total=len(distinct))
        for _ in triton_api.precompile(distinct, info):
            bar.advance(task)
