"""What a run has measured, and the ratios that follow from it."""

from collections.abc import Sequence
from typing import NamedTuple

from tconv import ops
from tconv.bench.cases import Entrant
from tconv.hardware.gpu import Timing
from tconv.tuning.timing import Quartiles

OURS = ("tuned", "default", "fallback")
"""tconv's contenders. The first that was timed speaks for a row."""


def peers() -> dict[str, str]:
    """The contenders that take only some operator's layers, with their headings. None is torch's."""
    return {name: heading for op in ops.OPS for name, heading in op.peers.items()}


class Figures(NamedTuple):
    """One contender's."""

    device_us: Quartiles
    eager_us: Quartiles
    """Of the longer of each round's two times: in a stream of calls, the slower side sets the pace."""
    host_us: float
    rounds: int
    peak_bytes: int | None

    @classmethod
    def of(cls, laps: Sequence[Timing], peak_bytes: int | None) -> "Figures":
        device, host = (Quartiles.of(times) for times in zip(*laps, strict=True))
        return cls(device, Quartiles.of(map(max, laps)), host.median, len(laps), peak_bytes)


class Roofline(NamedTuple):
    bytes_per_us: float
    """Read plus written."""
    multiply_adds_per_us: dict[str, float]


class Row(NamedTuple):
    """One pass of one layer, or its forward and backward passes together."""

    name: str
    pass_name: str
    category: str | None
    dtype: str
    layout: str
    bytes_moved: int
    multiply_adds: int
    floor_us: float
    """By the measured roofline."""
    kernels: dict[str, dict[str, Entrant]]
    contenders: dict[str, Figures]
    failures: dict[str, str]
    """By contender, or under "all" for a case that gave nothing."""
    label: str | None = None
    """The module's path, by which the other commands show the layer too."""

    @property
    def shown(self) -> str:
        return self.label or self.name

    @property
    def entrant(self) -> str | None:
        return next((name for name in OURS if name in self.contenders), None)

    def time(self, contender: str | None, clock: str = "device_us") -> Quartiles | None:
        return getattr(self.contenders[contender], clock) if contender in self.contenders else None

    def rival(self, clock: str = "device_us") -> str | None:
        """The fastest way to run torch, by that clock."""
        medians = {name: getattr(figures, clock).median for name, figures in self.contenders.items()}
        rivals = (name for name in medians if name not in (*OURS, *peers()))
        return min(rivals, key=medians.__getitem__, default=None)

    def speedup(self, entrant: str | None, clock: str = "device_us") -> float | None:
        ours, theirs = self.time(entrant, clock), self.time(self.rival(clock), clock)
        return theirs.median / ours.median if ours and theirs else None

    def roofline_share(self, contender: str | None) -> float | None:
        return self.floor_us / time.median if (time := self.time(contender)) else None


class Results(NamedTuple):
    command: str
    date: str
    kind: str
    """"gpu" or "cpu"."""
    device: str
    environment: dict[str, str]
    """The driver, the versions, and the settings that a time depends on."""
    fingerprint: str
    """Of the device, the environment and every case. A run resumes only where it is the same."""
    planned_rows: int
    roofline: Roofline
    rows: list[Row]

    @property
    def is_finished(self) -> bool:
        return len(self.rows) >= self.planned_rows
