"""The full search for one task: by timings on a GPU, or by estimates for a target.

Whatever compiles or runs a config does so in another process, under a time limit, unless a tuner is told to
stay in this one.
"""

import abc
import contextlib
import logging
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch

from tconv.cache import crashes
from tconv.cache.entry import Entry
from tconv.cache.store import Store
from tconv.errors import KernelError, TransientError
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo, is_simulated
from tconv.launch.family import Candidate
from tconv.tuning import worker_calls
from tconv.tuning.entries import entry_for, has_crashed, starting_candidates
from tconv.tuning.gpu_lock import sole_use
from tconv.tuning.progress import Progress
from tconv.tuning.task import OfflineTask, Task
from tconv.tuning.workers import FOR_COMPILERS, Failure, Inline, Pool

if TYPE_CHECKING:
    import optuna

    from tconv.tuning.studies.study import Study

log = logging.getLogger("tconv")

MEASURED_TRIALS = 48
ESTIMATED_TRIALS = 8
"""Few, since a bound cannot tell the good configs apart: it only weeds out the bad ones."""

TIMEOUT_SECONDS = 120.0

_FINALISTS = 3
# A float64 reference, a final and an interpreted check are each several trials' work.
_LONG_CALL = 5
# The search loses little by choosing this many configs before it hears of any.
_MOST_COMPILERS = 8
_SPILLS = "it spills"
_HAS_CRASHED = "it has crashed this model of GPU before"


_Result = TypeVar("_Result")


