"""What the two implicit GEMMs share: their tile sizes, a rough model of their cost, and the dot.

Tensor cores ignore the last 13 bits of a TF32 operand, which would shrink every result by 0.07%. So the dot
first rounds both operands to nearest, with `cvt.rna.tf32.f32`. Infinities and quiet NaNs pass through that,
and a value within 0.025% of float32's largest becomes infinity.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, combinations
from tconv.launch.layout import VECTOR_BYTES
from tconv.launch.sizes import next_power_of_2
from tconv.launch.traffic import (
    DRAM_BYTES,
    ISSUED,
    L2_BYTES,
    LINE_BYTES,
    Access,
    Traffic,
    dot_operands,
    total,
)
from tconv.ops.conv.problem import ConvProblem, Role

_SIZES = (16, 32, 64, 128, 256)

_TENSOR_MULTIPLY_ADDS = 2048
"""Of an H100's SM in one clock."""
_LAUNCH_CLOCKS = 500
_BARRIER_CLOCKS = 10
UNUSABLE = 1e15


class Cost(NamedTuple):
    """One GEMM launch."""

    programs: int
    steps: float
    left: Access
    right: Access
    result: Access
    extra_bytes: int = 0
    index_instructions: float = 0
    """In one step, beyond a few for each access."""

    def traffic(self, config: Config) -> Traffic:
        m, n, k = config["block_m"], config["block_n"], config["block_k"]
        step = total(
            self.left.load().times(m * k),
            self.right.load().times(k * n),
            dot_operands(self.left.itemsize, m, n, k, config["warps"]),
        )
        turning = Traffic(2 * self.result.itemsize / LINE_BYTES)
        return total(step.times(self.steps), total(self.result.store(), turning).times(m * n)).times(
            self.programs
        )


def tile_space(problem: ConvProblem, info: DeviceInfo, m: int | None, n: int, k: int | None) -> list[Config]:
    """Tiles for a GEMM of `m` by `n` over `k`, where None stands for the axis of pixels."""
    space = combinations(
        block_m=_sizes(m), block_n=_sizes(n), block_k=_sizes(k)[:4], warps=(2, 4, 8), stages=(2, 3, 4)
    )
    return [config for config in space if _fits(problem, info, config)]


def default_stages(space: list[Config]) -> list[Config]:
    """The cost model does not see latency, so it chooses among tiles that have room for three stages."""
    return [config for config in space if config["stages"] == 3 and config["block_k"] <= 64]


