"""What a compiled plan shows of its cost. None of it is a timing."""

from typing import NamedTuple


class Estimate(NamedTuple):
    """A plan's figures: the largest of its kernels' resources, and the sums of their work."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    instructions: float
    """Thread instructions."""
    bound_us: float
    strain_us: float = 0
    """No bound: what the lines that L1 looks up and the bytes that L2 moves may add to it."""

    @property
    def score(self) -> float:
        """The bound misses a spill's latency, so any spill adds half, and a large one more."""
        return (self.bound_us + self.strain_us) * (1.5 + self.spill_bytes / 256 if self.spill_bytes else 1.0)
