"""A problem and a choice of kernel, bound to a device and ready to run."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tconv import gpu
from tconv.device import Device
from tconv.errors import KernelError
from tconv.kernels import triton_api
from tconv.kernels.family import Choice
from tconv.kernels.launch import WORKSPACE, Launch
from tconv.problem import Problem

_MOST_PROGRAMS = 2**31 - 1


def launches_for(problem: Problem, choice: Choice, device: Device) -> Sequence[Launch]:
    launches = choice.family.launches(problem, choice.config, device)
    if (programs := max(launch.programs for launch in launches)) > _MOST_PROGRAMS:
        raise KernelError(f"{choice} needs {programs} programs, more than a grid holds")
    return launches


class Plan:
    """Compiles and loads when it is made, so a call only allocates and launches.

    On CPU tensors the kernels run in the interpreter, shaped as they would be for `device`.
    """

    def __init__(self, problem: Problem, choice: Choice, device: Device, where: torch.device) -> None:
        self.problem, self.choice, self.where = problem, choice, where
        self.launches = launches_for(problem, choice, device)
        self._interpreted = where.type == "cpu"
        self._result = problem.shape(problem.roles[2]), problem.layout(problem.roles[2]).strides
        buffers = [buffer for launch in self.launches for buffer in launch.buffers if buffer]
        by_slot = {buffer.slot: buffer for buffer in buffers}
        self._temporaries = [by_slot.get(slot) for slot in range(WORKSPACE, max(by_slot) + 1)]
        self._steps: list[Callable[[Sequence[Any]], None]]
        if self._interpreted:
            self._steps = [functools.partial(triton_api.interpret, launch) for launch in self.launches]
        else:
            with gpu.selected(where):
                self._steps = [triton_api.launcher(launch, device, where.index) for launch in self.launches]

    def __call__(self, first: Tensor, second: Tensor, bias: Tensor | None, poison: bool = False) -> Tensor:
        """The result, for operands laid out as the problem says and a contiguous bias.

        With `poison`, and always in the interpreter, whatever the kernels leave unwritten is NaN.
        """
        result = first.new_empty_strided(*self._result)
        temporaries = [
            buffer and first.new_empty(buffer.elements, dtype=buffer.dtype) for buffer in self._temporaries
        ]
        if poison or self._interpreted:
            for output in (result, *temporaries, bias if self.problem.kind == "wgrad" else None):
                if output is not None:
                    output.fill_(math.nan)
        tensors = (first, second, bias, result, *temporaries)
        if self._interpreted:
            self._run(tensors)
        else:
            with gpu.selected(self.where):
                self._run(tensors)
        return result

    def _run(self, tensors: Sequence[Any]) -> None:
        for step in self._steps:
            step(tensors)
