"""Reads x's rows in vectors where the stride is even, with no copy.

The cells under a filter's row lie side by side, and at an even stride every pixel's start equally aligned.
So the taps go innermost on the GEMM's axis, and each row of the filter is padded to whole aligned runs.
"""

import math
from typing import NamedTuple

from tconv.launch.layout import VECTOR_BYTES
from tconv.launch.sizes import ceil_div
from tconv.launch.traffic import Access
from tconv.ops.conv.problem import ConvProblem


class Unfolding(NamedTuple):
    run: int = 0
    """The cells that one access takes. 0 is no unfolding: the channels lie innermost."""
    lead: int = 0
    """The cells of a padded row before its first tap."""
    row: int = 0
    cells: int = 0
    """Those of one channel's padded filter."""


def can_unfold(problem: ConvProblem) -> bool:
    """No length or alignment changes this."""
    geometry = problem.geometry
    return (
        problem.kind != "dgrad"
        and geometry.stride[-1] % 2 == 0
        and geometry.dilation[-1] == problem.x.strides[-1] == 1 < geometry.kernel[-1]
        and problem.w.is_dense(geometry.w_shape, channels_last=False)
    )


def unfolding_of(problem: ConvProblem) -> Unfolding:
    """With the longest run that pads a row by at most a quarter, or else by the least."""
    geometry, taps = problem.geometry, problem.geometry.kernel[-1]
    most = problem.x.row_alignment(
        geometry.x_shape, math.gcd(geometry.stride[-1], VECTOR_BYTES // problem.dtype.itemsize)
    )
    for run in (run for run in (8, 4, 2, 1) if run <= most):
        lead = -geometry.padding[-1] % run
        row = ceil_div(lead + taps, run) * run
        if row <= 1.25 * taps or run == 2:
            break
    return Unfolding(run, lead, row, geometry.taps // taps * row)


def access_of(problem: ConvProblem, unfolding: Unfolding) -> Access:
    return Access(
        problem.dtype.itemsize,
        unfolding.run,
        unfolding.row,
        reuse=unfolding.row / problem.geometry.stride[-1],
    )
