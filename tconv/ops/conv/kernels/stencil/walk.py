"""The loop of a kernel that slides along the first spatial axis: its bands, and the sums that it carries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config
from tconv.launch.sizes import ceil_div
from tconv.ops.conv.kernels.common.indexing import Divisor, Indexer, divide
from tconv.ops.conv.kernels.stencil.registers import repeated
from tconv.ops.conv.kernels.stencil.stencil import Stencil
from tconv.ops.conv.problem import ConvProblem


class Walk(NamedTuple):
    """Trip t finishes step t of the result. A band starts `lead` trips early to fill its sums."""

    steps: Any
    band_steps: Any
    band_programs: Divisor
    lead: int
    earliest: int
    """Trips before this one would read only padding."""


def lead_of(problem: ConvProblem) -> int:
    geometry = problem.geometry
    return (geometry.kernel[0] - 1) * geometry.dilation[0] // geometry.stride[0]


def plan_walk(
    problem: ConvProblem,
    indexer: Indexer,
    stencil: Stencil,
    steps: int,
    programs: int,
    config: Config,
    info: DeviceInfo,
) -> tuple[Walk, int, float]:
    """The walk, its number of bands and their mean trips, if each band takes `programs`."""
    # Bands add warps where there are too few, at the price of `lead` more trips each.
    lead = lead_of(problem)
    wanted = ceil_div(info.sms * config["warps_per_sm"], programs * config["warps"])
    band_steps = max(ceil_div(steps, wanted), min(lead, steps))
    earliest = -(stencil.window.offsets[0][-1] // stencil.window.step[0])
    begins = range(0, steps, band_steps)
    trips = steps + sum(begin - max(begin - lead, min(begin, earliest)) for begin in begins)
    walk = Walk(
        indexer.number(steps), indexer.number(band_steps), indexer.divisors([programs])[0], lead, earliest
    )
    return walk, len(begins), trips / len(begins)


@triton.jit
def band_of(program: tl.tensor, walk: Walk) -> tl.tuple:
    """A program's number in its band, the step of its first trip, the first that it stores, and its trips."""
    band = divide(program, walk.band_programs)
    begin = band * walk.band_steps
    first = tl.maximum(begin - walk.lead, tl.minimum(begin, walk.earliest))
    trips = tl.minimum(begin + walk.band_steps, walk.steps) - first
    return program - band * walk.band_programs.value, first, begin, trips


@triton.jit
def with_new_step(
    carried: tl.tuple, zeros: tl.tensor, LANE_SUMS: tl.constexpr, STEP_SUMS: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """Each result channel's carried sums, followed by zeros for the step that this trip begins."""
    sums: tl.tuple = ()
    for lane in tl.static_range(LANES):
        for i in tl.static_range(LANE_SUMS - STEP_SUMS):
            sums += (carried[lane * (LANE_SUMS - STEP_SUMS) + i],)
        sums += repeated(zeros, STEP_SUMS)
    return sums


@triton.jit
def split_oldest_step(sums: tl.tuple, LANE_SUMS: tl.constexpr, STEP_SUMS: tl.constexpr) -> tl.tuple:
    """The sums that this trip has finished, and those to carry."""
    oldest: tl.tuple = ()
    others: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        if i % LANE_SUMS < STEP_SUMS:
            oldest += (sums[i],)
        else:
            others += (sums[i],)
    return oldest, others
