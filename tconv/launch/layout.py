"""How a tensor lies in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tconv import torch_api
from tconv.launch.sizes import Shape

VECTOR_BYTES = 16
"""The widest load of a GPU thread, and so the only alignment that matters."""


class Layout(NamedTuple):
    """Strides in elements, and whether the first element is on a 16-byte boundary."""

    strides: Shape
    aligned: bool = True

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        address = (
            tensor.storage_offset() * tensor.itemsize if torch_api.is_fake(tensor) else tensor.data_ptr()
        )
        return cls(tensor.stride(), bool(address % VECTOR_BYTES == 0))

    def span(self, shape: Sequence[int]) -> int:
        """Elements from the first of a non-empty tensor to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))

    def run_along(self, shape: Sequence[int], axes: Sequence[int], most: int) -> int:
        """The largest divisor of `most` such that the cells of `axes`, counted in row-major order, lie in
        adjacent and aligned runs that long.
        """
        rest, adjacent = [axis for axis, size in enumerate(shape) if size > 1], 1
        for axis in reversed([axis for axis in axes if axis in rest]):
            if self.strides[axis] != adjacent:
                break
            adjacent *= shape[axis]
            rest.remove(axis)
        return math.gcd(most, adjacent, *(self.strides[axis] for axis in rest)) if self.aligned else 1

    def row_alignment(self, shape: Sequence[int], most: int) -> int:
        """`run_along` the last axis."""
        return self.run_along(shape, [len(shape) - 1], most)

    def resized(self, old: Sequence[int], new: Sequence[int]) -> "Layout":
        """That of the same view, of a tensor that has grown with it.

        A view that takes a whole share of an axis, as `chunk` does, keeps that share. One that crops an axis
        crops as many cells. A stride of 0 stays.
        """
        strides, inner = list(self.strides), None
        # Where two strides are equal, one axis has a single cell. It may grow, and the other lies round it.
        axes = sorted(range(len(strides)), key=lambda axis: (strides[axis], old[axis] > 1, -axis))
        for axis in filter(self.strides.__getitem__, axes):
            if inner is not None:
                pitch, rest = divmod(self.strides[axis], self.strides[inner])
                shares, cropped = divmod(pitch, old[inner])
                pitch = max(pitch + new[inner] - old[inner], 1) if cropped or rest else shares * new[inner]
                strides[axis] = pitch * strides[inner] + rest
            inner = axis if max(old[axis], new[axis]) > 1 else inner
        return self._replace(strides=tuple(strides))

    def is_dense(self, shape: Sequence[int], channels_last: bool) -> bool:
        axes = zip(shape, self.strides, dense_strides(shape, channels_last), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)


def dense_strides(shape: Sequence[int], channels_last: bool) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in innermost_first(len(shape), channels_last):
        strides[axis] = step
        # The batch comes last, and a trace may be unable to compare it with 1.
        step = step * max(shape[axis], 1) if axis else step
    return tuple(strides)


def innermost_first(axes: int, channels_last: bool) -> list[int]:
    if axes < 2:
        return list(range(axes))
    spatial = list(range(axes - 1, 1, -1))
    return [1, *spatial, 0] if channels_last else [*spatial, 1, 0]
