"""The copies that the register kernels make where their tensors do not lie alike.

Their threads follow the channels if either tensor has those adjacent. In the other tensor every thread would
then have a line of its own, for each cell of its window.
"""

import math
from collections.abc import Callable

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Family
from tconv.ops.conv.kernels.common.copying import CHANNELS, ROWS, Offers, conversions, with_copies
from tconv.ops.conv.kernels.depthwise.tiling import group_taps, has_adjacent_channels
from tconv.ops.conv.problem import ConvProblem, Role

_LEAST_CHANNELS = 8
_TINY_SIDE, _MANY_TAPS = 8, 64


def with_better_layouts(
    family: Family[ConvProblem], repacks: Callable[[ConvProblem], bool] = lambda problem: False
) -> Family[ConvProblem]:
    """`repacks` says whether the default copies the weight, so that threads load their filters together."""

    def wanted(problem: ConvProblem, info: DeviceInfo) -> list[str]:
        if problem.kind != "wgrad":
            return ["convert", "repack"] if repacks(problem) else ["convert"]
        if not _is_mixed(problem):
            return ["convert_x", "convert_y"] if group_taps(problem) > _MANY_TAPS else []
        # The smaller of the two, and of equals the one that then needs no aligned rows.
        roles: tuple[Role, Role] = ("y", "x") if problem.is_pixel_major("x") else ("x", "y")
        by_rows, by_pixels = (math.prod(problem.shape(role)) for role in roles)
        return [f"convert_{roles[by_rows > 1.5 * by_pixels]}"]

    return with_copies(family, _offers, wanted)


def _offers(problem: ConvProblem) -> Offers:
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


def _is_mixed(problem: ConvProblem) -> bool:
    # A gradient that was expanded from one value has no layout, and costs next to nothing to read.
    are_rows = 1 in (problem.x.strides[-1], problem.y.strides[-1])
    return has_adjacent_channels(problem) and are_rows and _axis_of(problem, "x") != _axis_of(problem, "y")


def _axis_of(problem: ConvProblem, role: Role) -> int:
    return CHANNELS if problem.is_pixel_major(role) else ROWS
