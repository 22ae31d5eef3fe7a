"""Loads the tiles of a block of narrow groups."""

import triton
import triton.language as tl

from tconv.ops.conv.kernels.narrow.packing import Side


@triton.jit
def block_channels(block: tl.tensor, lane: tl.tensor, side: Side) -> tl.tuple:
    """The channels of a block's lanes, and which of them exist."""
    channels = block * side.used + lane
    if side.used == side.padded and side.total % side.used == 0:
        return channels, tl.full((1, 1), True, tl.int1)
    else:
        return channels, (lane < side.used) & (channels < side.total)


@triton.jit
def add_dots(sums: tl.tuple, left: tl.tuple, right: tl.tuple, terms: tl.tuple) -> tl.tuple:
    """Adds `left[i] @ right[j]` to each sum, for each (i, j) in its terms."""
    added: tl.tuple = ()
    for s in tl.static_range(len(terms)):
        total = sums[s]
        for t in tl.static_range(len(terms[s])):
            total = tl.dot(left[terms[s][t][0]], right[terms[s][t][1]], total)
        added += (total,)
    return added
