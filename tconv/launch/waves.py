"""Sizes a looping launch's grid for the programs that really fit on an SM.

A config asks for so many warps on each SM. Only the compiled kernel's registers and shared memory tell how
many fit at once. If the grid is a little larger than that, a second wave runs on a nearly idle GPU.
"""

import math
from collections.abc import Sequence

from tconv.hardware.device import DeviceInfo
from tconv.launch import triton_api
from tconv.launch.family import Candidate, family_of
from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div
from tconv.launch.tensors import Problem

_FILL_KEYS = ("warps_per_sm", "programs_per_sm")
_MANY_WAVES = 2
# What a program does outside its loop, in trips.
_OVERHEAD = 1
_SCHEDULERS = 4


def resident_programs(launch: Launch, info: DeviceInfo) -> int:
    """How many of a launch's programs one SM of an NVIDIA GPU holds. Compiles it."""
    binary = triton_api.compile_launch(launch, info)
    most = info.occupancy
    registers = 8 * ceil_div(triton_api.registers(binary), 8) * info.warp_size
    warps = min(most.registers // _SCHEDULERS // registers * _SCHEDULERS, most.warps)
    shared = (info.shared_bytes + most.reserved_bytes) // max(binary.metadata.shared + most.reserved_bytes, 1)
    return max(min(warps // launch.warps, shared, most.programs), 1)


def fitted(
    launches: Sequence[Launch], problem: Problem, candidate: Candidate, info: DeviceInfo
) -> Sequence[Launch]:
    """A candidate's launches, or the same binaries on a grid that ends sooner."""
    family, config = family_of(candidate.family), candidate.config
    if info.is_amd or (key := next((key for key in _FILL_KEYS if key in config), None)) is None:
        return launches
    # A family that extends another's kernel launches that first.
    at = next((at for at, launch in enumerate(launches) if launch.kernel.__name__ == family.name), 0)
    resident = resident_programs(launches[at], info)
    room = resident * info.sms
    if not room < launches[at].programs < _MANY_WAVES * room:
        return launches
    one_wave = resident * (launches[at].warps if key == "warps_per_sm" else 1)
    values = {max(round(one_wave * share), 1) for share in (0.5, 0.67, 0.8, 0.9, 1, 2, 3)}
    others = (family.launches(problem, config | {key: value}, info) for value in sorted(values))
    binaries = triton_api.binaries(launches)

    def duration(variant: Sequence[Launch]) -> float:
        # A wave with few programs ends sooner than a full one, but not in proportion.
        waves = variant[at].programs / room
        return (waves + math.ceil(waves)) * (variant[at].trips + _OVERHEAD)

    return min(
        [launches, *(other for other in others if triton_api.binaries(other) == binaries)], key=duration
    )
