"""Every call that needs a real GPU, apart from the launch itself. Tests stand in for these functions."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tconv.device import Device

# Several times any GPU's L2. Writing it also outlasts a launch, so the events see no host time.
_FLUSH_BYTES = 256 * 2**20


class Timing(NamedTuple):
    """Medians for one call: on the device, and on the host until the call returns."""

    device_us: float
    host_us: float


def is_gpu(where: torch.device) -> bool:
    return where.type == "cuda"


def current() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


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


def is_capturing(where: torch.device) -> bool:
    with selected(where):
        return torch.cuda.is_current_stream_capturing()


def time_calls(calls: Sequence[Callable[[], object]], where: torch.device, rounds: int) -> list[Timing]:
    """Times the calls in turns, so that a drifting clock treats them alike, each on a cold L2."""
    with selected(where):
        flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=where)
        for call in (*calls, *calls):
            call()
        torch.cuda.synchronize()
        samples: list[list[tuple[torch.cuda.Event, torch.cuda.Event, float]]] = [[] for _ in calls]
        for _ in range(rounds):
            for call, own in zip(calls, samples, strict=True):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                flush.zero_()
                start.record()
                began = time.perf_counter()
                call()
                host_seconds = time.perf_counter() - began
                end.record()
                own.append((start, end, host_seconds))
        torch.cuda.synchronize()
    return [
        Timing(
            statistics.median(start.elapsed_time(end) for start, end, _ in own) * 1e3,
            statistics.median(seconds for _, _, seconds in own) * 1e6,
        )
        for own in samples
    ]
