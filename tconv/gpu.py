"""Every call that needs a real GPU, apart from the launch itself. Tests stand in for these functions."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tconv.device import Device

# Several times any GPU's L2. Writing it also outlasts a launch, so the events see no host time.
_FLUSH_BYTES = 256 * 2**20


class Timing(NamedTuple):
    """One call's times: on the device, and on the host until the call returns."""

    device_us: float
    host_us: float


def is_gpu(where: torch.device) -> bool:
    return where.type == "cuda"


def current() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def on_this_host() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


@functools.cache
def describe(where: torch.device) -> Device:
    card: Any = torch.cuda.get_device_properties(where)
    if torch.version.hip:
        arch, shared_bytes = card.gcnArchName.split(":")[0], card.shared_memory_per_block
    else:
        arch, shared_bytes = f"sm_{card.major}{card.minor}", card.shared_memory_per_block_optin
    return Device(card.name, arch, card.multi_processor_count, shared_bytes, card.warp_size)


def selected(where: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a GPU the current one, which is where Triton loads and launches."""
    return (
        contextlib.nullcontext() if where.index == torch.cuda.current_device() else torch.cuda.device(where)
    )


def adopt(where: torch.device) -> None:
    """Makes a GPU the current one for good, so that a worker takes no memory on another rank's."""
    torch.cuda.set_device(where)


def is_capturing(where: torch.device) -> bool:
    with selected(where):
        return torch.cuda.is_current_stream_capturing()


class Stopwatch:
    """Times calls on the current GPU, each on a cold L2."""

    def __init__(self, where: torch.device) -> None:
        self._flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=where)
        self._laps: list[tuple[torch.cuda.Event, torch.cuda.Event, float]] = []

    def run(self, call: Callable[[], object]) -> None:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._flush.zero_()
        start.record()
        began = time.perf_counter()
        call()
        host_seconds = time.perf_counter() - began
        end.record()
        self._laps.append((start, end, host_seconds))

    def read(self) -> list[Timing]:
        """Waits for the device, and gives the times of every call so far."""
        torch.cuda.synchronize()
        return [Timing(start.elapsed_time(end) * 1e3, seconds * 1e6) for start, end, seconds in self._laps]


@contextlib.contextmanager
def stopwatch(where: torch.device) -> Iterator[Stopwatch]:
    with selected(where):
        yield Stopwatch(where)
