"""Cuts a pass into blocks that torch can compute in float64 within a fixed amount of memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from tconv.hardware import cudnn
from tconv.launch.sizes import Shape
from tconv.ops.conv import reference
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.problem import ROLES, ConvSpec, Pass, Role, shape_of

MOST_ELEMENTS = 2**21
"""Of one tensor in a block: 16 MiB in float64. A comparison holds about ten such tensors at once."""


def channel_slices(channels: int, cells: int) -> list[slice]:
    """For a depthwise pass with several results, which holds four times the tensors of a plain one."""
    step = max(MOST_ELEMENTS // (4 * cells), 1)
    return [slice(start, start + step) for start in range(0, channels, step)]


class Block(NamedTuple):
    """A smaller convolution, with the first cell of each of its tensors within the whole ones."""

    geometry: Geometry
    x: Shape
    w: Shape
    y: Shape

    @classmethod
    def whole(cls, geometry: Geometry) -> "Block":
        return cls(geometry, *[(0,) * (geometry.rank + 2)] * 3)

    def of(self, tensor: Tensor, role: Role) -> Tensor:
        """The block's part of a whole tensor."""
        return tensor[self.slices(role)]

    def slices(self, role: Role) -> tuple[slice, ...]:
        axes = zip(getattr(self, role), shape_of(self.geometry, role), strict=True)
        return tuple(slice(start, start + size) for start, size in axes)

    def channels_of(self, values: Tensor, role: Role) -> Tensor:
        """The block's part of a bias or of slopes."""
        return values.narrow(0, getattr(self, role)[1], shape_of(self.geometry, role)[1])

    def moved(self, role: Role, axis: int, cells: int) -> "Block":
        start = list(getattr(self, role))
        start[axis] += cells
        return self._replace(**{role: tuple(start)})  # type: ignore[arg-type]


def expected_results(
    kind: Pass, geometry: Geometry, first: Tensor, second: Tensor, bias: Tensor | None
) -> Iterator[tuple[Block, Tensor]]:
    """Blocks that cover the result once, each with its values in float64. wgrad ignores the bias."""
    first_role, second_role, result_role = ROLES[kind]

    def in_float64(block: Block) -> Tensor:
        # As a forward layer's passes: where torch has no library for float64, as on ROCm, its transposed
        # convolution loops over the groups and samples of a depthwise layer.
        run = reference.bind(ConvSpec("fprop", block.geometry, ()), kind)
        with cudnn.benchmark(False):  # cuDNN's trials would take long, and decide nothing.
            return run(block.of(first, first_role).double(), block.of(second, second_role).double(), None)

    for filters in _by_weight(Block.whole(geometry), kind):
        if kind == "wgrad":
            yield filters, sum(map(in_float64, _by_data(filters, kind)))  # type: ignore[misc]
            continue
        for block in _by_data(filters, kind):
            sums = in_float64(block)
            if bias is not None:
                sums = sums + block.channels_of(bias, result_role).view(-1, *[1] * geometry.rank)
            yield block, sums


def _by_weight(block: Block, kind: Pass) -> Iterator[Block]:
    """Halves the groups, and then the result's channels, until the weight is small."""
    geometry = block.geometry
    count = (
        geometry.groups
        if geometry.groups > 1
        else geometry.x_channels
        if kind == "dgrad"
        else geometry.y_channels
    )
    if math.prod(geometry.w_shape) <= MOST_ELEMENTS or count == 1:
        yield block
        return
    for start, size in _halves(count):
        if geometry.groups > 1:
            x, y = geometry.x_width, geometry.y_width
            half = block.moved("x", 1, start * x).moved("w", 0, start * y).moved("y", 1, start * y)
            smaller = geometry._replace(groups=size, x_channels=size * x, y_channels=size * y)
        elif kind == "dgrad":
            half, smaller = (
                block.moved("x", 1, start).moved("w", 1, start),
                geometry._replace(x_channels=size),
            )
        else:
            half, smaller = (
                block.moved("y", 1, start).moved("w", 0, start),
                geometry._replace(y_channels=size),
            )
        yield from _by_weight(half._replace(geometry=smaller), kind)


def _by_data(block: Block, kind: Pass) -> Iterator[Block]:
    """Halves the batch, and then the longest axis, until x and y are small."""
    geometry = block.geometry
    sizes = geometry.x_size if kind == "dgrad" else geometry.y_size
    is_small = max(math.prod(geometry.x_shape), math.prod(geometry.y_shape)) <= MOST_ELEMENTS
    if is_small or geometry.batch == max(sizes) == 1:
        yield block
    elif geometry.batch > 1:
        for start, size in _halves(geometry.batch):
            half = block.moved("x", 0, start).moved("y", 0, start)
            yield from _by_data(half._replace(geometry=geometry._replace(batch=size)), kind)
    else:
        for start, size in _halves(max(sizes)):
            yield from _by_data(_cropped(block, kind, sizes.index(max(sizes)), start, size), kind)


def _cropped(block: Block, kind: Pass, axis: int, start: int, size: int) -> Block:
    """These cells of x for dgrad, or else of y, with the cells of the other tensor that they touch."""
    geometry = block.geometry
    stride, padding = geometry.stride[axis], geometry.padding[axis]
    halo = (geometry.kernel[axis] - 1) * geometry.dilation[axis]
    x = y = (start, size)
    if kind == "dgrad":
        touched = ((start + padding - halo) // stride, (start + size - 1 + padding) // stride)
        y = _within(*touched, geometry.y_size[axis])
    else:
        touched = (start * stride - padding, (start + size - 1) * stride - padding + halo)
        x = _within(*touched, geometry.x_size[axis])

    smaller = geometry._replace(
        x_size=_changed(geometry.x_size, axis, x[1]),
        y_size=_changed(geometry.y_size, axis, y[1]),
        padding=_changed(geometry.padding, axis, padding + x[0] - y[0] * stride),
    )
    return block.moved("x", axis + 2, x[0]).moved("y", axis + 2, y[0])._replace(geometry=smaller)


def _within(first: int, last: int, size: int) -> tuple[int, int]:
    """The start and length of these cells, cut to an axis. It keeps one where all lie outside."""
    first, last = (min(max(cell, 0), size - 1) for cell in (first, last))
    return first, last - first + 1


def _halves(count: int) -> tuple[tuple[int, int], ...]:
    return (0, count // 2), (count // 2, count - count // 2)


def with_all_channels(shape: Shape, start: Shape = ()) -> Iterator[tuple[slice, ...]]:
    """Cuts an activation into parts of a block's size."""
    start, axis = start or (0,) * len(shape), max((0, *range(2, len(shape))), key=shape.__getitem__)
    if math.prod(shape) <= MOST_ELEMENTS or shape[axis] == 1:
        yield tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))
        return
    for first, size in _halves(shape[axis]):
        yield from with_all_channels(_changed(shape, axis, size), _changed(start, axis, start[axis] + first))


def _changed(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
