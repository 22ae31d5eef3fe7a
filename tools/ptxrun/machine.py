"""Runs a parsed kernel on CPU tensors, in the interpreter of core/, which is compiled on first use."""

import ctypes
import functools
import hashlib
import os
import shutil
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tools.ptxrun.ptx import GRID_REGISTER, Kernel, PtxError

_CORE = Path(__file__).with_name("core")
_FLAGS = (
    "-std=c++20 -O2 -march=native -fopenmp-simd -fwrapv -fno-strict-aliasing -ffp-contract=off -shared -fPIC"
)
_REGION_BITS = 40
SECTOR_BYTES = 32


class CoreError(RuntimeError):
    """The interpreter in core/ cannot be built. It says nothing about any kernel."""


class Counts(NamedTuple):
    """Sums over warps. A request is one instruction of one warp with some lane active; cp.async is a load."""

    instructions: float
    """Of PTX, those that are predicated off included."""
    load_requests: float
    load_bytes: float
    load_sectors: float
    """The distinct 32-byte sectors of each request."""
    load_lines: float
    """The distinct 128-byte lines of each request."""
    store_requests: float
    store_bytes: float
    store_sectors: float
    store_lines: float
    block_sectors: float
    """The distinct sectors that each block loads: what it pulls from L2 through a perfect L1."""
    l2_load_sectors: float
    """The same, but with every sector of a cp.async.cg, which L1 does not keep."""
    shared_wavefronts: float
    """Of loads, stores, copies, shuffles and wgmma's operands."""
    shared_conflicts: float
    """Those among them that bank conflicts add."""
    wavefronts: float
    """Shared and global, if L1 serves one line a clock."""
    least_wavefronts: float
    """The same if it serves up to four, as far as their banks differ."""
    multiply_adds: float
    """On tensor cores."""


class Run(NamedTuple):
    kernel: Kernel
    table: np.ndarray
    """The `Counts` of each statement, scaled to the whole grid."""

    @property
    def counts(self) -> Counts:
        return Counts(*self.table.sum(0).tolist())


class Pointer(NamedTuple):
    tensor: Tensor
    writable: bool = True


def run(
    kernel: Kernel,
    programs: int,
    arguments: Sequence[Pointer | float],
    shared_bytes: int,
    blocks: Sequence[int] | None = None,
) -> Run:
    """Runs a grid of one axis, or only its `blocks`. Raises PtxError at the first fault."""
    pointers = [argument for argument in arguments if isinstance(argument, Pointer)]
    # Pointers to one address must stay equal, since a kernel may compare them.
    starts = list(dict.fromkeys(pointer.tensor.data_ptr() for pointer in pointers))
    regions = [_Region.of([own for own in pointers if own.tensor.data_ptr() == start]) for start in starts]
    initial = np.array(kernel.initial, np.uint64)
    initial[GRID_REGISTER] = programs
    # Triton adds two pointers to scratch memory, which stay null.
    if len(kernel.parameters) != len(arguments) + 2:
        raise PtxError(f"{kernel.name} takes {len(kernel.parameters) - 2} arguments, not {len(arguments)}")
    for (register, kind), argument in zip(kernel.parameters, arguments, strict=False):
        if isinstance(argument, Pointer):
            index = starts.index(argument.tensor.data_ptr())
            initial[register] = ((index + 1) << _REGION_BITS) + regions[index].first
        elif isinstance(argument, float):
            initial[register] = int.from_bytes(
                struct.pack("<d" if "64" in kind else "<f", argument), "little"
            )
        else:
            initial[register] = argument % 2**64

    chosen = np.array(range(programs) if blocks is None else blocks, np.uint32)
    table = np.zeros((len(kernel.opcodes), len(Counts._fields)), np.uint64)
    names = (ctypes.c_char_p * len(kernel.opcodes))(*map(str.encode, kernel.opcodes))
    rows = np.array([(*region[:4], region.last_reader.ctypes.data) for region in regions], np.uint64)
    arrays = (np.array(kernel.code, np.int32), initial, rows, chosen, table)
    sizes = (len(names), len(initial), len(regions), len(chosen), kernel.threads, shared_bytes)
    launch = (ctypes.c_uint64 * 12)(*sizes, ctypes.addressof(names), *(array.ctypes.data for array in arrays))
    message = ctypes.create_string_buffer(400)
    if (position := _library().ptx_run(launch, message, len(message))) >= 0:
        text, source = kernel.statements[position]
        raise PtxError(f"{kernel.name}: {message.value.decode()}, at `{text:.120}` ({source})")
    return Run(kernel, table * (programs / max(len(chosen), 1)))


class _Region(NamedTuple):
    data: int
    first: int
    end: int
    writable: bool
    last_reader: np.ndarray

    @classmethod
    def of(cls, pointers: list[Pointer]) -> "_Region":
        """The storage starts on a line, as it does in CUDA's allocator, unless it is itself misaligned."""
        tensor = pointers[0].tensor
        if not tensor.is_cpu:
            raise PtxError(f"a tensor is on {tensor.device}, not on the CPU")
        first = int(tensor.storage_offset()) * tensor.itemsize + tensor.untyped_storage().data_ptr() % 16
        end = first + max(_span_bytes(pointer.tensor) for pointer in pointers)
        writable = any(pointer.writable for pointer in pointers)
        return cls(tensor.data_ptr(), first, end, writable, np.zeros(end // SECTOR_BYTES + 1, np.uint32))


def _span_bytes(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def require_core() -> None:
    """Raises CoreError now, rather than within the first launch, if core/ cannot be built."""
    _library()


@functools.cache
def _library() -> ctypes.CDLL:
    # The code is for this processor, and a home folder may serve several machines.
    target = _gxx("-march=native", "-dM", "-E", "-x", "c++", os.devnull)
    sources = b"".join(path.read_bytes() for path in sorted(_CORE.iterdir()))
    digest = hashlib.sha256(sources + " ".join([_FLAGS, *sorted(target.splitlines())]).encode())
    folder = Path(os.environ.get("PTXRUN_CACHE") or Path.home() / ".cache" / "ptxrun")
    path = folder / f"{digest.hexdigest()[:16]}.so"
    if not path.exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CoreError(f"ptxrun cannot make {folder} ({error.strerror}): set PTXRUN_CACHE") from None
        draft = path.with_suffix(f".{os.getpid()}")
        _gxx(*_FLAGS.split(), str(_CORE / "machine.cpp"), "-o", str(draft))
        draft.replace(path)
    return ctypes.CDLL(str(path))


def _gxx(*arguments: str) -> str:
    if not shutil.which("g++"):
        raise CoreError("ptxrun needs g++ 12 or later, and there is none on PATH")
    done = subprocess.run(["g++", *arguments], capture_output=True, text=True)
    if done.returncode:
        reason = next((line for line in done.stderr.splitlines() if "error" in line), "no reason given")
        raise CoreError(f"ptxrun needs g++ 12 or later, and this one could not build its core: {reason}")
    return done.stdout
