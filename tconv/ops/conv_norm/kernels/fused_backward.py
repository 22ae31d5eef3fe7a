"""The whole backward pass of a norm, an activation and a depthwise layer, from one reading of x and of dy.

It is dgrad's register tile within wgrad's sweep. dy has the halo and x has none, so each cell of x is
normalized and activated once. The zeros beyond dy meet x, so an infinite x may reach any tap of its
channel's dw.

From the same registers come dx, dw and the two sums that the norm's gradients need. In `statistics_backward`
a window of y is loaded beside dy's, for the gradient of y's statistics.

So many registers leave room for too few warps to hide memory's latency. With `prefetch` a thread loads its
next tile a trip ahead, and so waits once in each trip.
"""

import torch
import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import WARPS_PER_SM, Config, Family, Scope, combinations, optional
from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div
from tconv.launch.tensors import TensorSpec, if_present
from tconv.ops.conv.kernels.common.epilogue import Epilogue, epilogue_of
from tconv.ops.conv.kernels.common.indexing import Indexer, View, program_index, unravel, zero_sums
from tconv.ops.conv.kernels.common.norms import (
    MomentsGradient,
    Norm,
    activate_cells,
    normalize,
    through_norm,
    with_moments_gradient,
)
from tconv.ops.conv.kernels.common.reduce import column_sums
from tconv.ops.conv.kernels.depthwise import tiling
from tconv.ops.conv.kernels.depthwise.norms import load_moments_gradient, load_norm
from tconv.ops.conv.kernels.depthwise.threads import ThreadLayout, add_up, place_threads, thread_layout_for
from tconv.ops.conv.kernels.depthwise.tile_costs import cheapest, traffic_of, within
from tconv.ops.conv.kernels.depthwise.tiling import Style
from tconv.ops.conv.kernels.stencil.registers import (
    Filter,
    Threads,
    add_products,
    load_block,
    load_filter,
    masks_of_cells,
    repeated,
    store_block,
    unpack_runs,
)
from tconv.ops.conv.kernels.stencil.stencil import Stencil, by_tap, tile_counts
from tconv.ops.conv.kernels.stencil.sweep import Sweep, plan_sweep
from tconv.ops.conv.problem import ConvProblem
from tconv.ops.conv_norm.kernels.norms import moments_gradient_of, norm_of
from tconv.ops.conv_norm.problem import BACKWARD_PASSES, BATCH, ConvNormProblem

_STYLE = Style(both_gradients=True)
# By `_registers`. With float16 the compiler needs a few more than that counts.
_MOST_REGISTERS, _MOST_FLOAT16_REGISTERS = 200, 190


