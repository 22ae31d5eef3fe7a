"""Searches a list of candidate configs with Optuna."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

Candidate = Mapping[str, Any]

# Optuna learns nothing from a trial that failed, so a failure counts as a very bad time instead.
_FAILED = 1e30


class _Candidates:
    """The candidates as points on a grid, with one axis for each key and a cell for each of its values."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        names = list(dict.fromkeys(name for candidate in candidates for name in candidate))
        # None stands for a key that a candidate's family does not have.
        self.values = {
            name: sorted({row.get(name) for row in candidates}, key=lambda value: (value is None, value or 0))
            for name in names
        }
        self.points = np.array([self.point(candidate) for candidate in candidates])
        self.untried = np.ones(len(candidates), dtype=bool)

    def point(self, candidate: Candidate) -> list[int]:
        return [values.index(candidate.get(name)) for name, values in self.values.items()]

    def params(self, index: int) -> dict[str, Any]:
        return {
            name: values[at]
            for (name, values), at in zip(self.values.items(), self.points[index], strict=True)
        }

    def nearest_untried(self, params: Candidate, random: np.random.Generator) -> int:
        distances = np.where(self.untried, np.abs(self.points - self.point(params)).sum(axis=1), np.inf)
        return int(random.choice(np.flatnonzero(distances == distances.min())))


class _UntriedSampler(optuna.samplers.BaseSampler):
    """Multivariate TPE, with each proposal moved to the nearest candidate that is still untried.

    Left alone, TPE spends a third to two thirds of its trials on repeats and on illegal configs.
    """

    def __init__(self, grid: _Candidates, start: Sequence[int], random_trials: int, seed: int) -> None:
        self.space: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in grid.values.items() if len(values) > 1
        }
        self.asked: list[int] = []
        self._grid, self._start, self._random = grid, list(dict.fromkeys(start)), np.random.default_rng(seed)
        self._tpe = optuna.samplers.TPESampler(
            n_startup_trials=random_trials, multivariate=True, constant_liar=True, seed=seed
        )

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.space

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if self._start:
            index = self._start.pop(0)
        elif proposal := self._tpe.sample_relative(study, trial, search_space):
            index = self._grid.nearest_untried({**self._grid.params(0), **proposal}, self._random)
        else:
            index = int(self._random.choice(np.flatnonzero(self._grid.untried)))
        self._grid.untried[index] = False
        self.asked.append(index)
        return {name: value for name, value in self._grid.params(index).items() if name in search_space}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise AssertionError(f"{param_name} is outside the space that sample_relative covers")


def search_batches(
    candidates: Sequence[Candidate],
    measure: Callable[[list[int]], Sequence[float]],
    *,
    trials: int,
    start: Sequence[int] = (),
    batch: int = 1,
    seed: int = 0,
) -> dict[int, float]:
    """Measures up to `trials` different candidates, those in `start` first, `batch` at a time.

    Candidates go by their positions. `measure` returns a time for each, or infinity for a failure.
    Returns the times, in the order of measurement.
    """
    if len(candidates) == 1:
        return {0: measure([0])[0]}
    trials = min(trials, len(candidates))
    times: dict[int, float] = {}
    with _quiet():
        sampler = _UntriedSampler(_Candidates(candidates), start, min(max(trials // 4, 3), 15), seed)
        study = optuna.create_study(sampler=sampler)
    while len(times) < trials:
        with _quiet():
            asked = [study.ask(sampler.space) for _ in range(min(batch, trials - len(times)))]
        indexes = sampler.asked[-len(asked) :]
        for trial, index, time in zip(asked, indexes, measure(indexes), strict=True):
            times[index] = time if time < math.inf else math.inf
            with _quiet():
                study.tell(trial, min(times[index], _FAILED), TrialState.COMPLETE)
    return times


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences Optuna for our study alone: the caller may be running one of its own."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
