"""fprop and dgrad as one implicit GEMM: result pixels by result channels, over (tap, source channel).

A program owns BLOCK_M pixels and BLOCK_N channels of one group, whose sums stay in registers. Each
step gathers BLOCK_K columns of the unfolded source straight from the tensor, with padding as a mask.
Taps and channels share the K axis, so a narrow group pads its last step only.

dgrad works by phase. The result cells that are equal modulo the stride see the same taps, so each
phase is a dense convolution with a smaller filter, and no zero is ever stuffed in or multiplied.
The phase is part of the grid. fprop is the case of one phase.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tconv.device import Device
from tconv.kernels.epilogue import store_result
from tconv.kernels.family import Config, Family, nearest_config
from tconv.kernels.gemm.tiles import is_vectorised, multiply_add, precision, tile_space
from tconv.kernels.indexing import Indexer, View, inside, program_index, unravel, widen, zero_sums
from tconv.kernels.launch import Buffer, Launch, ceil_div
from tconv.problem import Problem


class Axis(NamedTuple):
    """One spatial axis. Step t of result cell `q * phases + phase` multiplies the source cell
    `q * cell_step + offset + t * source_step` by the tap `first + t * tap_step`; see `_phase_taps`.
    """

    phases: int
    cell_step: int
    source_step: int
    tap_step: int
    taps: int
    padding: int
    dilation: int
    inverse: int
    """Of the dilation modulo the stride, once their common factor is taken out of both."""


class Shape(NamedTuple):
    groups: int
    source_width: int
    result_width: int
    phases: int
    transposed: bool


@triton.jit
def _phase_taps(phase: tl.tensor, axis: Axis, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """A phase's first tap, its number of taps, and the source offset of the first."""
    if not TRANSPOSED:
        return 0, axis.taps, -axis.padding
    elif axis.phases == 1:
        return 0, axis.taps, axis.padding
    else:
        # Tap k reaches the phase if k * dilation = phase + padding, modulo the stride.
        COMMON: tl.constexpr = axis.phases // axis.tap_step
        cell = phase + axis.padding
        first = cell // COMMON % axis.tap_step * axis.inverse % axis.tap_step
        offset = (cell - first * axis.dilation) // axis.phases
        if COMMON == 1 and axis.taps % axis.tap_step == 0:
            return first, axis.taps // axis.tap_step, offset
        else:
            count = (axis.taps - first + axis.tap_step - 1) // axis.tap_step
            return first, tl.where(cell % COMMON == 0, count, 0), offset


