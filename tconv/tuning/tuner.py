"""The full search for one task: by timings on a GPU, or by estimates for a target.

Whatever compiles or runs a config does so in another process, under a time limit.
"""

import abc
import contextlib
import logging
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from tconv.cache import crashes
from tconv.cache.entry import Entry
from tconv.cache.store import Store
from tconv.errors import KernelError, PassingError
from tconv.hardware import gpu
from tconv.hardware.device import Device
from tconv.launch.family import Choice
from tconv.tuning import errands
from tconv.tuning.entries import entry_for, has_crashed, starting_choices
from tconv.tuning.task import Task
from tconv.tuning.turns import sole_use
from tconv.tuning.workers import FOR_COMPILERS, Failure, Pool

log = logging.getLogger("tconv")

MEASURED_TRIALS = 48
ESTIMATED_TRIALS = 8
"""Few, since a bound cannot tell the good configs apart: it only weeds out the bad ones."""

TIMEOUT_SECONDS = 120.0

_FINALISTS = 3
# A float64 reference, a final and an interpreted check are each several trials' work.
_LONG_ERRAND = 5
# The search loses little by choosing this many configs before it hears of any.
_MOST_COMPILERS = 8
_SPILLS = "it spills"
_HAS_CRASHED = "it has crashed this model of GPU before"


_Result = TypeVar("_Result")


