"""Depthwise fprop and dgrad of a large filter on a tiny plane, as one dense matrix on tensor cores.

Where the filter is as large as the plane, most taps meet only padding, and almost every source cell
reaches every result cell. A program gathers that matrix for one channel, and applies it to the whole
planes of BLOCK_M samples with a single dot. Like the banded kernels, it does its part again without
the matrix's zeros if it finds a NaN.

A plane is one channel of one sample:

                source cells                      result cells                   result cells
     samples [ a plane, flat ]  @  source [ the tap that joins the two ]  ->  [ a plane, flat ]
                                   cells  [ cells, or zero             ]
"""

import math

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, combinations
from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.ops.conv.kernels.common.arguments import DATA_PASSES, tensors_of, views_of
from tconv.ops.conv.kernels.common.epilogue import Epilogue, has_nan, load_terms, store_result
from tconv.ops.conv.kernels.common.indexing import Indexer, View, program_index, widen
from tconv.ops.conv.kernels.depthwise.bands import Band, band_for
from tconv.ops.conv.problem import ConvProblem

_LONGEST_SIDE = 8


@triton.jit
def _locate(cell: tl.tensor, view: View, SIDE: tl.constexpr) -> tl.tuple:
    """The offsets and the mask of a plane's cells, numbered as if it were SIDE wide."""
    offset = cell // SIDE * view.spatial[0] + cell % SIDE * view.spatial[1]
    return offset, (cell // SIDE < view.size[0]) & (cell % SIDE < view.size[1])


@triton.jit
def _taps_between(
    source_cell: tl.tensor, result_cell: tl.tensor, view: View, band: Band, SIDE: tl.constexpr
) -> tl.tuple:
    """The offset of the tap that joins two cells, and whether there is one."""
    down = source_cell // SIDE - result_cell // SIDE + band.padding[0]
    along = source_cell % SIDE - result_cell % SIDE + band.padding[1]
    down, along = down * band.dilation[0], along * band.dilation[1]  # Each is 1 or -1.
    is_tap = (down.to(tl.uint32) < band.kernel[0]) & (along.to(tl.uint32) < band.kernel[1])
    return down * view.spatial[0] + along * view.spatial[1], is_tap


@triton.jit
def depthwise_plane(
    source: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    result: tl.tensor,
    source_view: View,
    weight_view: View,
    result_view: View,
    batch: tl.tensor,
    band: Band,
    SIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    program = program_index(WIDE)
    channel = program % band.channels
    sample = program // band.channels * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    planes = source + (channel * source_view.channel + sample * source_view.outer)
    weight += channel * weight_view.outer
    terms = load_terms(epilogue, channel, True)

    cell = tl.arange(0, SIDE * SIDE).to(program.dtype)
    offsets, is_source = _locate(cell[None, :], source_view, SIDE)
    cells = tl.load(planes + offsets, (sample < batch) & is_source, 0.0)  # [M, K]
    taps, is_tap = _taps_between(cell[:, None], cell[None, :], weight_view, band, SIDE)
    sums = tl.dot(cells, tl.load(weight + taps, is_tap, 0.0))  # [K, N]

    offsets, is_result = _locate(cell[None, :], result_view, SIDE)
    pointers = result + (channel * result_view.channel + sample * result_view.outer) + offsets
    leaked = has_nan(sums)
    store_result(pointers, sums, (sample < batch) & is_result & ~leaked, epilogue, terms)
    if leaked:
        exact = tl.zeros((BLOCK_M, SIDE * SIDE), tl.float32)
        for k in range(SIDE * SIDE):
            offset, is_cell = _locate(tl.cast(k, program.dtype), source_view, SIDE)
            values = widen(tl.load(planes + offset, (sample < batch) & is_cell, 0.0))
            row, is_joined = _taps_between(tl.cast(k, program.dtype), cell[None, :], weight_view, band, SIDE)
            exact += tl.where(is_joined, values * widen(tl.load(weight + row, is_joined, 0.0)), 0.0)
        store_result(pointers, exact, (sample < batch) & is_result, epilogue, terms)


def _fits(problem: ConvProblem) -> bool:
    geometry = problem.geometry
    axes = zip(geometry.kernel, geometry.padding, strict=True)
    return (
        problem.dtype.itemsize == 2
        and geometry.x_width == geometry.y_width == 1
        and geometry.stride == geometry.dilation == (1, 1)
        and geometry.taps >= 25
        and max(geometry.x_size) <= _LONGEST_SIDE
        # Then y is no larger than x.
        and geometry.padding_after == geometry.padding
        and all(2 * padding < taps for taps, padding in axes)
    )


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    return list(combinations(block_m=(16, 32, 64), warps=(4, 8)))


def _launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    geometry, indexer = problem.geometry, Indexer(problem)
    side = max(next_power_of_2(max(geometry.x_size)), 4)
    launch = Launch(
        depthwise_plane,
        ceil_div(geometry.batch, config["block_m"]) * geometry.groups,
        dict(
            **tensors_of(problem),
            **views_of(indexer),
            batch=indexer.number(geometry.batch),
            band=band_for(problem, 1),
            SIDE=side,
            BLOCK_M=config["block_m"],
            WIDE=indexer.wide,
        ),
        config["warps"],
        trips=1,
        dot_multiply_adds=config["block_m"] * math.pow(side, 4),
        guarded=True,
    )
    return [launch]


FAMILY = Family(
    "depthwise_plane",
    1,
    DATA_PASSES,
    _fits,
    _space,
    lambda problem, info: {"block_m": 32, "warps": 4},
    _launches,
    lambda problem: problem.geometry.taps > 64,
)
