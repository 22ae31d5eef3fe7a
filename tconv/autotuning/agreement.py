"""Finds the configs of a call that are right: by the reference, or else the largest group that agrees."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from triton import OutOfResources

from tconv.autotuning.sensitivity import Extent
from tconv.autotuning.space import OPTIONS
from tconv.autotuning.task import Dossier, KernelTask
from tconv.cache.entry import Entry
from tconv.cache.store import Store
from tconv.errors import KernelError, PassingError
from tconv.launch.family import Choice
from tconv.tuning import errands
from tconv.tuning.task import Task
from tconv.tuning.tuner import Measuring, log
from tconv.tuning.workers import Failure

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
    """The trials of one call. Where the machine is at fault, its methods raise PassingError."""

    def __init__(self, dossier: Dossier, where: torch.device, store: Store | None) -> None:
        recipe = dossier.sample.recipe
        super().__init__(where, recipe.timeout, store, in_workers=recipe.isolate)
        self.dossier, self.trials = dossier, recipe.trials_among(len(dossier.choices))
        self.task = KernelTask(dossier)
        """Its anchor is right, once `find_anchor` has run."""
        self.times: dict[str, float] = {}
        """By choice, those of the latest search."""
        self.overruled: Choice | None = None
        """The first config that runs, if more configs agree with each other than with it."""
        self._has_anchor = False
        self._tried: dict[str, Choice] = {}

    @property
    def anchor(self) -> Choice:
        return self.task.default(self.device)

    @property
    def mismatches(self) -> dict[str, str]:
        return {name: own.reason for name, own in self.failures.items() if own.cause == "mismatch"}

    def find_anchor(self, first: Choice | None = None) -> None:
        """The first config that passes the check. Without a reference it need only run, and repeat."""
        if self._has_anchor:
            return
        candidates = [*filter(None, [first]), *self._candidates(2 * self.trials)]
        for is_lenient in (False, True):
            self._forget_mismatches()
            for choice in candidates:
                self.task = KernelTask(self.dossier, self.dossier.choices.index(choice), is_lenient)
                if self._passes(self.task, choice):
                    self._has_anchor = True
                    return
        reasons = "".join(f"\n  {name}: {self.failures[name].reason}" for name in self._tried)
        is_too_large = any(own.reason.startswith(OutOfResources.__name__) for own in self.failures.values())
        error = NoFitError if is_too_large else KernelError
        raise error(f"none of {len(self.failures)} configs is right for {self.task.key}:{reasons}")

    def confirmed(self, choice: Choice | None) -> Choice:
        """Times nothing. Gives the choice if it is right on this call, and otherwise one that is."""
        if self.dossier.reference is not None:
            self.find_anchor(choice)
            return self.anchor
        self.find_anchor()
        if self._passes(self.task, choice := choice or self.anchor):
            self._find_witness(choice)
        if self.mismatches:
            for own in self._candidates(self.trials):
                self._passes(self.task, own)
            self._regroup()
        return choice if self._passes(self.task, choice) else self.anchor

    def searched(self, tuned: Sequence[Entry]) -> Entry:
        self.find_anchor()
        entry = self._search(tuned)
        return self._search(tuned) if self.dossier.reference is None and self._regroup() else entry

    def ask(self, question: Callable[[KernelTask], _Answer], task: KernelTask | None = None) -> _Answer:
        if isinstance(answer := self._run(errands.answer, task or self.task, question), Failure):
            raise PassingError(answer.reason)
        return answer

    def _search(self, tuned: Sequence[Entry]) -> Entry:
        def report(failure: Failure | None) -> None:
            log.info("%s: %s", self.task.key, self.standing)

        self.times = {}
        return self.tune(self.task, tuned, max(self.trials, len(self.failures) + 1), report)

    def _study(
        self, task: Task, choices: Sequence[Choice], trials: int, first: Iterable[int], journal: Path | None
    ) -> "Study":
        """If all are tried there is nothing to model, and they go in their order, as in Triton."""
        rest = range(len(choices)) if trials >= len(choices) else ()
        return super()._study(task, choices, trials, [*first, *rest], journal)

    def _scores(self, task: Task, choices: Sequence[Choice]) -> Iterator[tuple[int, float | Failure]]:
        for position, score in super()._scores(task, choices):
            self._tried[name := str(choices[position])] = choices[position]
            self.times[name] = math.inf if isinstance(score, Failure) else score
            if isinstance(score, Failure):
                self.failures[name] = _unless_memory(score)
            yield position, score

    def _passes(self, task: KernelTask, choice: Choice) -> bool:
        self._tried[str(choice)] = choice
        if (failure := self.check(task, choice)) and failure.cause == "machine":
            raise PassingError(_unless_memory(failure).reason)
        return failure is None

    def _candidates(self, count: int) -> list[Choice]:
        """The first ones, and then some from all over the list: neighbours tend to fail alike."""
        choices, half = self.dossier.choices, (count + 1) // 2
        rest = choices[half:]
        return choices[:half] + (rest[:: math.ceil(len(rest) / (count - half))] if rest and count > 1 else [])

    def _find_witness(self, choice: Choice) -> None:
        """Checks the config that is least like this one and runs. Those that are alike share their faults."""
        others = [own for own in self._candidates(self.trials) if own != choice]
        for other in sorted(others, key=lambda own: -_distance(own, choice)):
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
            rival = KernelTask(self.dossier, self.dossier.choices.index(rest[0]), first.is_lenient)
            group = [own for own in rest if self._passes(rival, own)] if self._passes(rival, rest[0]) else []
            rest = [own for own in rest[1:] if own not in group]
            if len(group) > size and self.ask(KernelTask.extent, rival).covers(extent):
                size, best = len(group), rival
        self.failures = failures
        if best is not first:
            self.overruled, self.task = self.anchor, best
            self._forget_mismatches()
        return best is not first

    def _forget_mismatches(self) -> None:
        self.failures = {name: own for name, own in self.failures.items() if own.cause != "mismatch"}


def _distance(first: Choice, second: Choice) -> float:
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
