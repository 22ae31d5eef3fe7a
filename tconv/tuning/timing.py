"""The one way to time calls. The clock is the GPU's, the host's for CPU tensors, or one that a test sets."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from tconv.hardware import gpu

Call = Callable[[], object]
Setting = Callable[[], contextlib.AbstractContextManager[object]]
"""What must hold while a call runs. Entering and leaving it is not timed."""

# The first calls load code, grow the allocator's pool and let cuDNN pick its algorithm.
_WARM_UP_ROUNDS = 2
_PILOT_ROUNDS, _FEWEST_ROUNDS = 3, 5
# Slow calls get fewer rounds, to stay within about this long.
_MOST_US = 2e6
_LEAST_HEAD_START_US = 200
# A pilot's slowest call on the host may be one that waits for the device, which no head start mends.
_MOST_HEAD_START_US = 5000
# The step of a device event's clock, and so the least that a lap can be said to take.
_TICK_US = 0.032
# On an idle GPU the quartiles of one call's times should lie far closer together than this.
_STEADY_SHARE, _STEADY_US = 0.2, 3.0
_ATTEMPTS = 3


class Quartiles(NamedTuple):
    low: float
    median: float
    high: float

    @classmethod
    def of(cls, times: Iterable[float]) -> "Quartiles":
        return cls(*statistics.quantiles([max(time, _TICK_US) for time in times], method="inclusive"))

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        return (self.high - self.low) / 2 / self.median

    @property
    def is_steady(self) -> bool:
        """False where other work has shared the GPU with the call."""
        return self.high - self.low <= _STEADY_US + _STEADY_SHARE * self.median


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


def device_times(
    calls: Sequence[Call], device: torch.device, rounds: int, settings: Sequence[Setting] = ()
) -> list[Quartiles]:
    """Each call's time on the device. They are timed again while any is unsteady, a few times at most."""
    for _ in range(_ATTEMPTS):
        samples = time_calls(calls, device, rounds, settings)
        times = [Quartiles.of(lap.device_us for lap in laps) for laps in samples]
        if all(timing.is_steady for timing in times):
            break
    return times


def time_calls(
    calls: Sequence[Call], device: torch.device, rounds: int, settings: Sequence[Setting] = ()
) -> list[list[gpu.Timing]]:
    """Each call's laps. A short pilot sets the head start and cuts the rounds, and is then dropped."""
    pilot = sample_calls(calls, device, _PILOT_ROUNDS, _LEAST_HEAD_START_US, settings)
    host_us = max(statistics.median(lap.host_us for lap in laps) for laps in pilot)
    round_us = sum(Quartiles.of(map(max, laps)).median for laps in pilot)
    rounds = min(max(int(_MOST_US / round_us), _FEWEST_ROUNDS), rounds)
    head_start_us = min(2 * host_us + _LEAST_HEAD_START_US, _MOST_HEAD_START_US)
    return sample_calls(calls, device, rounds, head_start_us, settings)


def sample_calls(
    calls: Sequence[Call],
    device: torch.device,
    rounds: int,
    head_start_us: float,
    settings: Sequence[Setting] = (),
) -> list[list[gpu.Timing]]:
    """Each call's times in every round after the warm-up, on a GPU or the CPU.

    The calls take turns, so that a drifting clock treats them alike. Each round has an order of its own:
    a call leaves the host's caches and heap warm for one that is like it.
    """
    draw, positions = random.Random(0).sample, list(range(len(calls)))
    turns = positions * _WARM_UP_ROUNDS + [at for _ in range(rounds) for at in draw(positions, len(calls))]
    clock = (
        gpu.stopwatch(device, head_start_us)
        if device.type == "cuda"
        else contextlib.nullcontext(HostStopwatch())
    )
    with clock as stopwatch:
        for position in turns:
            with settings[position]() if settings else contextlib.nullcontext():
                stopwatch.run(calls[position])
        timings = stopwatch.read()
    laps: list[list[gpu.Timing]] = [[] for _ in calls]
    for position, lap in zip(turns, timings, strict=True):
        laps[position].append(lap)
    return [times[_WARM_UP_ROUNDS:] for times in laps]
