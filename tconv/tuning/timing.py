"""How calls are timed. The clock is the GPU's, the host's for CPU tensors, or one that a test sets."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from tconv import gpu

Call = Callable[[], object]
Setting = Callable[[], contextlib.AbstractContextManager[object]]
"""What must hold while a call runs. Entering and leaving it is not timed."""

# The first calls load code, grow the allocator's pool and let cuDNN pick its algorithm.
_WARM_UP_ROUNDS = 2


class HostStopwatch:
    """Times calls on CPU tensors, which have ended when they return."""

    def __init__(self) -> None:
        self._laps: list[gpu.Timing] = []

    def run(self, call: Call) -> None:
        began = time.perf_counter()
        call()
        elapsed_us = (time.perf_counter() - began) * 1e6
        self._laps.append(gpu.Timing(elapsed_us, elapsed_us))

    def read(self) -> list[gpu.Timing]:
        return self._laps


def time_calls(calls: Sequence[Call], where: torch.device, rounds: int) -> list[gpu.Timing]:
    """Each call's medians on a GPU. The calls take turns, so that a drifting clock treats them alike."""
    with gpu.stopwatch(where) as watch:
        laps = _take_turns(watch, calls, [range(len(calls))] * (_WARM_UP_ROUNDS + rounds))
    return [gpu.Timing(*map(statistics.median, zip(*own, strict=True))) for own in laps]


def sample_calls(
    calls: Sequence[Call],
    where: torch.device,
    rounds: int,
    head_start_us: float,
    settings: Sequence[Setting] = (),
) -> list[list[gpu.Timing]]:
    """Each call's times in every round, on a GPU or the CPU.

    Each round has an order of its own: a call leaves the host's caches and heap warm for one that is like it.
    """
    draw = random.Random(0).sample
    orders = [draw(range(len(calls)), len(calls)) for _ in range(_WARM_UP_ROUNDS + rounds)]
    if not gpu.is_gpu(where):
        return _take_turns(HostStopwatch(), calls, orders, settings)
    with gpu.stopwatch(where, head_start_us) as watch:
        return _take_turns(watch, calls, orders, settings)


def _take_turns(
    watch: gpu.Stopwatch | HostStopwatch,
    calls: Sequence[Call],
    orders: Sequence[Sequence[int]],
    settings: Sequence[Setting] = (),
) -> list[list[gpu.Timing]]:
    """Runs a round for each order, and gives each call's laps after the warm-up."""
    turns = [position for order in orders for position in order]
    for position in turns:
        with settings[position]() if settings else contextlib.nullcontext():
            watch.run(calls[position])
    laps: list[list[gpu.Timing]] = [[] for _ in calls]
    for position, lap in zip(turns, watch.read(), strict=True):
        laps[position].append(lap)
    return [own[_WARM_UP_ROUNDS:] for own in laps]
