"""The loop of a wgrad kernel that sweeps over tiles of y, with a window of x for each.

A tile that would overhang the edge of y steps back instead, with the cells that its neighbour owns
masked. So no zero from beyond y ever meets x, where it would carry a NaN into the wrong taps.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config
from tconv.launch.sizes import Shape, ceil_div
from tconv.ops.conv.kernels.common.indexing import Indexer, View
from tconv.ops.conv.kernels.common.reduce import split_steps
from tconv.ops.conv.kernels.stencil.registers import cell_masks, cell_pointers, load_runs
from tconv.ops.conv.kernels.stencil.stencil import Cells, Stencil
from tconv.ops.conv.problem import ConvProblem


class Sweep(NamedTuple):
    tiles: Any
    split_tiles: Any
    counts: Any
    last_corner: Any
    stride: Shape


def plan_sweep(
    problem: ConvProblem,
    indexer: Indexer,
    stencil: Stencil,
    counts: list[int],
    trip_tiles: int,
    programs: int,
    config: Config,
    info: DeviceInfo,
) -> tuple[Sweep, int, float]:
    """The sweep, its number of splits and their mean trips, if each split takes `programs`."""
    geometry = problem.geometry
    tiles = geometry.batch * math.prod(counts)
    steps = ceil_div(tiles, trip_tiles)
    splits, each = split_steps(problem, info, steps, programs, config["warps_per_sm"] // config["warps"])
    *others, last = (size - step for size, step in zip(geometry.y_size, stencil.tile.step, strict=True))
    aligned = math.gcd(last, max(stencil.tile.runs + stencil.window.runs))
    last_corner = (*map(indexer.number, others), indexer.number(last, aligned))
    sweep = Sweep(
        indexer.number(tiles),
        indexer.number(each * trip_tiles),
        indexer.divisors(counts),
        last_corner,
        geometry.stride,
    )
    return sweep, splits, steps / splits


@triton.jit
def load_gradients(
    y: tl.tensor,
    view: View,
    block: Cells,
    sweep: Sweep,
    sample: tl.tensor,
    groups: tl.tensor,
    tile: tl.tuple,
    live: tl.tensor,
) -> tl.tuple:
    """A tile's runs of y."""
    corner = _corner(tile, block.step, sweep.last_corner)
    overlap: tl.tuple = ()
    for a in tl.static_range(len(tile)):
        overlap += (corner[a] - tile[a] * block.step[a],)
    pointers = cell_pointers(y, view, block, sample, groups, corner)
    return load_runs(pointers, cell_masks(block, overlap, view.size, live), block.runs)


@triton.jit
def load_window(
    x: tl.tensor,
    view: View,
    stencil: Stencil,
    sweep: Sweep,
    sample: tl.tensor,
    groups: tl.tensor,
    tile: tl.tuple,
    live: tl.tensor,
    shift: tl.tuple,
) -> tl.tuple:
    """The runs of x that a tile meets, under the slice of the filter that lies `shift` from the first."""
    y_corner = _corner(tile, stencil.tile.step, sweep.last_corner)
    corner: tl.tuple = ()
    for a in tl.static_range(len(tile)):
        corner += (y_corner[a] * sweep.stride[a] + shift[a],)
    pointers = cell_pointers(x, view, stencil.window, sample, groups, corner)
    return load_runs(pointers, cell_masks(stencil.window, corner, view.size, live), stencil.window.runs)


@triton.jit
def _corner(tile: tl.tuple, step: tl.tuple, last: tl.tuple) -> tl.tuple:
    corner: tl.tuple = ()
    for a in tl.static_range(len(tile)):
        if step[a] > 1:
            corner += (tl.minimum(tile[a] * step[a], last[a]),)
        else:
            corner += (tile[a] * step[a],)
    return corner
