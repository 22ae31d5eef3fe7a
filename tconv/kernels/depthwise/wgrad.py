"""Depthwise wgrad with the sums in registers.

A thread owns VECTOR channels and keeps one sum for each tap. It walks over tiles of y, loading each
with its window of x once for all the taps. Only at the end do a program's threads add their sums
together; the program writes them as one split, which `reduce_splits` adds in a fixed order.
"""

import math

import triton
import triton.language as tl

from tconv.device import Device
from tconv.kernels.depthwise import stencil as stencils
from tconv.kernels.depthwise.registers import load_cells, locate_cells
from tconv.kernels.depthwise.stencil import Stencil
from tconv.kernels.family import Config, Family
from tconv.kernels.indexing import Indexer, View, program_index, unravel, zero_sums
from tconv.kernels.launch import Buffer, Launch, ceil_div, next_power_of_2
from tconv.kernels.reduce import partial_sums, reduction, split_steps
from tconv.problem import Problem


@triton.jit
def depthwise_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    x_view: View,
    y_view: View,
    tiles: tl.tensor,
    split_tiles: tl.tensor,
    tile_counts: tl.tuple,
    stencil: Stencil,
    CHANNELS: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    ACROSS: tl.constexpr,
    RAGGED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    # ACROSS threads lie side by side along the channels, and WALKERS such rows take different tiles.
    WALKERS: tl.constexpr = THREADS // ACROSS
    BLOCK: tl.constexpr = ACROSS * VECTOR
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    TAPS: tl.constexpr = len(stencil.terms[0])

    program = program_index(WIDE)
    first_channel = program % BLOCKS * BLOCK
    split = program // BLOCKS
    thread = tl.arange(0, THREADS)[:, None].to(program.dtype)
    channel = first_channel + thread % ACROSS * VECTOR
    channels = channel + tl.arange(0, VECTOR)[None, :]

    sums: tl.tuple = ()
    for _ in tl.static_range(TAPS):
        sums += (zero_sums((THREADS, VECTOR), x),)
    begin = split * split_tiles
    for start in range(begin, begin + tl.minimum(split_tiles, tiles - begin), WALKERS):
        index = start + thread // ACROSS
        sample, tile = unravel(index, tile_counts)
        live = (index < tiles) & (channel < CHANNELS)
        x_pointers, x_masks = locate_cells(x, x_view, stencil.window, sample, channels, tile, live)
        y_pointers, y_masks = locate_cells(y, y_view, stencil.tile, sample, channels, tile, live)
        window = load_cells(x_pointers, x_masks)
        gradients = load_cells(y_pointers, y_masks)
        for cell in tl.static_range(len(gradients)):
            sums = _add_cell(sums, window, gradients[cell], y_masks[cell], stencil.terms[cell], RAGGED)

    block = first_channel + tl.arange(0, BLOCK)
    pointers = partials + split * (TAPS * CHANNELS) + block
    for tap in tl.static_range(TAPS):
        tl.store(
            pointers + tap * CHANNELS, tl.sum(tl.reshape(sums[tap], (WALKERS, BLOCK)), 0), block < CHANNELS
        )


@triton.jit
def _add_cell(
    sums: tl.tuple,
    window: tl.tuple,
    gradient: tl.tensor,
    is_cell: tl.tensor,
    terms: tl.tuple,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """Adds one cell of y to the sum of each tap. Its terms are in the order of the taps."""
    added: tl.tuple = ()
    for tap in tl.static_range(len(terms)):
        total = tl.fma(window[terms[tap][0]], gradient, sums[tap])
        if RAGGED:
            # A cell past y's edge is zero, but its window is real, and zero times a NaN would leak.
            total = tl.where(is_cell, total, sums[tap])
        added += (total,)
    return added


def _supports(problem: Problem) -> bool:
    return problem.kind == "wgrad" and stencils.is_plain_depthwise(problem)


def _threads_across(problem: Problem, vector: int) -> int:
    """As many threads as cover 128 adjacent bytes, or fewer (down to 32 bytes) if that idles fewer."""
    if not stencils.has_adjacent_channels(problem):
        return 1
    vectors = problem.geometry.groups // vector
    counts = [
        min(size // (vector * problem.dtype.itemsize), 32, next_power_of_2(vectors)) for size in (128, 64, 32)
    ]
    return min(counts, key=lambda count: ceil_div(vectors, count) * count)


def _space(problem: Problem, device: Device) -> list[Config]:
    return [
        {**tile, "warps": warps, "programs_per_sm": count}
        for tile in stencils.tile_space(problem)
        for warps in (2, 4, 8)
        for count in (2, 4, 8)
    ]


def _default(problem: Problem, device: Device) -> Config:
    return {**stencils.best_tile(problem, most_registers=110), "warps": 4, "programs_per_sm": 4}


def _launches(problem: Problem, config: Config, device: Device) -> list[Launch]:
    geometry, indexer = problem.geometry, Indexer(problem)
    stencil = stencils.stencil_for(problem, config)
    tile_counts = stencils.tile_counts(problem, stencil)
    tiles = geometry.batch * math.prod(tile_counts)
    threads, across = config["warps"] * device.warp_size, _threads_across(problem, config["vector"])
    blocks = ceil_div(geometry.groups, across * config["vector"])
    steps = ceil_div(tiles, threads // across)
    splits, steps_each = split_steps(problem, device, steps, blocks, config["programs_per_sm"])
    launch = Launch(
        depthwise_wgrad,
        blocks * splits,
        (Buffer.of(problem, "x"), Buffer.of(problem, "y"), partial_sums(problem, splits)),
        (
            indexer.view("x"),
            indexer.view("y"),
            indexer.number(tiles),
            indexer.number(steps_each * (threads // across)),
            indexer.divisors(tile_counts),
            stencil,
            geometry.groups,
            threads,
            config["vector"],
            across,
            any(size % step for size, step in zip(geometry.y_size, stencil.tile.step, strict=True)),
            indexer.wide,
        ),
        config["warps"],
        trips=steps / splits,
    )
    return [launch, reduction(problem, splits, (*range(2, 2 + geometry.rank), 1, 0))]


FAMILY = Family("depthwise_wgrad", 1, _supports, _space, _default, _launches)