def channel_run(problem: ConvProblem, role: Role, width: int, axis: int = 1) -> int:
    """The cells that one access takes along a group's `width` channels."""
    most = math.gcd(width, VECTOR_BYTES // problem.dtype.itemsize)
    return problem.layout(role).run_along(problem.shape(role), [axis], most)


def pixel_run(problem: ConvProblem, role: Role) -> int:
    """The cells that one access takes along the pixels, counted through whole planes."""
    shape = problem.shape(role)
    return problem.layout(role).run_along(shape, range(2, len(shape)), VECTOR_BYTES // problem.dtype.itemsize)


def clocks(problem: ConvProblem, info: DeviceInfo, config: Config, cost: Cost, registers: int = 200) -> float:
    """A rough time for one GEMM, to rank default configs by. A tile that may spill ranks last."""
    block_m, block_n, block_k = config["block_m"], config["block_n"], config["block_k"]
    threads, itemsize = config["warps"] * info.warp_size, problem.dtype.itemsize
    operands = ((block_m * block_k, cost.left.run), (block_n * block_k, cost.right.run))
    accesses = sum(max(cells / run, threads) for cells, run in operands)
    stores = block_m * block_n / cost.result.run
    sums = block_m * block_n * problem.accumulator.itemsize / 4
    if (sums + max(4 * accesses, (2 if cost.result.run > 1 else 1.1) * stores)) / threads > registers:
        return UNUSABLE + sums / threads
    multiply_adds = block_m * block_n * block_k
    step = 10 * accesses + 45 * threads + cost.index_instructions
    if not _is_on_tensor_cores(problem, info):
        step += 1.3 * multiply_adds
    elif block_m < 16 * config["warps"] or config["warps"] < 4:  # Too small for wgmma.
        step += multiply_adds / 32
    wavefronts, l2_bytes = cost.traffic(config)
    on_sm = (
        (cost.steps * step + 150 * threads + 2 * sums + 8 * stores) / ISSUED,
        wavefronts / cost.programs,
        cost.steps * multiply_adds * itemsize / 2 / _TENSOR_MULTIPLY_ADDS,
    )
    # The SM that gets one program more than the others decides.
    share = cost.programs / info.sms
    programs = 0.7 * max(share, 1) + 0.3 * math.ceil(share)
    moved = problem.least_bytes + cost.extra_bytes
    shared = (l2_bytes / L2_BYTES / info.sms, moved / DRAM_BYTES / info.sms)
    # The units overlap imperfectly.
    rest = (sum(on_sm) + cost.steps * _BARRIER_CLOCKS) * programs + shared[0]
    return max(max(on_sm) * programs, *shared) + 0.12 * rest


def pass_clocks(info: DeviceInfo, moved_bytes: int) -> float:
    """The same for a kernel that only moves memory."""
    return moved_bytes / DRAM_BYTES / info.sms + _LAUNCH_CLOCKS


def copy_clocks(problem: ConvProblem, info: DeviceInfo) -> float:
    sizes = (math.prod(problem.shape(role)) * problem.dtype.itemsize for role in problem.copied)
    return sum(pass_clocks(info, 2 * size) for size in sizes)


def precision(problem: ConvProblem, info: DeviceInfo) -> str:
    if problem.accumulator.itemsize == 8 and info.is_amd:
        return "scalar"  # Triton 3.6 cannot compile a float64 dot for AMD.
    return "tf32" if problem.may_round and info.has_tensor_cores and not info.is_amd else "ieee"


def _is_on_tensor_cores(problem: ConvProblem, info: DeviceInfo) -> bool:
    """Also where `precision` says no: the space follows from this, and must keep stored configs."""
    return problem.dtype.itemsize == 2 or (problem.tf32 and not info.is_amd)


def _sizes(extent: int | None) -> tuple[int, ...]:
    limit = _SIZES[-1] if extent is None else max(next_power_of_2(extent), _SIZES[0])
    return tuple(size for size in _SIZES if size <= limit)


def _fits(problem: ConvProblem, info: DeviceInfo, config: Config) -> bool:
    """Keeps every warp busy, and the tile within registers and shared memory."""
    threads = config["warps"] * info.warp_size
    sums = config["block_m"] * config["block_n"]
    operands = (config["block_m"] + config["block_n"]) * config["block_k"]
    return (
        2 <= sums // threads <= (128 if _is_on_tensor_cores(problem, info) else 32)
        and (sums // threads >= 4 or config["warps"] == 2)
        and operands // threads <= (128 if problem.dtype.itemsize == 2 else 64)
        and operands * problem.dtype.itemsize * config["stages"] + 1024 <= info.shared_bytes
        and sums * problem.dtype.itemsize <= info.shared_bytes
    )


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`sums + left @ right`."""
    if PRECISION == "scalar":
        sums += tl.sum(left[:, :, None] * right[None, :, :], 1)
    else:
        if PRECISION == "tf32":
            left, right = _round_to_tf32(left), _round_to_tf32(right)
        sums = tl.dot(left, right, sums, input_precision=PRECISION, out_dtype=sums.dtype)
    return sums


@triton.jit
def _round_to_tf32(tile: tl.tensor) -> tl.tensor:
    """To nearest. Tensor cores ignore a float's last 13 bits, which would shrink every result by 0.07%."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [tile], tl.float32, True, 1)
