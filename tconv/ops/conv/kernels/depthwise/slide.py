"""Depthwise fprop and dgrad that slide along the first spatial axis, for filters of many taps.

A thread keeps its filter in registers and walks down a band of rows (of planes, in 3D). Each trip
loads one new row, adds it into the sums of every output row that it reaches, and stores the row that
is now complete. So no row is loaded twice, where a tile of a 7x7 filter spends most of its loads on
its halo. The next row is fetched a trip ahead, since few warps fit on an SM to hide its latency.

                                 sums in registers
                   * w row 2 ->  result row r-1   complete: stored
     source row r  * w row 1 ->  result row r     carried
                   * w row 0 ->  result row r+1   begun

The rows are cut into enough bands to give each SM `warps_per_sm` warps. A band starts a few trips early, to
fill its sums.

`fused_forward` gives the kernel a norm `before` the layer, and one `after` it or that one's `moments`.
With a `pool`, it also sums each plane of the result.
"""

import math

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import WARPS_PER_SM, Config, Family
from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div
from tconv.launch.traffic import Traffic, total
from tconv.ops.conv.kernels.common.arguments import DATA_PASSES, tensors_of
from tconv.ops.conv.kernels.common.epilogue import Epilogue
from tconv.ops.conv.kernels.common.indexing import Indexer, View, divide, program_index, zero_sums
from tconv.ops.conv.kernels.common.moments import Moments, add_moments, finish_moments, store_moments
from tconv.ops.conv.kernels.common.norms import NO_NORM, Norm, activate_cells, normalize, scale_cells
from tconv.ops.conv.kernels.common.pooling import Pool, add_outputs, store_pooled
from tconv.ops.conv.kernels.depthwise import layouts, tiling
from tconv.ops.conv.kernels.depthwise.norms import load_norm
from tconv.ops.conv.kernels.depthwise.tile_costs import cheapest, filter_traffic, traffic_of
from tconv.ops.conv.kernels.depthwise.tiling import Style
from tconv.ops.conv.kernels.stencil.registers import (
    Filter,
    Threads,
    add_products,
    load_block,
    load_filter,
    load_lane_terms,
    masks_of_cells,
    place_threads,
    repeated,
    store_block,
    unpack_runs,
)
from tconv.ops.conv.kernels.stencil.stencil import Stencil, tile_counts
from tconv.ops.conv.kernels.stencil.walk import (
    Walk,
    band_of,
    lead_of,
    plan_walk,
    split_oldest_step,
    with_new_step,
)
from tconv.ops.conv.problem import ConvProblem

