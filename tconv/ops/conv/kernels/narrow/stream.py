"""fprop and dgrad of narrow groups, with rows streamed past weights that stay on chip.

A program owns one block of groups and POSITIONS cells of a row, counted on through the samples, and
walks down the rows (the planes, in 3D) as `depthwise_slide` does. Its taps are built once, as
block-diagonal matrices. Each row is loaded once for each column of the filter, and added into the sums
of every result row that it reaches.

The zeros between the groups would leak a NaN. So the program keeps a checksum of what it stores, and
if that is a NaN at the end it walks again, for one group at a time.
"""

import itertools
import math
from typing import NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import WARPS_PER_SM, Config, Family, combinations, nearest_config, optional
from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div
from tconv.launch.traffic import Access, Traffic, total
from tconv.ops.conv.kernels.common.arguments import DATA_PASSES, tensors_of, views_of
from tconv.ops.conv.kernels.common.copying import CHANNELS, Offers, conversions, with_copies
from tconv.ops.conv.kernels.common.epilogue import Epilogue, has_nan, load_terms
from tconv.ops.conv.kernels.common.indexing import Indexer, View, program_index, unravel
from tconv.ops.conv.kernels.common.relayout import is_adjacent
from tconv.ops.conv.kernels.narrow.cells import add_dots, block_channels
from tconv.ops.conv.kernels.narrow.packing import (
    Side,
    has_packed_groups,
    is_narrow,
    packing_for,
    stencil_of,
    trip_traffic,
)
from tconv.ops.conv.kernels.stencil.registers import load_block, repeated, store_block
from tconv.ops.conv.kernels.stencil.stencil import Stencil, sliding_axis, tile_axis, tile_counts
from tconv.ops.conv.kernels.stencil.walk import (
    Walk,
    band_of,
    lead_of,
    plan_walk,
    split_oldest_step,
    with_new_step,
)
from tconv.ops.conv.problem import ConvProblem


class StreamShape(NamedTuple):
    blocks: int
    groups: int
    source: Side
    result: Side
    transposed: bool
    positions: int


@triton.jit
def narrow_stream(
    source: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    result: tl.tensor,
    source_view: View,
    weight_view: View,
    result_view: View,
    tap_offsets: tl.tuple,
    batch: tl.tensor,
    counts: tl.tuple,
    walk: Walk,
    stencil: Stencil,
    shape: StreamShape,
    WIDE: tl.constexpr,
) -> None:
    program, first, begin, trips = band_of(program_index(WIDE), walk)
    block = program % shape.blocks
    sample, tile = unravel(
        program // shape.blocks * shape.positions + tl.arange(0, shape.positions)[:, None], counts
    )
    taps = _load_taps(weight, weight_view, tap_offsets, block, shape)
    place = (block, sample, tile, sample < batch, first, begin, trips)

    checksum = _walk(
        source, epilogue, result, source_view, result_view, taps, place, walk, stencil, shape, None
    )
    if shape.groups > 1:  # noqa: SIM102 (known when compiling, unlike the next)
        if has_nan(checksum):
            tl.debug_barrier()
            for group in range(shape.groups):
                _walk(
                    source,
                    epilogue,
                    result,
                    source_view,
                    result_view,
                    taps,
                    place,
                    walk,
                    stencil,
                    shape,
                    group,
                )