@triton.jit
def _load_tile(
    x: tl.tensor,
    dy: tl.tensor,
    after: MomentsGradient,
    views: tl.tuple,
    stencil: Stencil,
    place: tl.tuple,
    groups: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    """The runs of dy, of x, and of y if its statistics have a gradient."""
    sample, tile = place
    runs: tl.tuple = (
        load_block(dy, views[0], stencil.window, sample, groups, tile, live),
        load_block(x, views[1], stencil.tile, sample, groups, tile, live),
    )
    if after is not None:
        runs += (load_block(after.y, views[0], stencil.window, sample, groups, tile, live),)
    return runs


@triton.jit
def fused_backward(
    x: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    before: Norm,
    after: MomentsGradient,
    dx: tl.tensor,
    partials: tl.tensor,
    epilogue: Epilogue,
    source_view: View,
    result_view: View,
    filter: Filter,
    sweep: Sweep,
    stencil: Stencil,
    tap_terms: tl.tuple,
    threads: Threads,
    thread_layout: ThreadLayout,
    PREFETCH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = thread_layout.across * threads.vector
    BLOCKS: tl.constexpr = (threads.groups + BLOCK - 1) // BLOCK
    TAPS: tl.constexpr = len(tap_terms)
    NORM_SUMS: tl.constexpr = 0 if before.mean is None else 2

    program = program_index(WIDE)
    first_group, split = program % BLOCKS * BLOCK, program // BLOCKS
    walker, group = place_threads(first_group, threads, thread_layout)
    has_group = group < threads.groups
    group = tl.minimum(group // threads.vector, threads.groups // threads.vector - 1) * threads.vector
    groups = group + tl.arange(0, threads.vector)[None, :]
    taps = load_filter(weight, filter, group, threads.vector)
    if before.mean is not None:
        before_terms = load_norm(before, group, threads.vector)
    if after is not None:
        after_terms = load_moments_gradient(after, group, threads.vector)

    zeros = zero_sums((threads.size, threads.vector), x)
    dw, norm_sums, views = repeated(zeros, TAPS), repeated(zeros, NORM_SUMS), (source_view, result_view)
    begin = split * sweep.split_tiles
    end = begin + tl.minimum(sweep.split_tiles, sweep.tiles - begin)
    if PREFETCH:
        place = unravel(begin + walker, sweep.counts)
        ahead = _load_tile(x, dy, after, views, stencil, place, groups, (begin + walker < end) & has_group)
    for start in range(begin, end, thread_layout.walkers):
        sample, tile = unravel(start + walker, sweep.counts)
        live = (start + walker < end) & has_group
        if PREFETCH:
            runs, following = ahead, start + walker + thread_layout.walkers
            next_place = unravel(following, sweep.counts)
            ahead = _load_tile(
                x, dy, after, views, stencil, next_place, groups, (following < end) & has_group
            )
        else:
            runs = _load_tile(x, dy, after, views, stencil, (sample, tile), groups, live)
        window, cells = unpack_runs(runs[0], stencil.window.runs), unpack_runs(runs[1], stencil.tile.runs)
        if after is not None:
            is_read = masks_of_cells(stencil.window, tile, source_view.size, live)
            window = with_moments_gradient(
                window, unpack_runs(runs[2], stencil.window.runs), is_read, after_terms
            )
        inputs = cells
        if before.mean is not None:
            masks = masks_of_cells(stencil.tile, tile, result_view.size, live)
            normed = normalize(cells, masks, before_terms)
            inputs = activate_cells(normed, before.activation)
        dw = add_products(dw, window, inputs, tap_terms)
        gradients = add_products(repeated(zeros, len(cells)), window, taps, stencil.terms)
        if before.mean is not None:
            gradients, norm_sums = through_norm(
                gradients, cells, normed, masks, before_terms, norm_sums, before.activation
            )
        store_block(dx, result_view, stencil.tile, sample, groups, tile, live, gradients, epilogue, ((),))

    # A split holds the filters, and then a row for each of the norm's two sums.
    our_group = first_group + tl.arange(0, BLOCK)[:, None]
    slab = partials + split * ((TAPS + NORM_SUMS) * threads.groups)
    for lot in tl.static_range(len(thread_layout.batches)):
        added = add_up(
            dw + norm_sums,
            thread_layout.batches[lot][0],
            thread_layout.batches[lot][1],
            threads,
            thread_layout,
        )
        term = thread_layout.batches[lot][0] + tl.arange(0, thread_layout.batches[lot][1])[None, :]
        at = tl.where(term < TAPS, our_group * TAPS + term, term * threads.groups + our_group)
        tl.store(slab + at, added, our_group < threads.groups)


def _dgrad(problem: ConvNormProblem) -> ConvProblem:
    return problem.layer._replace(kind="dgrad")


def _tiles(problem: ConvNormProblem) -> list[Config]:
    """In float64 a 5x5 filter leaves no room for any, and the least one spills."""
    return list(tiling.tile_space(_dgrad(problem), _STYLE)) or [{"tile_h": 1, "tile_w": 1, "vector": 1}]


def _space(problem: ConvNormProblem, info: DeviceInfo) -> list[Config]:
    rests = list(combinations(warps=(1, 2, 4), warps_per_sm=WARPS_PER_SM))
    return optional((tile | rest for tile in _tiles(problem) for rest in rests), "prefetch", [1])


def _default(problem: ConvNormProblem, info: DeviceInfo) -> Config:
    """A 5x5 filter is bound by its instructions, and has no registers to spare for a prefetch."""
    is_last, tiles = tiling.has_adjacent_channels(problem.layer), _tiles(problem)
    prefetch = {"prefetch": 1} if is_last and problem.geometry.taps == 9 else {}
    if prefetch or problem.fusion.after == BATCH:
        most = _MOST_FLOAT16_REGISTERS if problem.layer.dtype is torch.float16 else _MOST_REGISTERS
        tiles = within(most, tiles, lambda tile: _registers(problem, tile | prefetch))
    return (
        cheapest(_dgrad(problem), _STYLE, tiles)
        | {"warps": 4 if is_last else 1, "warps_per_sm": 8}
        | prefetch
    )


def _registers(problem: ConvNormProblem, config: Config) -> float:
    """The loaded runs, the taps with their sums, the norms' terms, and x's tile twice."""
    dgrad, vector, windows = _dgrad(problem), config["vector"], 1 + (problem.fusion.after == BATCH)
    window, tile, _ = tiling.stencil_for(dgrad, config, _STYLE)
    loaded = windows * tiling.loaded_registers(dgrad, window, vector) + tiling.loaded_registers(
        dgrad, tile, vector
    )
    widened = (2 * problem.geometry.taps + 7 + 2 * tile.cells) * vector * dgrad.accumulator.itemsize / 4
    return loaded * (1 + config.get("prefetch", 0)) + widened


def _launches(problem: ConvNormProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    dgrad, geometry, dw = _dgrad(problem), problem.geometry, problem.tensor("dw")
    indexer, stencil = Indexer(dgrad), tiling.stencil_for(dgrad, config, _STYLE)
    threads = tiling.threads_for(dgrad, config, info.warp_size)
    counts = tile_counts(stencil.tile, geometry.x_size)
    sums = geometry.taps + 2 * bool(problem.fusion.before)
    thread_layout = thread_layout_for(dgrad, config, threads, sums)
    programs = ceil_div(geometry.groups, thread_layout.across * threads.vector)
    sweep, splits, trips = plan_sweep(
        dgrad, indexer, stencil, counts, thread_layout.walkers, programs, config, info
    )
    partials = TensorSpec.scratch("partials", dgrad.accumulator, splits * sums * geometry.groups)
    launch = Launch(
        fused_backward,
        programs * splits,
        dict(
            **{name: problem.tensor(name) for name in ("x", "dy", "dx")},
            weight=problem.tensor("w"),
            before=norm_of(problem, 0),
            after=moments_gradient_of(problem),
            partials=partials,
            epilogue=epilogue_of(dgrad),
            **tiling.views(dgrad, indexer, stencil),
            filter=tiling.filter_for(dgrad, indexer),
            sweep=sweep._replace(last_corner=None),
            stencil=stencil,
            tap_terms=by_tap(stencil, geometry.taps),
            threads=threads,
            thread_layout=thread_layout,
            PREFETCH=config.get("prefetch", 0),
            WIDE=indexer.wide,
        ),
        config["warps"],
        trips=trips,
        traffic=lambda: traffic_of(dgrad, config, _STYLE).times(programs * splits * threads.size * trips),
    )
    axes = list(zip(dw.shape, dw.strides, strict=True))
    return [launch, column_sums(indexer, partials, dw, if_present(problem.tensor("sums")), splits, axes)]


FAMILY = Family(
    "fused_backward", 1, Scope(BACKWARD_PASSES), lambda problem: True, _space, _default, _launches
)
