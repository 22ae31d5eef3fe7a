"""A call of a decorated kernel as the tuner sees it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv.autotuning import tolerance
from tconv.autotuning import truth as truths
from tconv.autotuning.keys import KernelKey
from tconv.autotuning.sample import Sample
from tconv.autotuning.space import stored_form
from tconv.autotuning.truth import Truth
from tconv.hardware.device import Device
from tconv.launch.family import Choice, Kernel
from tconv.tuning.task import Expected, Inputs, Task
from tconv.tuning.timing import Call, Quartiles, device_times


@dataclasses.dataclass(eq=False)
class Dossier:
    """All that the trials of one call need. `shipping` takes it to a worker."""

    key: KernelKey
    sample: Sample
    reference: Truth | None = None

    @functools.cached_property
    def choices(self) -> list[Choice]:
        kernel = Kernel(self.key.identity.name, 1)
        return [Choice(kernel, stored_form(config)) for config in self.sample.configs]


@dataclasses.dataclass(frozen=True)
class KernelTask(Task["ConfigRun"]):
    dossier: Dossier
    anchor: int = 0
    """The position of the default config, which is also the reference unless the user has given one."""

    authority = "the reference's"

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
        return tolerance.expected_of(self.dossier.sample, self.truth)

    def time(self, calls: Sequence[Call], where: torch.device, rounds: int) -> list[Quartiles]:
        """Every launch starts from the caller's values, so that one which counts in place cannot run away."""
        if do_bench := self.dossier.sample.recipe.do_bench:
            return [self._by_users_timer(do_bench, call) for call in calls]
        return device_times(calls, where, rounds, [self._restored] * len(calls))

    @functools.cached_property
    def truth(self) -> Truth:
        return self.dossier.reference or truths.by_config(self.dossier.sample, self.anchor)

    @functools.cached_property
    def timed(self) -> tuple[list[Tensor], dict[str, Any]]:
        """The copies on which every config is timed, and the arguments within them."""
        arguments = self.dossier.sample.arguments
        return (copies := arguments.copies()), arguments.within(copies)

    @contextlib.contextmanager
    def _restored(self) -> Iterator[None]:
        sample, (copies, arguments) = self.dossier.sample, self.timed
        sample.arguments.restore(copies)
        sample.recipe.zero(arguments)
        yield

    def _by_users_timer(self, do_bench: Callable[..., Any], call: Call) -> Quartiles:
        """It has no way to leave anything untimed, so as in Triton only the named tensors are put back."""
        sample, arguments = self.dossier.sample, self.timed[1]
        given = sample.arguments.within(sample.arguments.memories)

        def lap() -> None:
            for name in sample.recipe.restore_value:
                if given.get(name) is not None:
                    arguments[name].copy_(given[name])
            sample.recipe.zero(arguments)
            call()

        with self._restored():
            times = do_bench(lap, quantiles=(0.5, 0.2, 0.8))
        microseconds = 1e3 * float(times[0] if isinstance(times, Sequence) else times)
        return Quartiles(microseconds, microseconds, microseconds)


class ConfigRun(NamedTuple):
    task: KernelTask
    number: int

    def trial(self, inputs: Inputs) -> dict[str, Tensor]:
        truth = self.task.truth
        after = truths.trial_of(self.task.dossier.sample, self.number, truth)
        return {name: after[name] for name in (*truth.outputs, *truth.unwritten)}

    def repeatable(self, inputs: Inputs) -> Call:
        return functools.partial(self.task.dossier.sample.launch, self.number, self.task.timed[1])
