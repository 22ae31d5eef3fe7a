"""What worker processes do. A task names its kernel, since a family's functions need not pickle."""

import subprocess
from collections.abc import Callable
from typing import NamedTuple

import torch

from tconv.cache.entry import Entry
from tconv.conv.problem import Operation, Problem
from tconv.errors import KernelError, PassingError
from tconv.hardware import gpu
from tconv.hardware.device import Device
from tconv.kernels import families_for
from tconv.launch import estimate
from tconv.launch.family import Choice, Config
from tconv.tuning.race import Track, isolated

Named = tuple[str, Config]
"""A family's name and one of its configs."""


class Course(NamedTuple):
    """What a worker needs to set up a track."""

    operation: Operation
    problem: Problem
    where: torch.device
    cudnn_enabled: bool
    cudnn_benchmark: bool

    @classmethod
    def of(cls, operation: Operation, problem: Problem, where: torch.device) -> "Course":
        """Takes the caller's switches along, so that the rival is the torch that the caller would get."""
        return cls(operation, problem, where, torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark)


# One at a time: scratch tensors may take much of the GPU.
_tracks: dict[Course, Track] = {}


def named(choice: Choice) -> Named:
    return choice.family.name, choice.config


def choice_of(problem: Problem, kernel: Named) -> Choice:
    name, config = kernel
    return Choice(next(family for family in families_for(problem) if family.name == name), config)


def figures(problem: Problem, kernel: Named, device: Device) -> estimate.Estimate:
    return estimate.estimate(problem, choice_of(problem, kernel), device)


def checked_bound(
    check: Callable[[Choice, Device], None], problem: Problem, kernel: Named, device: Device
) -> float:
    check(choice_of(problem, kernel), device)
    return figures(problem, kernel, device).bound_us


def spill_bytes(problem: Problem, kernel: Named, device: Device) -> int:
    """Compiles into Triton's cache on disk, where the measuring process then finds the binaries."""
    try:
        return figures(problem, kernel, device).spill_bytes
    except (subprocess.CalledProcessError, AttributeError, LookupError, ValueError):
        return 0  # It has compiled, for a GPU whose code we cannot read. The timing must tell.


def set_up(course: Course) -> None:
    """Makes the scratch tensors, unless they are there. A failure here is no config's fault."""
    if course not in _tracks:
        _tracks.clear()
        gpu.adopt(course.where)
        cudnn = torch.backends.cudnn
        cudnn.enabled, cudnn.benchmark = course.cudnn_enabled, course.cudnn_benchmark
        cudnn.conv.fp32_precision = "tf32" if course.problem.tf32 else "ieee"  # type: ignore[attr-defined]
        with isolated(course.where):
            _tracks[course] = Track(course.operation, course.problem, course.where)


def quick_time(course: Course, kernel: Named) -> float:
    """Checks a config and times it briefly. Raises KernelError if it is wrong."""
    set_up(course)
    try:
        with isolated(course.where):
            return _tracks[course].quick_time(choice_of(course.problem, kernel))
    except KernelError:
        _tracks.clear()  # A wrong kernel may have written over the scratch tensors.
        raise


def final(course: Course, kernels: list[Named], trials: int) -> Entry:
    set_up(course)
    with isolated(course.where):
        entry = _tracks[course].final([choice_of(course.problem, kernel) for kernel in kernels], trials)
    if doubt := _tracks[course].doubt:
        raise PassingError(doubt)
    return entry
