"""A problem and a candidate, bound to a device and ready to run."""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tconv.errors import KernelError
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.launch import driver, triton_api, waves
from tconv.launch.family import Candidate, family_of
from tconv.launch.guards import Guards
from tconv.launch.launch import Launch
from tconv.launch.tensors import Problem, TensorSpec

_MOST_PROGRAMS = 2**31 - 1

Tensors = Sequence[Tensor | None]
"""In the order of their specs. An absent one is None."""


def launches_for(problem: Problem, candidate: Candidate, info: DeviceInfo) -> Sequence[Launch]:
    launches = family_of(candidate.family).launches(problem, candidate.config, info)
    if (programs := max(launch.programs for launch in launches)) > _MOST_PROGRAMS:
        raise KernelError(f"{candidate} needs {programs} programs, more than a grid holds")
    return launches


def fitted_launches(problem: Problem, candidate: Candidate, info: DeviceInfo) -> Sequence[Launch]:
    """The launches as a GPU gets them. Unlike `launches_for`, this compiles."""
    return waves.fitted(launches_for(problem, candidate, info), problem, candidate, info)


def scratch_of(problem: Problem, launches: Sequence[Launch]) -> list[TensorSpec]:
    """The tensors that the launches add to the problem's. Refuses launches that misuse the latter."""
    declared = {spec.name: spec for spec in problem.tensors if spec.is_present}
    scratch: dict[str, TensorSpec] = {}
    for launch in launches:
        for spec in launch.tensors:
            if spec.access == "scratch" and spec.name not in declared:
                scratch.setdefault(spec.name, spec)
            if (known := (declared | scratch).get(spec.name)) is None or spec not in (
                known,
                known.read_only(),
            ):
                raise TypeError(f"{launch.kernel.__name__} takes {spec}, where its problem has {known}")
    return list(scratch.values())


class Plan:
    """Compiles and loads when it is made, so a call only allocates and launches.

    On the CPU its launches run in Triton's interpreter, shaped for `info`.
    """

    def __init__(
        self, problem: Problem, candidate: Candidate, info: DeviceInfo, device: torch.device
    ) -> None:
        self.problem, self.candidate, self.info, self.device = problem, candidate, info, device
        self._index, self._is_on_cpu = device.index, device.type == "cpu"
        self.launches = (launches_for if self._is_on_cpu else fitted_launches)(problem, candidate, info)
        self._given = [spec for spec in problem.tensors if spec.is_given]
        if not (self._given and self._given[0].is_present):
            raise TypeError(f"the first tensor that a {problem.kind} pass is given must be present")
        if loose := [spec.name for spec in self._given if spec.access == "update" and not spec.layout]:
            raise TypeError(f"{loose[0]} needs a layout, since a copy of it would take the update")
        self._results = [spec for spec in problem.tensors if not spec.is_given]
        made = [*self._results, *scratch_of(problem, self.launches)]
        # Names become positions here, once: first what a call allocates, then what it is given.
        positions = {spec.name: at for at, spec in enumerate((*made, *self._given)) if spec.is_present}
        # Naming a dtype costs the host time, so only one that differs from the first tensor's is named.
        self._rooms = [
            (
                at,
                spec.shape,
                spec.strides,
                {} if spec.dtype is self._given[0].dtype else {"dtype": spec.dtype},
            )
            for at, spec in enumerate(made)
            if spec.is_present
        ]
        self._needed_rooms = [room for room in self._rooms if not made[room[0]].stand_in]
        self._nothing: list[Tensor | None] = [None] * len(made)
        present = [spec for spec in problem.tensors if spec.is_present]
        self._stand_ins = [
            (positions[spec.name], positions[spec.stand_in]) for spec in present if spec.stand_in
        ]
        self._loose = [positions[spec.name] for spec in present if spec.access == "read" and not spec.layout]
        self._result_count = len(self._results)
        self._allocate: Callable[..., Tensor] = Tensor.new_empty_strided
        self._launchers = [self._launcher(launch, positions) for launch in self.launches]

    def __call__(
        self, *given: Tensor | None, save_preact: bool = True, poison: bool = False, into: Tensors = ()
    ) -> Tensors:
        """Takes the given tensors, laid out as the problem says, and returns those that it writes.

        Without `save_preact` it leaves out the results that have a stand-in. With `poison`, and always on
        the CPU, whatever the kernels leave unwritten is NaN. It allocates the results for which `into` has
        no tensor. Whoever gives `into` has made the plan's GPU the current one.
        """
        tensors = [*into, *self._nothing[len(into) :], *given]
        for at, shape, strides, named in self._rooms if save_preact else self._needed_rooms:
            if tensors[at] is None:
                tensors[at] = self._allocate(given[0], shape, strides, **named)
        results = tensors[: self._result_count]
        if poison or self._is_on_cpu:
            _poison(tensors[: len(self._nothing)])
        for at in self._loose:
            tensors[at] = tensors[at].contiguous()  # type: ignore[union-attr]
        if not save_preact:
            for at, other in self._stand_ins:
                tensors[at] = tensors[other]
        if self._is_on_cpu or into or torch.cuda.current_device() == self._index:
            for launcher in self._launchers:
                launcher(tensors)
        else:
            with gpu.selected(self.device):
                for launcher in self._launchers:
                    launcher(tensors)
        return results

    def trial(self, inputs: Tensors) -> dict[str, Tensor]:
        """All that a call writes or updates, by name. The inputs stay as they are, and a stray store lands
        in no other tensor: it raises KernelError.
        """
        guards, guarded = Guards(), copy.copy(self)
        guarded._allocate = guards.allocate
        given = self._with_copies(inputs, guards.allocate)
        results = guarded(*given, poison=True)
        guards.require_intact()
        named = zip((*self._results, *self._given), (*results, *given), strict=True)
        return {spec.name: tensor for spec, tensor in named if tensor is not None and spec.access != "read"}

    def repeatable(self, inputs: Tensors) -> Callable[[], object]:
        """A call to be timed, which leaves the inputs as they are."""
        return functools.partial(self, *self._with_copies(inputs, Tensor.new_empty_strided))

    def _with_copies(self, inputs: Tensors, allocate: Callable[..., Tensor]) -> Tensors:
        return [
            allocate(tensor, spec.shape, spec.strides).copy_(tensor)
            if tensor is not None and spec.access == "update"
            else tensor
            for spec, tensor in zip(self._given, inputs, strict=True)
        ]

    def _launcher(self, launch: Launch, positions: Mapping[str, int]) -> Callable[[Tensors], None]:
        if self._is_on_cpu:
            return lambda tensors: self._interpret(launch, positions, tensors)
        with gpu.selected(self.device):
            return (triton_api if self.info.is_amd else driver).launcher(
                launch, self.info, self._index, positions
            )

    def _interpret(self, launch: Launch, positions: Mapping[str, int], tensors: Tensors) -> None:
        named = {name: tensor for name, at in positions.items() if (tensor := tensors[at]) is not None}
        triton_api.interpret(launch, named)


def _poison(tensors: Tensors) -> None:
    for tensor in tensors:
        if tensor is not None:
            tensor.fill_(math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)