class Tuner(contextlib.AbstractContextManager["Tuner"]):
    """Holds the worker processes from one task to the next."""

    default_trials: int
    is_measured: bool

    def __init__(self, info: DeviceInfo, seconds: float, store: Store | None = None) -> None:
        """`store` has the notes of crashes."""
        self.info, self._seconds, self._store = info, seconds, store
        self.progress = Progress()
        self.study: optuna.Study | None = None
        """The progress and the study of the latest search."""
        self.failures: dict[str, Failure] = {}
        """By candidate, those that `check` has met. A search counts them among its trials."""
        # What a failure's cause must meet again to hold: a journal outlives a full disk or a short limit.
        self._conditions = {"machine": f"run {uuid.uuid4().hex}", "time": f"time limit {seconds:g} s"}
        cores = len(os.sched_getaffinity(0)) // max(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)
        self._compilers = Pool(min(max(cores, 1), _MOST_COMPILERS), FOR_COMPILERS)

    def __exit__(self, *exception: object) -> None:
        self._compilers.close()

    def candidates(self, task: Task) -> list[Candidate]:
        """The configs to search. Where none can win, the default is still timed, to make an entry."""
        families = task.contenders(self.info)
        candidates = [candidate for candidate in task.candidates(self.info) if candidate.family in families]
        return candidates or [task.default(self.info)]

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
        candidates = self.candidates(task)
        start = (
            [candidate for candidate in candidates if str(candidate) in self.failures]
            if self.failures
            else []
        )
        start += starting_candidates(task, self.info, tuned, winners=min(max(trials // 4, 1), 3))
        first, width = (
            [candidates.index(candidate) for candidate in start if candidate in candidates],
            self._width(task),
        )
        with self._study(task, candidates, trials, first, journal) as study:
            study.describe(
                problem=str(task),
                device=self.info.name,
                unit="microseconds on the device" if self.is_measured else "estimated microseconds",
            )
            self._set_baseline(study, study.notes.get("baseline_us") or self._baseline(task))
            while batch := study.ask(width):
                for position, result in self._scores(task, [candidates[index] for index in batch]):
                    index, failure = batch[position], None
                    if isinstance(result, Failure):
                        study.tell(index, math.inf, result.reason, self._conditions.get(result.cause))
                        failure = result._replace(reason=f"{candidates[index]}: {result.reason}")
                        log.info("rejected %s", failure.reason)
                    else:
                        study.tell(index, result)
                    self.progress = self._progress(task, candidates, study)
                    on_trial(failure)
                # Trials that all failed are no place to pause, unless it seems that all will.
                has_settled = study.ranked() or len(study.times) >= self.default_trials
                if not goes_on(len(study.times) if has_settled else 0):
                    break
            # A config that spills is better than none.
            ranked = study.ranked() or [at for at, why in study.reasons.items() if why.startswith(_SPILLS)]
            ranked = [at for at in ranked if not self._has_crashed(task, candidates[at])]

            def strike(candidate: Candidate, reason: str) -> None:
                study.overrule(candidates.index(candidate), reason)
                log.warning("rejected a finalist, %s: %s", candidate, reason)

            transient = [
                at for at, condition in study.conditions.items() if condition == self._conditions["machine"]
            ]
            cacheable = len(study.times) - len(transient)
            entry = self._winner(task, [candidates[index] for index in ranked], cacheable, strike)
            self._set_baseline(study, entry and entry.torch_us)
            self.progress, self.study = self._progress(task, candidates, study), study.snapshot()
            if entry and entry.family:
                if self.is_measured and entry.default_us is None:  # It was no finalist.
                    return entry._replace(default_us=self.progress.marks.get("default"))
                return entry
            # The fault is likely the machine's, so a later run starts afresh.
            study.set_aside()
            index = next(iter(transient or study.reasons or study.times))
            example = f"{candidates[index]}: {study.reasons.get(index, _HAS_CRASHED)}"
            note = f"none of {len(study.times)} configs works on {self.info.name}; {example}"
            if entry is None or transient:
                raise (TransientError if transient else KernelError)(note)
            return entry._replace(note=note)

    def progress_in(self, task: Task, journal: Path) -> Progress:
        """That of the study in a journal. Raises BusyError if another process has it."""
        with self._study(task, candidates := self.candidates(task), 1, (), journal) as study:
            return self._progress(task, candidates, study)

    def _study(
        self,
        task: Task,
        candidates: Sequence[Candidate],
        trials: int,
        first: Iterable[int],
        journal: Path | None,
    ) -> "Study":
        from tconv.tuning.studies.study import Study  # Imports Optuna.

        configs = [{"family": candidate.family.name, **candidate.config} for candidate in candidates]
        conditions, title = self._conditions.values(), f"{task} on {self.info.name}"
        return Study(
            configs,
            trials,
            first,
            journal,
            isolated=True,
            conditions=conditions,
            title=title,
            families=task.families,
        )

    def _progress(self, task: Task, candidates: Sequence[Candidate], study: "Study") -> Progress:
        default = task.default(self.info)
        time = next((time for at, time in study.times.items() if candidates[at] == default), None)
        times, baseline = tuple(study.times.values()), study.notes.get("baseline_us")
        return Progress(times, time, baseline, self.is_measured, is_simulated(self.info.name))

    def _set_baseline(self, study: "Study", time: float | None) -> None:
        if time is not None:
            study.describe(baseline="torch" if self.is_measured else "the floor", baseline_us=time)
        elif "baseline" not in study.notes:
            study.describe(baseline="the default config")

    def _width(self, task: Task) -> int:
        """How many configs are compiled side by side."""
        return self._compilers.size if isinstance(task, OfflineTask) else 1

    @abc.abstractmethod
    def _baseline(self, task: Task) -> float | None:
        """What the trials are held against while the search runs."""

    @abc.abstractmethod
    def _scores(self, task: Task, candidates: Sequence[Candidate]) -> Iterator[tuple[int, float | Failure]]:
        """Each candidate's position and score, as they become known."""

    @abc.abstractmethod
    def _winner(
        self, task: Task, ranked: Sequence[Candidate], trials: int, strike: Callable[[Candidate, str], None]
    ) -> Entry | None:
        """The entry. Each candidate that fails at this last stage goes to `strike`."""

    def _has_crashed(self, task: Task, candidate: Candidate) -> bool:
        return self._store is not None and has_crashed(candidate, task, self.info, self._store)

    def _compile(
        self, function: Callable[..., _Result], task: Task, candidates: Sequence[Candidate]
    ) -> Iterator[tuple[int, _Result | Failure]]:
        calls = [(task, worker_calls.named(candidate), self.info) for candidate in candidates]
        for position, result in self._compilers.map(function, calls, self._seconds):
            # A compile that is slow says more of the machine's load than of the config.
            if isinstance(result, Failure) and result.cause == "time":
                result = result._replace(cause="machine")
            yield position, result


class Measuring(Tuner):
    """Times the configs that compile, do not spill and are right, then races the best few against torch."""

    default_trials = MEASURED_TRIALS
    is_measured = True

    def __init__(
        self,
        device: torch.device,
        seconds: float = TIMEOUT_SECONDS,
        store: Store | None = None,
        *,
        in_workers: bool = True,
        shows_progress: bool = False,
    ) -> None:
        """With `shows_progress` the baseline is timed before the trials too, and not only in the final."""
        super().__init__(gpu.info_of(device), seconds, store)
        self._device, self._shows_progress = device, shows_progress
        self._runner = Pool(1) if in_workers else Inline()

    def __exit__(self, *exception: object) -> None:
        self._runner.close()
        worker_calls.tear_down()
        super().__exit__(*exception)

    def check(self, task: Task, candidate: Candidate) -> Failure | None:
        """Tries one candidate, and does not time it."""
        if failure := self._known_failure(task, candidate) or self._run(
            worker_calls.check, task, worker_calls.named(candidate)
        ):
            self.failures[str(candidate)] = self._noted(task, candidate, failure)
            log.info("rejected %s: %s", candidate, failure.reason)
        return failure

    def _known_failure(self, task: Task, candidate: Candidate) -> Failure | None:
        return self.failures.get(
            str(candidate), Failure(_HAS_CRASHED) if self._has_crashed(task, candidate) else None
        )

    def _baseline(self, task: Task) -> float | None:
        time = self._run(worker_calls.baseline_time, task) if self._shows_progress else None
        return None if isinstance(time, Failure) else time

    def _scores(self, task: Task, candidates: Sequence[Candidate]) -> Iterator[tuple[int, float | Failure]]:
        # Nothing compiles while a config is timed: it would slow the host.
        spills: Iterable[tuple[int, int | Failure]] = [(position, 0) for position in range(len(candidates))]
        if isinstance(task, OfflineTask):
            spills = list(self._compile(worker_calls.spill_bytes, task, candidates))
        for position, spilled in spills:
            candidate = candidates[position]
            if isinstance(spilled, Failure):
                yield position, self._noted(task, candidate, spilled)
            elif failure := self._known_failure(task, candidate):
                yield position, failure
            elif spilled:
                yield position, Failure(f"{_SPILLS} {spilled} bytes")
            else:
                time = self._run(worker_calls.quick_time, task, worker_calls.named(candidate))
                yield position, self._noted(task, candidate, time)

    def _noted(self, task: Task, candidate: Candidate, result: _Result) -> _Result:
        """What has cost a worker its process must not cost a training run its own."""
        if self._store and isinstance(result, Failure) and result.cause == "crash":
            crashes.note(self._store, self.info.name, task.key, str(candidate), result.reason)
        return result

    def _winner(
        self, task: Task, ranked: Sequence[Candidate], trials: int, strike: Callable[[Candidate, str], None]
    ) -> Entry | None:
        def final(candidates: Sequence[Candidate]) -> Entry | Failure:
            finalists = [worker_calls.named(candidate) for candidate in candidates]
            result = self._run(worker_calls.final, task, finalists, trials, length=_LONG_CALL)
            if isinstance(result, Failure) and result.cause == "machine":
                raise TransientError(f"its final on {self.info.name} has failed: {result.reason}")
            return result

        if len(ranked) > 1 and isinstance(entry := final(ranked[:_FINALISTS]), Entry) and entry.family:
            return entry
        # One of them spoils the final, so each gets one of its own.
        for candidate in ranked[: _FINALISTS + 1]:
            if isinstance(entry := self._noted(task, candidate, final([candidate])), Entry) and entry.family:
                return entry
            strike(candidate, entry.reason if isinstance(entry, Failure) else str(entry.note))
        return entry if isinstance(entry := final([]), Entry) else None

    def _run(
        self, function: Callable[..., _Result], task: Task, *arguments: object, length: int = 1
    ) -> _Result | Failure:
        """Has the measuring process, which may be a new one, make its trial tensors and run a function."""
        context, seconds = worker_calls.DeviceContext.of(self._device), self._seconds
        with sole_use(self._device):
            if failure := self._runner.call(worker_calls.set_up, task, context, seconds=seconds * _LONG_CALL):
                raise TransientError(f"cannot make its trial tensors on {self.info.name}: {failure.reason}")
            return self._runner.call(function, task, *arguments, context, seconds=seconds * length)


class Estimating(Tuner):
    """Scores compiled configs by their bounds. The best one that passes the task's check wins."""

    default_trials = ESTIMATED_TRIALS
    is_measured = False

    def __init__(self, info: DeviceInfo, seconds: float, store: Store | None = None) -> None:
        super().__init__(info, seconds, store)
        self._bounds: dict[tuple[Task, str], float] = {}

    def _progress(self, task: Task, candidates: Sequence[Candidate], study: "Study") -> Progress:
        bounds = [self._bounds.get((task, str(candidates[at]))) for at in study.ranked()[:1]]
        return super()._progress(task, candidates, study)._replace(bound=next(iter(bounds), None))

    def _baseline(self, task: Task) -> float | None:
        return task.floor_us(self.info) if isinstance(task, OfflineTask) else None

    def _scores(self, task: Task, candidates: Sequence[Candidate]) -> Iterator[tuple[int, float | Failure]]:
        for position, figures in self._compile(worker_calls.figures, task, candidates):
            if not isinstance(figures, Failure):
                self._bounds[task, str(candidates[position])] = figures.bound_us
            yield position, figures if isinstance(figures, Failure) else figures.score

    def _winner(
        self, task: Task, ranked: Sequence[Candidate], trials: int, strike: Callable[[Candidate, str], None]
    ) -> Entry | None:
        for candidate in ranked:
            arguments = (task, worker_calls.named(candidate), self.info)
            bound = self._compilers.call(
                worker_calls.checked_bound, *arguments, seconds=self._seconds * _LONG_CALL
            )
            if not isinstance(bound, Failure):
                entry = entry_for(task, self.info, "estimated", candidate, trials)
                return entry._replace(bound_us=bound)
            strike(candidate, f"in the interpreter, {bound.reason}")
        return None
