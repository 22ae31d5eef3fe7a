"""What the banded kernels share: a depthwise filter row as a matrix, and the strips that it multiplies.

Along the last axis, a filter row maps a window of source columns to a strip of result columns.
That map is a banded matrix, the same for every row of every sample of a channel, so tensor cores
can apply it to many rows at once. Most of it is zeros, which they multiply faster than the float32
units get through the rest.

          windows           band of (a b c)       strips
                              a . . .
     x x x x x x              b a . .             y y y y     a row for each sample,
     x x x x x x      @       c b a .      ->     y y y y     result row and strip
     x x x x x x              . c b a             y y y y
                              . . c b
                              . . . c                         .: zero

Those zeros turn an infinity or a NaN into NaNs outside its window. A leak always shows as a NaN, so
each kernel looks for one in its sums, and then does its part again, one real tap at a time.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import COPY_KEYS, Family
from tconv.launch.layout import VECTOR_BYTES
from tconv.launch.sizes import Shape, ceil_div
from tconv.launch.traffic import Access
from tconv.ops.conv.kernels.common.copying import ROWS, conversions, with_copies
from tconv.ops.conv.kernels.common.indexing import Indexer, View, inside, unravel
from tconv.ops.conv.kernels.common.reduce import WORKSPACE_BYTES
from tconv.ops.conv.problem import ConvProblem, Role


class Band(NamedTuple):
    """Per axis, tap k joins result cell r and source cell s if `r * stride + k * dilation - padding == s`.

    dgrad is written in these terms too, with its filter's steps reversed.
    """

    channels: int
    multiplier: int
    """Result channels for each source channel."""
    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: Shape
    lead: int
    """Columns from a window's aligned start to its strip's first one."""


class Rows(NamedTuple):
    """The rows of the dots: samples, by the result's leading axes, by strips."""

    number: Any
    sizes: Any


def is_bandable(problem: ConvProblem) -> bool:
    """Large 16-bit filters. A float32 band would round its operands, or gain nothing."""
    geometry = problem.geometry
    fits_pass = problem.kind != "dgrad" or (geometry.y_width == 1 and set(geometry.stride) == {1})
    return (
        fits_pass
        and geometry.x_width == 1
        and problem.dtype.itemsize == 2
        and 7 <= geometry.kernel[-1] <= 2048
        and geometry.stride[-1] * geometry.dilation[-1] <= 2
    )


def suits_bands(problem: ConvProblem) -> bool:
    """Past 100 taps in registers, or 24 in a row. A channels-last result is stored cell by cell."""
    geometry = problem.geometry
    roles: tuple[Role, ...] = ("x", "y") if problem.kind == "wgrad" else problem.roles[2:]
    along_rows = all(problem.layout(role).strides[-1] == 1 for role in roles)
    if problem.kind == "wgrad" and geometry.y_size[-1] < 16:
        return False  # Its strips would be mostly padding, and it has a direct kernel for any filter.
    return geometry.taps > 100 or (along_rows and geometry.kernel[-1] > 24)


def with_rows_copied(family: Family[ConvProblem]) -> Family[ConvProblem]:
    """Every row of the filter reads the operands again, so one copy beats gathering their cells."""

    def wanted(problem: ConvProblem, info: DeviceInfo) -> list[str]:
        # Copies of both leave a weight gradient no workspace to split its sum in, unless they are small.
        filter_rows = problem.geometry.y_channels * math.prod(problem.geometry.kernel[:-1])
        is_cramped = filter_rows < info.sms and 2 * problem.least_bytes > WORKSPACE_BYTES
        return ["convert", "convert_x"] if is_cramped and problem.x.strides[-1] != 1 else list(COPY_KEYS)

    return with_copies(family, lambda problem: conversions(problem, ROWS), wanted)


def row_access(problem: ConvProblem, role: Role, cells: int) -> Access:
    """For tiles that hold this many cells of each row."""
    pitch, width = problem.layout(role).strides[-1], problem.shape(role)[-1]
    return Access(
        problem.dtype.itemsize,
        row_run(problem, role),
        min(cells, width),
        max(pitch, 1),
        1 / min(max(pitch, 1), 16),
    )


