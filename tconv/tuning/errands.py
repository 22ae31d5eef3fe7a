"""What worker processes do. An errand names its kernel, since a family's functions need not pickle."""

import subprocess
from typing import NamedTuple

import torch

from tconv import memos
from tconv.cache.entry import Entry
from tconv.errors import KernelError, PassingError
from tconv.hardware import gpu
from tconv.hardware.device import Device
from tconv.launch.family import Choice, Config
from tconv.launch.figures import Estimate
from tconv.tuning.race import Race, isolated
from tconv.tuning.task import Task

Named = tuple[str, Config]
"""A kernel's name and one of its configs."""


class Venue(NamedTuple):
    """Where a worker measures: a GPU, with the caller's switches, so that the baseline is the caller's."""

    where: torch.device
    cudnn_enabled: bool
    cudnn_benchmark: bool

    @classmethod
    def of(cls, where: torch.device) -> "Venue":
        return cls(where, torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark)


# One at a time: trial tensors may take much of the GPU.
_races: dict[tuple[Task, Venue], Race] = memos.new()


def named(choice: Choice) -> Named:
    return choice.family.name, choice.config


def figures(task: Task, kernel: Named, device: Device) -> Estimate:
    return task.compile(task.choice_named(*kernel), device)


def checked_bound(task: Task, kernel: Named, device: Device) -> float:
    task.check_without_gpu(task.choice_named(*kernel), device)
    return figures(task, kernel, device).bound_us


def spill_bytes(task: Task, kernel: Named, device: Device) -> int:
    """Compiles into Triton's cache on disk, where the measuring process then finds the binaries."""
    try:
        return figures(task, kernel, device).spill_bytes
    except (subprocess.CalledProcessError, AttributeError, LookupError, ValueError):
        return 0  # It has compiled, for a GPU whose code we cannot read. The timing must tell.


def set_up(task: Task, venue: Venue) -> None:
    """Makes the trial tensors, unless they are there. A failure here is no config's fault."""
    if (task, venue) not in _races:
        _races.clear()
        gpu.adopt(venue.where)
        cudnn = torch.backends.cudnn
        cudnn.enabled, cudnn.benchmark = venue.cudnn_enabled, venue.cudnn_benchmark
        task.prepare_process()
        with isolated(venue.where):
            _races[task, venue] = Race(task, venue.where)


def quick_time(task: Task, kernel: Named, venue: Venue) -> float:
    """Checks a config and times it briefly. Raises KernelError if it is wrong."""
    set_up(task, venue)
    try:
        with isolated(venue.where):
            return _races[task, venue].quick_time(task.choice_named(*kernel))
    except KernelError:
        _races.clear()  # A wrong kernel may have written over the trial tensors.
        raise


def final(task: Task, kernels: list[Named], trials: int, venue: Venue) -> Entry:
    set_up(task, venue)
    race = _races[task, venue]
    with isolated(venue.where):
        entry = race.final([task.choice_named(*kernel) for kernel in kernels], trials)
    if race.doubt:
        raise PassingError(race.doubt)
    return entry
