"""What worker processes do. A call names its family, since a family's functions need not pickle."""

import contextlib
import subprocess
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from tconv.cache.entry import Entry
from tconv.errors import KernelError, TransientError
from tconv.hardware import gpu
from tconv.hardware.cudnn import Switches
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate, Config
from tconv.launch.figures import Estimate
from tconv.tuning.race import Race, isolated
from tconv.tuning.task import OfflineTask, Task

Named = tuple[str, Config]
"""A family's name and one of its configs."""

_Answer = TypeVar("_Answer")


class DeviceContext(NamedTuple):
    """Where a worker measures: a GPU, with the caller's switches, so that the baseline is the caller's."""

    device: torch.device
    switches: Switches

    @classmethod
    def of(cls, device: torch.device) -> "DeviceContext":
        return cls(device, Switches.current())


class _Held(threading.local):
    """One race at a time, since its trial tensors may take much of the GPU."""

    place: tuple[Task, DeviceContext] | None = None
    race: Race | None = None


_held = _Held()


def named(candidate: Candidate) -> Named:
    return candidate.family.name, candidate.config


def figures(task: OfflineTask, candidate: Named, info: DeviceInfo) -> Estimate:
    return task.compile(task.candidate_named(*candidate), info)


def checked_bound(task: OfflineTask, candidate: Named, info: DeviceInfo) -> float:
    task.check_without_gpu(task.candidate_named(*candidate), info)
    return figures(task, candidate, info).bound_us


def spill_bytes(task: OfflineTask, candidate: Named, info: DeviceInfo) -> int:
    """Compiles into Triton's cache on disk, where the measuring process then finds the binaries."""
    try:
        return figures(task, candidate, info).spill_bytes
    except (subprocess.CalledProcessError, AttributeError, LookupError, ValueError):
        return 0  # It has compiled, for a GPU whose code we cannot read. The timing must tell.


def set_up(task: Task, context: DeviceContext) -> None:
    """Makes the trial tensors, unless they are there. A failure here is no config's fault."""
    _race(task, context)


def tear_down() -> None:
    _held.place = _held.race = None


def check(task: Task, candidate: Named, context: DeviceContext) -> None:
    """Raises KernelError unless a config is right."""
    with _racing(task, context) as race:
        race.require_right(task.candidate_named(*candidate))


def answer(task: Task, question: Callable[[Any], _Answer], context: DeviceContext) -> _Answer:
    """Asks the task that has run the trials, which in a worker is not the caller's object."""
    with _racing(task, context) as race:
        return question(race.task)


def quick_time(task: Task, candidate: Named, context: DeviceContext) -> float:
    """Checks a config and times it briefly."""
    with _racing(task, context) as race:
        return race.quick_time(task.candidate_named(*candidate))


def baseline_time(task: Task, context: DeviceContext) -> float | None:
    with _racing(task, context) as race:
        return race.baseline_time()


def final(task: Task, candidates: list[Named], trials: int, context: DeviceContext) -> Entry:
    with _racing(task, context) as race:
        entry = race.final([task.candidate_named(*candidate) for candidate in candidates], trials)
    if race.doubt:
        raise TransientError(race.doubt)
    return entry


@contextlib.contextmanager
def _racing(task: Task, context: DeviceContext) -> Iterator[Race]:
    race = _race(task, context)
    try:
        with isolated(context.device):
            yield race
    except KernelError:
        tear_down()  # A wrong kernel may have written over the trial tensors.
        raise


def _race(task: Task, context: DeviceContext) -> Race:
    if _held.race is None or _held.place != (task, context):
        tear_down()
        if context.device.type == "cuda":
            gpu.adopt(context.device)
        context.switches.apply()
        task.prepare_process()
        with isolated(context.device):
            _held.race, _held.place = Race(task, context.device), (task, context)
    return _held.race
