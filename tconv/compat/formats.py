"""A data format: where the batch, the channels and the spatial axes lie, in tensors and in arguments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tconv.errors import ArgumentError
from tconv.launch.sizes import Shape, whole_shape
from tconv.ops.conv.geometry import per_axis
from tconv.ops.conv.layout import unviewed

_NAMES = {1: ("NWC", "NCW"), 2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}


class Axes(NamedTuple):
    """An activation's shape taken apart, and the name by which the caller knows it."""

    name: str
    shape: Shape
    batch: Shape
    channels: int
    size: Shape

    @property
    def torch_shape(self) -> Shape:
        return (math.prod(self.batch), self.channels, *self.size)

    @property
    def label(self) -> str:
        return f"{self.name} {list(self.shape)}"


class Format(NamedTuple):
    rank: int
    channels_last: bool

    @classmethod
    def of(cls, data_format: str | None, filter_shape: Sequence[int]) -> "Format":
        rank = len(filter_shape) - 2
        if rank not in _NAMES:
            raise ArgumentError(
                f"filter {list(filter_shape)} must have 3 to 5 axes: 1 to 3 of taps, then two depths"
            )
        if any(size == 0 for size in filter_shape):
            raise ArgumentError(f"filter {list(filter_shape)} has an empty axis")
        last, first = _NAMES[rank]
        if data_format not in (None, last, first):
            raise ArgumentError(
                f'data_format must be None, "{last}" or "{first}" for the {rank}D filter '
                f"{list(filter_shape)}, not {data_format!r}"
            )
        return cls(rank, data_format != first)

    @property
    def name(self) -> str:
        return _NAMES[self.rank][0 if self.channels_last else 1]

    @property
    def channel_axis(self) -> int:
        return -1 if self.channels_last else -1 - self.rank

    def split(self, name: str, sizes: Sequence[int]) -> Axes:
        shape = tuple(sizes)
        if len(shape) <= self.rank:
            raise ArgumentError(
                f"{name} {list(shape)} has too few axes for a {self.rank}D filter: it must be {self.name}, "
                "with any number of batch axes"
            )
        batch, sample = shape[: -1 - self.rank], shape[-1 - self.rank :]
        return Axes(name, shape, batch, shape[self.channel_axis], self._spatial(sample))

    def output(self, batch: Shape, channels: int, size: Shape) -> Axes:
        shape = (*batch, *size, channels) if self.channels_last else (*batch, channels, *size)
        return Axes("the output", shape, batch, channels, size)

    def written(self, name: str, value: object, batch: Shape, channels: int) -> Axes:
        """A shape that the caller wrote out: in full, or its spatial sizes alone."""
        shape = written_shape(name, value)
        if len(shape) == self.rank:
            return Axes(name, shape, batch, channels, shape)
        if len(shape) != len(batch) + self.rank + 1 or shape[: len(batch)] != batch:
            raise ArgumentError(
                f"{name} {list(shape)} must be {self.name} with the batch axes {list(batch)}, "
                f"or {self.rank} spatial sizes"
            )
        return self.split(name, shape)

    def to_torch(self, tensor: Tensor) -> Tensor:
        """An activation as [batch, channels, *size]."""
        # Even to the same shape, this sets the strides of axes of one cell, from which layouts are read.
        tensor = tensor.reshape(math.prod(tensor.shape[: -1 - self.rank]), *tensor.shape[-1 - self.rank :])
        return tensor.movedim(-1, 1) if self.channels_last else tensor

    def from_torch(self, tensor: Tensor, batch: Shape) -> Tensor:
        """The inverse. It copies only if the input's strides did not show its format."""
        tensor = (tensor.movedim(1, -1) if self.channels_last else tensor).contiguous()
        return unviewed(tensor if len(batch) == 1 else tensor.view(*batch, *tensor.shape[1:]))

    def steps(self, name: str, value: object) -> Shape:
        """Strides or dilations for the spatial axes, from one for all, one for each, or TensorFlow's list."""
        if isinstance(value, (tuple, list)) and len(value) == self.rank + 2:
            value = self._without_outer(name, value, (1,))
        return per_axis(name, 1 if value is None else value, self.rank, least=1)

    def padding(self, value: Any) -> Any:
        """A padding as tconv's own functions spell it: a name, or an item for each spatial axis."""
        if isinstance(value, str):
            return value.lower()
        items = list(value) if isinstance(value, (tuple, list)) else [value]
        is_flat = not any(isinstance(item, (tuple, list)) for item in items)
        if is_flat and len(items) > 2 and len(items) in (2 * self.rank, 2 * self.rank + 4):
            items = list(zip(items[::2], items[1::2], strict=True))
        items = [tuple(item) if isinstance(item, list) else item for item in items]
        if len(items) == self.rank + 2:
            return self._without_outer("padding", items, (0, (0, 0)))
        return tuple(items)

    def _spatial(self, sample: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(sample[:-1] if self.channels_last else sample[1:])

    def _without_outer(self, name: str, items: Sequence[Any], neutral: tuple[Any, ...]) -> tuple[Any, ...]:
        if items[0] not in neutral or items[self.channel_axis] not in neutral:
            raise ArgumentError(
                f"{name} {list(items)} must be {neutral[0]} on the batch and channel axes of {self.name}"
            )
        return self._spatial(items[1:])


def written_shape(name: str, value: object) -> Shape:
    """From a list, or from a tensor or an array of sizes."""
    return whole_shape(name, value.tolist() if hasattr(value, "tolist") else value)
