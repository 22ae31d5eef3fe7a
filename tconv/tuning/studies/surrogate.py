"""Chooses the next candidate, by a Gaussian process over the ranks of the times so far.

Optuna's own samplers roam the whole box of parameters, most of which is illegal or already tried, and
its GPSampler needs SciPy. This one scores untried candidates alone. tuning/replay.py is the judge of
its constants.

Products go through einsum, which stays on one thread. BLAS's threads triple the cost where cores are busy.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tconv.tuning.studies.grid import Grid

# Two candidates correlate by exp(-sum(weight * distance)). Each axis learns its weight, round this one.
_WEIGHT = 0.2
_NOISE = 0.01
_FIT_STEPS = 2
# Bounds on what one choice costs, however large the space and however long the study.
_MOST_OBSERVATIONS = 90
_RANDOM_RIVALS = 1000
_LEADERS = 3


class Surrogate:
    def __init__(self, grid: Grid, random: np.random.Generator) -> None:
        self._grid, self._random = grid, random
        self._log_weights = np.zeros(len(grid.axes))

    def explore(self, untried: np.ndarray) -> int:
        """A random candidate of the family that has been tried least, so that a small one is not missed."""
        families = self._grid.families
        tries = np.bincount(families[self._grid.distinct & ~untried], minlength=families.max() + 1)[families]
        return int(self._random.choice(np.flatnonzero(untried & (tries == tries[untried].min()))))

    def propose(self, times: Mapping[int, float], pending: Sequence[int], untried: np.ndarray) -> int:
        """The candidate that promises most improvement. A failure's time is infinity."""
        seen, seen_times = np.array(list(times)), np.array(list(times.values()))
        # Ranks make outliers and failures harmless. Their logarithm keeps the model's eye on the best.
        merits = -np.log(np.searchsorted(np.sort(seen_times), seen_times) + 3.0)
        by_merit = np.argsort(seen_times, kind="stable")
        rivals = self._rivals(seen[by_merit[:_LEADERS]], untried)
        if len(seen) > _MOST_OBSERVATIONS:
            best, others = np.split(by_merit, [_MOST_OBSERVATIONS // 2])
            kept = np.concatenate([best, np.sort(others)[-len(best) :]])
            seen, merits = seen[kept], merits[kept]
        if merits.min() == merits.max():
            return self.explore(untried)
        merits = (merits - merits.mean()) / merits.std()
        level, coefficients, variance = self._fit(seen, merits)

        # A pending trial's result is unknown, but the doubt round it is as good as gone.
        known = np.concatenate([seen, np.array(pending, dtype=int)])
        likeness = self._correlations(rivals, known)
        expected = level + np.einsum("rs,s", likeness[:, : len(seen)], coefficients.astype("f4"))
        inverse = np.linalg.inv(self._correlations(known, known) + _NOISE * np.eye(len(known))).astype("f4")
        explained = np.einsum("rk,rk->r", np.einsum("rs,sk->rk", likeness, inverse), likeness)
        doubt = np.sqrt(variance * np.maximum(1 - explained, 1e-6))
        # Expected improvement, with a logistic curve in place of the normal one.
        promise = doubt * np.logaddexp(0, 1.7 * (expected - merits.max()) / doubt)
        return int(rivals[promise.argmax()])

    def _rivals(self, leaders: np.ndarray, untried: np.ndarray) -> np.ndarray:
        """The untried candidates worth scoring: those a step or two from the best, and a random sample."""
        groups = [
            untried & (self._grid.changes_from(leader) <= (1 if place else 2))
            for place, leader in enumerate(leaders)
        ]
        members = (np.flatnonzero(group) for group in (untried, *groups))
        samples = [
            self._random.choice(group, min(len(group), _RANDOM_RIVALS), replace=False) for group in members
        ]
        return np.unique(np.concatenate(samples))

    def _fit(self, seen: np.ndarray, merits: np.ndarray) -> tuple[float, np.ndarray, float]:
        """The process's mean, coefficients and variance, after moving the weights up their posterior.

        A few steps for each trial suffice, since the weights carry over to the next.
        """
        count, axes = len(seen), zip(self._grid.axes, self._grid.points[:, seen], strict=True)
        distances = np.stack([axis.distances(levels, levels).ravel() for axis, levels in axes], dtype=float)
        for step in range(_FIT_STEPS + 1):
            weights = _WEIGHT * np.exp(self._log_weights)
            correlations = np.exp(-np.einsum("a,ap", weights, distances)).reshape(count, count)
            inverse = np.linalg.inv(correlations + _NOISE * np.eye(count))
            level = inverse.sum(axis=0) @ merits / inverse.sum()
            coefficients = inverse @ (merits - level)
            variance = (merits - level) @ coefficients / count
            if step < _FIT_STEPS:
                misfit = (np.outer(coefficients, coefficients) / variance - inverse) * correlations
                # The second term is a standard normal prior on each log weight.
                gradient = -0.5 * weights * np.einsum("ap,p", distances, misfit.ravel()) - self._log_weights
                self._log_weights += np.clip(0.15 * gradient, -0.3, 0.3)
        return level, coefficients, variance

    def _correlations(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        total = np.zeros((len(first), len(second)), dtype="f4")
        weights = (_WEIGHT * np.exp(self._log_weights)).tolist()
        for axis, levels, weight in zip(self._grid.axes, self._grid.points, weights, strict=True):
            total += weight * axis.distances(levels[first], levels[second])
        return np.exp(-total)
