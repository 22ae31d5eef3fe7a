"""Filters unrolled over a tile in registers, as the depthwise and the narrow kernels hold them."""
