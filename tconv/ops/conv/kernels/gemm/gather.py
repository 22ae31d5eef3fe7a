"""fprop and dgrad as one implicit GEMM: result pixels by result channels, over (tap, source channel).

A program owns a tile of pixels by columns, whose sums stay in registers. Each step gathers some
columns of the unfolded source straight from the tensor, with padding as a mask. Taps and channels
share the K axis, so a group of any width pads its last step only.

dgrad works by phase. The result cells that are equal modulo the stride see the same taps, so each
phase is a dense convolution with a smaller filter, and no zero is ever stuffed in. The phase is part
of the grid, or it is folded into the columns: then all phases share one load of the source, few
result channels still fill a tile, and a filter as large as its stride is a plain GEMM.

     stride 2, taps (a b c)     result cell   0    1    2    3    4    5
                                phase 0      a c       a c       a c
                                phase 1            b         b         b

Narrow groups may be packed side by side, with a block-diagonal weight. Those zeros, and the ones that
pad a folded phase with fewer taps or an unfolded row, would leak a NaN. So a tile that holds one is done
again, for one group and phase at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tconv.ops.conv.kernels.common.epilogue import Epilogue, has_nan, load_terms, store_result
from tconv.ops.conv.kernels.common.indexing import View, in_runs, inside, program_index, unravel, zero_sums
from tconv.ops.conv.kernels.gemm.tiles import multiply_add
from tconv.ops.conv.kernels.gemm.unfolding import Unfolding


class GatherAxis(NamedTuple):
    """One spatial axis. Step t of result cell `q * phases + phase - crop` multiplies the source cell
    `q * cell_step + offset + t * source_step` by the tap `first + t * tap_step`; see `_phase_taps`.
    """

    phases: int
    cell_step: int
    source_step: int
    tap_step: int
    taps: int
    padding: int
    dilation: int
    inverse: int
    """Of the dilation modulo the stride, once their common factor is taken out of both."""
    crop: int


class GatherShape(NamedTuple):
    blocks: int
    """Of `pack` groups each."""
    pack: int
    source_width: int
    result_width: int
    transposed: bool
    grid_phases: int
    folded_phases: int
    guarded: bool
    unfolding: Unfolding


class GatherTile(NamedTuple):
    m: int
    n: int
    k: int
    precision: str
    source_run: int
    """The cells that one access takes along `source_axis`, or 0 if the compiler can see that by itself."""
    source_axis: int
    result_run: int
    """The pixels that one access takes, or 0 if accesses run along the channels."""
    weight_run: int
    weight_axis: int
    interleave: int
    """The folded phases of the last axis that are stored as adjacent pixels."""


@triton.jit
def gemm_gather(
    source: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    result: tl.tensor,
    source_view: View,
    weight_view: View,
    result_view: View,
    pixels: tl.tensor,
    phase_size: tl.tuple,
    axes: tl.tuple,
    shape: GatherShape,
    tile: GatherTile,
    WIDE: tl.constexpr,
) -> None:
    COLUMN_BLOCKS: tl.constexpr = (
        shape.pack * shape.result_width * shape.folded_phases + tile.n - 1
    ) // tile.n

    # Programs that read the same pixels are neighbours in the grid, and so meet in L2.
    program = program_index(WIDE)
    first_column = program % COLUMN_BLOCKS * tile.n
    block = program // COLUMN_BLOCKS % shape.blocks
    phase = program // COLUMN_BLOCKS // shape.blocks % shape.grid_phases
    first_pixel = program // COLUMN_BLOCKS // shape.blocks // shape.grid_phases * tile.m
    place = (first_pixel, first_column, block, phase)

    sums = _sum_tile(
        source, weight, source_view, weight_view, pixels, phase_size, axes, shape, tile, place, None
    )
    leaked = has_nan(sums) if shape.guarded else tl.full((), False, tl.int1)
    _store_tile(
        result, epilogue, result_view, pixels, phase_size, axes, shape, tile, place, sums, ~leaked, None
    )
    if shape.guarded:  # noqa: SIM102 (known when compiling, unlike the next)
        if leaked:
            for part in range(shape.pack * shape.folded_phases):
                exact = _sum_tile(
                    source,
                    weight,
                    source_view,
                    weight_view,
                    pixels,
                    phase_size,
                    axes,
                    shape,
                    tile,
                    place,
                    part,
                )
                _store_tile(
                    result,
                    epilogue,
                    result_view,
                    pixels,
                    phase_size,
                    axes,
                    shape,
                    tile,
                    place,
                    exact,
                    leaked,
                    part,
                )


@triton.jit
def _split_column(column: tl.tensor, grid_phase: tl.tensor, shape: GatherShape, tile: GatherTile) -> tl.tuple:
    """A column's channel in its block, its phase, and whether it exists."""
    CHANNELS: tl.constexpr = shape.pack * shape.result_width
    exists = column < CHANNELS * shape.folded_phases
    if shape.folded_phases == 1:
        return column, grid_phase, exists
    elif tile.result_run > 0:
        return column // shape.folded_phases, column % shape.folded_phases, exists
    else:
        return column % CHANNELS, column // CHANNELS, exists


