"""Depthwise fprop and dgrad of large filters on tensor cores; `bands` explains the idea.

A program owns BLOCK_M strips of BLOCK_N columns of one channel. Each step multiplies BLOCK_K columns
of their windows, at one row of the filter, by that row's band.

Each column of a band is the one before it, shifted by the stride. So a first kernel writes the
zero-padded filter row in 8 copies, shifted by 0 to 7 cells, and any column is then an aligned run of
one of them. Windows start on aligned columns too, so both operands load wide and asynchronously.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, combinations, nearest_config
from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.tensors import TensorSpec
from tconv.launch.traffic import Access, dot_operands, total
from tconv.ops.conv.kernels.common.arguments import DATA_PASSES, tensors_of
from tconv.ops.conv.kernels.common.epilogue import Epilogue, has_nan, load_terms, store_result
from tconv.ops.conv.kernels.common.indexing import Indexer, View, inside, program_index, widen
from tconv.ops.conv.kernels.depthwise import bands
from tconv.ops.conv.kernels.depthwise.bands import (
    Band,
    Rows,
    filter_row_offset,
    load_cells,
    locate_rows,
    source_offset,
    step_down,
)
from tconv.ops.conv.problem import ConvProblem

_COPIES = tl.constexpr(8)


class BandTable(NamedTuple):
    """[channels, filter_rows, copies, length]. Lane 0 of a strip's first column is at `origin`."""

    filter_rows: int
    length: int
    origin: int


@triton.jit
def expand_bands(
    weight: tl.tensor, table: tl.tensor, view: View, band: Band, shape: BandTable, BLOCK: tl.constexpr
) -> None:
    LAST: tl.constexpr = len(band.kernel) - 1
    line = program_index(True)
    taps = weight + line // shape.filter_rows * view.outer + filter_row_offset(line % shape.filter_rows, view)
    copy = tl.arange(0, _COPIES)[:, None]
    cell = tl.arange(0, BLOCK)[None, :]
    reach = cell - copy + (band.padding[LAST] - band.lead - shape.origin)
    tap = reach // band.dilation[LAST]
    is_tap = (reach % band.dilation[LAST] == 0) & (tap >= 0) & (tap < band.kernel[LAST])
    values = tl.load(taps + tap * view.spatial[LAST], is_tap, 0.0)
    tl.store(
        table + line * (_COPIES * shape.length) + (copy * shape.length + cell), values, cell < shape.length
    )


