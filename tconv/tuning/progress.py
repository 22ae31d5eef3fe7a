"""How far a search has got."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tconv.cache.entry import Entry
from tconv.hardware.device import is_simulated

_NOTHING_WORKS = "no config has worked yet"


class Progress(NamedTuple):
    """In microseconds: timings, or else the scores of estimates."""

    times: tuple[float, ...] = ()
    """Each trial's, in order. A failure's is infinity."""
    default: float | None = None
    baseline: float | None = None
    """torch's time, or the floor of an estimate."""
    is_measured: bool = True
    is_simulated: bool = False
    bound: float | None = None
    """That of the estimate with the best score, if this run has compiled it. A score only ranks."""

    @property
    def best(self) -> float:
        return min(self.times, default=math.inf)

    @property
    def marks(self) -> dict[str, float]:
        """What the best is held against, by name."""
        marks = {"default": self.default, "torch" if self.is_measured else "floor": self.baseline}
        return {name: time for name, time in marks.items() if time is not None and time < math.inf}

    def __str__(self) -> str:
        if self.best == math.inf:
            return _NOTHING_WORKS
        if not self.is_measured:
            return _line({"bound": self.bound, "floor": self.baseline}, "estimated")
        return _line({"best": self.best} | self.marks, "simulated" * self.is_simulated)


def standing_of(entry: Entry) -> str:
    """The same line, with the figures that an entry's row in a table has."""
    if entry.family is None:
        return _NOTHING_WORKS
    if entry.kind != "measured":
        return _line({"bound": entry.bound_us}, "estimated")
    times = {"best": entry.triton_us, "default": entry.default_us, "torch": entry.torch_us}
    return _line(times, "simulated" * is_simulated(entry.device))


def _line(times: Mapping[str, float | None], remark: str) -> str:
    figures = ", ".join(f"{name} {time:.1f}" for name, time in times.items() if time is not None)
    return ", ".join(filter(None, [figures and f"{figures} us", remark]))
