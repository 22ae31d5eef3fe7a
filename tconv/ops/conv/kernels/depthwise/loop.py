"""Depthwise fprop and dgrad of any filter: the register tile, in a loop over slices of the filter.

A thread owns a tile of the result, whose sums stay in registers. Each trip loads one slice of the filter and
the tile's window under that slice. So a filter of any size or dtype keeps most of the tile's reuse, in code
that is no longer than a small filter's.

A slice has about 32 taps. The last one skips any that lie beyond the filter's end.
"""

import itertools
import math
from typing import Any, NamedTuple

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
from tconv.ops.conv.kernels.depthwise.tile_costs import cheapest, traffic_of
from tconv.ops.conv.kernels.depthwise.tiling import Style
from tconv.ops.conv.kernels.stencil.registers import (
    Filter,
    Threads,
    cell_masks,
    cell_pointers,
    corner_of,
    load_lane_terms,
    load_runs,
    load_tap,
    place_threads,
    repeated,
    store_block,
    unpack_runs,
)
from tconv.ops.conv.kernels.stencil.slices import Slices, locate_slice, of_at_most
from tconv.ops.conv.kernels.stencil.stencil import Stencil, tile_counts
from tconv.ops.conv.problem import ConvProblem

_SLICE_TAPS = 32


class Edge(NamedTuple):
    """Where the last slices overhang the filter."""

    strides: Any
    """Of the weight's spatial axes."""
    limits: Any
    """For each tap of a slice, the (axis, first tap) pairs from which on it does not exist."""


@triton.jit
def depthwise_loop(
    source: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    result: tl.tensor,
    source_view: View,
    result_view: View,
    filter: Filter,
    batch: tl.tensor,
    counts: tl.tuple,
    trips: tl.tensor,
    slices: Slices,
    edge: Edge,
    stencil: Stencil,
    threads: Threads,
    WIDE: tl.constexpr,
) -> None:
    sample, group, tile = place_threads(program_index(WIDE), threads, counts)
    groups = group + tl.arange(0, threads.vector)[None, :]
    live = sample < batch

    origin = corner_of(tile, stencil.window.step)
    sums = repeated(zero_sums((threads.size, threads.vector), source), len(stencil.terms))
    for piece in range(trips):
        first_tap, shift = locate_slice(piece, slices)
        corner: tl.tuple = ()
        first = weight + group * filter.group_stride
        for a in tl.static_range(len(tile)):
            corner += (origin[a] + shift[a],)
            first += first_tap[a] * edge.strides[a]
        pointers = cell_pointers(source, source_view, stencil.window, sample, groups, corner)
        masks = cell_masks(stencil.window, corner, source_view.size, live)
        window = unpack_runs(load_runs(pointers, masks, stencil.window.runs), stencil.window.runs)
        sums = _add_slice(sums, window, first, first_tap, filter, edge, stencil, threads.vector)
    terms = load_lane_terms(epilogue, group, stencil.tile.lanes, threads.vector)
    store_block(result, result_view, stencil.tile, sample, groups, tile, live, sums, epilogue, terms)


@triton.jit
def _add_slice(
    sums: tl.tuple,
    window: tl.tuple,
    first: tl.tensor,
    first_tap: tl.tuple,
    filter: Filter,
    edge: Edge,
    stencil: Stencil,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """A tap beyond the filter is skipped. A zero in its place would let a NaN out of its window."""
    taps: tl.tuple = ()
    exist: tl.tuple = ()
    for tap in tl.static_range(len(filter.offsets)):
        exists = tl.full((), True, tl.int1)
        for i in tl.static_range(len(edge.limits[tap])):
            exists &= first_tap[edge.limits[tap][i][0]] < edge.limits[tap][i][1]
        taps += (load_tap(first + filter.offsets[tap], filter, exists, VECTOR),)
        exist += (exists,)
    added: tl.tuple = ()
    for s in tl.static_range(len(stencil.terms)):
        total = sums[s]
        for t in tl.static_range(len(stencil.terms[s])):
            more = tl.fma(window[stencil.terms[s][t][0]], taps[stencil.terms[s][t][1]], total)
            if len(edge.limits[stencil.terms[s][t][1]]) == 0:
                total = more
            else:
                total = tl.where(exist[stencil.terms[s][t][1]], more, total)
        added += (total,)
    return added


def _cut(problem: ConvProblem) -> tuple[Slices, ConvProblem, Style]:
    slices = of_at_most(problem, _SLICE_TAPS)
    return slices, slices.part(problem), Style(spacing=slices.spacing)


def _edge(problem: ConvProblem, slices: Slices, indexer: Indexer) -> Edge:
    geometry = problem.geometry
    limits = tuple(
        tuple(
            (axis, slices.kernel[axis] - k)
            for axis, k in enumerate(tap)
            if (slices.counts[axis] - 1) * slices.taps[axis] + k >= slices.kernel[axis]
        )
        for tap in itertools.product(*map(range, slices.taps))
    )
    strides = tuple(map(indexer.constant, problem.w.strides[2:]))
    return Edge(strides, limits * (geometry.x_width * geometry.y_width))


def _fits(problem: ConvProblem) -> bool:
    if not tiling.is_depthwise(problem):
        return False
    slices, part, style = _cut(problem)
    return slices.number > 1 and any(tiling.tile_space(part, style))


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    return [{**tile, "warps": warps} for tile in tiling.tile_space(*_cut(problem)[1:]) for warps in (2, 4)]


def _default(problem: ConvProblem, info: DeviceInfo) -> Config:
    return {**cheapest(*_cut(problem)[1:]), "warps": 2}


def _launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    indexer, batch, (slices, part, style) = Indexer(problem), problem.geometry.batch, _cut(problem)
    stencil, threads = (
        tiling.stencil_for(part, config, style),
        tiling.threads_for(problem, config, info.warp_size),
    )
    counts = tile_counts(stencil.tile, problem.shape(problem.roles[2])[2:])
    programs = ceil_div(batch * math.prod(counts) * threads.groups // threads.vector, threads.size)
    launch = Launch(
        depthwise_loop,
        programs,
        dict(
            **tensors_of(problem),
            **tiling.views(problem, indexer, stencil),
            filter=tiling.filter_for(part, indexer),
            batch=indexer.number(batch),
            counts=indexer.divisors(counts),
            trips=indexer.number(slices.number),
            slices=slices,
            edge=_edge(problem, slices, indexer),
            stencil=stencil,
            threads=threads,
            WIDE=indexer.wide,
        ),
        config["warps"],
        trips=slices.number,
        traffic=lambda: traffic_of(part, config, style).times(programs * threads.size * slices.number),
    )
    return [launch]


FAMILY = layouts.with_better_layouts(
    Family("depthwise_loop", 1, DATA_PASSES, _fits, _space, _default, _launches, tiling.has_few_lanes),
    repacks=lambda problem: True,
)
