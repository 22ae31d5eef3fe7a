"""What worker processes do. An errand names its kernel, since a family's functions need not pickle."""

import contextlib
import subprocess
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from tconv.cache.entry import Entry
from tconv.errors import KernelError, PassingError
from tconv.hardware import gpu
from tconv.hardware.device import Device
from tconv.launch.family import Choice, Config
from tconv.launch.figures import Estimate
from tconv.tuning.race import Race, isolated
from tconv.tuning.task import OfflineTask, Task

Named = tuple[str, Config]
"""A kernel's name and one of its configs."""

_Answer = TypeVar("_Answer")


class Venue(NamedTuple):
    """Where a worker measures: a GPU, with the caller's switches, so that the baseline is the caller's."""

    where: torch.device
    cudnn_enabled: bool
    cudnn_benchmark: bool

    @classmethod
    def of(cls, where: torch.device) -> "Venue":
        return cls(where, torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark)


class _Held(threading.local):
    """One race at a time, since its trial tensors may take much of the GPU."""

    place: tuple[Task, Venue] | None = None
    race: Race | None = None


_held = _Held()


def named(choice: Choice) -> Named:
    return choice.family.name, choice.config


def figures(task: OfflineTask, kernel: Named, device: Device) -> Estimate:
    return task.compile(task.choice_named(*kernel), device)


def checked_bound(task: OfflineTask, kernel: Named, device: Device) -> float:
    task.check_without_gpu(task.choice_named(*kernel), device)
    return figures(task, kernel, device).bound_us


def spill_bytes(task: OfflineTask, kernel: Named, device: Device) -> int:
    """Compiles into Triton's cache on disk, where the measuring process then finds the binaries."""
    try:
        return figures(task, kernel, device).spill_bytes
    except (subprocess.CalledProcessError, AttributeError, LookupError, ValueError):
        return 0  # It has compiled, for a GPU whose code we cannot read. The timing must tell.


def set_up(task: Task, venue: Venue) -> None:
    """Makes the trial tensors, unless they are there. A failure here is no config's fault."""
    _race(task, venue)


def tear_down() -> None:
    _held.place = _held.race = None


def check(task: Task, kernel: Named, venue: Venue) -> None:
    """Raises KernelError unless a config is right."""
    with _racing(task, venue) as race:
        race.require_right(task.choice_named(*kernel))


def answer(task: Task, question: Callable[[Any], _Answer], venue: Venue) -> _Answer:
    """Asks the task that has run the trials, which in a worker is not the caller's object."""
    with _racing(task, venue) as race:
        return question(race.task)


def quick_time(task: Task, kernel: Named, venue: Venue) -> float:
    """Checks a config and times it briefly."""
    with _racing(task, venue) as race:
        return race.quick_time(task.choice_named(*kernel))


def baseline_time(task: Task, venue: Venue) -> float | None:
    with _racing(task, venue) as race:
        return race.baseline_time()


def final(task: Task, kernels: list[Named], trials: int, venue: Venue) -> Entry:
    with _racing(task, venue) as race:
        entry = race.final([task.choice_named(*kernel) for kernel in kernels], trials)
    if race.doubt:
        raise PassingError(race.doubt)
    return entry


@contextlib.contextmanager
def _racing(task: Task, venue: Venue) -> Iterator[Race]:
    race = _race(task, venue)
    try:
        with isolated(venue.where):
            yield race
    except KernelError:
        tear_down()  # A wrong kernel may have written over the trial tensors.
        raise


def _race(task: Task, venue: Venue) -> Race:
    if _held.race is None or _held.place != (task, venue):
        tear_down()
        if gpu.is_gpu(venue.where):
            gpu.adopt(venue.where)
        if venue != Venue.of(venue.where):
            cudnn = torch.backends.cudnn
            cudnn.enabled, cudnn.benchmark = venue.cudnn_enabled, venue.cudnn_benchmark
        task.prepare_process()
        with isolated(venue.where):
            _held.race, _held.place = Race(task, venue.where), (task, venue)
    return _held.race
