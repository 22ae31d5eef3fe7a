"""An Optuna study over a list of candidate configs: the engine of `search` and of `tconv tune`."""

import contextlib
import math
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from tconv.cache.store import digest
from tconv.launch.family import FamilyId
from tconv.tuning.studies.grid import Grid, Label, Parameters
from tconv.tuning.studies.surrogate import Surrogate

_INTERRUPTED = "interrupted"
_MOST_RANDOM_TRIALS = 10
_MOST_UPGRADED = 3
_verbosity_lock = threading.Lock()


class _Sampler(optuna.samplers.BaseSampler):
    """Gives each trial a legal and untried candidate: the starts, some at random, then the model's."""

    def __init__(self, grid: Grid, start: Iterable[int], random_trials: int, seed: int | None) -> None:
        self.times: dict[int, float] = {}
        self.pending: list[int] = []
        self.params: dict[str, Label] = {}
        self.starts = list(dict.fromkeys(start))
        self._grid, self._random_trials = grid, random_trials
        self._model = Surrogate(grid, np.random.default_rng(seed))

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        untried = self._grid.distinct.copy()
        untried[[*self.times, *self.pending]] = False
        if starts := [index for index in self.starts if untried[index]]:
            self.pending.append(starts[0])
        elif len(self.times) < 2 or len(self.times) + len(self.pending) < self._random_trials:
            self.pending.append(self._model.explore(untried))
        else:
            self.pending.append(self._model.propose(self.times, self.pending, untried))
        self.params = self._grid.params(self.pending[-1])

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, object]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> object:
        return self.params[param_name]


