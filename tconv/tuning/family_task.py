"""The task of any pass that the families compute. A subclass adds its key and its right values."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

import torch

from tconv.hardware.device import DeviceInfo
from tconv.launch import estimate, triton_api
from tconv.launch.family import COPY_KEYS, Candidate, Family, family_of
from tconv.launch.figures import Estimate
from tconv.launch.launch import has_dots
from tconv.launch.layout import Layout
from tconv.launch.plan import Plan, launches_for
from tconv.launch.tensors import Problem, TensorSpec
from tconv.tuning import check
from tconv.tuning.task import Inputs, OfflineTask, Run

_Problem = TypeVar("_Problem", bound=Problem)

ByName = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class FamilyTask(OfflineTask[Plan], Generic[_Problem]):
    problem: _Problem

    FAMILIES: ClassVar[Sequence[Family]]
    """All those of its operator, the most specialised first."""

    @property
    def families(self) -> list[Family[Problem]]:
        return [family for family in self.FAMILIES if family.supports(self.problem)]

    def candidates(self, info: DeviceInfo) -> list[Candidate]:
        spaces = ((family, family.space(self.problem, info)) for family in self.families)
        return [Candidate(family, config) for family, space in spaces for config in space]

    def default(self, info: DeviceInfo) -> Candidate:
        return self._default_of(next(family for family in self.families if family.suits(self.problem)), info)

    def contenders(self, info: DeviceInfo) -> list[Family[Problem]]:
        """Without tensor cores, a kernel that is built on dots cannot win."""
        if info.has_tensor_cores:
            return self.families
        defaults = (self._default_of(family, info) for family in self.families)
        return [
            family_of(default.family)
            for default in defaults
            if not has_dots(launches_for(self.problem, default, info))
        ]

    def first_contender(self, info: DeviceInfo) -> Candidate | None:
        default, families = self.default(info), self.contenders(info)
        if default.family in families:
            return default
        return self._default_of(families[0], info) if families else None

    def _default_of(self, family: Family[Problem], info: DeviceInfo) -> Candidate:
        return Candidate(family, family.default(self.problem, info))

    def legal_form(self, candidate: Candidate, info: DeviceInfo) -> Candidate | None:
        """An entry made for another layout loses the copies that this problem has no need of."""
        space = family_of(candidate.family).space(self.problem, info)
        needless = [key for key in COPY_KEYS if not any(config.get(key) for config in space)]
        config = {key: value for key, value in candidate.config.items() if key not in needless}
        config |= {key: 0 for key in needless if key in candidate.config and key in space[0]}
        return Candidate(candidate.family, space[space.index(config)]) if config in space else None

    @property
    def known_families(self) -> Sequence[Family]:
        return self.FAMILIES

    def exact_shape(self) -> list[object]:
        return [(spec.shape, spec.layout) for spec in self.problem.tensors if spec.is_present]

    def binaries(self, candidate: Candidate, info: DeviceInfo) -> tuple[object, ...]:
        return triton_api.binaries(launches_for(self.problem, candidate, info))

    def compile(self, candidate: Candidate, info: DeviceInfo) -> Estimate:
        return estimate.estimate(self.problem, candidate, info)

    def bind(self, candidate: Candidate, info: DeviceInfo, device: torch.device) -> Plan:
        return Plan(self.problem, candidate, info, device)

    def make_inputs(self, device: torch.device) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)
        given = (spec for spec in self.problem.tensors if spec.is_given)
        return [self.draw(spec, generator) if spec.is_present else None for spec in given]

    def by_name(self, inputs: Inputs) -> ByName:
        names = [spec.name for spec in self.problem.tensors if spec.is_given]
        return {name: tensor for name, tensor in zip(names, inputs, strict=True) if tensor is not None}

    def draw(self, spec: TensorSpec, generator: torch.Generator) -> torch.Tensor:
        layout = spec.layout or Layout(spec.strides)
        return check.random_tensor(spec.shape, layout, spec.dtype, generator, self.scale_of(spec))

    def scale_of(self, spec: TensorSpec) -> float:
        """The standard deviation of an input's random values."""
        return 1.0

    def tolerance(self, run: Run, dtype: torch.dtype) -> float:
        return check.TOLERANCES.get(dtype, 0.0)

    def check_without_gpu(self, candidate: Candidate, info: DeviceInfo) -> None:
        cpu, task = torch.device("cpu"), next(self.smaller(), self)
        plan, inputs = task.bind(candidate, info, cpu), task.make_inputs(cpu)
        check.require_right(task, plan, inputs, plan.trial(inputs))
