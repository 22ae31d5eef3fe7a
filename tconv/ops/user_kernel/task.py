"""A call of a decorated kernel as the tuner sees it."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv.errors import MismatchError
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate, FamilyId
from tconv.ops.user_kernel.check import Check
from tconv.ops.user_kernel.findings import Findings
from tconv.ops.user_kernel.keys import KernelKey
from tconv.ops.user_kernel.laps import Lap, times_of
from tconv.ops.user_kernel.reference import Answer
from tconv.ops.user_kernel.sample import Sample
from tconv.ops.user_kernel.sensitivity import Extent
from tconv.ops.user_kernel.space import stored_form
from tconv.tuning.task import Expected, Inputs, Task
from tconv.tuning.timing import Quartiles


@dataclasses.dataclass(eq=False)
class KernelCall:
    """All that the trials of one call need. `pickling` takes it to a worker."""

    key: KernelKey
    sample: Sample
    reference: Answer | None = None

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        kernel = FamilyId(self.key.identity.name, 1)
        return [Candidate(kernel, stored_form(config)) for config in self.sample.configs]


@dataclasses.dataclass(frozen=True)
class KernelTask(Task["ConfigRun"]):
    kernel_call: KernelCall
    anchor: int = 0
    """The position of the default config. The others are held to it, unless there is a reference."""
    is_lenient: bool = False
    latest: list[Quartiles] = dataclasses.field(default_factory=list, compare=False)
    """The times of the latest trial or final."""

    @property
    def key(self) -> KernelKey:
        return self.kernel_call.key

    @property
    def families(self) -> Sequence[FamilyId]:
        return [self.kernel_call.candidates[0].family]

    def candidates(self, info: DeviceInfo) -> list[Candidate]:
        return self.kernel_call.candidates

    def default(self, info: DeviceInfo) -> Candidate:
        return self.kernel_call.candidates[self.anchor]

    def bind(self, candidate: Candidate, info: DeviceInfo, device: torch.device) -> "ConfigRun":
        return ConfigRun(self, self.kernel_call.candidates.index(candidate))

    def make_inputs(self, device: torch.device) -> Inputs:
        """None: the call has its own."""
        return ()

    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        """Nothing: a trial makes its own comparison, since not every one is cell by cell."""
        return ()

    def time(self, calls: Sequence[Any], device: torch.device, rounds: int) -> list[Quartiles]:
        """On a busy GPU a config still competes, as it would in Triton. Other work only adds to its times."""
        self.latest[:] = times = times_of(self.kernel_call.sample, calls, device, rounds)
        return [
            timing if timing.is_steady else Quartiles(timing.low, timing.low, timing.low) for timing in times
        ]

    @functools.cached_property
    def check(self) -> Check:
        return Check(self.kernel_call.sample, self.kernel_call.reference, self.anchor, self.is_lenient)

    def findings(self) -> Findings:
        return self.check.findings()

    def why_unsteady(self, number: int, rounds: int) -> str | None:
        try:
            self.check.require_steady(number, rounds)
        except MismatchError as error:
            return str(error)
        return None

    def extent(self) -> Extent:
        return self.check.extent()

    def is_steady(self) -> bool:
        return all(timing.is_steady for timing in self.latest)


class ConfigRun(NamedTuple):
    task: KernelTask
    number: int

    def trial(self, inputs: Inputs) -> dict[str, Tensor]:
        self.task.check.require_right(self.number)
        return {}

    def repeatable(self, inputs: Inputs) -> Lap:
        return Lap(self.task.kernel_call.sample, self.number)
