"""The whole backward pass of a norm, an activation and a depthwise layer, from one reading of x and of dy.

It is dgrad's register tile within wgrad's sweep. dy has the halo and x has none, so each cell of x is
normalized and activated once. The zeros beyond dy meet x, so an infinite x may reach any tap of its
channel's dw.

From the same registers come dx, dw and the two sums that the norm's gradients need. This kernel and the
forward one normalize with the same multiply-add, so they agree at an activation's kink. Nothing is divided by
the norm's scale, which may be 0.
"""

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import WARPS_PER_SM, Config, Family, Scope, combinations
from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv.kernels.common.activations import differentiate
from tconv.ops.conv.kernels.common.epilogue import Epilogue, epilogue_of
from tconv.ops.conv.kernels.common.indexing import Indexer, View, program_index, unravel, zero_sums
from tconv.ops.conv.kernels.common.reduce import column_sums
from tconv.ops.conv.kernels.depthwise import tiling
from tconv.ops.conv.kernels.depthwise.norms import (
    Norm,
    activate_cells,
    load_norm,
    normalize,
    scale_cells,
)
from tconv.ops.conv.kernels.depthwise.threads import ThreadLayout, add_up, place_threads, thread_layout_for
from tconv.ops.conv.kernels.depthwise.tile_costs import cheapest, traffic_of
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
from tconv.ops.conv_norm.kernels.norms import norm_of
from tconv.ops.conv_norm.problem import FUSED_BACKWARD, ConvNormProblem

_STYLE = Style(both_gradients=True)


@triton.jit
def fused_backward(
    x: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    before: Norm,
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
    WIDE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = thread_layout.across * threads.vector
    BLOCKS: tl.constexpr = (threads.groups + BLOCK - 1) // BLOCK
    TAPS: tl.constexpr = len(tap_terms)

    program = program_index(WIDE)
    first_group, split = program % BLOCKS * BLOCK, program // BLOCKS
    walker, group = place_threads(first_group, threads, thread_layout)
    has_group = group < threads.groups
    group = tl.minimum(group // threads.vector, threads.groups // threads.vector - 1) * threads.vector
    groups = group + tl.arange(0, threads.vector)[None, :]
    taps = load_filter(weight, filter, group, threads.vector)
    scale, shift, mean = load_norm(before, group, threads.vector)

    zeros = zero_sums((threads.size, threads.vector), x)
    dw, moment, total = repeated(zeros, TAPS), zeros, zeros
    begin = split * sweep.split_tiles
    for start in range(
        begin, begin + tl.minimum(sweep.split_tiles, sweep.tiles - begin), thread_layout.walkers
    ):
        sample, tile = unravel(start + walker, sweep.counts)
        live = (start + walker < sweep.tiles) & has_group
        y_runs = load_block(dy, source_view, stencil.window, sample, groups, tile, live)
        x_runs = load_block(x, result_view, stencil.tile, sample, groups, tile, live)
        window, cells = unpack_runs(y_runs, stencil.window.runs), unpack_runs(x_runs, stencil.tile.runs)
        masks = masks_of_cells(stencil.tile, tile, result_view.size, live)
        normed = normalize(cells, masks, (scale, shift))
        dw = add_products(dw, window, activate_cells(normed, before.activation), tap_terms)
        sums = add_products(repeated(zeros, len(cells)), window, taps, stencil.terms)
        gradients: tl.tuple = ()
        for i in tl.static_range(len(cells)):
            gradient = sums[i]
            if before.activation is not None:
                gradient = differentiate(gradient, normed[i], None, before.activation)
            gradients += (gradient,)
            gradient = tl.where(masks[i], gradient, 0.0)
            moment = tl.fma(gradient, cells[i] - mean, moment)
            total += gradient
        gradients = scale_cells(gradients, scale)
        store_block(dx, result_view, stencil.tile, sample, groups, tile, live, gradients, epilogue, ((),))

    # A split holds the filters, and then a row for each of the norm's two sums.
    our_group = first_group + tl.arange(0, BLOCK)[:, None]
    slab = partials + split * ((TAPS + 2) * threads.groups)
    for lot in tl.static_range(len(thread_layout.batches)):
        added = add_up(
            dw + (moment, total),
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
    return [tile | rest for tile in _tiles(problem) for rest in rests]


def _default(problem: ConvNormProblem, info: DeviceInfo) -> Config:
    warps = 4 if tiling.has_adjacent_channels(problem.layer) else 1
    return cheapest(_dgrad(problem), _STYLE, _tiles(problem)) | {"warps": warps, "warps_per_sm": 8}


def _launches(problem: ConvNormProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    dgrad, geometry, dw = _dgrad(problem), problem.geometry, problem.tensor("dw")
    indexer, stencil = Indexer(dgrad), tiling.stencil_for(dgrad, config, _STYLE)
    threads = tiling.threads_for(dgrad, config, info.warp_size)
    counts = tile_counts(stencil.tile, geometry.x_size)
    thread_layout = thread_layout_for(dgrad, config, threads, geometry.taps + 2)
    programs = ceil_div(geometry.groups, thread_layout.across * threads.vector)
    sweep, splits, trips = plan_sweep(
        dgrad, indexer, stencil, counts, thread_layout.walkers, programs, config, info
    )
    partials = TensorSpec.scratch("partials", dgrad.accumulator, splits * (dw.elements + 2 * geometry.groups))
    launch = Launch(
        fused_backward,
        programs * splits,
        dict(
            **{name: problem.tensor(name) for name in ("x", "dy", "dx")},
            weight=problem.tensor("w"),
            before=norm_of(problem, 0),
            partials=partials,
            epilogue=epilogue_of(dgrad),
            **tiling.views(dgrad, indexer, stencil),
            filter=tiling.filter_for(dgrad, indexer),
            sweep=sweep._replace(last_corner=None),
            stencil=stencil,
            tap_terms=by_tap(stencil, geometry.taps),
            threads=threads,
            thread_layout=thread_layout,
            WIDE=indexer.wide,
        ),
        config["warps"],
        trips=trips,
        traffic=lambda: traffic_of(dgrad, config, _STYLE).times(programs * splits * threads.size * trips),
    )
    axes = list(zip(dw.shape, dw.strides, strict=True))
    return [launch, column_sums(indexer, partials, dw, problem.tensor("sums"), splits, axes)]


FAMILY = Family(
    "fused_backward", 1, Scope((FUSED_BACKWARD,)), lambda problem: True, _space, _default, _launches
)
