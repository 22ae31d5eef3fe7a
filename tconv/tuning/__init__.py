"""Checks, times, estimates and searches configs. `search` is public, and serves any kernel."""

import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tconv.errors import ArgumentError, KernelError
from tconv.hardware import gpu

if TYPE_CHECKING:
    import optuna

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")

__all__ = ["search"]


class _Best(NamedTuple):
    config: dict[str, Any]
    """The fastest candidate."""
    time: float
    """What `measure` gave for it."""
    trials: int
    """The candidates measured, failures and those resumed from `storage` included."""


class Result(_Best):
    """It unpacks and compares as those three values."""

    study: "optuna.Study | None" = None
    """A copy of the Optuna study."""


def search(
    candidates: Iterable[Mapping[str, Any]],
    measure: Callable[[dict[str, Any]], float],
    *,
    trials: int,
    seed: int | None = None,
    start: Iterable[Mapping[str, Any]] = (),
    storage: str | os.PathLike[str] | None = None,
) -> Result:
    """Finds a fast config among `candidates` in `trials` measurements, none of them of the same config.

    `candidates` are dicts, whose keys may differ between families. `measure(config)` returns a time, or
    infinity for a config that fails. Those of `start` that are candidates go first. `storage` is an Optuna
    journal file: trials that it holds are not run again, and count towards `trials`.

    An exception from `measure`, or Ctrl-C, comes through, and a resumed search tries that config again. One
    that was being measured when the process died counts as failed. A journal serves a changed list of
    candidates too, but its times belong to one problem on one machine.

    Raises RuntimeError if every config tried fails.
    """
    from tconv.tuning.studies.grid import Grid
    from tconv.tuning.studies.study import Study  # Imports Optuna.

    configs, starts = _configs("candidates", candidates), _configs("start", start)
    if not configs:
        raise ArgumentError("candidates is empty")
    if isinstance(trials, bool) or not hasattr(trials, "__index__") or trials < 1:
        raise ArgumentError(f"trials must be a whole number of at least 1, not {trials!r}")
    grid = Grid(configs)
    first = [index for config in starts if (index := grid.find(config)) is not None]
    journal = None if storage is None else Path(storage).expanduser()
    if isinstance(storage, str) and _URL.match(storage):
        raise ArgumentError(
            "storage must be the path of a journal file, such as study.log, not a database's URL"
        )
    with Study(grid, operator.index(trials), first, journal, seed=seed) as study:
        study.describe(
            problem=getattr(measure, "__qualname__", type(measure).__name__),
            device=gpu.describe(device).name
            if torch.cuda.is_initialized() and (device := gpu.current())
            else "unknown",
            unit="that of measure",
            baseline="the first of start" if first else "none",
        )
        while asked := study.ask(1):
            time = _time(measure(dict(configs[asked[0]])))
            study.tell(asked[0], time, f"measure returned {time}")
        snapshot = study.snapshot()
    if not (ranked := study.ranked()):
        raise KernelError(f"all {len(study.times)} configs tried have failed")
    result = Result(dict(configs[ranked[0]]), study.times[ranked[0]], len(study.times))
    result.study = snapshot
    return result


def _configs(name: str, given: Iterable[Mapping[str, object]]) -> list[Mapping[str, object]]:
    configs = list(given)
    for config in configs:
        if not isinstance(config, Mapping) or not all(isinstance(key, str) for key in config):
            raise ArgumentError(f"{name} must be a list of dicts with text for keys, but holds {config!r}")
    return configs


def _time(value: object) -> float:
    if not hasattr(value, "__float__") or float(value) == -math.inf:
        raise ArgumentError(f"measure must return a time, or infinity for a failure, not {value!r}")
    return float(value)
