"""What a launch's accesses cost L1 and L2, worked out on the host. It ranks configs, and is no timing."""

import math
from typing import NamedTuple

from tconv.launch.layout import VECTOR_BYTES

LANES, SECTOR_BYTES, LINE_BYTES = 32, 32, 128

# An H100's figures for one SM and clock. They only rank configs, so they serve for every GPU.
ISSUED, DRAM_BYTES, L2_BYTES = 128, 13, 24


class Traffic(NamedTuple):
    wavefronts: float = 0
    """L1's clocks: one for each line of a warp's request, and for each 128 bytes of shared memory."""
    l2_bytes: float = 0

    def times(self, count: float) -> "Traffic":
        return Traffic(self.wavefronts * count, self.l2_bytes * count)


def total(*parts: Traffic) -> Traffic:
    return Traffic(*map(sum, zip(*parts, strict=True)))


class Access(NamedTuple):
    """How a warp meets a tile: its threads follow `together` cells of one row of memory, then the next."""

    itemsize: int
    run: int
    """The cells that one thread takes at once."""
    together: float
    pitch: int = 1
    """From one of those cells to the next."""
    reuse: float = 1
    """How often a program loads each sector's bytes. L1 serves the repeats, unless they are whole vectors."""

    def load(self) -> Traffic:
        """Of one cell, into shared memory."""
        wavefronts, l2_bytes = self.store()
        if self.run * self.itemsize == VECTOR_BYTES:
            return Traffic(wavefronts, l2_bytes)
        # An access of under 4 bytes cannot go straight there.
        staging = 1 / LANES if self.run * self.itemsize < 4 else 0
        return Traffic(wavefronts + staging, self.itemsize / self.reuse)

    def store(self) -> Traffic:
        """Of one cell."""
        cells, run_bytes = max(min(self.together, LANES * self.run), self.run), self.run * self.itemsize
        span = cells * self.pitch * self.itemsize

        def units(size: int) -> float:
            # A row of whole vectors is taken to be as aligned as its length, and any other to start anywhere.
            aligned = math.gcd(int(span), size) if run_bytes == VECTOR_BYTES else run_bytes
            return min(1 + max(span - aligned, 0) / size, cells / self.run)

        return Traffic(units(LINE_BYTES) / cells, units(SECTOR_BYTES) * SECTOR_BYTES / cells)


def dot_operands(itemsize: int, m: int, n: int, k: int, warps: int) -> Traffic:
    """What one dot reads from shared memory."""
    if m >= 64 and warps >= 4:  # Four warps share an asynchronous dot of 64 rows.
        rows, columns = m * max(16 * warps // m, 1), n * m // 64
    else:
        down = min(warps, max(m // 16, 1))
        rows, columns = m * warps // down, n * down
    return Traffic((rows + columns) * k * itemsize / LINE_BYTES)
