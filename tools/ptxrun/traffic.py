"""Counts a sample of a full-size plan's blocks, and turns the counts into lower bounds. Nothing is timed."""

import collections
from typing import NamedTuple

import numpy as np
import torch

from tconv.hardware.device import DeviceInfo, rates
from tconv.launch import estimate
from tconv.launch.family import Candidate
from tconv.launch.launch import Launch
from tconv.launch.layout import Layout
from tconv.launch.plan import fitted_launches
from tconv.launch.tensors import Problem, TensorSpec
from tools.ptxrun.executor import SECTOR_BYTES, Counts
from tools.ptxrun.hook import run_launch
from tools.ptxrun.machine import Run

L2_BYTES_A_MICROSECOND = 5.5e6
"""An H100's, roughly: a good GEMM draws more. Other cards get it in proportion to their SMs' clocks."""
_H100_CLOCKS = 132 * 1755


class Bounds(NamedTuple):
    """Lower bounds in microseconds, at peak rates."""

    issue: float
    """Of SASS, which tconv counts, with the loop's trips as they were executed."""
    l1: float
    """From `least_wavefronts`."""
    dram: float
    tensor: float


class Strains(NamedTuple):
    """Microseconds at rates that a GPU may beat. They are warnings, not bounds."""

    l1_lines: float
    """From `wavefronts`."""
    l2: float
    """From `l2_load_sectors` and `store_sectors`."""


class Profile(NamedTuple):
    run: Run
    programs: int
    trips: float
    """The mean that was executed, of the busiest loop."""
    claimed_trips: float
    sass_instructions: float
    """Warp instructions, by tconv's own count."""
    bound_us: float
    """tconv's own."""
    bounds: Bounds
    strains: Strains

    @property
    def least_us(self) -> float:
        return max(self.bounds)

    @property
    def rough_us(self) -> float:
        return max(*self.bounds, *self.strains)


def profile(problem: Problem, candidate: Candidate, info: DeviceInfo, sample: int) -> list[Profile]:
    """One for each launch. The tensors hold zeros, so no kernel takes its path for a NaN."""
    launches = fitted_launches(problem, candidate, info)
    tensors = {spec.name: _zeros(spec) for launch in launches for spec in launch.tensors}
    return [_derive(launch, info, run_launch(launch, info, tensors, sample)) for launch in launches]


def _zeros(spec: TensorSpec) -> torch.Tensor:
    """NumPy's take no memory until they are written."""
    offset = int(not spec.aligned)
    memory = np.zeros((Layout(spec.strides).span(spec.shape) + offset) * spec.dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(spec.dtype)[offset:]


def _derive(launch: Launch, info: DeviceInfo, run: Run) -> Profile:
    counts, peak = run.counts, rates(info)
    trips = (
        max((run.table[loop[-1], 0] for loop in run.kernel.loops), default=0) / launch.programs / launch.warps
    )
    claimed = estimate.estimate_launch(launch, info)
    executed = estimate.estimate_launch(launch._replace(trips=trips), info) if trips else claimed
    # As in tconv's bound, a grid that is smaller than the GPU gets its share of the SMs.
    share = min(launch.programs / info.sms, 1)
    clocks = peak.l1_bytes / 128
    l2_bytes = (counts.l2_load_sectors + counts.store_sectors) * SECTOR_BYTES
    bounds = Bounds(
        issue=executed.instructions / peak.instructions / share,
        l1=counts.least_wavefronts / clocks / share,
        dram=sum(spec.elements * spec.dtype.itemsize for spec in launch.tensors) / peak.memory_bytes,
        tensor=counts.multiply_adds / peak.tensor_rate(launch.tensors[0].dtype.itemsize) / share,
    )
    strains = Strains(
        counts.wavefronts / clocks / share, l2_bytes / L2_BYTES_A_MICROSECOND * _H100_CLOCKS / clocks
    )
    sass = claimed.instructions / info.warp_size
    return Profile(run, launch.programs, trips, launch.trips, sass, claimed.bound_us, bounds, strains)


def by_source(run: Run) -> list[tuple[str, str, Counts]]:
    """The counts of each line of Python and opcode, those with the most wavefronts first."""
    sums: dict[tuple[str, str], np.ndarray] = collections.defaultdict(lambda: np.zeros(len(Counts._fields)))
    for statement, opcode, row in zip(run.kernel.statements, run.kernel.opcodes, run.table, strict=True):
        sums[statement.source, opcode] += row
    rows = [(source, opcode, Counts(*row.tolist())) for (source, opcode), row in sums.items()]
    return sorted(rows, key=lambda row: -row[2].wavefronts)