@triton.jit
def depthwise_banded(
    source: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    result: tl.tensor,
    table: tl.tensor,
    source_view: View,
    weight_view: View,
    result_view: View,
    rows: Rows,
    band: Band,
    shape: BandTable,
    CHUNKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    LAST: tl.constexpr = len(band.kernel) - 1
    program = program_index(WIDE)
    channel = program % band.channels
    first_row = program // band.channels * BLOCK_M
    source += channel // band.multiplier * source_view.channel
    weight += channel * weight_view.outer
    result += channel * result_view.channel
    terms = load_terms(epilogue, channel, True)

    row = first_row + tl.arange(0, BLOCK_M)[:, None]
    sample, corner, result_rows = locate_rows(row, rows, result_view, BLOCK_N)
    column = tl.arange(0, BLOCK_N).to(program.dtype)[None, :]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    shift = column * band.stride[LAST]
    table += channel.to(tl.int64) * (shape.filter_rows * _COPIES * shape.length)
    columns = table + (shift % _COPIES * shape.length + shape.origin - shift // _COPIES * _COPIES)
    lane = tl.arange(0, BLOCK_K).to(program.dtype)
    start = corner[LAST] * band.stride[LAST] - band.lead
    windows = (
        source + source_offset(sample, corner, source_view, band) - band.lead * source_view.spatial[LAST]
    )
    windows += lane[None, :] * source_view.spatial[LAST]
    columns += lane[:, None]
    for step in range(shape.filter_rows * CHUNKS):
        filter_row = tl.cast(step // CHUNKS, program.dtype)
        chunk = tl.cast(step % CHUNKS * BLOCK_K, program.dtype)
        is_cell = (row < rows.number) & inside(start + chunk + lane[None, :], source_view.size[LAST])
        down, is_cell = step_down(corner, filter_row, is_cell, source_view, band)
        window = tl.load(windows + (down + chunk * source_view.spatial[LAST]), is_cell, 0.0)  # [M, K]
        sums = tl.dot(
            window, tl.load(columns + (filter_row * (_COPIES * shape.length) + chunk)), sums
        )  # [K, N]

    leaked = has_nan(sums)
    is_stored = (row < rows.number) & (corner[LAST] + column < result_view.size[LAST]) & ~leaked
    store_result(result + result_rows + column * result_view.spatial[LAST], sums, is_stored, epilogue, terms)
    if leaked:
        tensors = (source, weight, result, source_view, weight_view, result_view)
        for part in range(0, BLOCK_M, 16):
            _tap_by_tap(*tensors, epilogue, terms, rows, band, first_row + part, shape.filter_rows, BLOCK_N)


@triton.jit
def _tap_by_tap(
    source: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    source_view: View,
    weight_view: View,
    result_view: View,
    epilogue: Epilogue,
    terms: tl.tuple,
    rows: Rows,
    band: Band,
    first_row: tl.tensor,
    FILTER_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """16 strips without the band's zeros."""
    LAST: tl.constexpr = len(band.kernel) - 1
    row = first_row + tl.arange(0, 16)[:, None]
    sample, corner, result_rows = locate_rows(row, rows, result_view, BLOCK_N)
    column = tl.arange(0, BLOCK_N).to(first_row.dtype)[None, :]
    is_result = (row < rows.number) & (corner[LAST] + column < result_view.size[LAST])
    sums = tl.zeros((16, BLOCK_N), tl.float32)
    for step in range(FILTER_ROWS * band.kernel[LAST]):
        filter_row = tl.cast(step // band.kernel[LAST], first_row.dtype)
        tap = tl.cast(step % band.kernel[LAST], first_row.dtype)
        along = column * band.stride[LAST] + tap * band.dilation[LAST] - band.padding[LAST]
        cells = load_cells(source, source_view, band, sample, corner, filter_row, along, is_result)
        value = tl.load(weight + filter_row_offset(filter_row, weight_view) + tap * weight_view.spatial[LAST])
        sums += widen(cells) * widen(value)
    store_result(
        result + (result_rows + column * result_view.spatial[LAST]), sums, is_result, epilogue, terms
    )


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    space = combinations(
        block_m=(64, 128, 256), block_n=(16, 32, 64), block_k=(16, 32, 64), warps=(4, 8), stages=(2, 3, 4)
    )
    return [
        row
        for row in space
        if row["block_m"] * max(row["block_n"], row["block_k"]) <= 128 * 32 * row["warps"]
        and row["block_m"] >= 16 * row["warps"]
        and (row["block_m"] + row["block_n"]) * row["block_k"] * 2 * row["stages"] <= info.shared_bytes
    ]


def _default(problem: ConvProblem, info: DeviceInfo) -> Config:
    source, _, result = problem.roles
    space = _space(problem, info)
    if problem.geometry.rank == 1:
        return nearest_config(space, block_m=64, block_n=64, block_k=32, warps=4, stages=3)
    # A strip as wide as the row needs no halo.
    block_n, block_k = (
        min(max(next_power_of_2(problem.shape(role)[-1]), 16), 64) for role in (result, source)
    )
    # A thread holds a pointer for each access, so it can take fewer rows where accesses are narrow.
    source_run, result_run = (bands.row_run(problem, role) for role in (source, result))
    block_m = 256 if min(source_run, result_run) == 8 else 64 * 16 * min(source_run, 2) // block_k
    if problem.activation and problem.activation.name not in ("relu", "relu6"):
        block_m = min(block_m, 128)  # The others need registers of their own.
    return nearest_config(space, block_m=block_m, block_n=block_n, block_k=block_k, warps=4, stages=3)


def _launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    source, _, result = problem.roles
    geometry, indexer = problem.geometry, Indexer(problem)
    block_m, block_n, block_k = blocks = (config["block_m"], config["block_n"], config["block_k"])
    source_run, is_one_strip = bands.row_run(problem, source), problem.shape(result)[-1] <= block_n
    band = bands.band_for(problem, source_run, clamped=is_one_strip)
    furthest_tap = max((geometry.kernel[-1] - 1) * band.dilation[-1], 0)
    window = band.lead + (block_n - 1) * band.stride[-1] + furthest_tap - band.padding[-1] + 1
    chunks = max(ceil_div(min(window, problem.shape(source)[-1]) if is_one_strip else window, block_k), 1)
    rows, count = bands.rows_for(problem, indexer, result, block_n)
    filter_rows = math.prod(geometry.kernel[:-1])
    origin = ceil_div(block_n * band.stride[-1], _COPIES.value) * _COPIES.value
    shape = BandTable(filter_rows, origin + chunks * block_k, origin)
    lines = band.channels * filter_rows
    table = TensorSpec.scratch("table", problem.dtype, lines * _COPIES.value * shape.length)
    block = next_power_of_2(shape.length)
    expansion = Launch(
        expand_bands,
        lines,
        dict(
            weight=problem.tensor("w"),
            table=table,
            view=indexer.view("w"),
            band=band,
            shape=shape,
            BLOCK=block,
        ),
        min(max(block // 64, 1), 8),
    )
    programs, trips = ceil_div(count, block_m) * band.channels, filter_rows * chunks
    traffic = total(
        bands.row_access(problem, source, block_k).load().times(trips * block_m * block_k),
        Access(2, _COPIES.value, block_k).load().times(trips * block_k * block_n),
        dot_operands(2, *blocks, config["warps"]).times(trips),
        bands.row_access(problem, result, block_n).store().times(block_m * block_n),
    )
    launch = Launch(
        depthwise_banded,
        programs,
        dict(
            **tensors_of(problem),
            table=table.read_only(),
            source_view=indexer.view(source, source_run),
            weight_view=indexer.view("w"),
            result_view=indexer.view(result, bands.row_run(problem, result)),
            rows=rows,
            band=band,
            shape=shape,
            CHUNKS=chunks,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            WIDE=indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=trips,
        traffic=lambda: traffic.times(programs),
        dot_multiply_adds=math.prod(blocks),
        guarded=True,
    )
    return [expansion, launch]


FAMILY = bands.with_rows_copied(
    Family(
        "depthwise_banded", 1, DATA_PASSES, bands.is_bandable, _space, _default, _launches, bands.suits_bands
    )
)
