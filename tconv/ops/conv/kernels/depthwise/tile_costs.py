"""Picks a register kernel's tile by a count of its instructions, and of the lines that its warps touch."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tconv.launch.family import Config
from tconv.launch.traffic import DRAM_BYTES, ISSUED, L2_BYTES, LANES, LINE_BYTES, SECTOR_BYTES, Traffic, total
from tconv.ops.conv.kernels.depthwise import tiling
from tconv.ops.conv.kernels.depthwise.tiling import Style, group_taps, has_adjacent_channels
from tconv.ops.conv.kernels.stencil.stencil import Cells, Stencil, roles_of, tile_counts
from tconv.ops.conv.problem import ConvProblem, Role

_SAMPLED_PROGRAMS, _WARPS = 4, 2
# A length must not change the binary, so every line is taken to be this long.
_LINE = 2**20


def cheapest(problem: ConvProblem, style: Style, tiles: Sequence[Config] = ()) -> Config:
    return min(tiles or tiling.tile_space(problem, style), key=lambda config: _cost(problem, config, style))


def within(most: float, tiles: Iterable[Config], registers_of: Callable[[Config], float]) -> list[Config]:
    """The tiles that need no more registers, or else those that need the fewest."""
    counted = [(registers_of(tile), tile) for tile in tiles]
    most = max(most, min(count for count, _ in counted))
    return [tile for count, tile in counted if count <= most]


def traffic_of(problem: ConvProblem, config: Config, style: Style) -> Traffic:
    """Of one thread and one tile, from the addresses of a few programs."""
    stencil, vector = tiling.stencil_for(problem, config, style), config["vector"]
    source, result = roles_of(problem)
    places = _places(problem, stencil, vector, style)
    window, tile = (
        _addresses(problem, role, block, *places)
        for role, block in ((source, stencil.window), (result, stencil.tile))
    )
    # Each is [accesses, programs, warps, lanes].
    loads = np.concatenate([window, tile + 2**60 * (tile >= 0)]) if problem.kind == "wgrad" else window
    lines = _distinct(window // LINE_BYTES) + _distinct(tile // LINE_BYTES)
    sectors = _distinct(np.moveaxis(loads, 1, 0).reshape(_SAMPLED_PROGRAMS, -1) // SECTOR_BYTES)
    if problem.kind != "wgrad":
        # A loop over slices stores once, which hardly counts.
        sectors += _distinct(tile // SECTOR_BYTES) * (not any(style.spacing))
        lines -= _distinct(tile // LINE_BYTES) * any(style.spacing)
    traffic = Traffic(lines, sectors * SECTOR_BYTES).times(1 / window[0].size)
    return total(
        traffic, filter_traffic(problem, config, style).times(tiling.loads_filter_each_tile(problem, style))
    )


def filter_traffic(problem: ConvProblem, config: Config, style: Style) -> Traffic:
    """Of one thread that loads its filters."""
    groups = _places(problem, tiling.stencil_for(problem, config, style), config["vector"], style)[1]
    filters = groups * (problem.geometry.y_width * problem.w.strides[0] * problem.dtype.itemsize)
    return Traffic(group_taps(problem) * _distinct(filters // LINE_BYTES) / groups.size)


def _places(problem: ConvProblem, stencil: Stencil, vector: int, style: Style) -> tuple[np.ndarray, ...]:
    """As `place_threads`: the sample, the first group and the tile of some threads."""
    counts = tile_counts(stencil.tile, _size(problem, roles_of(problem)[1]))
    spread = [1, *counts[1:]] if style.sliding else counts
    # Programs that lie a prime apart meet every kind of edge.
    thread = np.arange(_SAMPLED_PROGRAMS)[:, None, None] * 37 * _WARPS * LANES
    thread = thread + np.arange(_WARPS * LANES).reshape(_WARPS, LANES)
    vectors, tiles = problem.geometry.groups // vector, math.prod(spread)
    if has_adjacent_channels(problem):
        sample, group, tile = thread // vectors // tiles, thread % vectors, thread // vectors % tiles
    else:
        sample, group, tile = thread // tiles // vectors, thread // tiles % vectors, thread % tiles
    first, *others = np.unravel_index(tile.ravel(), spread)
    first = first + counts[0] // 2 * style.sliding
    return sample, group * vector, *(index.reshape(thread.shape) for index in (first, *others))


def _addresses(problem: ConvProblem, role: Role, block: Cells, *place: np.ndarray) -> np.ndarray:
    """The byte that each access of each thread starts at, or -1 where it is masked."""
    sample, group, *tile = place
    outer, channel, *strides = problem.layout(role).strides
    lane, *offsets = np.array(list(itertools.product(range(block.lanes), *block.offsets))).T[
        ..., None, None, None
    ]
    at, is_inside = sample * outer + (group * block.lanes + lane) * channel, np.True_
    for axis, size in enumerate(_size(problem, role)):
        cell = tile[axis] * block.step[axis] + offsets[axis]
        at, is_inside = at + cell * strides[axis], is_inside & (cell >= 0) & (cell < size)
    return np.where(is_inside, at * problem.dtype.itemsize, -1)


def _distinct(units: np.ndarray) -> int:
    """The different values along the last axis, summed over the others. -1 does not count."""
    return int(np.count_nonzero(np.diff(np.sort(units), prepend=-1)))


def _size(problem: ConvProblem, role: Role) -> tuple[int, ...]:
    if problem.geometry.rank > 1:
        return problem.shape(role)[2:]
    return (_LINE * (problem.geometry.stride[0] if role == "x" else 1),)


def _cost(problem: ConvProblem, config: Config, style: Style) -> float:
    """The whole problem's issue slots, or L1's or L2's time if that is more. It favours small threads."""
    stencil, vector, taps = tiling.stencil_for(problem, config, style), config["vector"], group_taps(problem)
    loaded = tiling.loaded_registers(problem, stencil.window, vector)
    filter_loads = taps * tiling.loads_filter_each_tile(problem, style)
    instructions = (
        stencil.products * vector + filter_loads * (vector + 1) + loaded + (20 if style.sliding else 60)
    )
    is_loop = any(style.spacing) and problem.kind != "wgrad"
    blocks = (stencil.window,) if is_loop else (stencil.window, stencil.tile)
    l1_bytes = 4.0 * filter_loads
    for block in blocks:
        widths = [run * vector * problem.dtype.itemsize for run in block.runs]
        instructions += (
            block.cells * vector + 2 * block.accesses + block.rows * (4 + sum(w < 4 for w in widths))
        )
        l1_bytes += block.rows * sum(max(width, 4) for width in widths)
    tiles = math.prod(tile_counts(stencil.tile, _size(problem, roles_of(problem)[1]))) / vector
    if has_adjacent_channels(problem):
        slots = max(instructions, l1_bytes) + 0.1 * l1_bytes
    else:
        wavefronts, l2_bytes = traffic_of(problem, config, style)
        on_chip = instructions, max(wavefronts * ISSUED, l1_bytes), l2_bytes / L2_BYTES * ISSUED
        cells = sum(math.prod(_size(problem, role)) * problem.shape(role)[1] for role in ("x", "y"))
        in_memory = cells / problem.geometry.groups * problem.dtype.itemsize / DRAM_BYTES * ISSUED / tiles
        slots = max(*on_chip, 0 if any(style.spacing) else 0.7 * in_memory) + instructions
    # Loads that are all in flight together need their registers, and many warps hide latency.
    crowding = max((taps * vector + loaded) / 128, 1) ** (0.15 if taps > 32 else 1)
    return (
        slots
        * crowding
        * (1 + sum(block.accesses for block in blocks) / (600 if has_adjacent_channels(problem) else 1000))
        * tiles
    )
