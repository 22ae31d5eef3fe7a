"""The sizes of a convolution: all shape arithmetic, and the checks on a caller's arguments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tconv.errors import ArgumentError
from tconv.launch.sizes import Shape, whole, whole_shape

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


class Geometry(NamedTuple):
    """A convolution in forward terms: `y[o] = sum(x[o * stride - padding + k * dilation] * w[k])`.

    Cells outside x count as zero. A transposed layer is the same geometry read from y to x. Both
    sizes are stored, since neither follows from the other, and they imply the padding after.
    """

    batch: int
    groups: int
    x_channels: int
    y_channels: int
    x_size: Shape
    y_size: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: Shape

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def x_width(self) -> int:
        """Channels of x in one group."""
        return self.x_channels // self.groups

    @property
    def y_width(self) -> int:
        """Channels of y in one group."""
        return self.y_channels // self.groups

    @property
    def is_depthwise(self) -> bool:
        """With a depth multiplier or without. A layer of one group is dense, however few its channels."""
        return self.groups > 1 and min(self.x_width, self.y_width) == 1

    @property
    def multiply_adds(self) -> int:
        """Of any one pass."""
        return math.prod(self.y_shape) * self.x_width * self.taps

    @property
    def x_shape(self) -> Shape:
        return (self.batch, self.x_channels, *self.x_size)

    @property
    def w_shape(self) -> Shape:
        return (self.y_channels, self.x_width, *self.kernel)

    @property
    def y_shape(self) -> Shape:
        return (self.batch, self.y_channels, *self.y_size)

    @property
    def covered(self) -> Shape:
        """Cells from the first window's start to the last one's end, padding included."""
        axes = zip(self.y_size, self.stride, self.kernel, self.dilation, strict=True)
        return tuple([(size - 1) * stride + _reach(k, dilation) for size, stride, k, dilation in axes])

    @property
    def spare(self) -> Shape:
        """Cells that no window reaches if both ends get `padding`: torch's `output_padding`."""
        axes = zip(self.x_size, self.padding, self.covered, strict=True)
        return tuple([size + 2 * before - covered for size, before, covered in axes])

    @property
    def padding_after(self) -> Shape:
        """Equal to `padding` wherever that gives `y_size`; negative where x is cut short."""
        axes = zip(self.padding, self.spare, self.stride, strict=True)
        return tuple([before if 0 <= spare < stride else before - spare for before, spare, stride in axes])

    @property
    def has_wide_output_padding(self) -> bool:
        """Whether `spare` is a stride or more on some axis, which torch allows below the dilation."""
        if max(self.dilation) == 1 or self.padding_after == self.padding:
            return False
        axes = zip(self.spare, self.stride, self.dilation, strict=True)
        return all([0 <= spare < max(stride, step) for spare, stride, step in axes])  # noqa: C419 (for the tracer)


