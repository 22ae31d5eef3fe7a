"""Finds the configs of a call that are right: by the reference, or else the largest group that agrees."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from triton import OutOfResources

from tconv.cache.entry import Entry
from tconv.cache.store import Store, digest
from tconv.errors import KernelError, OutOfTimeError, TransientError
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate
from tconv.ops.user_kernel.keys import KernelKey
from tconv.ops.user_kernel.sensitivity import Extent
from tconv.ops.user_kernel.space import OPTIONS
from tconv.ops.user_kernel.task import KernelCall, KernelTask
from tconv.tuning import worker_calls
from tconv.tuning.task import Task
from tconv.tuning.tuner import Measuring, log
from tconv.tuning.workers import Failure
from tconv.version import library_versions

if TYPE_CHECKING:
    from tconv.tuning.studies.study import Study

# Where no two configs agree, each would otherwise be compared with every other.
_MOST_RIVALS = 8

_Answer = TypeVar("_Answer")


class NoFitError(KernelError, OutOfResources):
    """No config fits the GPU. Callers catch Triton's error for that, to take another way."""

    def __init__(self, message: str) -> None:
        self.args = (message,)

    __str__, __reduce__ = KernelError.__str__, KernelError.__reduce__


class KernelTuner(Measuring):
    """The trials of one call. Where the machine is at fault, its methods raise TransientError."""

    def __init__(self, kernel_call: KernelCall, device: torch.device, store: Store | None) -> None:
        spec = kernel_call.sample.spec
        super().__init__(device, spec.timeout, store, in_workers=spec.isolate)
        self.kernel_call, self.trials = kernel_call, spec.trials_among(len(kernel_call.candidates))
        self.task = KernelTask(kernel_call)
        """Its anchor is right, once `find_anchor` has run."""
        self.times: dict[str, float] = {}
        """By candidate, those of the latest search."""
        self.overruled: Candidate | None = None
        """The first config that runs, if more configs agree with each other than with it."""
        self._has_anchor = False
        self._tried: dict[str, Candidate] = {}

    @property
    def anchor(self) -> Candidate:
        return self.task.default(self.info)

    @property
    def mismatches(self) -> dict[str, str]:
        return {
            name: failure.reason for name, failure in self.failures.items() if failure.cause == "mismatch"
        }

    def find_anchor(self, first: Candidate | None = None) -> None:
        """The first config that passes the check. Without a reference it need only run, and repeat."""
        if self._has_anchor:
            return
        candidates = [*filter(None, [first]), *self._candidates(2 * self.trials)]
        for is_lenient in (False, True):
            self._forget_mismatches()
            for candidate in candidates:
                self.task = KernelTask(
                    self.kernel_call, self.kernel_call.candidates.index(candidate), is_lenient
                )
                if self._passes(self.task, candidate):
                    self._has_anchor = True
                    return
        reasons = "".join(f"\n  {name}: {self.failures[name].reason}" for name in self._tried)
        is_too_large = any(
            failure.reason.startswith(OutOfResources.__name__) for failure in self.failures.values()
        )
        error = NoFitError if is_too_large else KernelError
        raise error(f"none of {len(self.failures)} configs is right for {self.task.key}:{reasons}")

    def confirmed(self, candidate: Candidate | None) -> Candidate:
        """Times nothing. Gives the candidate if it is right on this call, and otherwise one that is."""
        if self.kernel_call.reference is not None:
            self.find_anchor(candidate)
            return self.anchor
        self.find_anchor()
        if self._passes(self.task, candidate := candidate or self.anchor):
            self._find_witness(candidate)
        if self.mismatches:
            for tried in self._candidates(self.trials):
                self._passes(self.task, tried)
            self._regroup()
        return candidate if self._passes(self.task, candidate) else self.anchor

    def searched(self, tuned: Sequence[Entry], journal: Path | None, deadline: float) -> Entry:
        """Raises OutOfTimeError at the deadline, since only a whole search shows which group is right."""

        def goes_on(done: int) -> bool:
            if time.monotonic() > deadline and len(self.progress.times) < self.trials:
                raise OutOfTimeError(f"the budget has ended after {len(self.progress.times)} trials")
            return True

        self.find_anchor()
        entry = self.search(tuned, journal, goes_on)
        if self.kernel_call.reference is not None:
            return entry
        if len(self.times) < len(self.progress.times) and math.inf in self.progress.times:
            for candidate in self._candidates(self.trials):  # A journal does not say which agree.
                self._passes(self.task, candidate)
        return self.search(tuned) if self._regroup() else entry

    def ask(self, question: Callable[[KernelTask], _Answer], task: KernelTask | None = None) -> _Answer:
        if isinstance(answer := self._run(worker_calls.answer, task or self.task, question), Failure):
            raise TransientError(answer.reason)
        return answer

    def search(
        self,
        tuned: Sequence[Entry],
        journal: Path | None = None,
        goes_on: Callable[[int], bool] = lambda done: True,
    ) -> Entry:
        """Among the configs that agree with the anchor."""

        def report(failure: Failure | None) -> None:
            log.info("%s: %s", self.task.key, self.progress)

        self.times = {}
        return self.tune(self.task, tuned, max(self.trials, len(self.failures) + 1), report, goes_on, journal)

    def _study(
        self,
        task: Task,
        candidates: Sequence[Candidate],
        trials: int,
        first: Iterable[int],
        journal: Path | None,
    ) -> "Study":
        """If all are tried there is nothing to model, and they go in their order, as in Triton."""
        rest = range(len(candidates)) if trials >= len(candidates) else ()
        return super()._study(task, candidates, trials, [*first, *rest], journal)

    def _scores(self, task: Task, candidates: Sequence[Candidate]) -> Iterator[tuple[int, float | Failure]]:
        for position, score in super()._scores(task, candidates):
            self._tried[name := str(candidates[position])] = candidates[position]
            self.times[name] = math.inf if isinstance(score, Failure) else score
            if isinstance(score, Failure):
                self.failures[name] = _unless_memory(score)
            yield position, score

    def _passes(self, task: KernelTask, candidate: Candidate) -> bool:
        self._tried[str(candidate)] = candidate
        if (failure := self.check(task, candidate)) and failure.cause == "machine":
            raise TransientError(_unless_memory(failure).reason)
        return failure is None

    def _candidates(self, count: int) -> list[Candidate]:
        """The first ones, and then some from all over the list: neighbours tend to fail alike."""
        candidates, half = self.kernel_call.candidates, (count + 1) // 2
        rest = candidates[half:]
        return candidates[:half] + (
            rest[:: math.ceil(len(rest) / (count - half))] if rest and count > 1 else []
        )

    def _find_witness(self, candidate: Candidate) -> None:
        """Checks the config that is least like this one and runs. Those that are alike share their faults."""
        others = [tried for tried in self._candidates(self.trials) if tried != candidate]
        for other in sorted(others, key=lambda peer: -_distance(peer, candidate)):
            if self.mismatches or self._passes(self.task, other):
                return

    def _regroup(self) -> bool:
        """Takes the anchor from a larger group, if there is one that gets as far in every tensor.

        Configs that drop the same tile agree too, and they are often the most.
        """
        first, failures = self.task, dict(self.failures)
        size, best = len(self._tried.keys() - failures.keys()), first
        rest = [self._tried[name] for name in self.mismatches]
        extent = self.ask(KernelTask.extent) if len(rest) > size else Extent()
        for _ in range(_MOST_RIVALS):
            if len(rest) <= size:
                break
            self._forget_mismatches()
            rival = KernelTask(self.kernel_call, self.kernel_call.candidates.index(rest[0]), first.is_lenient)
            group = (
                [peer for peer in rest if self._passes(rival, peer)] if self._passes(rival, rest[0]) else []
            )
            rest = [peer for peer in rest[1:] if peer not in group]
            if len(group) > size and self.ask(KernelTask.extent, rival).covers(extent):
                size, best = len(group), rival
        self.failures = failures
        if best is not first:
            self.overruled, self.task = self.anchor, best
            self._forget_mismatches()
        return best is not first

    def _forget_mismatches(self) -> None:
        self.failures = {
            name: failure for name, failure in self.failures.items() if failure.cause != "mismatch"
        }


def journal_of(key: KernelKey, info: DeviceInfo, store: Store) -> Path:
    """Beside the entry, and named after the libraries that its times depend on."""
    stem, libraries = store.stem(info.name, key), [library_versions()[name] for name in ("torch", "triton")]
    return Path(f"{stem}.{digest(libraries)}.log")


def _distance(first: Candidate, second: Candidate) -> float:
    """In doublings. Launch options count for little, since they seldom change what is computed."""

    def apart(name: str) -> float:
        ours, theirs = first.config.get(name), second.config.get(name)
        are_sizes = isinstance(ours, int) and isinstance(theirs, int) and min(ours, theirs) > 0
        return abs(math.log2(ours) - math.log2(theirs)) if are_sizes else ours != theirs  # type: ignore[arg-type]

    return sum(apart(name) / (100 if name in OPTIONS else 1) for name in first.config | second.config)


def _unless_memory(failure: Failure) -> Failure:
    """A lack of memory is no config's fault, so it ends the trials."""
    if failure.reason.startswith(torch.OutOfMemoryError.__name__):
        raise torch.OutOfMemoryError(failure.reason)
    return failure
