"""Calls the interpreter of core/, which is compiled on first use. It knows addresses, and no tensors."""

import ctypes
import functools
import mmap
import os
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tools.ptxrun import toolchain
from tools.ptxrun.ptx import GRID_REGISTER, Kernel, PtxError

_FLAGS = ("-O2", "-march=native", "-fopenmp-simd", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off")
REGION_BITS = 40
SECTOR_BYTES = 32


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


class Region(NamedTuple):
    """Memory that a kernel may reach. It sees region i at `((i + 1) << REGION_BITS) + first`."""

    data: int = 0
    """The host's address of the first byte."""
    first: int = 0
    end: int = 0
    writable: bool = False


class Program:
    """A kernel in the form that the interpreter takes."""

    def __init__(self, kernel: Kernel, core: Path) -> None:
        self.kernel, self._core = kernel, _loaded(core)
        self._names = (ctypes.c_char_p * len(kernel.opcodes))(*map(str.encode, kernel.opcodes))
        self._code, self._initial = array("i", kernel.code), array("Q", kernel.initial)

    def run(
        self,
        grid: Sequence[int],
        blocks: Iterable[int],
        parameters: Iterable[int],
        regions: Sequence[Region],
        shared_bytes: int,
    ) -> array:
        """Gives each statement's `Counts`, end to end. Raises PtxError at the first fault.

        `grid` has three axes, and `blocks` are numbered along the first one fastest. `parameters` are bits.
        """
        kernel, initial, chosen = self.kernel, self._initial[:], array("I", blocks)
        initial[GRID_REGISTER : GRID_REGISTER + 3] = array("Q", grid)
        for (register, _), bits in zip(kernel.parameters, parameters, strict=False):
            initial[register] = bits
        # Four bytes for each sector. Pages that no load reaches take no memory.
        readers = [
            mmap.mmap(-1, (region.end // SECTOR_BYTES + 1) * 4, mmap.MAP_PRIVATE) for region in regions
        ]
        rows = array("Q")
        for region, last_reader in zip(regions, readers, strict=True):
            rows.extend((*region, ctypes.addressof(ctypes.c_char.from_buffer(last_reader))))
        counts = array("Q", bytes(8 * len(Counts._fields) * len(kernel.opcodes)))
        sizes = len(kernel.opcodes), len(initial), len(regions), len(chosen), kernel.threads, shared_bytes
        addresses = (buffer.buffer_info()[0] for buffer in (self._code, initial, rows, chosen, counts))
        launch = (ctypes.c_uint64 * 12)(*sizes, ctypes.addressof(self._names), *addresses)
        message = ctypes.create_string_buffer(400)
        if (position := self._core.ptx_run(launch, message, len(message))) >= 0:
            text, source = kernel.statements[position]
            raise PtxError(f"{kernel.name}: {message.value.decode()}, at `{text:.120}` ({source})")
        return counts


@functools.cache
def require_core() -> Path:
    """The compiled interpreter. Call it early for a BuildError then, and not within the first launch."""
    if fault := toolchain.gxx_fault():
        raise toolchain.BuildError(f"ptxrun {fault}")
    # The code is for this processor, and a home folder may serve several machines.
    processor = sorted(toolchain.gxx("-march=native", "-dM", "-E", "-x", "c++", os.devnull).splitlines())
    home = Path(os.environ.get("PTXRUN_CACHE") or Path.home() / ".cache" / "ptxrun").resolve()
    return toolchain.library("core.so", Path(__file__).with_name("core"), _FLAGS, home, processor)


@functools.cache
def _loaded(core: Path) -> Any:
    return ctypes.CDLL(str(core))
