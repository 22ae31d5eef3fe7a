"""A problem and a choice of kernel, bound to a device and ready to run."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tconv.conv.problem import Problem
from tconv.errors import KernelError
from tconv.hardware import gpu
from tconv.hardware.device import Device
from tconv.launch import on_cpu, triton_api, waves
from tconv.launch.family import Choice
from tconv.launch.launch import FIRST, WORKSPACE, Launch, has_dots

_MOST_PROGRAMS = 2**31 - 1

_Bound = TypeVar("_Bound", bound="Bound")


def launches_for(problem: Problem, choice: Choice, device: Device) -> Sequence[Launch]:
    launches = choice.family.launches(problem, choice.config, device)
    if (programs := max(launch.programs for launch in launches)) > _MOST_PROGRAMS:
        raise KernelError(f"{choice} needs {programs} programs, more than a grid holds")
    return launches


def fitted_launches(problem: Problem, choice: Choice, device: Device) -> Sequence[Launch]:
    """The launches as a GPU gets them. Unlike `launches_for`, this compiles."""
    return waves.fitted(launches_for(problem, choice, device), problem, choice, device)


class Steps:
    """Launches, compiled and loaded once. On the CPU they run as `on_cpu` says, shaped for `device`."""

    def __init__(self, launches: Sequence[Launch], device: Device, where: torch.device) -> None:
        self._where, self._index, self._interpreted = where, where.index, where.type == "cpu"
        buffers = (buffer for launch in launches for buffer in launch.buffers)
        by_slot = {buffer.slot: buffer for buffer in sorted(buffers, key=lambda buffer: buffer.elements)}
        self._temporaries = [by_slot.get(slot) for slot in range(WORKSPACE, max(by_slot) + 1)]
        self._written = {slot for launch in launches for slot in launch.writes if slot in by_slot}
        self._is_one_launch = len(launches) == 1 and not (self._temporaries or self._interpreted)
        self.allocate: Callable[..., Tensor] = Tensor.new_empty_strided
        self._steps: list[Callable[[Sequence[Any]], None]]
        if self._interpreted:
            self._steps = [functools.partial(on_cpu.run, launch, device) for launch in launches]
        else:
            with gpu.selected(where):
                self._steps = [triton_api.launcher(launch, device, where.index) for launch in launches]

    def run(self, tensors: list[Any], poison: bool) -> None:
        """Takes the tensors of the slots before WORKSPACE, and allocates the rest.

        With `poison`, and always in the interpreter, whatever the kernels leave unwritten is NaN.
        """
        if self._is_one_launch and not poison and torch.cuda.current_device() == self._index:
            return self._steps[0](tensors)
        for buffer in self._temporaries:
            tensors.append(
                buffer and self.allocate(tensors[FIRST], (buffer.elements,), (1,), dtype=buffer.dtype)
            )
        if poison or self._interpreted:
            for slot in self._written:
                tensors[slot].fill_(math.nan)
        if self._interpreted or torch.cuda.current_device() == self._index:
            for step in self._steps:
                step(tensors)
        else:
            with gpu.selected(self._where):
                for step in self._steps:
                    step(tensors)


class Bound:
    """Launches on a device, which allocate the tensors that they write."""

    def __init__(
        self, problem: Problem, launches: Sequence[Launch], device: Device, where: torch.device
    ) -> None:
        self.problem, self.launches, self.where = problem, launches, where
        self._steps = Steps(launches, device, where)

    def allocating(self: _Bound, allocate: Callable[..., Tensor]) -> _Bound:
        """A copy whose results and workspace come from this stand-in for `Tensor.new_empty_strided`."""
        other = copy.copy(self)
        other._steps = copy.copy(self._steps)
        other._steps.allocate = allocate
        return other


class Plan(Bound):
    """Compiles and loads when it is made, so a call only allocates and launches."""

    def __init__(self, problem: Problem, choice: Choice, device: Device, where: torch.device) -> None:
        launches = (launches_for if where.type == "cpu" else fitted_launches)(problem, choice, device)
        super().__init__(problem, launches, device, where)
        self.choice = choice
        self._shape, self._strides = problem.shape(problem.roles[2]), problem.layout(problem.roles[2]).strides
        self.uses_tf32 = problem.tf32 and not device.is_amd and has_dots(self.launches)

    def __call__(
        self,
        first: Tensor,
        second: Tensor,
        bias: Tensor | None,
        slope: Tensor | None = None,
        sums: Tensor | None = None,
        poison: bool = False,
    ) -> Tensor:
        """The result, for operands laid out as the problem says. `sums` lies like it, and gets the values
        before an activation that `needs_sums`.
        """
        result = self._steps.allocate(first, self._shape, self._strides)
        if bias is not None:
            bias = bias.contiguous()
        if slope is not None:
            slope = slope.contiguous()
        self._steps.run([first, second, bias, slope, result, result if sums is None else sums], poison)
        return result
