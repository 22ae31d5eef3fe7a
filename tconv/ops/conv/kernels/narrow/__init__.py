"""Narrow groups on tensor cores, several groups to a dot.

These layers are memory-bound, and an implicit GEMM reads their input once for each tap. So they take
the depthwise kernels' stencils and walks instead, with a dot in the place of each multiply-add: a
cell is a [POSITIONS, CHANNELS] tile, and a tap a block-diagonal matrix.
"""
