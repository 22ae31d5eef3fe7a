"""What the two implicit GEMMs share: the choice of tile sizes, and the dot itself."""

import triton
import triton.language as tl

from tconv.device import Device
from tconv.kernels.family import Config, combinations
from tconv.kernels.launch import next_power_of_2
from tconv.problem import Problem

_SIZES = (16, 32, 64, 128, 256)


def tile_space(problem: Problem, device: Device, m: int | None, n: int, k: int | None) -> list[Config]:
    """Tiles for a GEMM of `m` by `n` over `k`, where None stands for the axis of pixels."""
    space = combinations(
        block_m=_sizes(m), block_n=_sizes(n), block_k=_sizes(k)[:4], warps=(1, 2, 4, 8), stages=(2, 3, 4)
    )
    return [config for config in space if _fits(problem, device, config)]


def is_vectorised(problem: Problem) -> bool:
    """Whether both operands load along their channels. Others need a pointer for each element."""
    return all(problem.layout(role).strides[1] == 1 for role in problem.roles[:2])


def precision(problem: Problem, device: Device) -> str:
    if problem.accumulator.itemsize == 8 and device.is_amd:
        return "scalar"  # Triton 3.6 cannot compile a float64 dot for AMD.
    return "tf32" if problem.tf32 and not device.is_amd else "ieee"


def _sizes(extent: int | None) -> tuple[int, ...]:
    limit = _SIZES[-1] if extent is None else max(next_power_of_2(extent), _SIZES[0])
    return tuple(size for size in _SIZES if size <= limit)


def _fits(problem: Problem, device: Device, config: Config) -> bool:
    """Keeps every warp busy, and the tile within registers and shared memory."""
    threads = config["warps"] * device.warp_size
    sums = config["block_m"] * config["block_n"]
    operands = (config["block_m"] + config["block_n"]) * config["block_k"]
    on_tensor_cores = problem.dtype.itemsize == 2 or precision(problem, device) == "tf32"
    most_sums = 128 if on_tensor_cores else 32
    return (
        4 <= sums // threads <= most_sums
        and operands // threads <= (128 if problem.dtype.itemsize == 2 else 64)
        and operands * problem.dtype.itemsize * config["stages"] <= device.shared_bytes
        and sums * problem.dtype.itemsize <= device.shared_bytes
    )


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`sums + left @ right`."""
    if PRECISION == "scalar":
        sums += tl.sum(left[:, :, None] * right[None, :, :], 1)
    else:
        sums = tl.dot(left, right, sums, input_precision=PRECISION, out_dtype=sums.dtype)
    return sums