_STYLE = Style(sliding=True)
_MANY_TAPS = 121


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
    before: Norm,
    after: Norm,
    moments: Moments,
    pool: Pool,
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
    empty = zeros
    if before.mean is not None:
        before_terms = load_norm(before, group, threads.vector)
    if after.mean is not None:
        scale, empty, _ = load_norm(after, group, threads.vector)
        taps, terms = scale_cells(taps, scale), ((terms[0][0] * scale, terms[0][1]),)
    carried = repeated(empty, (LANE_SUMS - STEP_SUMS) * stencil.tile.lanes)
    running, pooled = (zeros, zeros, zeros), zeros
    for _trip in range(trips):
        window = unpack_runs(loaded, stencil.window.runs)
        loaded = load_block(source, source_view, stencil.window, sample, groups, (step + 1,) + tile, live)
        if before.mean is not None:
            is_read = masks_of_cells(stencil.window, (step,) + tile, source_view.size, live)
            window = activate_cells(normalize(window, is_read, before_terms), before.activation)
        sums = add_products(
            with_new_step(carried, empty, LANE_SUMS, STEP_SUMS, stencil.tile.lanes),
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
        if moments is not None or pool is not None:
            is_stored = masks_of_cells(stencil.tile, (step,) + tile, result_view.size, is_ours)
        if moments is not None:
            running = add_moments(running, finished, epilogue, terms[0][0], is_stored, step == begin, result)
        if pool is not None:
            pooled = add_outputs(pooled, finished, epilogue, terms[0], is_stored)
        step += 1
    if moments is not None or pool is not None:
        number = divide(program_index(WIDE), walk.band_programs) * counts[0].value + tile[0]
    if moments is not None:
        in_row = masks_of_cells(stencil.tile, (begin,) + tile, result_view.size, live)
        cells = in_row[0].to(zeros.dtype)
        for i in tl.static_range(1, len(in_row)):
            cells += in_row[i].to(zeros.dtype)
        part = finish_moments(running, cells * (step - begin))
        store_moments(
            moments, part, number * batch + sample, group, tl.arange(0, threads.vector)[None, :], live
        )
    if pool is not None:
        store_pooled(pool, pooled, number, sample * threads.groups + groups, live)


def _fits(problem: ConvProblem) -> bool:
    return (
        problem.geometry.rank > 1
        and 0 < lead_of(problem) <= 16
        and tiling.is_depthwise(problem)
        and any(tiling.tile_space(problem, _STYLE))
    )


def _suits(problem: ConvProblem) -> bool:
    """Up to an undilated 5x5 a tile's halo is cheap, and the tile has more loads in flight."""
    if problem.geometry.rank == 3 and lead_of(problem) > 1:
        return True  # A tile is one plane deep, so it would read each plane again for every tap.
    return tiling.group_taps(problem) > (25 if problem.geometry.dilation[0] == 1 else 9)


def space(problem: ConvProblem, info: DeviceInfo, style: Style = _STYLE) -> list[Config]:
    tiles = tiling.tile_space(problem, style)
    return [
        {**tile, "warps": warps, "warps_per_sm": count}
        for tile in tiles
        for warps in (2, 4)
        for count in WARPS_PER_SM
    ]


def default(problem: ConvProblem, info: DeviceInfo, style: Style = _STYLE) -> Config:
    tiles = list(tiling.tile_space(problem, style))
    # A 16-bit cell that is loaded alone takes a register before it is widened, and one after.
    is_crowded = (
        problem.dtype.itemsize == 2
        and tiling.has_adjacent_channels(problem)
        and tiling.group_taps(problem) > _MANY_TAPS
    )
    return {**cheapest(problem, style, tiles[:1] if is_crowded else tiles), "warps": 2, "warps_per_sm": 8}


def launch_of(problem: ConvProblem, config: Config, info: DeviceInfo) -> tuple[Launch, int]:
    """The launch, and the number of walks that each plane takes."""
    indexer, batch = Indexer(problem), problem.geometry.batch
    stencil = tiling.stencil_for(problem, config, _STYLE)
    threads = tiling.threads_for(problem, config, info.warp_size)
    steps, *counts = tile_counts(stencil.tile, problem.shape(problem.roles[2])[2:])
    programs = ceil_div(batch * math.prod(counts) * threads.groups // threads.vector, threads.size)
    walk, bands, trips = plan_walk(problem, indexer, stencil, steps, programs, config, info)

    def traffic() -> Traffic:
        traffic = total(
            traffic_of(problem, config, _STYLE).times(trips), filter_traffic(problem, config, _STYLE)
        )
        return traffic.times(programs * bands * threads.size)

    launch = Launch(
        depthwise_slide,
        programs * bands,
        dict(
            **tensors_of(problem),
            **tiling.views(problem, indexer, stencil),
            filter=tiling.filter_for(problem, indexer),
            batch=indexer.number(batch),
            counts=indexer.divisors(counts),
            walk=walk,
            stencil=stencil,
            threads=threads,
            before=NO_NORM,
            after=NO_NORM,
            moments=None,
            pool=None,
            WIDE=indexer.wide,
        ),
        config["warps"],
        trips=trips,
        traffic=traffic,
    )
    return launch, bands * math.prod(counts)


def _launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    return [launch_of(problem, config, info)[0]]


def _repacks(problem: ConvProblem) -> bool:
    """A thread that gathers its own filter takes a line for each tap, which only a long walk repays."""
    return problem.geometry.y_size[0] <= 16


FAMILY = layouts.with_better_layouts(
    Family("depthwise_slide", 1, DATA_PASSES, _fits, space, default, _launches, _suits), _repacks
)
