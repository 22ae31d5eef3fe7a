"""Depthwise fprop and dgrad that slide along the first spatial axis, for filters of many taps.

A thread keeps its filter in registers and walks down a band of rows (of planes, in 3D). Each trip
loads one new row, adds it into the sums of every output row that it reaches, and stores the row that
is now complete. So no row is loaded twice, where a tile of a 7x7 filter spends most of its loads on
its halo. The next row is fetched a trip ahead, since few warps fit on an SM to hide its latency.
"""

import math

import triton
import triton.language as tl

from tconv.device import Device
from tconv.kernels.depthwise import tiling
from tconv.kernels.depthwise.registers import (
    add_products,
    load_block,
    load_filter,
    load_lane_terms,
    place_threads,
    repeated,
    store_block,
    unpack_runs,
)
from tconv.kernels.depthwise.stencil import Stencil, tile_counts
from tconv.kernels.depthwise.tiling import Filter, Threads
from tconv.kernels.depthwise.walk import Walk, band_of, lead_of, plan_walk, split_oldest_step, with_new_step
from tconv.kernels.epilogue import Epilogue, pointers_of
from tconv.kernels.family import Config, Family
from tconv.kernels.indexing import Indexer, View, program_index, zero_sums
from tconv.kernels.launch import Launch, ceil_div
from tconv.problem import Problem


@triton.jit
def depthwise_slide(
    source: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    result: tl.tensor,
    source_view: View,
    result_view: View,
    filter: Filter,
    batch: tl.tensor,
    counts: tl.tuple,
    walk: Walk,
    stencil: Stencil,
    threads: Threads,
    WIDE: tl.constexpr,
) -> None:
    # The sums of one result channel: a step of the walk for each trip that is still in progress.
    LANE_SUMS: tl.constexpr = len(stencil.terms) // stencil.tile.lanes
    STEP_SUMS: tl.constexpr = LANE_SUMS // (walk.lead + 1)

    program, step, begin, trips = band_of(program_index(WIDE), walk)
    sample, group, tile = place_threads(program, threads, counts)
    groups = group + tl.arange(0, threads.vector)[None, :]
    live = sample < batch

    loaded = load_block(source, source_view, stencil.window, sample, groups, (step,) + tile, live)
    taps = load_filter(weight, filter, group, threads.vector)
    terms = load_lane_terms(epilogue, group, stencil.tile.lanes, threads.vector)
    zeros = zero_sums((threads.size, threads.vector), source)
    carried = repeated(zeros, (LANE_SUMS - STEP_SUMS) * stencil.tile.lanes)
    for _ in range(trips):
        window = unpack_runs(loaded, stencil.window.runs)
        loaded = load_block(source, source_view, stencil.window, sample, groups, (step + 1,) + tile, live)
        sums = add_products(
            with_new_step(carried, zeros, LANE_SUMS, STEP_SUMS, stencil.tile.lanes),
            window,
            taps,
            stencil.terms,
        )
        finished, carried = split_oldest_step(sums, LANE_SUMS, STEP_SUMS)
        is_ours = live & (step >= begin)
        store_block(
            result,
            result_view,
            stencil.tile,
            sample,
            groups,
            (step,) + tile,
            is_ours,
            finished,
            epilogue,
            terms,
        )
        step += 1


def _supports(problem: Problem) -> bool:
    return (
        problem.kind != "wgrad"
        and problem.geometry.rank > 1
        and 0 < lead_of(problem) <= 16
        and tiling.is_depthwise(problem)
        and any(tiling.tile_space(problem, sliding=True))
    )


def _suits(problem: Problem) -> bool:
    """Up to an undilated 5x5 a tile's halo is cheap, and the tile has more loads in flight."""
    return tiling.group_taps(problem) > (25 if problem.geometry.dilation[0] == 1 else 9)


def _space(problem: Problem, device: Device) -> list[Config]:
    tiles = tiling.tile_space(problem, sliding=True)
    return [
        {**tile, "warps": warps, "warps_per_sm": count}
        for tile in tiles
        for warps in (2, 4)
        for count in (8, 16, 32)
    ]


def _default(problem: Problem, device: Device) -> Config:
    tile = tiling.cheapest(problem, tiling.tile_space(problem, sliding=True), sliding=True)
    return {**tile, "warps": 2, "warps_per_sm": 8}


def _launches(problem: Problem, config: Config, device: Device) -> list[Launch]:
    indexer, batch = Indexer(problem), problem.geometry.batch
    stencil = tiling.stencil_for(problem, config, sliding=True)
    threads = tiling.threads_for(problem, config, device.warp_size)
    steps, *counts = tile_counts(stencil.tile, problem.shape(problem.roles[2])[2:])
    programs = ceil_div(batch * math.prod(counts) * threads.groups // threads.vector, threads.size)
    walk, bands, trips = plan_walk(problem, indexer, stencil, steps, programs, config, device)
    launch = Launch(
        depthwise_slide,
        programs * bands,
        pointers_of(problem),
        (
            *tiling.views(problem, indexer, stencil),
            tiling.filter_for(problem, indexer),
            indexer.number(batch),
            indexer.divisors(counts),
            walk,
            stencil,
            threads,
            indexer.wide,
        ),
        config["warps"],
        trips=trips,
    )
    return [launch]


FAMILY = Family("depthwise_slide", 1, _supports, _space, _default, _launches, _suits)