@triton.jit
def gemm_gather(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    source_view: View,
    weight_view: View,
    result_view: View,
    pixels: tl.tensor,
    phase_size: tl.tuple,
    axes: tl.tuple,
    shape: Shape,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    RANK: tl.constexpr = len(axes)
    CHANNEL_BLOCKS: tl.constexpr = (shape.result_width + BLOCK_N - 1) // BLOCK_N

    # Programs that read the same pixels are neighbours in the grid, and so meet in L2.
    program = program_index(WIDE)
    channel = program % CHANNEL_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)  # [N]
    group = program // CHANNEL_BLOCKS % shape.groups
    phase = program // CHANNEL_BLOCKS // shape.groups % shape.phases
    pixel = program // CHANNEL_BLOCKS // shape.groups // shape.phases * BLOCK_M + tl.arange(0, BLOCK_M)  # [M]
    is_channel = channel < shape.result_width
    sample, cell = unravel(pixel, phase_size)

    source_rows = sample * source_view.outer + group * shape.source_width * source_view.channel
    result_rows = sample * result_view.outer
    if shape.transposed:
        weight_columns = group * shape.source_width * weight_view.outer + channel * weight_view.channel
    else:
        weight_columns = (group * shape.result_width + channel) * weight_view.outer
    is_row = pixel < pixels
    corner: tl.tuple = ()
    counts: tl.tuple = ()
    taps = 1
    for a in tl.static_range(RANK - 1, -1, -1):
        first, count, offset = _phase_taps(phase % axes[a].phases, axes[a], shape.transposed)
        position = cell[a] * axes[a].phases + phase % axes[a].phases
        phase = phase // axes[a].phases
        if axes[a].phases > 1:
            is_row &= position < result_view.size[a]
        result_rows += position * result_view.spatial[a]
        corner = (cell[a] * axes[a].cell_step + offset,) + corner
        source_rows += corner[0] * source_view.spatial[a]
        weight_columns += first * weight_view.spatial[a]
        counts = (count,) + counts
        taps *= count

    source_pointers = source + source_rows[:, None]
    weight_pointers = weight + weight_columns[None, :]
    lane = tl.arange(0, BLOCK_K).to(program.dtype)  # [K]
    sums = zero_sums((BLOCK_M, BLOCK_N), source)
    for step in range(tl.cdiv(taps * shape.source_width, BLOCK_K)):
        if shape.source_width % BLOCK_K == 0:
            # A step lies within one tap, so the tap's arithmetic is scalar.
            tap = tl.full((1,), step // (shape.source_width // BLOCK_K), program.dtype)
            depth = step % (shape.source_width // BLOCK_K) * BLOCK_K + lane
            source_mask = is_row[:, None]
            weight_mask = is_channel[None, :]
        else:
            tap = (step * BLOCK_K + lane) // shape.source_width
            depth = (step * BLOCK_K + lane) % shape.source_width
            source_mask = is_row[:, None] & (tap < taps)[None, :]
            weight_mask = is_channel[None, :] & (tap < taps)[:, None]
        source_columns = depth * source_view.channel
        if shape.transposed:
            weight_rows = depth * weight_view.outer
        else:
            weight_rows = depth * weight_view.channel
        for a in tl.static_range(RANK - 1, -1, -1):
            if a > 0:
                along = tap % counts[a]
                tap = tap // counts[a]
            else:
                along = tap
            shift = along * axes[a].source_step
            source_mask &= inside(corner[a][:, None] + shift[None, :], source_view.size[a])
            source_columns += shift * source_view.spatial[a]
            weight_rows += along * axes[a].tap_step * weight_view.spatial[a]
        source_tile = tl.load(source_pointers + source_columns[None, :], source_mask, 0.0)  # [M, K]
        weight_tile = tl.load(weight_pointers + weight_rows[:, None], weight_mask, 0.0)  # [K, N]
        sums = multiply_add(source_tile, weight_tile, sums, PRECISION)

    channel += group * shape.result_width
    if bias is not None:
        bias = widen(tl.load(bias + channel, is_channel, 0.0))[None, :]
    result_pointers = result + result_rows[:, None] + (channel * result_view.channel)[None, :]
    store_result(result_pointers, sums, is_row[:, None] & is_channel[None, :], bias)


def _axes(problem: Problem) -> tuple[Axis, ...]:
    geometry = problem.geometry
    axes = []
    for taps, stride, dilation, padding in zip(
        geometry.kernel, geometry.stride, geometry.dilation, geometry.padding, strict=True
    ):
        if problem.kind == "fprop":
            axes.append(Axis(1, stride, dilation, 1, taps, padding, dilation, 0))
        else:
            common = math.gcd(stride, dilation)
            inverse = pow(dilation // common, -1, stride // common)
            axes.append(
                Axis(stride, 1, -dilation // common, stride // common, taps, padding, dilation, inverse)
            )
    return tuple(axes)


def _shape(problem: Problem) -> Shape:
    geometry = problem.geometry
    if problem.kind == "fprop":
        return Shape(geometry.groups, geometry.x_width, geometry.y_width, 1, False)
    return Shape(geometry.groups, geometry.y_width, geometry.x_width, math.prod(geometry.stride), True)


def _mean_steps(problem: Problem, block_k: int) -> float:
    """The loop's trips, averaged over the phases."""
    # Along an axis `tap_step` phases share the taps as evenly as they can, and the others get none.
    counts = [1]
    for axis in _axes(problem):
        shares = [
            len(range(first, axis.taps, axis.tap_step)) for first in range(min(axis.tap_step, axis.taps))
        ]
        counts = [count * share for count in counts for share in shares]
    shape = _shape(problem)
    return sum(ceil_div(count * shape.source_width, block_k) for count in counts) / shape.phases


def _space(problem: Problem, device: Device) -> list[Config]:
    shape = _shape(problem)
    depth = shape.source_width * math.prod(ceil_div(axis.taps, axis.tap_step) for axis in _axes(problem))
    return tile_space(problem, device, None, shape.result_width, depth)


def _default(problem: Problem, device: Device) -> Config:
    shape = _shape(problem)
    block_n = min(max(triton.next_power_of_2(shape.result_width), 16), 128)
    if is_vectorised(problem) and problem.dtype.itemsize == 2:
        block_k = 64 if shape.source_width % 64 == 0 else 32
        wanted = {"block_m": 128, "block_n": block_n, "block_k": block_k, "warps": 8 if block_n == 128 else 4}
    else:
        wanted = {"block_m": 64, "block_n": min(block_n, 64), "block_k": 32, "warps": 4}
    return nearest_config(_space(problem, device), **wanted, stages=3)


def _launches(problem: Problem, config: Config, device: Device) -> list[Launch]:
    result = problem.roles[2]
    indexer, axes, shape = Indexer(problem), _axes(problem), _shape(problem)
    sizes = problem.shape(result)[2:]
    phase_size = [ceil_div(size, axis.phases) for size, axis in zip(sizes, axes, strict=True)]
    pixels = problem.geometry.batch * math.prod(phase_size)
    blocks = (config["block_m"], config["block_n"], config["block_k"])
    tiles = ceil_div(pixels, config["block_m"]) * ceil_div(shape.result_width, config["block_n"])
    launch = Launch(
        gemm_gather,
        tiles * shape.groups * shape.phases,
        Buffer.of_convolution(problem),
        (
            *(indexer.view(role) for role in problem.roles),
            indexer.number(pixels),
            indexer.divisors(phase_size),
            axes,
            shape,
            *blocks,
            precision(problem, device),
            indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=_mean_steps(problem, config["block_k"]),
        dot_multiply_adds=math.prod(blocks),
    )
    return [launch]


FAMILY = Family("gemm_gather", 1, lambda problem: problem.kind != "wgrad", _space, _default, _launches)