@triton.jit
def _load_taps(
    weight: tl.tensor, view: View, offsets: tl.tuple, block: tl.tensor, shape: StreamShape
) -> tl.tuple:
    """For each tap, [source lanes, result lanes]."""
    source_lane = tl.arange(0, shape.source.padded)[:, None]
    result_lane = tl.arange(0, shape.result.padded)[None, :]
    sources, is_source = block_channels(block, source_lane, shape.source)
    results, is_result = block_channels(block, result_lane, shape.result)
    if shape.transposed:
        pointers = weight + (sources * view.outer + result_lane % shape.result.width * view.channel)
    else:
        pointers = weight + (results * view.outer + source_lane % shape.source.width * view.channel)
    mask = is_source & is_result & (source_lane // shape.source.width == result_lane // shape.result.width)
    taps: tl.tuple = ()
    for tap in tl.static_range(len(offsets)):
        taps += (tl.load(pointers + offsets[tap], mask, 0.0),)
    return taps


@triton.jit
def _walk(
    source: tl.tensor,
    epilogue: Epilogue,
    result: tl.tensor,
    source_view: View,
    result_view: View,
    taps: tl.tuple,
    place: tl.tuple,
    walk: Walk,
    stencil: Stencil,
    shape: StreamShape,
    group: tl.tensor,
) -> tl.tensor:
    """Streams a band, for all of a block's groups or for one. Returns the checksum."""
    SUMS: tl.constexpr = len(stencil.terms)
    STEP_SUMS: tl.constexpr = SUMS // (walk.lead + 1)
    block, sample, tile, live, step, begin, trips = place
    source_lane = tl.arange(0, shape.source.padded)[None, :]
    result_lane = tl.arange(0, shape.result.padded)[None, :]
    sources, is_source = block_channels(block, source_lane, shape.source)
    results, is_result = block_channels(block, result_lane, shape.result)
    terms = (load_terms(epilogue, results, is_result),)
    if group is not None:
        is_result &= result_lane // shape.result.width == group

    zeros = tl.zeros((shape.positions, shape.result.padded), tl.float32)
    checksum = zeros
    carried = repeated(zeros, SUMS - STEP_SUMS)
    for trip in tl.range(trips, num_stages=None if group is None else 1):
        here = (step + trip,) + tile
        window = load_block(source, source_view, stencil.window, sample, sources, here, live & is_source)
        if group is not None:
            window = _only(window, source_lane // shape.source.width == group)
        sums = add_dots(with_new_step(carried, zeros, SUMS, STEP_SUMS, 1), window, taps, stencil.terms)
        finished, carried = split_oldest_step(sums, SUMS, STEP_SUMS)
        is_ours = live & is_result & (step + trip >= begin)
        store_block(
            result, result_view, stencil.tile, sample, results, here, is_ours, finished, epilogue, terms
        )
        for i in tl.static_range(STEP_SUMS):
            checksum += finished[i]
    return checksum


@triton.jit
def _only(cells: tl.tuple, is_kept: tl.tensor) -> tl.tuple:
    """Zeros in the other lanes. As a mask, that would cost the loads their vectors, and so registers."""
    kept: tl.tuple = ()
    for i in tl.static_range(len(cells)):
        kept += (tl.where(is_kept, cells[i], tl.zeros_like(cells[i])),)
    return kept


def _stencil(problem: ConvProblem, columns: int) -> Stencil:
    geometry, transposed = problem.geometry, problem.kind == "dgrad"
    first, *others = zip(geometry.kernel, geometry.stride, geometry.dilation, geometry.padding, strict=True)
    tile = zip((1, columns)[-len(others) :], others, strict=True)
    axes = [tile_axis(transposed, cells, *axis) for cells, axis in tile]
    return stencil_of(problem, [sliding_axis(transposed, *first), *axes])


def _registers(problem: ConvProblem, positions: int, warps: int, columns: int = 1) -> float:
    """A thread's share of the taps, which every warp holds in full, the sums and the cells."""
    packing, stencil = packing_for(problem), _stencil(problem, columns)
    source, result = (packing.y, packing.x) if problem.kind == "dgrad" else (packing.x, packing.y)
    sums = (len(stencil.terms) + (packing.groups > 1)) * result.padded
    # Outside channels-last, each cell has an access and a register of its own.
    cells = stencil.window.cells * source.padded * (0.4 if problem.is_pixel_major(problem.roles[0]) else 1.2)
    return problem.geometry.taps * packing.matrix / 64 + (sums + cells) * positions / (32 * warps)


def _tiles(problem: ConvProblem) -> list[Config]:
    space = optional(combinations(positions=(16, 32, 64), warps=(1, 2)), "columns", (2, 3, 4))
    return [
        row
        for row in space
        if row["positions"] >= 16 * row["warps"]
        and _registers(problem, **row) <= (240 if "columns" in row else 210)
    ]


def _fits(problem: ConvProblem) -> bool:
    geometry = problem.geometry
    is_small = geometry.taps <= 27 and math.prod(geometry.stride) <= 8 and lead_of(problem) <= 4
    return is_narrow(problem) and is_small and bool(_tiles(problem))


def _suits(problem: ConvProblem) -> bool:
    """Past 16 channels a group a GEMM's tiles are full too, and in 3D the taps outweigh a short walk."""
    return has_packed_groups(problem) and (problem.geometry.rank == 2 or problem.geometry.y_size[0] > 8)


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    rest = list(combinations(stages=(2, 3, 4), warps_per_sm=WARPS_PER_SM))
    rows = [{**tile, **more} for tile in _tiles(problem) for more in rest]

    def fits(row: Config) -> bool:
        stage_bytes = _stencil(problem, row.get("columns", 1)).window.cells * 32 * 2 * row["positions"]
        return stage_bytes * row["stages"] <= info.shared_bytes * 3 // 4

    return list(filter(fits, rows)) or rows[: len(WARPS_PER_SM)]


def _default(problem: ConvProblem, info: DeviceInfo) -> Config:
    space = _space(problem, info)
    wanted = {
        "positions": 32 if _registers(problem, 32, 1) <= 190 else 16,
        "warps": 1,
        "stages": 3,
        "warps_per_sm": 8,
    }
    # Neighbouring columns share their cells. Along rows, they would leave gaps between the threads.
    if problem.is_pixel_major(problem.roles[0]) and (
        problem.geometry.rank == 3 or is_adjacent(problem, problem.roles[2], CHANNELS)
    ):
        # In 3D the taps count for 108 registers, though in fprop they stay in shared memory.
        most = 160 if problem.geometry.rank == 2 else 240 if problem.kind == "fprop" else 210
        width = problem.geometry.y_size[-1]
        candidates = {row["columns"] for row in space if "columns" in row}
        if candidates := {count for count in candidates if _registers(problem, 16, 1, count) <= most}:
            columns = min(candidates, key=lambda count: ceil_div(width, count) * (count + 2))
            return nearest_config(
                [row for row in space if row.get("columns") == columns], **wanted | {"positions": 16}
            )
    plain = [row for row in space if "columns" not in row]
    return nearest_config(plain or space, **wanted)


def _offers(problem: ConvProblem) -> Offers:
    return conversions(problem, CHANNELS) | {"repack": ("w", 1)}


def _copies(problem: ConvProblem, info: DeviceInfo) -> list[str]:
    """A program gathers its taps cell by cell, which only a long walk repays."""
    return ["repack"] if problem.geometry.rank == 2 and problem.geometry.y_size[0] <= 16 else []


def _launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    geometry, indexer, packing, stencil = (
        problem.geometry,
        Indexer(problem),
        packing_for(problem),
        _stencil(problem, config.get("columns", 1)),
    )
    transposed = problem.kind == "dgrad"
    sides = (packing.y, packing.x) if transposed else (packing.x, packing.y)
    shape = StreamShape(packing.blocks, packing.groups, *sides, transposed, config["positions"])
    steps, *counts = tile_counts(stencil.tile, problem.shape(problem.roles[2])[2:])
    programs = packing.blocks * ceil_div(geometry.batch * math.prod(counts), shape.positions)
    walk, bands, trips = plan_walk(problem, indexer, stencil, steps, programs, config, info)
    offsets = (
        sum(k * stride for k, stride in zip(tap, problem.w.strides[2:], strict=True))
        for tap in itertools.product(*map(range, geometry.kernel))
    )

    def traffic() -> Traffic:
        # Each row of a tap is one group's few weights, which lie together only if they have been repacked.
        rows = Access(2, 1, geometry.x_width, problem.w.strides[1]).load()
        taps = rows.times(geometry.taps * packing.y.used * geometry.x_width)
        return total(trip_traffic(problem, stencil, shape.positions).times(trips), taps).times(
            programs * bands
        )

    launch = Launch(
        narrow_stream,
        programs * bands,
        dict(
            **tensors_of(problem),
            **views_of(indexer),
            tap_offsets=tuple(map(indexer.constant, offsets)),
            batch=indexer.number(geometry.batch),
            counts=indexer.divisors(counts),
            walk=walk,
            stencil=stencil,
            shape=shape,
            WIDE=indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=trips,
        dot_multiply_adds=stencil.products * shape.positions * packing.matrix,
        guarded=packing.groups > 1,
        traffic=traffic,
    )
    return [launch]


FAMILY = with_copies(
    Family("narrow_stream", 1, DATA_PASSES, _fits, _space, _default, _launches, _suits), _offers, _copies
)
