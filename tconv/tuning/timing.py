"""How calls are timed. The clock is the GPU's, or one that a test puts in its place."""

import statistics
from collections.abc import Callable, Sequence

import torch

from tconv import gpu

# The first calls load code, grow the allocator's pool and let cuDNN pick its algorithm.
_WARM_UP_ROUNDS = 2


def time_calls(calls: Sequence[Callable[[], object]], where: torch.device, rounds: int) -> list[gpu.Timing]:
    """Each call's medians. The calls take turns, so that a drifting clock treats them alike."""
    with gpu.stopwatch(where) as watch:
        for _ in range(_WARM_UP_ROUNDS + rounds):
            for call in calls:
                watch.run(call)
        samples = watch.read()[_WARM_UP_ROUNDS * len(calls) :]
    return [
        gpu.Timing(*map(statistics.median, zip(*samples[position :: len(calls)], strict=True)))
        for position in range(len(calls))
    ]
