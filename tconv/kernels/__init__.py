"""The kernel families. Importing this package imports Triton."""

from tconv.conv.problem import Problem
from tconv.hardware.device import Device
from tconv.kernels.depthwise import banded, banded_wgrad, line, loop, plane, slide, tile
from tconv.kernels.depthwise import wgrad as depthwise_wgrad
from tconv.kernels.gemm import gather_family, wgrad_family
from tconv.kernels.narrow import stream
from tconv.kernels.narrow import wgrad as narrow_wgrad
from tconv.launch.family import Choice, Family

__all__: list[str] = []

FAMILIES = (
    plane.FAMILY,
    banded.FAMILY,
    banded_wgrad.FAMILY,
    line.FAMILY,
    line.WGRAD_FAMILY,
    slide.FAMILY,
    tile.FAMILY,
    loop.FAMILY,
    depthwise_wgrad.FAMILY,
    stream.FAMILY,
    narrow_wgrad.FAMILY,
    gather_family.FAMILY,
    wgrad_family.FAMILY,
)
"""Most specialised first. The last two take every valid problem between them."""


def families_for(problem: Problem) -> list[Family]:
    return [family for family in FAMILIES if family.supports(problem)]


def default_choice(problem: Problem, device: Device) -> Choice:
    family = next(family for family in FAMILIES if family.suits(problem) and family.supports(problem))
    return Choice(family, family.default(problem, device))


def all_choices(problem: Problem, device: Device) -> list[Choice]:
    families = families_for(problem)
    return [Choice(family, config) for family in families for config in family.space(problem, device)]
