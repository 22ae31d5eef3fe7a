"""Depthwise wgrad, and the bias gradient, with the sums in registers.

A thread keeps one sum for each tap of its channels. It walks over tiles of y, loading each with its
window of x once for all the taps. Only at the end do a program's threads add their sums together;
the program writes them as one split, which `reduce_splits` adds in a fixed order. A filter with too
many taps is cut along its first axis, and each slice gets programs of its own.

A tile that would overhang the edge of y steps back instead, with the cells that its neighbour owns
masked. So no zero from beyond y ever meets x, where it would carry a NaN into the wrong taps.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tconv.device import Device
from tconv.kernels.depthwise import tiling
from tconv.kernels.depthwise.registers import (
    add_products,
    cell_masks,
    cell_pointers,
    load_runs,
    repeated,
    unpack_runs,
)
from tconv.kernels.depthwise.stencil import Stencil, Terms, tile_counts
from tconv.kernels.depthwise.tiling import Threads
from tconv.kernels.family import Config, Family
from tconv.kernels.indexing import Indexer, View, program_index, unravel, zero_sums
from tconv.kernels.launch import Buffer, Launch, ceil_div, next_power_of_2
from tconv.kernels.reduce import partial_sums, reduction, split_steps
from tconv.problem import Problem


class Slices(NamedTuple):
    """The cuts of the filter along its first axis, and the cells of x from one to the next."""

    number: int
    spacing: int


@triton.jit
def depthwise_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    x_view: View,
    y_view: View,
    tiles: tl.tensor,
    split_tiles: tl.tensor,
    counts: tl.tuple,
    last_corner: tl.tuple,
    stride: tl.tuple,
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
    begin = split * split_tiles
    for start in range(begin, begin + tl.minimum(split_tiles, tiles - begin), WALKERS):
        index = start + thread // ACROSS
        sample, tile = unravel(index, counts)
        live = (index < tiles) & (group < threads.groups)
        x_corner, y_corner, overlap = _corners(
            tile, stencil.tile.step, last_corner, stride, piece * slices.spacing
        )
        x_pointers = cell_pointers(x, x_view, stencil.window, sample, groups, x_corner)
        y_pointers = cell_pointers(y, y_view, stencil.tile, sample, groups, y_corner)
        y_runs = load_runs(
            y_pointers, cell_masks(stencil.tile, overlap, y_view.size, live), stencil.tile.runs
        )
        x_runs = load_runs(
            x_pointers, cell_masks(stencil.window, x_corner, x_view.size, live), stencil.window.runs
        )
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
def _corners(tile: tl.tuple, step: tl.tuple, last: tl.tuple, stride: tl.tuple, shift: tl.tensor) -> tl.tuple:
    """A tile's corners in x and in y, and how far it has stepped back, as a negative number."""
    x_corner: tl.tuple = ()
    y_corner: tl.tuple = ()
    overlap: tl.tuple = ()
    for a in tl.static_range(len(tile)):
        corner = tile[a] * step[a]
        if step[a] > 1:
            corner = tl.minimum(corner, last[a])
        y_corner += (corner,)
        overlap += (corner - tile[a] * step[a],)
        if a == 0 and len(tile) > 1:
            x_corner += (corner * stride[a] + shift,)
        else:
            x_corner += (corner * stride[a],)
    return x_corner, y_corner, overlap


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


def _one_slice(problem: Problem) -> Problem:
    """The problem of one program: the whole filter if its sums fit in registers, else one slice."""
    geometry = problem.geometry
    if tiling.group_taps(problem) <= 100 or geometry.rank == 1:
        return problem
    return problem._replace(geometry=geometry._replace(kernel=(1, *geometry.kernel[1:])))


def _by_tap(stencil: Stencil, taps: int) -> Terms:
    """For each tap, its (window cell, cell of y) pairs."""
    terms: list[list[tuple[int, int]]] = [[] for _ in range(taps)]
    for y_cell, pairs in enumerate(stencil.terms):
        for x_cell, tap in pairs:
            terms[tap].append((x_cell, y_cell))
    return tuple(map(tuple, terms))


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
    slices = Slices(geometry.kernel[0] // part.geometry.kernel[0], geometry.dilation[0])
    stencil = tiling.stencil_for(part, config)
    threads = tiling.threads_for(problem, config, device.warp_size)
    counts = tile_counts(stencil.tile, geometry.y_size)
    tiles = geometry.batch * math.prod(counts)
    across = _threads_across(problem, threads.vector)
    programs = ceil_div(geometry.groups, across * threads.vector) * slices.number
    steps = ceil_div(tiles, threads.size // across)
    splits, steps_each = split_steps(
        problem, device, steps, programs, config["warps_per_sm"] // config["warps"]
    )
    aligned = max(stencil.tile.runs + stencil.window.runs)
    last_corner = [size - step for size, step in zip(geometry.y_size, stencil.tile.step, strict=True)]
    launch = Launch(
        depthwise_wgrad,
        programs * splits,
        (Buffer.of(problem, "x"), Buffer.of(problem, "y"), partial_sums(problem, splits)),
        (
            *tiling.views(problem, indexer, stencil),
            indexer.number(tiles),
            indexer.number(steps_each * (threads.size // across)),
            indexer.divisors(counts),
            (
                *map(indexer.number, last_corner[:-1]),
                indexer.number(last_corner[-1], math.gcd(last_corner[-1], aligned)),
            ),
            geometry.stride,
            stencil._replace(terms=_by_tap(stencil, tiling.group_taps(part))),
            slices,
            threads,
            across,
            int(problem.bias),
            indexer.wide,
        ),
        config["warps"],
        trips=steps / splits,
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
