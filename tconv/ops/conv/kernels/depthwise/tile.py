"""Depthwise fprop and dgrad on a register tile.

A thread owns a small tile of the result. It loads the filter and the tile's window once, and every
product then comes from registers: a 4x4 tile of a 3x3 filter takes 2.25 cells an output where one
load for each tap takes 9. Its vectors run along the channels if those are adjacent, and else along
the rows. There is no loop, so all loads are in flight together, and no shared memory.

       window         filter        tile
     o o o o o o
     o x x x x o      a b c       y y y y
     o x x x x o  *   d e f  ->   y y y y
     o x x x x o      g h i       y y y y
     o x x x x o                  y y y y      o: the halo, which neighbours load too
     o o o o o o

In dgrad the tile holds every phase of the stride. The stencil lists only the taps that reach each
cell, so dy is loaded once, nothing is multiplied by a stuffed zero, and the stores are dense.
"""

import math

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family
from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div
from tconv.ops.conv.kernels.common.arguments import DATA_PASSES, tensors_of
from tconv.ops.conv.kernels.common.epilogue import Epilogue
from tconv.ops.conv.kernels.common.indexing import Indexer, View, program_index, zero_sums
from tconv.ops.conv.kernels.depthwise import layouts, tiling
from tconv.ops.conv.kernels.depthwise.tile_costs import cheapest, traffic_of, within
from tconv.ops.conv.kernels.depthwise.tiling import Style
from tconv.ops.conv.kernels.stencil.registers import (
    Filter,
    Threads,
    add_products,
    load_block,
    load_filter,
    load_lane_terms,
    place_threads,
    repeated,
    store_block,
    unpack_runs,
)
from tconv.ops.conv.kernels.stencil.stencil import Stencil, tile_counts
from tconv.ops.conv.problem import ConvProblem

# A strided dgrad stores a tile for each phase. With more, the compiler spills some.
_MOST_RESULT_REGISTERS = 192


@triton.jit
def depthwise_tile(
    source: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    result: tl.tensor,
    source_view: View,
    result_view: View,
    filter: Filter,
    batch: tl.tensor,
    counts: tl.tuple,
    stencil: Stencil,
    threads: Threads,
    WIDE: tl.constexpr,
) -> None:
    sample, group, tile = place_threads(program_index(WIDE), threads, counts)
    groups = group + tl.arange(0, threads.vector)[None, :]
    live = sample < batch

    loaded = load_block(source, source_view, stencil.window, sample, groups, tile, live)
    taps = load_filter(weight, filter, group, threads.vector)
    terms = load_lane_terms(epilogue, group, stencil.tile.lanes, threads.vector)
    sums = repeated(zero_sums((threads.size, threads.vector), source), len(stencil.terms))
    sums = add_products(sums, unpack_runs(loaded, stencil.window.runs), taps, stencil.terms)
    store_block(result, result_view, stencil.tile, sample, groups, tile, live, sums, epilogue, terms)


def _fits(problem: ConvProblem) -> bool:
    return tiling.is_depthwise(problem) and any(tiling.tile_space(problem, Style()))


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    return [{**tile, "warps": warps} for tile in tiling.tile_space(problem, Style()) for warps in (2, 4, 8)]


def _default(problem: ConvProblem, info: DeviceInfo) -> Config:
    def result_registers(tile: Config) -> float:
        stencil = tiling.stencil_for(problem, tile, Style())
        return tiling.loaded_registers(problem, stencil.tile, tile["vector"])

    tiles = within(_MOST_RESULT_REGISTERS, tiling.tile_space(problem, Style()), result_registers)
    return {**cheapest(problem, Style(), tiles), "warps": 4}


def _launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    indexer, batch = Indexer(problem), problem.geometry.batch
    stencil, threads = (
        tiling.stencil_for(problem, config, Style()),
        tiling.threads_for(problem, config, info.warp_size),
    )
    counts = tile_counts(stencil.tile, problem.shape(problem.roles[2])[2:])
    programs = ceil_div(batch * math.prod(counts) * threads.groups // threads.vector, threads.size)
    launch = Launch(
        depthwise_tile,
        programs,
        dict(
            **tensors_of(problem),
            **tiling.views(problem, indexer, stencil),
            filter=tiling.filter_for(problem, indexer),
            batch=indexer.number(batch),
            counts=indexer.divisors(counts),
            stencil=stencil,
            threads=threads,
            WIDE=indexer.wide,
        ),
        config["warps"],
        traffic=lambda: traffic_of(problem, config, Style()).times(programs * threads.size),
    )
    return [launch]


def _repacks(problem: ConvProblem) -> bool:
    """A thread that gathers its own filter takes a line for each tap. Past 3x3 that outweighs its window."""
    return tiling.group_taps(problem) > 9


FAMILY = layouts.with_better_layouts(
    Family("depthwise_tile", 1, DATA_PASSES, _fits, _space, _default, _launches), _repacks
)