class Tuner(contextlib.AbstractContextManager["Tuner"]):
    """Holds the worker processes from one task to the next."""

    default_trials: int

    def __init__(self, device: Device, seconds: float, store: Store | None = None) -> None:
        """`store` has the notes of crashes."""
        self.device, self._seconds, self._store = device, seconds, store
        # What a failure's cause must meet again to hold: a journal outlives a full disk or a short limit.
        self._conditions = {"machine": f"run {uuid.uuid4().hex}", "time": f"time limit {seconds:g} s"}
        cores = len(os.sched_getaffinity(0)) // max(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)
        self._compilers = Pool(min(max(cores, 1), _MOST_COMPILERS), FOR_COMPILERS)

    def __exit__(self, *exception: object) -> None:
        self._compilers.close()

    def choices(self, task: Task) -> list[Choice]:
        """The configs to search. Where none can win, the default is still timed, to make an entry."""
        kernels = task.contenders(self.device)
        choices = [choice for choice in task.choices(self.device) if choice.family in kernels]
        return choices or [task.default(self.device)]

    def tune(
        self,
        task: Task,
        tuned: Iterable[Entry],
        trials: int,
        on_trial: Callable[[Failure | None], object] = lambda failure: None,
        goes_on: Callable[[int], bool] = lambda done: True,
        journal: Path | None = None,
    ) -> Entry:
        """Brings the task's study to `trials`, from the winners in `tuned`, and names its winner.

        `on_trial` hears of each trial's end. `goes_on` is asked after each batch, with the trials so far.
        The entry's `trials` leaves out those that failed for a cause that may pass.
        Raises KernelError if there is no entry to give, and BusyError if another process has the study.
        """
        from tconv.tuning.studies.study import Study  # Imports Optuna.

        choices = self.choices(task)
        start = starting_choices(task, self.device, tuned, winners=min(max(trials // 4, 1), 3))
        candidates = [{"family": choice.family.name, **choice.config} for choice in choices]
        first, conditions = [choices.index(own) for own in start if own in choices], self._conditions.values()
        with Study(candidates, trials, first, journal, isolated=True, conditions=conditions) as study:
            while batch := study.ask(self._compilers.size):
                for position, result in self._scores(task, [choices[index] for index in batch]):
                    index, failure = batch[position], None
                    if isinstance(result, Failure):
                        study.tell(index, math.inf, result.reason, self._conditions.get(result.cause))
                        failure = result._replace(reason=f"{choices[index]}: {result.reason}")
                        log.info("rejected %s", failure.reason)
                    else:
                        study.tell(index, result)
                    on_trial(failure)
                # Trials that all failed are no place to pause, unless it seems that all will.
                has_settled = study.ranked() or len(study.times) >= self.default_trials
                if not goes_on(len(study.times) if has_settled else 0):
                    break
            # A config that spills is better than none.
            ranked = study.ranked() or [at for at, why in study.reasons.items() if why.startswith(_SPILLS)]

            ranked = [at for at in ranked if not self._has_crashed(task, choices[at])]

            def strike(choice: Choice, reason: str) -> None:
                study.overrule(choices.index(choice), reason)
                log.warning("rejected a finalist, %s: %s", choice, reason)

            passing = [
                at for at, condition in study.conditions.items() if condition == self._conditions["machine"]
            ]
            lasting = len(study.times) - len(passing)
            entry = self._winner(task, [choices[index] for index in ranked], lasting, strike)
            if entry and entry.family:
                return entry
            # The fault is likely the machine's, so a later run starts afresh.
            study.set_aside()
            index = next(iter(passing or study.reasons or study.times))
            example = f"{choices[index]}: {study.reasons.get(index, _HAS_CRASHED)}"
            note = f"none of {len(study.times)} configs works on {self.device.name}; {example}"
            if entry is None or passing:
                raise (PassingError if passing else KernelError)(note)
            return entry._replace(note=note)

    @abc.abstractmethod
    def _scores(self, task: Task, choices: Sequence[Choice]) -> Iterator[tuple[int, float | Failure]]:
        """Each choice's position and score, as they become known."""

    @abc.abstractmethod
    def _winner(
        self, task: Task, ranked: Sequence[Choice], trials: int, strike: Callable[[Choice, str], None]
    ) -> Entry | None:
        """The entry. Each choice that fails at this last stage goes to `strike`."""

    def _has_crashed(self, task: Task, choice: Choice) -> bool:
        return self._store is not None and has_crashed(choice, task, self.device, self._store)

    def _compile(
        self, errand: Callable[..., _Result], task: Task, choices: Sequence[Choice]
    ) -> Iterator[tuple[int, _Result | Failure]]:
        work = [(task, errands.named(choice), self.device) for choice in choices]
        for position, result in self._compilers.map(errand, work, self._seconds):
            # A compile that is slow says more of the machine's load than of the config.
            if isinstance(result, Failure) and result.cause == "time":
                result = result._replace(cause="machine")
            yield position, result


class Measuring(Tuner):
    """Times the configs that compile, do not spill and are right, then races the best few against torch."""

    default_trials = MEASURED_TRIALS

    def __init__(
        self, where: torch.device, seconds: float = TIMEOUT_SECONDS, store: Store | None = None
    ) -> None:
        super().__init__(gpu.describe(where), seconds, store)
        self._where, self._runner = where, Pool(1)

    def __exit__(self, *exception: object) -> None:
        self._runner.close()
        super().__exit__(*exception)

    def _scores(self, task: Task, choices: Sequence[Choice]) -> Iterator[tuple[int, float | Failure]]:
        # Nothing compiles while a config is timed: it would slow the host.
        for position, spilled in list(self._compile(errands.spill_bytes, task, choices)):
            choice = choices[position]
            if isinstance(spilled, Failure):
                yield position, self._noted(task, choice, spilled)
            elif self._has_crashed(task, choice):
                yield position, Failure(_HAS_CRASHED)
            elif spilled:
                yield position, Failure(f"{_SPILLS} {spilled} bytes")
            else:
                time = self._run(errands.quick_time, task, errands.named(choice))
                yield position, self._noted(task, choice, time)

    def _noted(self, task: Task, choice: Choice, result: _Result) -> _Result:
        """What has cost a worker its process must not cost a training run its own."""
        if self._store and isinstance(result, Failure) and result.cause == "crash":
            crashes.note(self._store, self.device.name, task.key, str(choice), result.reason)
        return result

    def _winner(
        self, task: Task, ranked: Sequence[Choice], trials: int, strike: Callable[[Choice, str], None]
    ) -> Entry | None:
        def final(choices: Sequence[Choice]) -> Entry | Failure:
            kernels = [errands.named(choice) for choice in choices]
            result = self._run(errands.final, task, kernels, trials, length=_LONG_ERRAND)
            if isinstance(result, Failure) and result.cause == "machine":
                raise PassingError(f"its final on {self.device.name} has failed: {result.reason}")
            return result

        if len(ranked) > 1 and isinstance(entry := final(ranked[:_FINALISTS]), Entry) and entry.family:
            return entry
        # One of them spoils the final, so each gets one of its own.
        for choice in ranked[: _FINALISTS + 1]:
            if isinstance(entry := self._noted(task, choice, final([choice])), Entry) and entry.family:
                return entry
            strike(choice, entry.reason if isinstance(entry, Failure) else str(entry.note))
        return entry if isinstance(entry := final([]), Entry) else None

    def _run(
        self, errand: Callable[..., _Result], task: Task, *arguments: object, length: int = 1
    ) -> _Result | Failure:
        """Has the measuring process, which may be a new one, make its trial tensors and run an errand."""
        venue, seconds = errands.Venue.of(self._where), self._seconds
        with sole_use(self._where):
            if failure := self._runner.call(errands.set_up, task, venue, seconds=seconds * _LONG_ERRAND):
                raise PassingError(f"cannot make its trial tensors on {self.device.name}: {failure.reason}")
            return self._runner.call(errand, task, *arguments, venue, seconds=seconds * length)


class Estimating(Tuner):
    """Scores compiled configs by their bounds. The best one that passes the task's check wins."""

    default_trials = ESTIMATED_TRIALS

    def _scores(self, task: Task, choices: Sequence[Choice]) -> Iterator[tuple[int, float | Failure]]:
        for position, figures in self._compile(errands.figures, task, choices):
            yield position, figures if isinstance(figures, Failure) else figures.score

    def _winner(
        self, task: Task, ranked: Sequence[Choice], trials: int, strike: Callable[[Choice, str], None]
    ) -> Entry | None:
        for choice in ranked:
            arguments = (task, errands.named(choice), self.device)
            bound = self._compilers.call(
                errands.checked_bound, *arguments, seconds=self._seconds * _LONG_ERRAND
            )
            if not isinstance(bound, Failure):
                entry = entry_for(task, self.device, "estimated", choice, trials)
                return entry._replace(bound_us=bound)
            strike(choice, f"in the interpreter, {bound.reason}")
        return None
