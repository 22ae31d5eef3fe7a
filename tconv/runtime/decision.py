"""Who serves a problem, and why."""

from collections.abc import Sequence
from typing import NamedTuple

from tconv.cache.entry import Entry
from tconv.launch.family import Candidate


class Decision(NamedTuple):
    candidate: Candidate | None
    """None is PyTorch."""
    reason: str
    entry: Entry | None = None
    """What it rests on."""
    discounted: Entry | None = None
    """The same, with only as much of its saving as this problem can count on. Those are no timings."""
    growth: float = 1.0
    """How many times the entry's work this problem is."""
    is_borrowed: bool = False
    miss_reason: str | None = None
    """What the cache lacks, if that is why PyTorch would serve."""
    has_failed: bool = False
    """Whether PyTorch serves because a kernel has failed its race or its check."""
    cacheable: bool = True
    """False if it holds for this call alone, because a race or a check is due but cannot be run now."""
    to_race: Sequence[Candidate] = ()
    """In a dry run, the candidates of the race that a call would begin with."""

    @property
    def is_miss(self) -> bool:
        return self.candidate is None and self.miss_reason is not None

    @property
    def to_compile(self) -> Sequence[Candidate]:
        """In a dry run, what a first call compiles: the entrants of its race, or else the winner."""
        return self.to_race or [*filter(None, [self.candidate])]

    @property
    def remark(self) -> str:
        """The reason, for a report."""
        has_lost = self.entry and not (self.candidate or self.entry.kernel_wins("device") or self.is_miss)
        return f"{self.reason}: torch won" if has_lost else self.reason

    @property
    def times_us(self) -> tuple[float, float] | None:
        """The kernel's and PyTorch's, in proportion to the work."""
        if not ((entry := self.discounted) and entry.triton_us and entry.torch_us):
            return None
        return entry.triton_us * max(self.growth, 1), entry.torch_us * max(self.growth, 1)

    def under(self, objective: str) -> "Decision":
        """A kernel that wins on the device still yields if the objective counts its cost to the host."""
        if not (self.candidate and self.discounted) or self.discounted.kernel_wins(objective):
            return self
        reason = self.miss_reason or f"{self.reason}: the kernel saves less than it costs the host"
        return self._replace(candidate=None, reason=reason)
