"""How many groups share a dot, and the stencil of their tiles."""

import math
from typing import NamedTuple

from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.traffic import LINE_BYTES, Access, Traffic, total
from tconv.ops.conv.kernels.stencil.stencil import Axis, Stencil, channel_axis, multiply_out, roles_of
from tconv.ops.conv.problem import ConvProblem

_LEAST_SIDE = 16
"""Of a tensor core's operand."""


class Side(NamedTuple):
    """One tensor's channels. A block of groups has `used` of them, in a tile of `padded`."""

    total: int
    width: int
    used: int
    padded: int


class Packing(NamedTuple):
    blocks: int
    groups: int
    x: Side
    y: Side

    @property
    def matrix(self) -> int:
        return self.x.padded * self.y.padded


def is_narrow(problem: ConvProblem) -> bool:
    geometry = problem.geometry
    widths = (geometry.x_width, geometry.y_width)
    return geometry.rank > 1 and problem.dtype.itemsize == 2 and min(widths) > 1 and max(widths) <= 32


def has_packed_groups(problem: ConvProblem) -> bool:
    """Whether the problem is one that these kernels are for, among those that they can do."""
    geometry = problem.geometry
    return (
        geometry.groups > 1 and geometry.taps > 1 and max(geometry.x_width, geometry.y_width) <= _LEAST_SIDE
    )


def packing_for(problem: ConvProblem) -> Packing:
    geometry = problem.geometry
    groups = min(max(_LEAST_SIDE // max(geometry.x_width, geometry.y_width), 1), geometry.groups)
    x, y = (
        Side(
            geometry.groups * width, width, groups * width, max(next_power_of_2(groups * width), _LEAST_SIDE)
        )
        for width in (geometry.x_width, geometry.y_width)
    )
    return Packing(ceil_div(geometry.groups, groups), groups, x, y)


def stencil_of(problem: ConvProblem, axes: list[Axis]) -> Stencil:
    """A window's cells are [POSITIONS, CHANNELS]. So are the tile's, but in wgrad they are transposed."""
    transposed = problem.kind == "dgrad"
    window, tile, terms = multiply_out((channel_axis(transposed, 1, 1), *axes))
    source, result = (problem.y, problem.x) if transposed else (problem.x, problem.y)
    return Stencil(
        window._replace(thread_axis=-1 if source.strides[1] == 1 else 0),
        tile._replace(thread_axis=-1 if result.strides[1] == 1 else int(problem.kind == "wgrad")),
        terms,
    )


def trip_traffic(problem: ConvProblem, stencil: Stencil, positions: int) -> Traffic:
    """Of one program's window and tile."""
    packing, itemsize = packing_for(problem), problem.dtype.itemsize
    source, result = roles_of(problem)
    parts = []
    for role, block in ((source, stencil.window), (result, stencil.tile)):
        channels, layout = getattr(packing, role).used, problem.layout(role)
        if layout.strides[1] == 1:
            access = Access(
                itemsize, layout.run_along(problem.shape(role), [1], math.gcd(channels, 8)), channels
            )
        else:
            row = min(positions, ceil_div(problem.shape(role)[-1], block.step[-1]))
            access = Access(itemsize, 1, row, block.step[-1], max(len(block.runs) / block.step[-1], 1))
        is_stored = block is stencil.tile and problem.kind != "wgrad"
        staged = Traffic(itemsize / LINE_BYTES * (1 + is_stored))
        parts.append(
            total(access.store() if is_stored else access.load(), staged).times(block.cells * channels)
        )
    return total(*parts).times(positions)
