"""Every call that needs a real GPU, apart from the launch itself."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tconv import torch_api
from tconv.hardware.device import DEFAULT_TARGET, DeviceInfo, Occupancy, nearest_target, target

# L2 does not always evict its oldest line, so the flush reads several times its size.
_FLUSH_PASSES, _MOST_FLUSH_BYTES = 3, 192 * 2**20
# No GPU's clock is faster, so a wait that is counted in these is never too short.
_CYCLES_PER_US = 3000
# CLOCK_RATE, MEMORY_CLOCK_RATE and MAX_BLOCKS_PER_MULTIPROCESSOR, as cuda.h numbers them.
_DRIVER_ATTRIBUTES = (13, 36, 106)
# The errors after which CUDA and HIP fail every call of a process.
_CRASH = re.compile(
    "illegal (memory access|instruction)|misaligned address|launch failure|device-side assert"
    "|invalid program counter|global/shared address space|hardware stack error|launch timed out"
    "|tensor memory not completely freed"
)


class Timing(NamedTuple):
    """One call's times: on the device, and on the host until the call returns."""

    device_us: float
    host_us: float


def current() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def on_this_host() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


@functools.cache
def describe(device: torch.device) -> DeviceInfo:
    """By the card's own answers. Its nearest target stands in for a figure that it does not give."""
    card: Any = torch.cuda.get_device_properties(device)
    arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    known = nearest_target(arch)
    if torch.version.hip:
        shared_bytes, occupancy = card.shared_memory_per_block, known.occupancy
        # ROCm's memory clock is not half the rate of transfers on every card, so a target keeps its figure.
        clock, memory_clock = card.clock_rate, card.memory_clock_rate * (known.arch != arch)
    else:
        clock, memory_clock, programs = _ask_the_driver(device)
        shared_bytes = card.shared_memory_per_block_optin
        occupancy = Occupancy(
            card.max_threads_per_multi_processor // card.warp_size,
            programs or known.occupancy.programs,
            card.regs_per_multiprocessor,
            card.shared_memory_per_multiprocessor - shared_bytes,
        )
    # Two transfers a clock. The clocks are in kHz, and the bus is in bits.
    bandwidth = 2 * memory_clock * card.memory_bus_width / 8 / 1e6 or known.bandwidth
    sms, ghz = card.multi_processor_count, clock / 1e6 or known.ghz
    return DeviceInfo(card.name, arch, sms, shared_bytes, card.warp_size, ghz, bandwidth, occupancy)


def info_of(device: torch.device) -> DeviceInfo:
    """What the plans of tensors on any device are shaped for. The interpreter gets the default target's."""
    return describe(device) if device.type == "cuda" else target(DEFAULT_TARGET)


def _ask_the_driver(device: torch.device) -> list[int]:
    """The clock, the memory's clock and the most programs on an SM. Each is 0 without Linux's driver.

    torch lacks the last, and gives the current card's clocks whichever card it is asked about.
    """
    handle, answers = ctypes.c_int(), {question: ctypes.c_int() for question in _DRIVER_ATTRIBUTES}
    index = torch.cuda.current_device() if device.index is None else device.index
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuDeviceGet(ctypes.byref(handle), index)
        for question, answer in answers.items():
            driver.cuDeviceGetAttribute(ctypes.byref(answer), question, handle)
    return [answer.value for answer in answers.values()]


def software() -> dict[str, str]:
    """The versions of the driver, and of the GPU libraries that torch has loaded."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20)
        driver = answer.stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        driver = "unknown"
    runtime, library = ("rocm", "miopen") if torch.version.hip else ("cuda", "cudnn")
    return {
        "driver": driver,
        runtime: str(torch.version.hip or torch.version.cuda),
        library: str(torch.backends.cudnn.version()),
    }


def selected(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a GPU the current one, which is where Triton loads and launches."""
    return (
        contextlib.nullcontext() if device.index == torch.cuda.current_device() else torch.cuda.device(device)
    )


def adopt(device: torch.device) -> None:
    """Makes a GPU the current one for good, so that a worker takes no memory on another rank's."""
    torch.cuda.set_device(device)


def is_capturing(device: torch.device) -> bool:
    with selected(device):
        return torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    """Waits for the current stream alone, since another may wait for a rank. Raises for a crash on it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def is_crash(error: BaseException) -> bool:
    return _CRASH.search(str(error)) is not None


def launches_block() -> str | None:
    """The variable that makes each launch wait for its kernel, so that events time the host as well."""
    names = ("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING")
    return next((name for name in names if os.environ.get(name, "") not in ("", "0")), None)


def uuid(device: torch.device) -> str | None:
    """What tells a card from all others, whichever number a process sees it by."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def peak_bytes(device: torch.device, call: Callable[[], object]) -> int:
    """The most memory that a call holds at once, its results included."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


class Stopwatch:
    """Times calls on the current GPU, each on a cold L2.

    The GPU idles for the head start before each call. A call of many launches is then queued
    whole before its first kernel starts, and neither of its two times includes a wait for the other side.
    """

    def __init__(self, device: torch.device, head_start_us: float) -> None:
        self._idle_cycles = round(head_start_us * _CYCLES_PER_US)
        size = min(_FLUSH_PASSES * torch.cuda.get_device_properties(device).L2_cache_size, _MOST_FLUSH_BYTES)
        self._flush = torch.zeros(size // 4, dtype=torch.float32, device=device)
        self._laps: list[tuple[torch.cuda.Event, torch.cuda.Event, float]] = []

    def run(self, call: Callable[[], object]) -> None:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.current_stream().synchronize()
        torch_api.idle_gpu(self._idle_cycles)
        # By reading: lines that a flush has written would be written back while the call is timed.
        self._flush.sum()
        start.record()
        began = time.perf_counter()
        call()
        host_seconds = time.perf_counter() - began
        end.record()
        self._laps.append((start, end, host_seconds))

    def read(self) -> list[Timing]:
        """The times of every call so far. It waits for this stream alone: another may wait for a rank."""
        torch.cuda.current_stream().synchronize()
        return [Timing(start.elapsed_time(end) * 1e3, seconds * 1e6) for start, end, seconds in self._laps]


@contextlib.contextmanager
def stopwatch(device: torch.device, head_start_us: float) -> Iterator[Stopwatch]:
    with selected(device):
        yield Stopwatch(device, head_start_us)
