"""The families of a layer with its batch norms. Importing this package imports Triton."""

from tconv.launch.family import Family
from tconv.ops.conv_norm.kernels import fused_backward, fused_forward

FAMILIES: tuple[Family, ...] = (fused_forward.FAMILY, fused_backward.FAMILY)
