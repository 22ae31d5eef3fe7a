"""The copies that the register kernels make where their tensors do not lie alike.

Their threads follow the channels if either tensor has those adjacent. In the other tensor every thread would
then have a line of its own, for each cell of its window.
"""

import math
from collections.abc import Callable

from tconv.conv.problem import Problem, Role
from tconv.hardware.device import Device
from tconv.kernels.common.copying import CHANNELS, ROWS, Offers, conversions, with_copies
from tconv.kernels.depthwise.tiling import group_taps, has_adjacent_channels
from tconv.launch.family import Family

_LEAST_CHANNELS = 8
_TINY_SIDE, _MANY_TAPS = 8, 64


def with_better_layouts(
    family: Family[Problem], repacks: Callable[[Problem], bool] = lambda problem: False
) -> Family[Problem]:
    """`repacks` says whether the default copies the weight, so that threads load their filters together."""

    def wanted(problem: Problem, device: Device) -> list[str]:
        if problem.kind != "wgrad":
            return ["convert", "repack"] if repacks(problem) else ["convert"]
        if not _is_mixed(problem):
            return ["convert_x", "convert_y"] if group_taps(problem) > _MANY_TAPS else []
        # The smaller of the two, and of equals the one that then needs no aligned rows.
        roles: tuple[Role, Role] = ("y", "x") if problem.is_pixel_major("x") else ("x", "y")
        by_rows, by_pixels = (math.prod(problem.shape(role)) for role in roles)
        return [f"convert_{roles[by_rows > 1.5 * by_pixels]}"]

    return with_copies(family, _offers, wanted)


def _offers(problem: Problem) -> Offers:
    geometry = problem.geometry
    if geometry.groups < _LEAST_CHANNELS:
        return {}
    if problem.kind == "wgrad" and _is_mixed(problem):
        return {"convert_x": ("x", _axis_of(problem, "y")), "convert_y": ("y", _axis_of(problem, "x"))}
    if problem.kind == "wgrad":
        # The rows of a tiny plane are too short to be read along.
        is_tiny = geometry.rank > 1 and geometry.x_size[-1] <= _TINY_SIDE
        return conversions(problem, CHANNELS) if is_tiny else {}
    result = problem.roles[2]
    offers = conversions(problem, _axis_of(problem, result)) if _is_mixed(problem) else {}
    return offers | ({"repack": ("w", 0)} if problem.is_pixel_major(result) else {})


def _is_mixed(problem: Problem) -> bool:
    # A gradient that was expanded from one value has no layout, and costs next to nothing to read.
    are_rows = 1 in (problem.x.strides[-1], problem.y.strides[-1])
    return has_adjacent_channels(problem) and are_rows and _axis_of(problem, "x") != _axis_of(problem, "y")


def _axis_of(problem: Problem, role: Role) -> int:
    return CHANNELS if problem.is_pixel_major(role) else ROWS
