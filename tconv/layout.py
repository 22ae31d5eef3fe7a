"""How a tensor lies in memory, and the rules that pick the layout of a result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tconv import dynamo
from tconv.geometry import Shape

VECTOR_BYTES = 16
"""The widest load of a GPU thread, and so the only alignment that matters."""


class Layout(NamedTuple):
    """Strides in elements, and whether the first element is on a 16-byte boundary."""

    strides: Shape
    aligned: bool = True

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.stride(), tensor.data_ptr() % VECTOR_BYTES == 0)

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

    def is_dense(self, shape: Sequence[int], channels_last: bool) -> bool:
        axes = zip(shape, self.strides, dense_strides(shape, channels_last), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)


def dense_strides(shape: Sequence[int], channels_last: bool) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in _innermost_first(len(shape), channels_last):
        strides[axis] = step
        # The batch comes last, and a trace may be unable to compare it with 1.
        step = step * max(shape[axis], 1) if axis else step
    return tuple(strides)


def torch_sees_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether this operand makes torch's convolution on CUDA return channels-last. Never in 1D."""
    if len(shape) < 4 or strides[1] == 0 or 0 in shape[1:]:
        return False
    reached = 0
    for axis in _innermost_first(len(shape), channels_last=True):
        # A sample of one element fits both layouts, and counts as contiguous.
        if strides[axis] < reached or (axis == 0 and reached == strides[1]):
            return False
        reached = strides[axis] * shape[axis]
    return True


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a pixel's channels lie closer together than its neighbours, in any rank."""
    pixel_strides = [stride for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
    if shape[1] > 1 and pixel_strides:
        return 0 < strides[1] < min(pixel_strides)
    return torch_sees_channels_last(shape, strides)


def with_layout(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """`tensor` if it is dense in that layout, else a copy that is. Differentiable."""
    if not channels_last:
        return tensor.contiguous()
    pixel_major = tensor.movedim(1, -1)
    # A trace cannot ask whether a tensor is contiguous if its batch depends on data.
    can_ask = not torch.compiler.is_compiling() or dynamo.are_static([tensor.shape[0]])
    return tensor if can_ask and pixel_major.is_contiguous() else pixel_major.contiguous().movedim(-1, 1)


def unviewed(tensor: torch.Tensor) -> torch.Tensor:
    """A result as a tensor of its own. Autograd refuses to see a view from `no_grad` changed in place."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not tensor._is_view():
        return tensor
    # A trace would keep the detach, and a tangent would be lost to it.
    is_followed = torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() or dynamo.is_in_dual_level()
    return tensor if is_followed else tensor.detach()


def _innermost_first(axes: int, channels_last: bool) -> list[int]:
    spatial = list(range(axes - 1, 1, -1))
    return [1, *spatial, 0] if channels_last else [*spatial, 1, 0]
