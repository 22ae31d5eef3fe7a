"""Narrow groups on tensor cores, several groups to a dot.

These layers are memory-bound, and an implicit GEMM reads their input once for each tap. So they take
the depthwise kernels' stencils and walks instead, with a dot in the place of each multiply-add: a
cell is a [POSITIONS, CHANNELS] tile, and a tap a block-diagonal matrix.

                a cell                   a tap              sums
              g0 g1 g2 g3           W0 .  .  .           g0 g1 g2 g3
     posi-  [ x  x  x  x ]    @     .  W1 .  .     ->  [ y  y  y  y ]     g: a group of 4 channels
     tions  [ x  x  x  x ]          .  .  W2 .         [ y  y  y  y ]     W: its 4x4 weights
                                    .  .  .  W3

The groups lie side by side to fill a dot's 16 channels. With the config key `columns`, one position covers
several neighbouring pixels, which share the cells that they load.
"""
