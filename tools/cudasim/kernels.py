"""Runs the kernels that Triton hands to the driver, by executing their PTX in ptxrun."""

import contextlib
import ctypes
import functools
import math
import re
import struct
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tools.cudasim.files import Files
from tools.ptxrun import Counts, parse
from tools.ptxrun.executor import REGION_BITS, Program, Region

# As in device/device.h and device/streams.cpp.
_HOST_OFFSET = 2**45
_LAUNCH_US, _BYTES_A_US, _INSTRUCTIONS_A_US = 2, 3e6, 132 * 4 * 1755
# CUDA's error for each fault of ptxrun's. Any other is cudaErrorNotSupported.
_ERRORS = {"out of bounds": 700, "misaligned": 716, "an assertion": 710, "a loop does not end": 702}
_NOT_SUPPORTED = 801

_Loader = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, *[ctypes.POINTER(ctypes.c_int)] * 2, ctypes.c_int
)
_Executor = ctypes.CFUNCTYPE(
    ctypes.c_int,
    *(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_uint),
    *(ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_double)),
)


class Launch(NamedTuple):
    kernel: str
    device: int
    stream: int
    """As `torch.cuda.Stream.cuda_stream`."""
    grid: tuple[int, ...]


launches: list[Launch] = []
"""Every Triton kernel that this process has executed, in order. A test may clear it."""

_library: Any = None
_loaded: list[str] = []
_callbacks: list[object] = []  # The device holds only their addresses.


def is_active() -> bool:
    """Whether this process has the simulated device."""
    return _library is not None


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Within it the driver checks a Triton launch and runs nothing, so that the host's cost can be timed."""
    _library.cudasim_set_dry_run(True)
    try:
        yield
    finally:
        _library.cudasim_set_dry_run(False)


def connect(library: ctypes.CDLL) -> None:
    """Has the device call this module for each kernel that it loads or launches."""
    global _library
    _library = library
    library.cudasim_extent.restype = ctypes.c_size_t
    _callbacks[:] = _Loader(load), _Executor(execute)
    library.cudasim_connect(*_callbacks)


def load(image: int, size: int, threads: Any, parameter_bytes: Any, room: int) -> int:
    """Gives the kernel's number, or 0. It is parsed at its first launch, since many never have one."""
    try:
        ptx = _ptx_within(ctypes.string_at(image, size))
        ((parameters, count),) = re.findall(r"(?s)\.entry \w+\((.*?)\).*?\.(?:req|max)ntid (\d+)", ptx)
        threads[0] = int(count)
        for at, bits in zip(range(room), re.findall(r"\.param \.\D+(\d+)", parameters), strict=False):
            parameter_bytes[at] = int(bits) // 8
        _loaded.append(ptx)
        return _loaded.index(ptx) + 1
    except Exception:  # No exception can pass through the driver.
        traceback.print_exc()
        return 0


def execute(
    number: int, device: int, stream: int | None, grid: Any, shared: int, values: Any, us: Any
) -> int:
    """Gives the error that a GPU would crash with, or 0."""
    try:
        program = _program(number)
        launches.append(launch := Launch(program.kernel.name, device, stream or 0, tuple(grid[:3])))
        us[0] = _run(program, launch, values[: len(program.kernel.parameters)], shared)
        return 0
    except Exception as error:
        code = next((code for fault, code in _ERRORS.items() if f": {fault}" in str(error)), _NOT_SUPPORTED)
        print(f"cudasim: {'NOT SIMULATED: ' * (code == _NOT_SUPPORTED)}{error}", file=sys.stderr)
        return code


def _run(program: Program, launch: Launch, parameters: Sequence[int], shared_bytes: int) -> float:
    """Runs every block, and gives the microseconds that the model deems that to take."""
    # All of the device's memory is one region, at its own address. Any other address is illegal.
    start = ((launch.device + 1) << REGION_BITS) + _HOST_OFFSET
    regions = [*[Region()] * launch.device, Region(start, 0, _library.cudasim_extent(launch.device), True)]
    table = program.run(launch.grid, range(math.prod(launch.grid)), parameters, regions, shared_bytes)
    instructions, loaded, stored = (
        sum(table[Counts._fields.index(name) :: len(Counts._fields)])
        for name in ("instructions", "load_bytes", "store_bytes")
    )
    return _LAUNCH_US + (loaded + stored) / _BYTES_A_US + instructions / _INSTRUCTIONS_A_US


@functools.cache
def _program(number: int) -> Program:
    return Program(parse(_loaded[number - 1]), Path(Files.inherited().core))


def _ptx_within(cubin: bytes) -> str:
    """Triton has ptxas keep line numbers, and with them a cubin holds the text that it was made from."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    size, count, of_names = struct.unpack_from("<3H", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + at * size) for at in range(count)]
    for name, start, length in sections:
        if cubin.startswith(b".nv_debug_ptx_txt", sections[of_names][1] + name):
            return cubin[start : start + length].replace(b"\0", b"\n").decode()
    raise ValueError("this cubin holds no PTX: was it compiled under TRITON_DISABLE_LINE_INFO?")