class Study(contextlib.AbstractContextManager["Study"]):
    """Asks for candidates, which go by their positions, and is told their times."""

    def __init__(
        self,
        candidates: Sequence[Parameters] | Grid,
        trials: int,
        start: Iterable[int] = (),
        journal: Path | None = None,
        *,
        seed: int | None = 0,
        isolated: bool = False,
        conditions: Collection[str] = (),
        title: str = "",
        families: Iterable[FamilyId] = (),
    ) -> None:
        """`trials` counts those in the journal too. `title` is a part of the study's name.

        `isolated` says that candidates run in other processes. One that was in flight when this process
        died is then not to blame, and is tried again. So is one whose failure was told with a condition
        that is not among `conditions`.

        The times of a family's trials hold only at the revision that they ran at. Of an earlier revision's
        trials, the best are upgraded and tried first.
        """
        self._grid = grid = candidates if isinstance(candidates, Grid) else Grid(candidates)
        self._trials = min(trials, int(grid.distinct.sum()))
        self._sampler = _Sampler(grid, start, min(max(trials // 4, 3), _MOST_RANDOM_TRIALS), seed)
        self.times = self._sampler.times
        """Each finished candidate's time, in order. A failure's is infinity."""
        self.reasons: dict[int, str] = {}
        """Why each failure failed."""
        self.conditions: dict[int, str] = {}
        """For each failure that may not come again, the condition under which it holds."""
        self._families = {family.name: family for family in families}
        self._holding, self._isolated = conditions, isolated
        self._asked: dict[int, optuna.Trial] = {}
        self._journal = None
        if journal:
            from tconv.tuning.studies.journal import Journal  # Needs POSIX.

            self._journal = Journal(journal)
        try:
            self._open(isolated, title)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            for trial in self._asked.values():
                trial.set_user_attr("reason", _INTERRUPTED)
                self._study.tell(trial, state=TrialState.FAIL)
        finally:
            if self._journal:
                self._journal.close()

    def ask(self, count: int) -> list[int]:
        """Up to `count` candidates to measure side by side, and none once the trials are spent."""
        indexes: list[int] = []
        while len(indexes) < count and len(self.times) + len(self._asked) < self._trials:
            trial = self._study.ask()
            indexes.append(self._sampler.pending[-1])
            self._asked[indexes[-1]] = trial
            if (
                family := self._families.get(str(self._sampler.params.get("family")))
            ) and family.revision > 1:
                trial.set_user_attr("revision", family.revision)
            for axis in self._grid.axes:
                if axis.name in self._sampler.params:
                    trial.suggest_categorical(axis.name, axis.labels)
            if self._journal and not self._isolated:
                # A trial that began and has no end is blamed, which it must not be for a full disk.
                self._journal.begin()
            trial.set_user_attr("began", True)
        return indexes

    def tell(
        self, index: int, time: float, reason: str = "its time is not finite", condition: str | None = None
    ) -> None:
        trial = self._asked.pop(index)
        self._sampler.pending.remove(index)
        if math.isfinite(time):
            self.times[index] = time
            self._study.tell(trial, time)
        else:
            self.times[index], self.reasons[index] = math.inf, reason
            if condition:
                self.conditions[index] = condition
                trial.set_user_attr("condition", condition)
            trial.set_user_attr("reason", reason)
            self._study.tell(trial, state=TrialState.FAIL)
        if self._journal:
            self._journal.settle()

    def describe(self, **notes: str | float) -> None:
        for name, value in notes.items():
            if self.notes.get(name) != value:
                self.notes[name] = value
                self._study.set_user_attr(name, value)

    def snapshot(self) -> optuna.Study:
        """A copy in memory, for Optuna's plots and importances."""
        with _quiet():
            copy = optuna.create_study(study_name=self._study.study_name)
        for name, value in self._study.user_attrs.items():
            copy.set_user_attr(name, value)
        copy.add_trials(self._study.get_trials(deepcopy=False))
        return copy

    def ranked(self) -> list[int]:
        """The candidates that did not fail, best first. Of equals, the starts go first, in their order."""
        order = {index: place for place, index in enumerate(self._sampler.starts)}
        passed = (index for index, time in self.times.items() if time < math.inf)
        return sorted(passed, key=lambda index: (self.times[index], order.get(index, len(order)), index))

    def overrule(self, index: int, reason: str) -> None:
        """Notes that a candidate failed after its trial, which Optuna no longer lets change."""
        self.reasons[index] = reason
        self._study.set_user_attr(f"rejected {self._grid.params(index)}", reason)

    def set_aside(self) -> None:
        """Keeps the journal to be read, but not to be resumed."""
        if self._journal:
            self._journal.path.replace(self._journal.path.with_suffix(".failed.log"))

    def _open(self, isolated: bool, title: str) -> None:
        # Optuna fixes a parameter's values for a study's life, so other candidates get another study.
        name = f"tconv-{digest((axis.name, axis.labels) for axis in self._grid.axes)}"
        storage = self._journal.storage if self._journal else optuna.storages.InMemoryStorage()
        if title and name not in optuna.get_all_study_names(storage):  # A stored study may have no title.
            name = f"{name} {title}"
        with _quiet():
            self._study = optuna.create_study(
                storage=storage, sampler=self._sampler, study_name=name, load_if_exists=True
            )
        self.notes: dict[str, Any] = dict(self._study.user_attrs)
        """The study's own attributes."""
        upgraded = []
        for other in optuna.get_all_study_names(storage):
            if other.startswith("tconv-"):
                upgraded += self._recall(storage, storage.get_study_id_from_name(other), isolated)
        best = list(dict.fromkeys(index for _, index in sorted(upgraded)))[:_MOST_UPGRADED]
        self._sampler.starts += [index for index in best if index not in self._sampler.starts]

    def _recall(
        self, storage: optuna.storages.BaseStorage, study_id: int, isolated: bool
    ) -> list[tuple[float, int]]:
        """Takes in the trials that still hold. Returns the times and the upgraded configs of the others."""
        upgraded = []
        for trial in storage.get_all_trials(study_id):
            reason = trial.user_attrs.get("reason")
            if trial.state == TrialState.RUNNING:
                # Without "began", it died before it had all its parameters.
                is_to_blame = not isolated and "began" in trial.user_attrs
                reason = reason or ("the search died while it ran" if is_to_blame else _INTERRUPTED)
                trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
                storage.set_trial_user_attr(trial_id, "reason", reason)
                storage.set_trial_state_values(trial_id, TrialState.FAIL)
            family, revision = (
                self._families.get(trial.params.get("family", "")),
                trial.user_attrs.get("revision", 1),
            )
            if family and revision != family.revision:
                config = family.carried({k: v for k, v in trial.params.items() if k != "family"}, revision)
                index = None if config is None else self._grid.find({"family": family.name, **config})
                if index is not None and trial.value is not None:
                    upgraded.append((trial.value, index))
                continue
            if reason == _INTERRUPTED or (index := self._grid.find(trial.params)) is None:
                continue
            if condition := trial.user_attrs.get("condition"):
                if condition not in self._holding or index in self.times:
                    continue
                self.conditions[index] = condition
            if trial.state == TrialState.COMPLETE and trial.value is not None:
                self.times[index] = trial.value
            else:
                self.times[index], self.reasons[index] = math.inf, str(reason)
        return upgraded


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences Optuna for our study alone: the caller may be running one of its own."""
    with _verbosity_lock:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            yield
        finally:
            optuna.logging.set_verbosity(verbosity)
