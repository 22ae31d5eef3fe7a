"""From a range of sizes for a model's input to the range that each of its layers then sees.

After layers whose strides multiply to k, an input that grows by d cells makes a layer's grow by d / k,
rounded up or down. A workload has neither the dense layers nor the poolings, so k is read off the ratio of
the recorded sizes.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

from tconv.launch.sizes import Shape
from tconv.workloads.ranges import Box

# Layers without padding crop their inputs. That may take a ratio this far from its power of two, and after a
# stride of another kind it may cost this many cells.
_MOST_CROPPED, _CROPPED_CELLS = Fraction(5, 4), 3


def scaled(box: Box, recorded: Shape, sizes: Sequence[Shape]) -> list[Box]:
    """`sizes` are the layers', in the order of their calls, for an input of the size `recorded`."""
    axes = [
        _along_axis(low, high, then, [size[axis] for size in sizes])
        for axis, (low, high, then) in enumerate(zip(*box, recorded, strict=True))
    ]
    return [Box(*zip(*ends, strict=True)) for ends in zip(*axes, strict=True)]


def _along_axis(least: int, most: int, recorded: int, sizes: Sequence[int]) -> list[tuple[int, int]]:
    found, coarsest = [], Fraction(1)
    for size in sizes:
        ratios, ends = _ratios(size, recorded), []
        for ratio in ratios:
            # A layer that follows an upsampling changes in the steps of the coarsest one before it.
            grain = min(ratio, coarsest)
            ends.append(size + math.floor(math.floor((least - recorded) * grain) / grain * ratio))
            ends.append(size + math.ceil(math.ceil((most - recorded) * grain) / grain * ratio))
        if size > 1:  # One cell may come from a global pooling, which sets no other layer's size.
            coarsest = min(coarsest, *ratios)
        found.append((max(min(ends), 1), max(*ends, 1)))
    return found


def _ratios(size: int, recorded: int) -> list[Fraction]:
    """What 1 / k may be: a power of two that gives `size`, or else anything that does."""
    exponent = math.log2(size / recorded)
    powers = [Fraction(2) ** rounded(exponent) for rounded in (math.floor, math.ceil)]
    if exact := [power for power in powers if abs(size - recorded * power) < 1]:
        return exact
    if size % recorded == 0:
        return [Fraction(size, recorded)]
    near = [power for power in powers if 1 / _MOST_CROPPED <= power * recorded / size <= _MOST_CROPPED]
    return [Fraction(size - 1, recorded), Fraction(size + _CROPPED_CELLS, recorded), *near]