@triton.jit
def _phase_taps(phase: tl.tensor, axis: GatherAxis, shape: GatherShape) -> tl.tuple:
    """A phase's first tap, its number of taps, and the source offset of the first."""
    if not shape.transposed:
        return 0, axis.taps, -axis.padding
    elif axis.phases == 1:
        return 0, axis.taps, axis.padding
    elif shape.folded_phases > 1:
        # Counted from the padding's start, every phase reads the same cells.
        return phase, (axis.taps + axis.phases - 1) // axis.phases, axis.padding // axis.phases
    else:
        # Tap k reaches the phase if k * dilation = phase + padding, modulo the stride.
        COMMON: tl.constexpr = axis.phases // axis.tap_step
        cell = phase + axis.padding
        first = cell // COMMON % axis.tap_step * axis.inverse % axis.tap_step
        offset = (cell - first * axis.dilation) // axis.phases
        if COMMON == 1 and axis.taps % axis.tap_step == 0:
            return first, axis.taps // axis.tap_step, offset
        else:
            count = (axis.taps - first + axis.tap_step - 1) // axis.tap_step
            return first, tl.where(cell % COMMON == 0, count, 0), offset


@triton.jit
def _sum_tile(
    source: tl.tensor,
    weight: tl.tensor,
    source_view: View,
    weight_view: View,
    pixels: tl.tensor,
    phase_size: tl.tuple,
    axes: tl.tuple,
    shape: GatherShape,
    tile: GatherTile,
    place: tl.tuple,
    part: tl.tensor,
) -> tl.tensor:
    """[M, N]. With a `part`, only the source cells that its group and folded phase really use are read."""
    RANK: tl.constexpr = len(axes)
    DEPTH: tl.constexpr = shape.pack * shape.source_width
    first_pixel, first_column, block, grid_phase = place
    pixel = first_pixel + tl.arange(0, tile.m)[:, None]
    channel, phase, is_column = _split_column(
        first_column + tl.arange(0, tile.n)[None, :], grid_phase, shape, tile
    )
    sample, cell = unravel(pixel, phase_size)

    source_rows = sample * source_view.outer + block * DEPTH * source_view.channel
    if shape.transposed:
        in_group = channel % shape.result_width if shape.pack > 1 else channel
        weight_columns = block * DEPTH * weight_view.outer + in_group * weight_view.channel
    else:
        weight_columns = (block * shape.pack * shape.result_width + channel) * weight_view.outer
    corner: tl.tuple = ()
    counts: tl.tuple = ()
    firsts: tl.tuple = ()
    taps = 1
    for a in tl.static_range(RANK - 1, -1, -1):
        first, count, offset = _phase_taps(phase % axes[a].phases, axes[a], shape)
        phase = phase // axes[a].phases
        corner = (cell[a] * axes[a].cell_step + offset,) + corner
        source_rows += corner[0] * source_view.spatial[a]
        weight_columns += first * weight_view.spatial[a]
        # A pipelined loop divides even if it makes no trip, and the compiler takes a divisor to be nonzero.
        counts = (tl.maximum(count, 1),) + counts
        firsts = (first,) + firsts
        taps *= count

    lane = tl.arange(0, tile.k).to(block.dtype)
    sums = zero_sums((tile.m, tile.n), source)
    TAP_RUN: tl.constexpr = shape.unfolding.run
    if TAP_RUN > 0:
        taps = shape.unfolding.cells
    for step in tl.range(tl.cdiv(taps * DEPTH, tile.k), num_stages=None if part is None else 1):
        if TAP_RUN > 0:
            tap = (step * tile.k + lane) % shape.unfolding.cells
            depth = (step * tile.k + lane) // shape.unfolding.cells
            source_mask = (pixel < pixels) & (depth < DEPTH)[None, :]
            weight_mask = is_column & (depth < DEPTH)[:, None]
        elif DEPTH % tile.k == 0:
            # A step lies within one tap, so the tap's arithmetic is scalar.
            tap = tl.full((1,), step // (DEPTH // tile.k), block.dtype)
            depth = step % (DEPTH // tile.k) * tile.k + lane
            source_mask = pixel < pixels
            weight_mask = is_column
        else:
            tap = (step * tile.k + lane) // DEPTH
            depth = (step * tile.k + lane) % DEPTH
            source_mask = (pixel < pixels) & (tap < taps)[None, :]
            weight_mask = is_column & (tap < taps)[:, None]
        source_columns = depth * source_view.channel
        if shape.transposed:
            weight_rows = depth * weight_view.outer
        else:
            weight_rows = (depth % shape.source_width if shape.pack > 1 else depth) * weight_view.channel
        if shape.pack > 1:
            weight_mask &= (depth // shape.source_width)[:, None] == channel // shape.result_width
        if part is not None:
            source_mask &= (depth // shape.source_width == part % shape.pack)[None, :]
            part_phase = part // shape.pack
        for a in tl.static_range(RANK - 1, -1, -1):
            if TAP_RUN > 0 and a == RANK - 1:
                along = tap % shape.unfolding.row - shape.unfolding.lead
                tap = tap // shape.unfolding.row
                is_tap = (along >= 0) & (along < axes[a].taps)
            else:
                along = tap % counts[a] if a > 0 else tap
                tap = tap // counts[a]
            shift = along * axes[a].source_step
            if tile.source_run <= 1:  # With longer runs each pixel reads its own cell.
                source_mask &= inside(corner[a] + shift[None, :], source_view.size[a])
                source_columns += shift * source_view.spatial[a]
            weight_rows += along * axes[a].tap_step * weight_view.spatial[a]
            if shape.folded_phases > 1 and axes[a].taps % axes[a].phases != 0:
                weight_mask &= firsts[a] + along[:, None] * axes[a].phases < axes[a].taps
                if part is not None:
                    source_mask &= (part_phase % axes[a].phases + along * axes[a].phases < axes[a].taps)[
                        None, :
                    ]
            if part is not None:
                part_phase = part_phase // axes[a].phases
        if TAP_RUN > 0:
            offsets = in_runs(source_rows, source_columns[None, :], TAP_RUN, 1)
            if part is None:
                source_mask = tl.max_constancy(source_mask, (1, TAP_RUN))
            else:
                source_mask &= is_tap[None, :]
            source_tile = tl.load(source + offsets, source_mask, 0.0)
            if shape.guarded:
                weight_mask &= is_tap[:, None]
            else:
                weight_mask = tl.max_constancy(weight_mask, (tile.weight_run, 1))
        elif tile.source_run > 0:
            offsets = in_runs(source_rows, source_columns[None, :], tile.source_run, tile.source_axis)
            source_tile = tl.load(source + offsets, source_mask, 0.0)
        else:
            source_tile = tl.load(source + source_rows + source_columns[None, :], source_mask, 0.0)  # [M, K]
        if tile.weight_run > 0:
            taps_at = weight + in_runs(
                weight_rows[:, None], weight_columns, tile.weight_run, tile.weight_axis
            )
        else:
            taps_at = weight + weight_columns + weight_rows[:, None]
        weight_tile = tl.load(taps_at, weight_mask, 0.0)  # [K, N]
        sums = multiply_add(source_tile, weight_tile, sums, tile.precision)
    return sums


@triton.jit
def _store_tile(
    result: tl.tensor,
    epilogue: Epilogue,
    view: View,
    pixels: tl.tensor,
    phase_size: tl.tuple,
    axes: tl.tuple,
    shape: GatherShape,
    tile: GatherTile,
    place: tl.tuple,
    sums: tl.tensor,
    is_wanted: tl.tensor,
    part: tl.tensor,
) -> None:
    """With a `part`, only that group's and folded phase's columns."""
    LAST: tl.constexpr = len(axes) - 1
    WEAVE: tl.constexpr = tile.interleave
    first_pixel, first_column, block, grid_phase = place
    if WEAVE > 1:
        woven = tl.permute(tl.reshape(sums, (tile.m, tile.n // WEAVE, WEAVE)), (0, 2, 1))
        sums = tl.reshape(woven, (tile.m * WEAVE, tile.n // WEAVE))
    row = tl.arange(0, tile.m * WEAVE)[:, None]
    column = first_column + tl.arange(0, tile.n // WEAVE)[None, :] * WEAVE
    channel, phase, is_column = _split_column(column, grid_phase, shape, tile)
    sample, cell = unravel(first_pixel + row // WEAVE, phase_size)

    mask = (first_pixel + row // WEAVE < pixels) & is_column & is_wanted
    if part is not None:
        own_phase = phase + row % WEAVE if shape.folded_phases > 1 else 0
        mask &= channel // shape.result_width + own_phase * shape.pack == part
    channel += block * shape.pack * shape.result_width
    rows = sample * view.outer
    columns = channel * view.channel
    for a in tl.static_range(LAST, -1, -1):
        start = cell[a] * axes[a].phases - axes[a].crop
        if a == LAST and WEAVE > 1:
            start += row % WEAVE
            mask &= inside(start, view.size[a])
        elif axes[a].phases > 1:
            columns += phase % axes[a].phases * view.spatial[a]
            mask &= inside(start + phase % axes[a].phases, view.size[a])
        rows += start * view.spatial[a]
        phase = phase // axes[a].phases
    terms = load_terms(epilogue, channel, is_column)
    if tile.result_run > 0:
        RUN: tl.constexpr = tile.result_run if part is None else 1
        offsets = in_runs(rows, columns, RUN, 0)
        if RUN > 1:
            mask = tl.max_constancy(mask, (RUN, 1))
    else:
        offsets = rows + columns
    store_result(result + offsets, sums, mask, epilogue, terms)
