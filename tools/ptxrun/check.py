"""Compares the values of a pass's compiled code with torch's in float64, on a smaller copy of its layer."""

import math
import random
from typing import NamedTuple, cast

import torch

from tconv.errors import KernelError
from tconv.hardware.device import DeviceInfo
from tconv.launch import triton_api
from tconv.launch.family import Candidate, family_of
from tconv.launch.layout import Layout
from tconv.launch.plan import launches_for
from tconv.ops import task_of
from tconv.ops.causal.problem import CausalProblem
from tconv.ops.causal.task import CausalTask
from tconv.ops.conv.problem import ActivationGradient, ConvProblem
from tconv.ops.conv.task import ActivationGradientTask, ConvTask
from tconv.ops.conv_norm.problem import ConvNormProblem
from tconv.tuning.check import require_right
from tconv.tuning.family_task import FamilyTask
from tconv.tuning.task import Task
from tools.ptxrun.hook import compiled
from tools.ptxrun.ptx import PtxError

AnyPass = ConvProblem | CausalProblem | ConvNormProblem

_CPU = torch.device("cpu")
# Sizes fall in steps of this, so that every alignment stays as it is.
_CELLS = 16


class Outcome(NamedTuple):
    fault: str | None
    same_binaries: bool = False
    """Whether the copy ran the very binaries that the whole layer does."""
    ran: bool = True
    """False if the config does not compile or fit, which the tuner would skip too."""


def candidates(problem: AnyPass, info: DeviceInfo, count: int) -> list[Candidate]:
    """The default, and then random others, from each family in turn."""
    default = task_of(problem).default(info)
    families: dict[str, list[Candidate]] = {}
    for candidate in task_of(problem).candidates(info) if count > 1 else []:
        if candidate != default:
            families.setdefault(candidate.family.name, []).append(candidate)
    for members in families.values():
        random.Random(str(problem.geometry) + problem.kind).shuffle(members)
    turns = [members[turn] for turn in range(count) for members in families.values() if turn < len(members)]
    return [default, *turns][:count]


def check(problem: AnyPass, candidate: Candidate, info: DeviceInfo, most_multiply_adds: float) -> Outcome:
    tasks = _small_tasks(problem, candidate, info, most_multiply_adds)
    small = tasks[0][0].problem
    # With fewer SMs in proportion, a loop makes about as many trips as in the whole layer.
    sms = math.ceil(info.sms * small.geometry.multiply_adds / problem.geometry.multiply_adds)
    # Too few would drop a weight gradient's splits, and so change its binary.
    wanted = _binaries(problem, candidate, info)
    infos = [info._replace(sms=min(sms << doublings, info.sms)) for doublings in range(8)]
    alike = [smaller for smaller in infos if _binaries(small, candidate, smaller) == wanted]
    few, same = (alike or infos)[0], bool(alike)
    try:
        for launch in launches_for(small, candidate, few):
            triton_api.compile_launch(launch, few)
    except KernelError as error:
        return Outcome(str(error), ran=False)
    try:
        with compiled(info.arch):
            for task, variant in tasks:
                _require_right(task, variant, few)
    except (KernelError, PtxError) as error:
        return Outcome(str(error), same)
    return Outcome(None, same)


def _small_tasks(
    problem: AnyPass, candidate: Candidate, info: DeviceInfo, most_multiply_adds: float
) -> list[tuple[FamilyTask, Candidate]]:
    """The pass's own, and then that of its activation's gradient if it has one."""
    if isinstance(problem, CausalProblem):
        return [(list(CausalTask(problem).smaller())[-1], candidate)]
    if isinstance(problem, ConvNormProblem):
        return [(cast(FamilyTask, list(task_of(problem).smaller())[-1]), candidate)]
    small, family = shrunken(problem, most_multiply_adds), family_of(candidate.family)
    if not family.supports(small) or candidate.config not in family.space(small, info):
        small = _resized(problem, small.geometry.batch, [0] * problem.geometry.rank)
    task = ConvTask(small)
    if not small.activation:
        return [(task, candidate)]
    backward = ActivationGradient(
        small.with_batch(min(small.geometry.batch, 2)), small.layout(small.roles[2])
    )
    return [(task, candidate), (other := ActivationGradientTask(backward), other.default(info))]


def _require_right(task: Task, candidate: Candidate, info: DeviceInfo) -> None:
    run, inputs = task.bind(candidate, info, _CPU), task.make_inputs(_CPU)
    require_right(task, run, inputs, run.trial(inputs))


def shrunken(problem: ConvProblem, most_multiply_adds: float) -> ConvProblem:
    """Drops samples down to two, and then cells. Channels stay, since they are compiled in."""
    geometry = problem.geometry
    share = most_multiply_adds / _multiply_adds(problem)
    batch = min(geometry.batch, max(int(geometry.batch * share), 2))
    dropped = [0] * geometry.rank
    while _multiply_adds(small := _resized(problem, batch, dropped)) > most_multiply_adds:
        sizes = zip(small.geometry.x_size, small.geometry.y_size, geometry.stride, strict=True)
        room = [min(x_size // stride, y_size) for x_size, y_size, stride in sizes]
        if max(room) < 2 * _CELLS:
            break
        dropped[room.index(max(room))] += _CELLS * max(max(room) // (4 * _CELLS), 1)
    return small


def _multiply_adds(problem: ConvProblem) -> int:
    """Multiply-adds, or their equal in elements for a layer that has few."""
    return max(problem.geometry.multiply_adds, 32 * problem.least_bytes // problem.dtype.itemsize)


def _resized(problem: ConvProblem, batch: int, dropped: list[int]) -> ConvProblem:
    """Dropping whole strides keeps the padding. Strides keep their order, and their gaps."""
    old = problem.geometry
    geometry = old._replace(
        batch=batch,
        x_size=tuple(
            size - cells * step for size, cells, step in zip(old.x_size, dropped, old.stride, strict=True)
        ),
        y_size=tuple(size - cells for size, cells in zip(old.y_size, dropped, strict=True)),
    )

    def closed_up(layout: Layout, before: tuple[int, ...], after: tuple[int, ...]) -> Layout:
        strides, end_before, end_after = list(layout.strides), 0, 0
        for axis in sorted(range(len(before)), key=lambda axis: layout.strides[axis]):
            if before[axis] > 1 and layout.strides[axis] >= max(end_before, 1):
                strides[axis] += end_after - end_before
                end_before, end_after = layout.strides[axis] * before[axis], strides[axis] * after[axis]
        return layout._replace(strides=tuple(strides))

    x, y = (
        closed_up(problem.x, old.x_shape, geometry.x_shape),
        closed_up(problem.y, old.y_shape, geometry.y_shape),
    )
    return problem._replace(geometry=geometry, x=x, y=y)


def _binaries(problem: AnyPass, candidate: Candidate, info: DeviceInfo) -> tuple[object, ...]:
    return triton_api.binaries(launches_for(problem, candidate, info))