def row_run(problem: ConvProblem, role: Role) -> int:
    """The cells of a row that one aligned access can take."""
    return problem.layout(role).row_alignment(problem.shape(role), VECTOR_BYTES // problem.dtype.itemsize)


def band_for(problem: ConvProblem, aligned_to: int, clamped: bool = False) -> Band:
    """With `clamped`, a row is one strip, whose window starts at column 0 instead of in the padding."""
    geometry = problem.geometry
    sign = -1 if problem.kind == "dgrad" else 1
    dilation, padding = (
        tuple(sign * value for value in values) for values in (geometry.dilation, geometry.padding)
    )
    halo = padding[-1] - min((geometry.kernel[-1] - 1) * dilation[-1], 0)
    lead = 0 if clamped else ceil_div(halo, aligned_to) * aligned_to
    return Band(
        geometry.y_channels, geometry.y_width, geometry.kernel, geometry.stride, dilation, padding, lead
    )


def rows_for(problem: ConvProblem, indexer: Indexer, role: Role, strip: int) -> tuple[Rows, int]:
    *sizes, width = problem.shape(role)[2:]
    sizes.append(ceil_div(width, strip))
    count = problem.geometry.batch * math.prod(sizes)
    return Rows(indexer.number(count), indexer.divisors(sizes)), count


@triton.jit
def locate_rows(row: tl.tensor, rows: Rows, result_view: View, STRIP: tl.constexpr) -> tl.tuple:
    """Each row's sample, its cell with the strip's first column last, and its offset in the result."""
    sample, cell = unravel(row, rows.sizes)
    corner: tl.tuple = ()
    offset = sample * result_view.outer
    for a in tl.static_range(len(cell)):
        corner += (cell[a] * (STRIP if a == len(cell) - 1 else 1),)
        offset += corner[a] * result_view.spatial[a]
    return sample, corner, offset


@triton.jit
def source_offset(sample: tl.tensor, corner: tl.tuple, view: View, band: Band) -> tl.tensor:
    """Of the source cell under each strip's first one, before padding and taps move it."""
    offset = sample * view.outer
    for a in tl.static_range(len(corner)):
        offset += corner[a] * band.stride[a] * view.spatial[a]
    return offset


@triton.jit
def step_down(corner: tl.tuple, filter_row: tl.tensor, mask: tl.tensor, view: View, band: Band) -> tl.tuple:
    """What one row of the filter adds to every `source_offset`, and `mask` less the rows in the padding."""
    offset = filter_row * 0
    for a in tl.static_range(len(corner) - 2, 0, -1):
        shift = filter_row % band.kernel[a] * band.dilation[a] - band.padding[a]
        filter_row = filter_row // band.kernel[a]
        offset += shift * view.spatial[a]
        mask &= inside(corner[a] * band.stride[a] + shift, view.size[a])
    if len(corner) > 1:
        # Masked cells move far out of range, once for a whole loop, which is left one comparison a load.
        top = tl.where(mask, corner[0] * band.stride[0], -(1 << (filter_row.dtype.primitive_bitwidth - 1)))
        shift = filter_row * band.dilation[0] - band.padding[0]
        offset += shift * view.spatial[0]
        mask = inside(top + shift, view.size[0])
    return offset, mask


@triton.jit
def load_cells(
    source: tl.tensor,
    view: View,
    band: Band,
    sample: tl.tensor,
    corner: tl.tuple,
    filter_row: tl.tensor,
    along: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """The source cells that lie `along` from each strip's corner, at one row of the filter."""
    LAST: tl.constexpr = len(corner) - 1
    mask &= inside(corner[LAST] * band.stride[LAST] + along, view.size[LAST])
    down, mask = step_down(corner, filter_row, mask, view, band)
    return tl.load(
        source + (source_offset(sample, corner, view, band) + down) + along * view.spatial[LAST], mask, 0.0
    )


@triton.jit
def as_columns(values: tl.tuple) -> tl.tuple:
    columns: tl.tuple = ()
    for i in tl.static_range(len(values)):
        columns += (values[i][:, None],)
    return columns


@triton.jit
def filter_row_offset(filter_row: tl.tensor, view: View) -> tl.tensor:
    offset = filter_row * 0
    for a in tl.static_range(len(view.size) - 2, -1, -1):
        offset += filter_row % view.size[a] * view.spatial[a]
        filter_row = filter_row // view.size[a]
    return offset
