"""The convolutions' families. Importing this package imports Triton."""

from tconv.launch.family import Family
from tconv.ops.conv.kernels import activation_gradient
from tconv.ops.conv.kernels.depthwise import banded, banded_wgrad, line, loop, plane, slide, tile
from tconv.ops.conv.kernels.depthwise import wgrad as depthwise_wgrad
from tconv.ops.conv.kernels.gemm import gather_family, wgrad_family
from tconv.ops.conv.kernels.narrow import stream
from tconv.ops.conv.kernels.narrow import wgrad as narrow_wgrad

FAMILIES: tuple[Family, ...] = (
    activation_gradient.FAMILY,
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
