"""Depthwise wgrad of large filters on tensor cores; `bands` explains the idea.

A program owns some taps of one filter row of one channel, and one split of the strips. It sums the
outer products of each strip of y with its window of x, which is the gradient of the band. A tap's
gradient is then the sum along its diagonal.
"""

import math

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import WARPS_PER_SM, Config, Family, combinations, nearest_config
from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.traffic import dot_operands, total
from tconv.ops.conv.kernels.common.arguments import WEIGHT_PASS, tensors_of
from tconv.ops.conv.kernels.common.epilogue import has_nan
from tconv.ops.conv.kernels.common.indexing import Indexer, View, program_index, widen
from tconv.ops.conv.kernels.common.reduce import Slab, Totals, destination, split_steps
from tconv.ops.conv.kernels.common.row_sums import SUM_COLUMNS, add_row_sums, first_column
from tconv.ops.conv.kernels.depthwise import bands
from tconv.ops.conv.kernels.depthwise.bands import (
    Band,
    Rows,
    as_columns,
    filter_row_offset,
    load_cells,
    locate_rows,
)
from tconv.ops.conv.problem import ConvProblem

_MOST_TAPS = 32
"""Of a row, in one program. A multiple of any alignment, so that the next program's window is aligned too."""


@triton.jit
def depthwise_banded_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    totals: Totals,
    x_view: View,
    y_view: View,
    slab: Slab,
    rows: Rows,
    split_rows: tl.tensor,
    band: Band,
    FILTER_ROWS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIP: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    LAST: tl.constexpr = len(band.kernel) - 1
    PIECES: tl.constexpr = (band.kernel[LAST] + TAPS - 1) // TAPS

    # The programs of one channel read the same rows, and are neighbours so that they meet in L2.
    program = program_index(WIDE)
    first_tap = program % PIECES * TAPS
    filter_row = program // PIECES % FILTER_ROWS
    channel = program // PIECES // FILTER_ROWS % band.channels
    split = program // PIECES // FILTER_ROWS // band.channels
    x += channel // band.multiplier * x_view.channel
    y += channel * y_view.channel
    begin = split * split_rows
    end = begin + tl.minimum(split_rows, rows.number - begin)

    column = tl.arange(0, STRIP).to(program.dtype)
    lane = first_tap * band.dilation[LAST] - band.lead + tl.arange(0, WINDOW)
    sums = tl.zeros((STRIP, WINDOW), tl.float32)
    bias_sums = tl.zeros((STRIP, SUM_COLUMNS), tl.float32)
    for start in range(begin, end, BLOCK_K):
        row = start + tl.arange(0, BLOCK_K).to(program.dtype)
        sample, corner, y_rows = locate_rows(row, rows, y_view, STRIP)
        is_column = (row < end)[None, :] & (corner[LAST][None, :] + column[:, None] < y_view.size[LAST])
        strips = tl.load(
            y + (y_rows[None, :] + column[:, None] * y_view.spatial[LAST]), is_column, 0.0
        )  # [STRIP, K]
        is_row = (row < end)[:, None]
        windows = load_cells(
            x, x_view, band, sample[:, None], as_columns(corner), filter_row, lane[None, :], is_row
        )
        sums = tl.dot(strips, windows, sums)
        if totals.bias is not None:
            bias_sums = add_row_sums(strips, bias_sums)

    tap = tl.arange(0, TAPS)
    is_tap = first_tap + tap < band.kernel[LAST]
    diagonal = tl.arange(0, STRIP)[:, None] * band.stride[LAST] + tap[None, :] * band.dilation[LAST]
    diagonal += band.lead - band.padding[LAST]
    is_held = is_tap[None, :] & (diagonal >= 0) & (diagonal < WINDOW)
    diagonals = tl.where(is_held, tl.gather(sums, tl.where(is_held, diagonal, 0), 1), 0.0)
    DTYPE: tl.constexpr = totals.weight.dtype.element_ty
    if totals.bias is not None:
        bias = totals.bias + split * slab.size + slab.bias_offset + channel
        tl.store(bias, tl.sum(first_column(bias_sums), 0).to(DTYPE), (filter_row == 0) & (first_tap == 0))
    taps = (
        totals.weight
        + split * slab.size
        + channel * slab.view.outer
        + filter_row_offset(filter_row, slab.view)
    )
    leaked = has_nan(diagonals)
    tl.store(
        taps + (first_tap + tap) * slab.view.spatial[LAST], tl.sum(diagonals, 0).to(DTYPE), is_tap & ~leaked
    )
    if leaked:
        for k in range(first_tap, tl.minimum(first_tap + TAPS, band.kernel[LAST])):
            exact = _one_tap(x, y, x_view, y_view, rows, begin, end, band, filter_row, k, STRIP)
            tl.store(taps + k * slab.view.spatial[LAST], exact.to(DTYPE))


