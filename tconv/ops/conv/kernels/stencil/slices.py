"""Cuts a filter whose taps do not fit in registers into equal slices. The last may overhang it."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tconv.launch.sizes import Shape, ceil_div
from tconv.ops.conv.problem import ConvProblem

_ALIGNED_TAPS = 8


class Slices(NamedTuple):
    number: int
    counts: Shape
    taps: Shape
    """Of one slice, along each axis."""
    kernel: Shape
    spacing: Shape
    """Source cells from one slice's window to the next one's. 0 on an axis that is not cut."""

    def part(self, problem: ConvProblem) -> ConvProblem:
        """The problem of the first slice."""
        return problem._replace(geometry=problem.geometry._replace(kernel=self.taps))


def by_rows(problem: ConvProblem, is_cut: bool) -> Slices:
    """One slice, or one for each tap of the first axis."""
    first, *others = problem.geometry.kernel
    return _slices(problem, (1 if is_cut and others else first, *others))


def of_at_most(problem: ConvProblem, most: int) -> Slices:
    """Slices of about `most` taps for all of a group's channels, with whole rows where those fit."""
    geometry, taps = problem.geometry, []
    room = max(most // (geometry.x_width * geometry.y_width), 1)
    # In dgrad a slice holds whole periods of the stride, so that all have one stencil.
    periods = [
        stride // math.gcd(stride, dilation) if problem.kind == "dgrad" else 1
        for stride, dilation in zip(geometry.stride, geometry.dilation, strict=True)
    ]
    for axis in reversed(range(geometry.rank)):
        size, period = geometry.kernel[axis], periods[axis]
        fair = max(room // math.prod(periods[:axis]), 1)
        if axis == geometry.rank - 1 and fair >= _ALIGNED_TAPS * period:
            period *= _ALIGNED_TAPS  # Every slice's window is then as aligned as the first.
        count = 1 if size <= fair else ceil_div(size, max(fair // period, 1) * period)
        taps.append(min(ceil_div(ceil_div(size, count), period) * period, size))
        room = max(room // taps[-1], 1)
    return _slices(problem, tuple(reversed(taps)))


def _slices(problem: ConvProblem, taps: Shape) -> Slices:
    geometry = problem.geometry
    counts = tuple(map(ceil_div, geometry.kernel, taps))
    spacing = tuple(
        0 if count == 1 else -tap * dilation // stride if problem.kind == "dgrad" else tap * dilation
        for count, tap, dilation, stride in zip(counts, taps, geometry.dilation, geometry.stride, strict=True)
    )
    return Slices(math.prod(counts), counts, taps, geometry.kernel, spacing)


@triton.jit
def locate_slice(piece: tl.tensor, slices: Slices) -> tl.tuple:
    """Along each axis, a slice's first tap and how far its window lies from the first slice's."""
    first: tl.tuple = ()
    shift: tl.tuple = ()
    for a in tl.static_range(len(slices.counts) - 1, -1, -1):
        first = (piece % slices.counts[a] * slices.taps[a],) + first
        shift = (piece % slices.counts[a] * slices.spacing[a],) + shift
        piece = piece // slices.counts[a]
    return first, shift
