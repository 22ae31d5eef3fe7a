"""How far a search has got."""

import math
from typing import NamedTuple


class Progress(NamedTuple):
    """In microseconds: timings, or else the scores of estimates."""

    times: tuple[float, ...] = ()
    """Each trial's, in order. A failure's is infinity."""
    default: float | None = None
    baseline: float | None = None
    """torch's time, or the floor of an estimate."""
    is_measured: bool = True
    is_simulated: bool = False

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
            return "no config has worked yet"
        times = ", ".join(f"{name} {time:.1f}" for name, time in ({"best": self.best} | self.marks).items())
        return f"{times} us{', estimated' * (not self.is_measured)}{', simulated' * self.is_simulated}"
