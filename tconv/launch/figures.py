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
    """No bound: what L1's lookups, L2's bytes and the waits for memory may add to it."""
    latency_us: float = 0
    """No bound either: the round trips to memory that follow one another, at an assumed latency."""
    round_trips: float = 0
    """In one trip of the longest kernel's loop, or in the whole of it if it has none."""
    bytes_in_flight: float = 0
    """What that kernel's threads on one SM load in each of those."""

    @property
    def score(self) -> float:
        """The bound misses a spill's latency, so any spill adds half, and a large one more."""
        return (self.bound_us + self.strain_us) * (1.5 + self.spill_bytes / 256 if self.spill_bytes else 1.0)
