"""Parameters configs as points on a grid, with an axis for each key and a level for each of its values."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Parameters = Mapping[str, object]
Label = bool | int | float | str | None
"""What Optuna can store as a parameter's value."""

_ABSENT = object()


class Parameter:
    """One key's values, and how far apart they are. The last level stands for a family without the key."""

    def __init__(self, name: str, labels: list[Label]) -> None:
        self.name, self.labels = name, labels
        self.levels = {label: level for level, label in enumerate(labels)}
        places, is_power = np.zeros(len(labels)), np.zeros(len(labels))
        if len(labels) > 1 and all(isinstance(label, (int, float)) for label in labels):
            places = np.array(labels, dtype=float)
            if places.min() > 0:
                # Sizes act by their ratios, and hardware often favours a power of two.
                places = np.log2(places)
                is_power = places == places.round()
            places = (places - places.min()) / (np.ptp(places) or 1)
        self._places, self._is_power = np.append(places, 0.5), np.append(is_power, 0)

    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """From each of some levels to each of others. Timings are jagged, so any change counts for much."""
        present = np.bincount(first, minlength=len(self._places)) > 0
        rows = np.flatnonzero(present)[:, None]  # Few, where `first` may be thousands.
        apart = np.abs(self._places[rows] - self._places[second])
        table = (apart + (rows != second) + (self._is_power[rows] != self._is_power[second])) / 2
        return table.astype("f4")[(np.cumsum(present) - 1)[first]]


class Grid:
    """Candidates go by their positions. Of several equal ones, only the first is `distinct`."""

    def __init__(self, candidates: Sequence[Parameters]) -> None:
        self.axes: list[Parameter] = []
        columns = []
        for name in dict.fromkeys(name for candidate in candidates for name in candidate):
            column = [_label(candidate.get(name, _ABSENT)) for candidate in candidates]
            labels = [label for label in dict.fromkeys(column) if label is not _ABSENT]
            if all(isinstance(label, (int, float)) for label in labels):
                labels.sort()
            self.axes.append(axis := Parameter(name, labels))
            columns.append([axis.levels.get(label, len(labels)) for label in column])
        self.points = np.array(columns, dtype=np.int32).reshape(len(columns), len(candidates))
        """[axes, candidates]"""
        self._positions: dict[tuple[int, ...], int] = {}
        for position, point in enumerate(self.points.T.tolist()):
            self._positions.setdefault(tuple(point), position)
        self.distinct = np.zeros(len(candidates), dtype=bool)
        self.distinct[list(self._positions.values())] = True
        families: dict[tuple[object, ...], int] = {}
        kinds = ((frozenset(candidate), _label(candidate.get("family"))) for candidate in candidates)
        self.families = np.array([families.setdefault(kind, len(families)) for kind in kinds])
        """A number for each candidate, shared by those with the same keys and the same "family"."""

    def params(self, position: int) -> dict[str, Label]:
        levels = zip(self.axes, self.points[:, position], strict=True)
        return {axis.name: axis.labels[level] for axis, level in levels if level < len(axis.labels)}

    def find(self, config: Parameters) -> int | None:
        """The position of a config, or of a trial's parameters, if it is a candidate."""
        if not {axis.name for axis in self.axes}.issuperset(config):
            return None
        point = (
            axis.levels.get(_label(config[axis.name]), -1) if axis.name in config else len(axis.labels)
            for axis in self.axes
        )
        return self._positions.get(tuple(point))

    def changes_from(self, position: int) -> np.ndarray:
        """For each candidate, how many of its keys differ from this one's."""
        return (self.points != self.points[:, position, None]).sum(axis=0, dtype=np.int16)


def _label(value: Any) -> Any:
    if value is None or value is _ABSENT or type(value) in (int, bool, str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    return repr(value)
