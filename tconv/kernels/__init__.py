"""The kernel families. Importing this package imports Triton."""

from tconv.cache.entry import Entry
from tconv.hardware.device import Device
from tconv.kernels.depthwise import (
    banded,
    banded_wgrad,
    fused_backward,
    fused_forward,
    line,
    loop,
    plane,
    slide,
    tile,
)
from tconv.kernels.depthwise import wgrad as depthwise_wgrad
from tconv.kernels.gemm import gather_family, wgrad_family
from tconv.kernels.narrow import stream
from tconv.kernels.narrow import wgrad as narrow_wgrad
from tconv.kernels.short import backward
from tconv.launch.family import Choice, Family
from tconv.launch.tensors import Work

__all__: list[str] = []

FAMILIES: tuple[Family, ...] = (
    backward.FAMILY,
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
"""Most specialised first. The last two take every convolution between them."""

FUSED_FAMILIES: tuple[Family, ...] = (fused_forward.FAMILY, fused_backward.FAMILY)
"""Those of a layer with its batch norms."""


def families_for(problem: Work) -> list[Family[Work]]:
    return [family for family in (*FAMILIES, *FUSED_FAMILIES) if family.supports(problem)]


def default_choice(problem: Work, device: Device) -> Choice:
    family = next(family for family in families_for(problem) if family.suits(problem))
    return Choice(family, family.default(problem, device))


def all_choices(problem: Work, device: Device) -> list[Choice]:
    families = families_for(problem)
    return [Choice(family, config) for family in families for config in family.space(problem, device)]


def is_retired(entry: Entry) -> bool:
    """Whether the entry names a family that is gone, or that has been revised since."""
    known = [(None, None), *((family.name, family.revision) for family in (*FAMILIES, *FUSED_FAMILIES))]
    return (entry.family, entry.revision) not in known
