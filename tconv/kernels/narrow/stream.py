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

from tconv.device import Device
from tconv.kernels.depthwise.registers import load_block, repeated, store_block
from tconv.kernels.depthwise.stencil import Stencil, sliding_axis, tile_axis, tile_counts
from tconv.kernels.depthwise.walk import Walk, band_of, lead_of, plan_walk, split_oldest_step, with_new_step
from tconv.kernels.epilogue import Epilogue, has_nan, load_terms, pointers_of
from tconv.kernels.family import Config, Family, combinations, nearest_config
from tconv.kernels.indexing import Indexer, View, program_index, unravel
from tconv.kernels.launch import Launch, ceil_div
from tconv.kernels.narrow.cells import add_dots, block_channels
from tconv.kernels.narrow.packing import Side, has_packed_groups, is_narrow, packing_for, stencil_of
from tconv.problem import Problem


class Shape(NamedTuple):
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
    shape: Shape,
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
def _load_taps(weight: tl.tensor, view: View, offsets: tl.tuple, block: tl.tensor, shape: Shape) -> tl.tuple:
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
    shape: Shape,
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
        is_source &= source_lane // shape.source.width == group
        is_result &= result_lane // shape.result.width == group

    zeros = tl.zeros((shape.positions, shape.result.padded), tl.float32)
    checksum = zeros
    carried = repeated(zeros, SUMS - STEP_SUMS)
    for trip in tl.range(trips, num_stages=None if group is None else 1):
        here = (step + trip,) + tile
        window = load_block(source, source_view, stencil.window, sample, sources, here, live & is_source)
        sums = add_dots(with_new_step(carried, zeros, SUMS, STEP_SUMS, 1), window, taps, stencil.terms)
        finished, carried = split_oldest_step(sums, SUMS, STEP_SUMS)
        is_ours = live & is_result & (step + trip >= begin)
        store_block(
            result, result_view, stencil.tile, sample, results, here, is_ours, finished, epilogue, terms
        )
        for i in tl.static_range(STEP_SUMS):
            checksum += finished[i]
    return checksum


def _stencil(problem: Problem) -> Stencil:
    geometry, transposed = problem.geometry, problem.kind == "dgrad"
    first, *others = zip(geometry.kernel, geometry.stride, geometry.dilation, geometry.padding, strict=True)
    return stencil_of(
        problem, [sliding_axis(transposed, *first), *(tile_axis(transposed, 1, *axis) for axis in others)]
    )


def _registers(problem: Problem, positions: int, warps: int) -> float:
    """A thread's share of the taps, which every warp holds in full, the sums and the cells."""
    packing, stencil = packing_for(problem), _stencil(problem)
    source, result = (packing.y, packing.x) if problem.kind == "dgrad" else (packing.x, packing.y)
    sums = (len(stencil.terms) + (packing.groups > 1)) * result.padded
    # Outside channels-last, each cell has an access and a register of its own.
    cells = (
        stencil.window.cells
        * source.padded
        * (0.4 if problem.layout(problem.roles[0]).strides[1] == 1 else 1.2)
    )
    return problem.geometry.taps * packing.matrix / 64 + (sums + cells) * positions / (32 * warps)


def _tiles(problem: Problem) -> list[Config]:
    space = combinations(positions=(16, 32, 64), warps=(1, 2))
    return [
        row for row in space if row["positions"] >= 16 * row["warps"] and _registers(problem, **row) <= 210
    ]


def _supports(problem: Problem) -> bool:
    geometry = problem.geometry
    is_small = geometry.taps <= 27 and math.prod(geometry.stride) <= 8 and lead_of(problem) <= 4
    return problem.kind != "wgrad" and is_narrow(problem) and is_small and bool(_tiles(problem))


def _suits(problem: Problem) -> bool:
    """Past 16 channels a group a GEMM's tiles are full too, and in 3D the taps outweigh a short walk."""
    return has_packed_groups(problem) and problem.geometry.rank == 2


def _space(problem: Problem, device: Device) -> list[Config]:
    rest = list(combinations(stages=(2, 3, 4), warps_per_sm=(8, 16, 32)))
    stage_bytes = _stencil(problem).window.cells * 32 * 2
    rows = [{**tile, **more} for tile in _tiles(problem) for more in rest]
    room = device.shared_bytes * 3 // 4
    return [row for row in rows if stage_bytes * row["positions"] * row["stages"] <= room] or rows[:1]


def _default(problem: Problem, device: Device) -> Config:
    positions = 32 if _registers(problem, 32, 1) <= 190 else 16
    return nearest_config(_space(problem, device), positions=positions, warps=1, stages=3, warps_per_sm=8)


def _launches(problem: Problem, config: Config, device: Device) -> list[Launch]:
    geometry, indexer, packing, stencil = (
        problem.geometry,
        Indexer(problem),
        packing_for(problem),
        _stencil(problem),
    )
    transposed = problem.kind == "dgrad"
    sides = (packing.y, packing.x) if transposed else (packing.x, packing.y)
    shape = Shape(packing.blocks, packing.groups, *sides, transposed, config["positions"])
    steps, *counts = tile_counts(stencil.tile, problem.shape(problem.roles[2])[2:])
    programs = packing.blocks * ceil_div(geometry.batch * math.prod(counts), shape.positions)
    walk, bands, trips = plan_walk(problem, indexer, stencil, steps, programs, config, device)
    offsets = (
        sum(k * stride for k, stride in zip(tap, problem.w.strides[2:], strict=True))
        for tap in itertools.product(*map(range, geometry.kernel))
    )
    launch = Launch(
        narrow_stream,
        programs * bands,
        pointers_of(problem),
        (
            *(indexer.view(role) for role in problem.roles),
            tuple(map(indexer.constant, offsets)),
            indexer.number(geometry.batch),
            indexer.divisors(counts),
            walk,
            stencil,
            shape,
            indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=trips,
        dot_multiply_adds=stencil.products * shape.positions * packing.matrix,
        guarded=packing.groups > 1,
    )
    return [launch]


FAMILY = Family("narrow_stream", 1, _supports, _space, _default, _launches, _suits)
