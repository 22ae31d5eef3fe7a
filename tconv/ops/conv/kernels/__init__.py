"""The kernel families. Importing this package imports Triton."""

from tconv.cache.entry import Entry
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate, Family
from tconv.launch.tensors import Problem
from tconv.ops.causal.kernels import backward
from tconv.ops.conv.kernels.depthwise import banded, banded_wgrad, line, loop, plane, slide, tile
from tconv.ops.conv.kernels.depthwise import wgrad as depthwise_wgrad
from tconv.ops.conv.kernels.gemm import gather_family, wgrad_family
from tconv.ops.conv.kernels.narrow import stream
from tconv.ops.conv.kernels.narrow import wgrad as narrow_wgrad
from tconv.ops.conv_norm.kernels import fused_backward, fused_forward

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


def families_for(problem: Problem) -> list[Family[Problem]]:
    return [family for family in (*FAMILIES, *FUSED_FAMILIES) if family.supports(problem)]


def default_candidate(problem: Problem, device: DeviceInfo) -> Candidate:
    family = next(family for family in families_for(problem) if family.suits(problem))
    return Candidate(family, family.default(problem, device))


def all_candidates(problem: Problem, device: DeviceInfo) -> list[Candidate]:
    families = families_for(problem)
    return [Candidate(family, config) for family in families for config in family.space(problem, device)]


def is_retired(entry: Entry) -> bool:
    """Whether the entry names a family that is gone, or that has been revised since."""
    known = [(None, None), *((family.name, family.revision) for family in (*FAMILIES, *FUSED_FAMILIES))]
    return (entry.family, entry.revision) not in known
