"""Depthwise wgrad, and the bias gradient, with the sums in registers.

A thread keeps one sum for each tap of its channels. It walks over tiles of y, loading each with its
window of x once for all the taps. Only at the end do a program's threads add their sums together;
the program writes them as one split, which `reduce_splits` adds in a fixed order.
"""

import triton
import triton.language as tl

from tconv.device import Device
from tconv.geometry import next_power_of_2
from tconv.kernels.depthwise import tiling
from tconv.kernels.depthwise.registers import (
    add_products,
    repeated,
    unpack_runs,
)
from tconv.kernels.depthwise.stencil import Stencil, by_tap, tile_counts
from tconv.kernels.depthwise.sweep import Slices, Sweep, load_gradients, load_window, plan_sweep, slices_of
from tconv.kernels.depthwise.tiling import Threads
from tconv.kernels.family import Config, Family
from tconv.kernels.indexing import Indexer, View, program_index, unravel, zero_sums
from tconv.kernels.launch import Buffer, Launch, ceil_div
from tconv.kernels.reduce import partial_sums, reduction
from tconv.problem import Problem


@triton.jit
def depthwise_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    x_view: View,
    y_view: View,
    sweep: Sweep,
    stencil: Stencil,
    slices: Slices,
    threads: Threads,
    ACROSS: tl.constexpr,
    BIAS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    # ACROSS threads lie side by side along the channels, and WALKERS such rows take different tiles.
    WALKERS: tl.constexpr = threads.size // ACROSS
    BLOCK: tl.constexpr = ACROSS * threads.vector
    BLOCKS: tl.constexpr = (threads.groups + BLOCK - 1) // BLOCK
    TAPS: tl.constexpr = len(stencil.terms)
    BIASES: tl.constexpr = stencil.tile.lanes * BIAS

    program = program_index(WIDE)
    piece = program % slices.number
    first_group = program // slices.number % BLOCKS * BLOCK
    split = program // slices.number // BLOCKS
    thread = tl.arange(0, threads.size)[:, None].to(program.dtype)
    group = first_group + thread % ACROSS * threads.vector
    groups = group + tl.arange(0, threads.vector)[None, :]

    zeros = zero_sums((threads.size, threads.vector), x)
    sums = repeated(zeros, TAPS)
    bias_sums = repeated(zeros, BIASES)
    begin = split * sweep.split_tiles
    for start in range(begin, begin + tl.minimum(sweep.split_tiles, sweep.tiles - begin), WALKERS):
        index = start + thread // ACROSS
        sample, tile = unravel(index, sweep.counts)
        live = (index < sweep.tiles) & (group < threads.groups)
        y_runs = load_gradients(y, y_view, stencil.tile, sweep, sample, groups, tile, live)
        x_runs = load_window(x, x_view, stencil, sweep, sample, groups, tile, live, piece * slices.spacing)
        gradients = unpack_runs(y_runs, stencil.tile.runs)
        sums = add_products(sums, unpack_runs(x_runs, stencil.window.runs), gradients, stencil.terms)
        bias_sums = _add_cells(bias_sums, gradients)

    block = first_group + tl.arange(0, BLOCK)
    slab = partials + split * ((slices.number * TAPS + BIASES) * threads.groups)
    for tap in tl.static_range(TAPS):
        total = tl.sum(tl.reshape(sums[tap], (WALKERS, BLOCK)), 0)
        tl.store(slab + (piece * TAPS + tap) * threads.groups + block, total, block < threads.groups)
    for lane in tl.static_range(BIASES):
        total = tl.sum(tl.reshape(bias_sums[lane], (WALKERS, BLOCK)), 0)
        is_stored = (block < threads.groups) & (piece == 0)
        tl.store(slab + slices.number * TAPS * threads.groups + block * BIASES + lane, total, is_stored)


@triton.jit
def _add_cells(sums: tl.tuple, cells: tl.tuple) -> tl.tuple:
    """Adds an equal share of the cells, in order, to each sum."""
    added: tl.tuple = ()
    for lane in tl.static_range(len(sums)):
        total = sums[lane]
        for cell in tl.static_range(len(cells) // len(sums)):
            total += cells[lane * (len(cells) // len(sums)) + cell]
        added += (total,)
    return added


def _slices(problem: Problem) -> Slices:
    return slices_of(problem, is_cut=tiling.group_taps(problem) > 100)


def _one_slice(problem: Problem) -> Problem:
    """The problem of one program."""
    first, *others = problem.geometry.kernel
    return problem._replace(
        geometry=problem.geometry._replace(kernel=(first // _slices(problem).number, *others))
    )


def _threads_across(problem: Problem, vector: int) -> int:
    """As many threads as cover 128 adjacent bytes, or fewer (down to 32 bytes) if that idles fewer."""
    if not tiling.has_adjacent_channels(problem):
        return 1
    vectors = problem.geometry.groups // vector
    counts = [
        min(size // (vector * problem.dtype.itemsize), 32, next_power_of_2(vectors)) for size in (128, 64, 32)
    ]
    return min(counts, key=lambda count: ceil_div(vectors, count) * count)


def _supports(problem: Problem) -> bool:
    return (
        problem.kind == "wgrad"
        and tiling.is_depthwise(problem)
        and any(tiling.tile_space(_one_slice(problem)))
    )


def _space(problem: Problem, device: Device) -> list[Config]:
    return [
        {**tile, "warps": warps, "warps_per_sm": count}
        for tile in tiling.tile_space(_one_slice(problem))
        for warps in (1, 2, 4)
        for count in (8, 16, 32)
    ]


def _default(problem: Problem, device: Device) -> Config:
    part = _one_slice(problem)
    tile = tiling.cheapest(part, tiling.tile_space(part))
    # Joining a program's sums costs instructions for each of its threads, and more across warps.
    warps = 4 if tiling.has_adjacent_channels(problem) else 1
    return {
        **tile,
        "warps": warps,
        "warps_per_sm": 8 if tiling.group_taps(part) * tile["vector"] > 40 else 16,
    }


def _launches(problem: Problem, config: Config, device: Device) -> list[Launch]:
    geometry, indexer, part = problem.geometry, Indexer(problem), _one_slice(problem)
    slices, stencil = _slices(problem), tiling.stencil_for(part, config)
    threads = tiling.threads_for(problem, config, device.warp_size)
    counts, across = tile_counts(stencil.tile, geometry.y_size), _threads_across(problem, threads.vector)
    programs = ceil_div(geometry.groups, across * threads.vector) * slices.number
    sweep, splits, trips = plan_sweep(
        problem, indexer, stencil, counts, threads.size // across, programs, config, device
    )
    launch = Launch(
        depthwise_wgrad,
        programs * splits,
        (Buffer.of(problem, "x"), Buffer.of(problem, "y"), partial_sums(problem, splits)),
        (
            *tiling.views(problem, indexer, stencil),
            sweep,
            stencil._replace(terms=by_tap(stencil, tiling.group_taps(part))),
            slices,
            threads,
            across,
            int(problem.bias),
            indexer.wide,
        ),
        config["warps"],
        trips=trips,
    )
    # A slab holds the slices, the taps of a group's filters, and innermost the groups.
    outer, channel, first, *others = problem.w.strides
    axes = [
        (slices.number, first),
        (geometry.y_width, outer),
        (geometry.x_width, channel),
        *zip(part.geometry.kernel, (first, *others), strict=True),
        (geometry.groups, geometry.y_width * outer),
    ]
    return [launch, reduction(problem, splits, axes)]


FAMILY = Family("depthwise_wgrad", 1, _supports, _space, _default, _launches)
