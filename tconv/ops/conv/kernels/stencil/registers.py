"""Moves a thread's cells and filter between memory and tuples of [THREADS, VECTOR] tensors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.ops.conv.kernels.common.epilogue import Epilogue, load_terms, store_result
from tconv.ops.conv.kernels.common.indexing import View, in_runs, inside, unravel, widen
from tconv.ops.conv.kernels.stencil.stencil import Cells


class Threads(NamedTuple):
    """How a program's threads share out groups and tiles."""

    size: int
    groups: int
    vector: int
    """Adjacent channels that one thread takes."""
    channels_first: bool
    """Whether neighbouring threads differ in channel, rather than in tile."""


class Filter(NamedTuple):
    """Where a group's taps lie in the weight."""

    group_stride: Any
    offsets: Any
    dense: bool
    adjacent: bool
    """Whether each tap of neighbouring groups lies in aligned runs."""


@triton.jit
def place_threads(program: tl.tensor, threads: Threads, tile_counts: tl.tuple) -> tl.tuple:
    """Each thread's sample, first group and tile. Neighbours follow the axis that is adjacent in memory."""
    VECTORS: tl.constexpr = threads.groups // threads.vector
    thread = program * threads.size + tl.arange(0, threads.size)[:, None]
    if threads.channels_first:
        sample, tile = unravel(thread // VECTORS, tile_counts)
        return sample, thread % VECTORS * threads.vector, tile
    else:
        plane, tile = unravel(thread, tile_counts)
        return plane // VECTORS, plane % VECTORS * threads.vector, tile


@triton.jit
def corner_of(tile: tl.tuple, step: tl.tuple) -> tl.tuple:
    corner: tl.tuple = ()
    for a in tl.static_range(len(tile)):
        corner += (tile[a] * step[a],)
    return corner


@triton.jit
def cell_pointers(
    tensor: tl.tensor, view: View, block: Cells, sample: tl.tensor, groups: tl.tensor, corner: tl.tuple
) -> tl.tuple:
    """A pointer for each of a block's accesses."""
    offset = sample * view.outer
    for a in tl.static_range(len(corner)):
        offset += corner[a] * view.spatial[a]
    if block.thread_axis < 0:
        first = tensor + (offset + groups * block.lanes * view.channel)
    else:
        first = tensor + in_runs(offset, groups * view.channel, 1, block.thread_axis)
    pointers: tl.tuple = ()
    for lane in tl.static_range(block.lanes):
        pointers += (first + lane * view.channel,)
    # The last axis goes last: its stride is a constant, so its offsets fold into the accesses.
    for a in tl.static_range(len(corner)):
        outer = pointers
        pointers = ()
        for row in tl.static_range(len(outer)):
            for i in tl.static_range(len(block.offsets[a])):
                pointers += (outer[row] + block.offsets[a][i] * view.spatial[a],)
    return pointers


@triton.jit
def cell_masks(block: Cells, corner: tl.tuple, size: tl.tuple, live: tl.tensor) -> tl.tuple:
    """For each of a block's accesses, whether it lies within `size`."""
    masks: tl.tuple = ()
    for _ in tl.static_range(block.lanes):
        masks += (live,)
    for a in tl.static_range(len(corner)):
        is_inside: tl.tuple = ()
        for i in tl.static_range(len(block.offsets[a])):
            if block.step[a] == 0:
                is_inside += (live,)
            else:
                is_inside += (inside(corner[a] + block.offsets[a][i], size[a]),)
        outer = masks
        masks = ()
        for row in tl.static_range(len(outer)):
            for i in tl.static_range(len(is_inside)):
                masks += (outer[row] & is_inside[i],)
    return masks


@triton.jit
def masks_of_cells(block: Cells, tile: tl.tuple, size: tl.tuple, live: tl.tensor) -> tl.tuple:
    """The same for each cell of a tile's block, as `unpack_runs` counts them."""
    of_runs = cell_masks(block, corner_of(tile, block.step), size, live)
    masks: tl.tuple = ()
    for i in tl.static_range(len(of_runs)):
        masks += repeated(of_runs[i], block.runs[i % len(block.runs)])
    return masks


@triton.jit
def load_block(
    tensor: tl.tensor,
    view: View,
    block: Cells,
    sample: tl.tensor,
    groups: tl.tensor,
    tile: tl.tuple,
    live: tl.tensor,
) -> tl.tuple:
    """A tile's runs as they lie in memory, with zeros for the padding."""
    corner = corner_of(tile, block.step)
    pointers = cell_pointers(tensor, view, block, sample, groups, corner)
    return load_runs(pointers, cell_masks(block, corner, view.size, live), block.runs)


@triton.jit
def load_runs(pointers: tl.tuple, masks: tl.tuple, runs: tl.tuple) -> tl.tuple:
    loaded: tl.tuple = ()
    for i in tl.static_range(len(pointers)):
        loaded += (tl.load(along_run(pointers[i], runs[i % len(runs)]), masks[i], 0.0),)
    return loaded


@triton.jit
def unpack_runs(loaded: tl.tuple, runs: tl.tuple) -> tl.tuple:
    """Widened values, a tensor for each cell."""
    cells: tl.tuple = ()
    for i in tl.static_range(len(loaded)):
        if runs[i % len(runs)] == 1:
            cells += (widen(loaded[i]),)
        else:
            cells += split_columns(widen(loaded[i]))
    return cells


@triton.jit
def store_block(
    tensor: tl.tensor,
    view: View,
    block: Cells,
    sample: tl.tensor,
    groups: tl.tensor,
    tile: tl.tuple,
    live: tl.tensor,
    sums: tl.tuple,
    epilogue: Epilogue,
    terms: tl.tuple,
) -> None:
    """Sends a tile's sums through the epilogue, a run at a time. `terms` has those of each lane."""
    RUNS: tl.constexpr = len(block.runs)
    ROW: tl.constexpr = len(sums) * RUNS
    corner = corner_of(tile, block.step)
    pointers = cell_pointers(tensor, view, block, sample, groups, corner)
    masks = cell_masks(block, corner, view.size, live)
    for i in tl.static_range(len(pointers)):
        run: tl.tuple = ()
        for lane in tl.static_range(block.runs[i % RUNS]):
            run += (sums[i // RUNS * ROW // len(pointers) + block.offsets[len(tile) - 1][i % RUNS] + lane],)
        lane_terms = terms[i * block.lanes // len(pointers)]
        store_result(along_run(pointers[i], len(run)), join_columns(run), masks[i], epilogue, lane_terms)


@triton.jit
def add_products(sums: tl.tuple, left: tl.tuple, right: tl.tuple, terms: tl.tuple) -> tl.tuple:
    """Adds `left[i] * right[j]` to each sum, for each (i, j) in its terms."""
    added: tl.tuple = ()
    for s in tl.static_range(len(terms)):
        total = sums[s]
        for t in tl.static_range(len(terms[s])):
            total = tl.fma(left[terms[s][t][0]], right[terms[s][t][1]], total)
        added += (total,)
    return added


@triton.jit
def repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def load_lane_terms(
    epilogue: Epilogue, group: tl.tensor, LANES: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    """The epilogue's terms for each of a group's result channels, over the VECTOR groups from `group` on."""
    lanes: tl.tuple = ()
    for lane in tl.static_range(LANES):
        biases: tl.tuple = ()
        slopes: tl.tuple = ()
        for column in tl.static_range(VECTOR):
            bias, slope = load_terms(epilogue, (group + column) * LANES + lane, True)
            biases += (bias,)
            slopes += (slope,)
        lanes += ((join_columns(biases), join_columns(slopes)),)
    return lanes


@triton.jit
def load_filter(weight: tl.tensor, filter: Filter, group: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """The taps of the VECTOR groups from `group` on."""
    TAPS: tl.constexpr = len(filter.offsets)
    taps: tl.tuple = ()
    if filter.dense and VECTOR > 1:
        # A thread's filters are one run in memory: load it in vectors, and transpose by renaming.
        run = weight + group * TAPS + tl.arange(0, VECTOR)[None, :]
        values: tl.tuple = ()
        for part in tl.static_range(TAPS):
            values += split_columns(widen(tl.load(run + part * VECTOR)))
        for tap in tl.static_range(TAPS):
            columns: tl.tuple = ()
            for lane in tl.static_range(VECTOR):
                columns += (values[lane * TAPS + tap],)
            taps += (join_columns(columns),)
    else:
        first = weight + group * filter.group_stride
        for tap in tl.static_range(TAPS):
            taps += (load_tap(first + filter.offsets[tap], filter, True, VECTOR),)
    return taps


@triton.jit
def load_tap(first: tl.tensor, filter: Filter, mask: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """One tap of VECTOR groups."""
    if filter.adjacent:
        return widen(tl.load(along_run(first, VECTOR), mask))
    else:
        # Loaded as one strided tensor, a row would be spread over several threads.
        columns: tl.tuple = ()
        for lane in tl.static_range(VECTOR):
            columns += (widen(tl.load(first + lane * filter.group_stride, mask)),)
        return join_columns(columns)


@triton.jit
def along_run(first: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    if RUN == 1:
        return first
    else:
        return first + tl.arange(0, RUN)[None, :]


@triton.jit
def split_columns(values: tl.tensor) -> tl.tuple:
    """[THREADS, WIDTH] as WIDTH tensors of [THREADS, 1]. Like joining, it only renames registers."""
    WIDTH: tl.constexpr = values.shape[1]
    if WIDTH == 1:
        return (values,)
    else:
        even, odd = tl.split(tl.reshape(values, (values.shape[0], WIDTH // 2, 2)))
        evens = split_columns(even)
        odds = split_columns(odd)
        columns: tl.tuple = ()
        for i in tl.static_range(WIDTH // 2):
            columns += (evens[i], odds[i])
        return columns


@triton.jit
def join_columns(columns: tl.tuple) -> tl.tensor:
    """A power of two of [THREADS, WIDTH] tensors as one, in which they take turns."""
    if len(columns) == 1:
        return columns[0]
    else:
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for i in tl.static_range(len(columns) // 2):
            evens += (columns[2 * i],)
            odds += (columns[2 * i + 1],)
        pairs = tl.join(join_columns(evens), join_columns(odds))
        return tl.reshape(pairs, (pairs.shape[0], 2 * pairs.shape[1]))
