"""The families of a 1x1 layer with its batch norms. Importing this package imports Triton."""

from tconv.launch.family import Family
from tconv.ops.pointwise.kernels import backward, product

FAMILIES: tuple[Family, ...] = (product.FAMILY, backward.FAMILY)