@triton.jit
def _one_tap(
    x: tl.tensor,
    y: tl.tensor,
    x_view: View,
    y_view: View,
    rows: Rows,
    begin: tl.tensor,
    end: tl.tensor,
    band: Band,
    filter_row: tl.tensor,
    tap: tl.tensor,
    STRIP: tl.constexpr,
) -> tl.tensor:
    """One tap's sum, without the zeros from beyond y's last column."""
    LAST: tl.constexpr = len(band.kernel) - 1
    column = tl.arange(0, STRIP).to(begin.dtype)[None, :]
    sums = tl.zeros((16, STRIP), tl.float32)
    for start in range(begin, end, 16):
        row = start + tl.arange(0, 16).to(begin.dtype)[:, None]
        sample, corner, y_rows = locate_rows(row, rows, y_view, STRIP)
        is_column = (row < end) & (corner[LAST] + column < y_view.size[LAST])
        along = column * band.stride[LAST] + tap * band.dilation[LAST] - band.padding[LAST]
        cells = load_cells(x, x_view, band, sample, corner, filter_row, along, is_column)
        sums += widen(cells) * widen(tl.load(y + (y_rows + column * y_view.spatial[LAST]), is_column, 0.0))
    return tl.sum(tl.sum(sums, 1), 0)


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    space = combinations(
        strip=(16, 32, 64), block_k=(32, 64), warps=(1, 2, 4), stages=(2, 3), warps_per_sm=WARPS_PER_SM
    )
    return [
        row
        for row in space
        if row["strip"] // 32 <= row["warps"] // 2 and row["block_k"] <= 32 * row["warps"]
    ]


def _default(problem: ConvProblem, info: DeviceInfo) -> Config:
    geometry = problem.geometry
    strip = 32 if geometry.rank == 1 else min(max(next_power_of_2(geometry.y_size[-1]), 16), 64)
    block_k = 32 if strip < 64 else 64
    return nearest_config(
        _space(problem, info), strip=strip, block_k=block_k, warps=strip // 16, stages=3, warps_per_sm=16
    )


def _launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    geometry, indexer = problem.geometry, Indexer(problem)
    strip, block_k, x_run = config["strip"], config["block_k"], bands.row_run(problem, "x")
    row_taps, filter_rows = geometry.kernel[-1], math.prod(geometry.kernel[:-1])
    taps = min(next_power_of_2(row_taps), _MOST_TAPS)
    band = bands.band_for(problem, x_run, clamped=geometry.y_size[-1] <= strip and row_taps <= taps)
    window = (
        band.lead
        - band.padding[-1]
        + (strip - 1) * band.stride[-1]
        + (min(taps, row_taps) - 1) * band.dilation[-1]
        + 1
    )
    if band.lead == 0 and geometry.y_size[-1] <= strip:
        window = min(window, geometry.x_size[-1])
    window = max(next_power_of_2(window), 16)
    rows, count = bands.rows_for(problem, indexer, "y", strip)
    programs, steps = band.channels * filter_rows * ceil_div(row_taps, taps), ceil_div(count, block_k)
    splits, each = split_steps(problem, info, steps, programs, config["warps_per_sm"] // config["warps"])
    totals, slab, second_stage = destination(problem, splits)
    step = total(
        bands.row_access(problem, "y", strip).load().times(strip * block_k),
        bands.row_access(problem, "x", window).load().times(window * block_k),
        dot_operands(2, strip, window, block_k, config["warps"]),
    )
    launch = Launch(
        depthwise_banded_wgrad,
        programs * splits,
        dict(
            **tensors_of(problem),
            totals=totals,
            x_view=indexer.view("x", x_run),
            y_view=indexer.view("y", bands.row_run(problem, "y")),
            slab=slab,
            rows=rows,
            split_rows=indexer.number(each * block_k),
            band=band,
            FILTER_ROWS=filter_rows,
            TAPS=taps,
            STRIP=strip,
            WINDOW=window,
            BLOCK_K=block_k,
            WIDE=indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=steps / splits,
        dot_multiply_adds=strip * (window + SUM_COLUMNS.value * problem.bias) * block_k,
        guarded=True,
        traffic=lambda: step.times(programs * steps),
    )
    return [launch, *second_stage]


FAMILY = bands.with_rows_copied(
    Family(
        "depthwise_banded_wgrad",
        1,
        WEIGHT_PASS,
        bands.is_bandable,
        _space,
        _default,
        _launches,
        bands.suits_bands,
    )
)
