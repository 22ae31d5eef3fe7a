"""Counts how often a thread waits for memory in series, from the scoreboards in its SASS.

A load sets a scoreboard, and a later instruction waits for it. A wait starts a new round trip if its load was
issued after the last one began. Any older load has arrived by the time that one ends.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

LATENCY_CLOCKS = 600
"""Of one round trip. It is assumed, and has not been measured."""

# Enough for a pipeline of four stages to settle, and then to go through whole periods.
_REPLAYS = 6


class Scoreboards(NamedTuple):
    """What one instruction has to do with memory's latency."""

    loaded_bytes: int = 0
    """From global memory."""
    sets: int | None = None
    """The scoreboard that is busy until its result has arrived."""
    commits: bool = False
    """Whether that result is all the asynchronous copies since the last such instruction."""
    awaits: tuple[tuple[int, int], ...] = ()
    """Scoreboards, each with the number of its newest results that may still be under way."""


class RoundTrips(NamedTuple):
    """Those of one thread."""

    each_trip: float = 0
    """In one trip of the loop, or in the whole of a kernel that has none."""
    total: float = 0
    bytes_each: float = 0
    """What it loads for each of `each_trip`."""


class _Replay:
    def __init__(self) -> None:
        self._now = self._began = self._last_load = 0
        self._pending: dict[int, list[int]] = collections.defaultdict(list)
        """When the loads behind each scoreboard were issued. Other results count as 0."""

    def run(self, code: Iterable[Scoreboards]) -> int:
        """The round trips that begin in this code."""
        count = 0
        for loaded_bytes, sets, commits, awaits in code:
            self._now += 1
            for scoreboard, left in awaits:
                pending = self._pending[scoreboard]
                due = max(len(pending) - left, 0)
                if max(pending[:due], default=0) >= max(self._began, 1):
                    count, self._began = count + 1, self._now
                del pending[:due]
            self._last_load = self._now if loaded_bytes else self._last_load
            if sets is not None:
                self._pending[sets].append(self._last_load if loaded_bytes or commits else 0)
        return count


def round_trips(
    runs: float, before: Sequence[Scoreboards], loop: Sequence[Scoreboards], after: Sequence[Scoreboards]
) -> RoundTrips:
    """The loop's code `runs` so many times. It is empty if there is no loop."""
    replay = _Replay()
    outside = replay.run(before)
    replay.run([*loop] * _REPLAYS)
    in_loop = replay.run([*loop] * _REPLAYS) / _REPLAYS
    outside += replay.run(after)
    each = in_loop if loop else outside
    loaded = sum(step.loaded_bytes for step in loop or [*before, *after])
    return RoundTrips(each, outside + max(in_loop * runs, in_loop > 0), loaded / each if each else 0)
