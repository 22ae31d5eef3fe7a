"""A call of a decorated kernel as the tuner sees it."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv.autotuning.check import Check
from tconv.autotuning.findings import Findings
from tconv.autotuning.keys import KernelKey
from tconv.autotuning.laps import Lap, times_of
from tconv.autotuning.reference import Answer
from tconv.autotuning.sample import Sample
from tconv.autotuning.sensitivity import Extent
from tconv.autotuning.space import stored_form
from tconv.hardware.device import Device
from tconv.launch.family import Choice, Kernel
from tconv.tuning.task import Expected, Inputs, Task
from tconv.tuning.timing import Quartiles


@dataclasses.dataclass(eq=False)
class Dossier:
    """All that the trials of one call need. `shipping` takes it to a worker."""

    key: KernelKey
    sample: Sample
    reference: Answer | None = None

    @functools.cached_property
    def choices(self) -> list[Choice]:
        kernel = Kernel(self.key.identity.name, 1)
        return [Choice(kernel, stored_form(config)) for config in self.sample.configs]


@dataclasses.dataclass(frozen=True)
class KernelTask(Task["ConfigRun"]):
    dossier: Dossier
    anchor: int = 0
    """The position of the default config. The others are held to it, unless there is a reference."""
    is_lenient: bool = False
    latest: list[Quartiles] = dataclasses.field(default_factory=list, compare=False)
    """The times of the latest trial or final."""

    @property
    def key(self) -> KernelKey:
        return self.dossier.key

    @property
    def kernels(self) -> Sequence[Kernel]:
        return [self.dossier.choices[0].family]

    def choices(self, device: Device) -> list[Choice]:
        return self.dossier.choices

    def default(self, device: Device) -> Choice:
        return self.dossier.choices[self.anchor]

    def bind(self, choice: Choice, device: Device, where: torch.device) -> "ConfigRun":
        return ConfigRun(self, self.dossier.choices.index(choice))

    def make_inputs(self, where: torch.device) -> Inputs:
        """None: the call has its own."""
        return ()

    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        """Nothing: a trial makes its own comparison, since not every one is cell by cell."""
        return ()

    def time(self, calls: Sequence[Any], where: torch.device, rounds: int) -> list[Quartiles]:
        """On a busy GPU a config still competes, as it would in Triton. Other work only adds to its times."""
        self.latest[:] = times = times_of(self.dossier.sample, calls, where, rounds)
        return [own if own.is_steady else Quartiles(own.low, own.low, own.low) for own in times]

    @functools.cached_property
    def check(self) -> Check:
        return Check(self.dossier.sample, self.dossier.reference, self.anchor, self.is_lenient)

    def findings(self) -> Findings:
        return self.check.findings()

    def extent(self) -> Extent:
        return self.check.extent()

    def is_steady(self) -> bool:
        return all(own.is_steady for own in self.latest)


class ConfigRun(NamedTuple):
    task: KernelTask
    number: int

    def trial(self, inputs: Inputs) -> dict[str, Tensor]:
        self.task.check.require_right(self.number)
        return {}

    def repeatable(self, inputs: Inputs) -> Lap:
        return Lap(self.task.dossier.sample, self.number)