def convolution(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    rounding: str = "floor",
) -> Geometry:
    """The geometry of `conv(input, weight)`, for a batched input."""
    batch, channels, size, kernel, stride, dilation, groups = _common(
        input_shape, weight_shape, stride, dilation, groups
    )
    if channels != weight_shape[1] * groups:
        raise ArgumentError(
            f"input {list(input_shape)} has {channels} channels, but weight {list(weight_shape)} "
            f"with groups={groups} expects {weight_shape[1] * groups}"
        )
    reach = [_reach(k, d) for k, d in zip(kernel, dilation, strict=True)]
    pairs = _padding_pairs(padding, size, reach, stride)
    padded = [n + before + after for n, (before, after) in zip(size, pairs, strict=True)]
    slack = [_slack(rounding, s) * (padding != "same") for s in stride]
    if any(n + cells < r for n, cells, r in zip(padded, slack, reach, strict=True)):
        raise ArgumentError(
            f"weight {list(weight_shape)} with dilation {list(dilation)} spans {reach} cells, "
            f"more than the {padded} of input {list(input_shape)} with its padding"
        )
    axes = zip(padded, slack, reach, stride, strict=True)
    y_size = tuple([(n + cells - r) // s + 1 for n, cells, r, s in axes])
    before = tuple([pair[0] for pair in pairs])
    return Geometry(batch, groups, channels, weight_shape[0], size, y_size, kernel, stride, dilation, before)


def padding_as_written(geometry: Geometry, padding: Padding, rounding: str) -> Shape:
    """The padding after that a convolution's arguments ask for, which holds for other input sizes too."""
    reach = [_reach(k, d) for k, d in zip(geometry.kernel, geometry.dilation, strict=True)]
    pairs = _padding_pairs(padding, geometry.x_size, reach, geometry.stride)
    slack = [_slack(rounding, s) * (padding != "same") for s in geometry.stride]
    return tuple([pair[1] + cells for pair, cells in zip(pairs, slack, strict=True)])


def pads_for(padding: object, size: Shape, kernel: Shape, stride: Shape, dilation: Shape) -> list[int]:
    """A convolution's padding as `F.pad` takes it."""
    reach = [_reach(k, d) for k, d in zip(kernel, dilation, strict=True)]
    return [cells for pair in reversed(_padding_pairs(padding, size, reach, stride)) for cells in pair]


def transposed_convolution(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    output_size: Sequence[int] | None = None,
) -> Geometry:
    """The geometry of `conv_transpose(input, weight)`: its input is y, and its output x."""
    batch, channels, size, kernel, stride, dilation, groups = _common(
        input_shape, weight_shape, stride, dilation, groups
    )
    if channels != weight_shape[0]:
        raise ArgumentError(
            f"input {list(input_shape)} has {channels} channels, but transposed weight "
            f"{list(weight_shape)} expects {weight_shape[0]}"
        )
    extra = per_axis("output_padding", output_padding, len(size), least=0)
    if any(extra) and (padding == "same" or output_size is not None):
        raise ArgumentError('output_padding must be 0 when output_size or padding="same" sets the size')
    out_channels = weight_shape[1] * groups
    wanted = None if output_size is None else _spatial_size(output_size, batch, out_channels, len(size))
    reach = [_reach(k, d) for k, d in zip(kernel, dilation, strict=True)]
    if padding == "same":
        largest = tuple([n * s for n, s in zip(size, stride, strict=True)])
        smallest = tuple([n - s + 1 for n, s in zip(largest, stride, strict=True)])
        x_size = wanted or largest
        pairs = _padding_pairs(padding, x_size, reach, stride)
    else:
        if padding == "causal":  # The cells that a later input would still add to.
            pairs = [(0, max(r - s, 0)) for r, s in zip(reach, stride, strict=True)]
        else:
            pairs = _padding_pairs(padding, size, reach, stride)
        axes = zip(size, stride, reach, pairs, strict=True)
        smallest = tuple([(n - 1) * s + r - before - after for n, s, r, (before, after) in axes])
        largest = tuple([n + max(s, d) - 1 for n, s, d in zip(smallest, stride, dilation, strict=True)])
        x_size = wanted or tuple([n + e for n, e in zip(smallest, extra, strict=True)])
    if any(not low <= n <= high for low, n, high in zip(smallest, x_size, largest, strict=True)):
        raise ArgumentError(
            f"output_size {list(wanted)} must lie between {list(smallest)} and {list(largest)} "
            f"for input {list(input_shape)}"
            if wanted
            else f"output_padding {list(extra)} must be smaller than stride {list(stride)} "
            f"or dilation {list(dilation)}"
        )
    if any(n < 1 for n in x_size):
        raise ArgumentError(
            f"padding {padding} crops the whole output: input {list(input_shape)} with weight "
            f"{list(weight_shape)} would give size {list(x_size)}"
        )
    before = tuple([pair[0] for pair in pairs])
    return Geometry(batch, groups, out_channels, channels, x_size, size, kernel, stride, dilation, before)


def either(transposed: bool, input_shape: Shape, weight_shape: Shape, **arguments: Any) -> Geometry:
    """The geometry of a layer of either kind, given the arguments of a transposed one."""
    if transposed:
        if (rounding := arguments.pop("rounding", "floor")) != "floor":
            raise ArgumentError(f"rounding {rounding!r} has no meaning for a transposed convolution")
        return transposed_convolution(input_shape, weight_shape, **arguments)
    extra = arguments.pop("output_padding", 0)
    geometry = convolution(input_shape, weight_shape, **arguments)
    if any(per_axis("output_padding", extra, geometry.rank, least=0)):
        raise ArgumentError(f"output_padding {extra} is only for a transposed convolution")
    return geometry


def per_axis(name: str, value: object, rank: int, least: int) -> Shape:
    """One whole number for each spatial axis, from one for all or one for each."""
    return tuple([whole(name, item, least) for item in _each_axis(name, value, rank)])


def _reach(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def _slack(rounding: object, stride: int) -> int:
    """The cells by which the last window may overhang the padded input."""
    if not isinstance(rounding, str) or rounding not in ("floor", "round", "ceil"):
        raise ArgumentError(f'rounding {rounding!r} is not "floor", "round" or "ceil"')
    return 0 if rounding == "floor" else stride // 2 if rounding == "round" else stride - 1


def _common(
    input_shape: Sequence[int], weight_shape: Sequence[int], stride: object, dilation: object, groups: object
) -> tuple[int, int, Shape, Shape, Shape, Shape, int]:
    rank = len(weight_shape) - 2
    if not 1 <= rank <= 3:
        raise ArgumentError(f"weight must have 3 to 5 axes, not shape {list(weight_shape)}")
    if len(input_shape) != rank + 2:
        raise ArgumentError(f"input {list(input_shape)} and weight {list(weight_shape)} differ in rank")
    groups = whole("groups", groups, 1)
    size, kernel = tuple(input_shape[2:]), tuple(weight_shape[2:])
    if any(n < 1 for n in (weight_shape[0], *kernel)):
        raise ArgumentError(f"weight {list(weight_shape)} has an empty axis")
    if any(n < 1 for n in size) and input_shape[0] > 0:
        raise ArgumentError(f"input {list(input_shape)} has an empty spatial axis")
    if weight_shape[0] % groups != 0:
        raise ArgumentError(f"groups={groups} does not divide the first axis of weight {list(weight_shape)}")
    stride, dilation = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    return input_shape[0], input_shape[1], size, kernel, stride, dilation, groups


def _each_axis(name: str, value: object, rank: int) -> list[object]:
    items = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(items) not in (1, rank):
        hint = f"; a (before, after) pair is nested: [{tuple(items)}]" if name == "padding" else ""
        raise ArgumentError(
            f"{name} {items} must have one value, or one for each spatial axis ({rank})"
            + (hint if len(items) == 2 else "")
        )
    return items * rank if len(items) == 1 else items


def _padding_pairs(padding: object, size: Shape, reach: list[int], stride: Shape) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [_padding_pair(item) for item in _each_axis("padding", padding, len(size))]
    if padding == "valid":
        return [(0, 0)] * len(size)
    if padding == "causal":
        return [(r - 1, 0) for r in reach]
    if padding == "same":
        totals = [max(r - 1 - (n - 1) % s, 0) for n, r, s in zip(size, reach, stride, strict=True)]
        return [(total // 2, total - total // 2) for total in totals]
    raise ArgumentError(f'padding {padding!r} is not "valid", "same" or "causal"')


def _padding_pair(item: object) -> tuple[int, int]:
    pair = item if isinstance(item, (tuple, list)) else (item, item)
    if len(pair) != 2:
        raise ArgumentError(f"padding {list(pair)} is not a (before, after) pair")
    return whole("padding", pair[0], 0), whole("padding", pair[1], 0)


def _spatial_size(output_size: object, batch: int, channels: int, rank: int) -> Shape:
    """The spatial part of an `output_size` that may start with the channels, or batch and channels."""
    shape = whole_shape("output_size", output_size)
    if len(shape) < rank or shape[:-rank] not in ((), (channels,), (batch, channels)):
        raise ArgumentError(
            f"output_size {list(shape)} must be {rank} spatial sizes, alone or after {[batch, channels]}"
        )
    return shape[-rank:]
