"""Finds the few sizes of a range that stand for all of them.

A cache key depends on a size through the power of two that it rounds up to. A binary depends on the powers of
two that divide the tensors' sizes and strides, and on the size itself only while one tile may cover it. So
each axis falls into a few *classes* of like sizes, and a *cell* has one class of each axis.

What still changes within a cell changes at a threshold: a weight gradient's sum gets a second split, or the
saving of an entry gets too small. `turning_points` finds those by bisection.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from tconv import ops
from tconv.launch.sizes import Shape, next_power_of_2
from tconv.launch.tensors import TensorSpec
from tconv.runtime.layer import Layer
from tconv.workloads.ranges import Box

LayerAt = Callable[[Shape], Layer | None]
"""Gives None for a size that is too small for the layer's filter."""

# No kernel has a longer tile in registers, or asks for a greater alignment.
_TILE = _ALIGNMENT = 16


@dataclasses.dataclass(frozen=True)
class SizeClass:
    """The sizes up to `most` that lie a whole number of periods after one of the `firsts`, in order."""

    firsts: Sequence[int]
    period: int
    most: int

    def __len__(self) -> int:
        return sum((self.most - first) // self.period + 1 for first in self.firsts)

    def __getitem__(self, index: int) -> int:
        periods, at = divmod(index, len(self.firsts))
        return self.firsts[at] + periods * self.period


Cell = tuple[SizeClass, ...]


def classes(layer_at: LayerAt, box: Box, strides: Shape) -> list[list[SizeClass]]:
    """Those of each axis."""
    # An odd size on the other axes hides no alignment in a product.
    others = tuple(cells | 1 for cells in box.most)

    def along(axis: int) -> Callable[[int], Layer | None]:
        return lambda cells: layer_at((*others[:axis], cells, *others[axis + 1 :]))

    axes = enumerate(zip(*box, strides, strict=True))
    return [list(_classes_along(along(axis), *limits)) for axis, limits in axes]


def largest(cell: Cell) -> Shape:
    return tuple(sizes[len(sizes) - 1] for sizes in cell)


def count(cell: Cell) -> int:
    return math.prod(map(len, cell))


def turning_points(cell: Cell, outcome: Callable[[Shape], Hashable]) -> None:
    """Asks for the `outcome` of the cell's two ends, and of enough sizes between to meet every other."""
    pending = [[(0, len(sizes) - 1) for sizes in cell]]
    for spans in pending:
        ends = (tuple(sizes[span[end]] for sizes, span in zip(cell, spans, strict=True)) for end in (0, 1))
        if len(set(map(outcome, ends))) > 1:
            axis = max(range(len(spans)), key=lambda axis: spans[axis][1] - spans[axis][0])
            low, high = spans[axis]
            halves = (low, (low + high) // 2), ((low + high) // 2 + 1, high)
            pending += [[*spans[:axis], half, *spans[axis + 1 :]] for half in halves]


def _classes_along(
    layer_at: Callable[[int], Layer | None], least: int, most: int, stride: int
) -> Iterator[SizeClass]:
    def scale(cells: int) -> tuple[int, ...]:
        """Never falls as the size grows."""
        sizes = (size for spec in _tensors(layer_at(cells)) for size in spec.shape)
        return tuple(size if size <= _TILE else next_power_of_2(size) for size in sizes)

    period = _ALIGNMENT * stride
    while least <= most:
        end = least + bisect.bisect_right(range(least, most + 1), scale(least), key=scale)
        firsts: dict[Hashable, list[int]] = {}
        for cells in range(least, min(least + period, end)):
            if layer := layer_at(cells):
                # A strided input gradient has a phase of this many cells.
                phase = math.gcd(-(-cells // stride), _ALIGNMENT)
                firsts.setdefault((phase, _likeness(layer)), []).append(cells)
        yield from (SizeClass(sizes, period, end - 1) for sizes in firsts.values())
        least = end


def _likeness(layer: Layer) -> Hashable:
    keys = (ops.op_of(problem).key(problem) for problem in map(layer.problem, layer.passes))
    numbers = itertools.chain.from_iterable(spec.shape + spec.strides for spec in _tensors(layer))
    return *keys, *(math.gcd(number, _ALIGNMENT) for number in numbers)


def _tensors(layer: Layer | None) -> list[TensorSpec]:
    problems = map(layer.problem, layer.passes) if layer else ()
    return [spec for problem in problems for spec in problem.tensors if spec.is_present]
