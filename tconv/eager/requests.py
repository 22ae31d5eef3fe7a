"""What a public function asks for, apart from its tensors: its arguments, as the caller wrote them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv.errors import ArgumentError
from tconv.launch.sizes import Shape, whole_shape
from tconv.ops.conv import geometry as geometries
from tconv.ops.conv.geometry import Geometry, Padding, PerAxis
from tconv.ops.conv.problem import Pass

Slope = float | Tensor | None
"""Leaky ReLU's number, or PReLU's tensor."""

TorchsCall = tuple[Callable[..., Tensor], tuple[object, ...]]
"""A function of `torch.nn.functional`, with its arguments after the bias."""


class Forward(NamedTuple):
    """`conv2d` and its kin."""

    rank: int
    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    rounding: str
    activation: str | None
    keep_layout: bool

    def described(self, input: Shape, weight: Shape) -> tuple[Pass, Geometry]:
        """Checks the operands' shapes and the arguments, and says which pass they ask for."""
        arguments = (self.stride, self.padding, self.dilation, self.groups, self.rounding)
        return "fprop", geometries.convolution(input, weight, *arguments)

    def output_channels(self, weight: Tensor) -> int:
        return weight.shape[0]

    def torchs_call(self) -> TorchsCall | None:
        """None if torch does not take these arguments."""
        if self.keep_layout or has_pairs(self.padding) or self.rounding != "floor":
            return None
        if isinstance(self.padding, str) and self.padding != "valid":
            is_strided = geometries.per_axis("stride", self.stride, self.rank, 1) != (1,) * self.rank
            if self.padding != "same" or is_strided:
                return None
        return getattr(torch, f"conv{self.rank}d"), (self.stride, self.padding, self.dilation, self.groups)


class Transposed(NamedTuple):
    """`conv_transpose2d` and its kin."""

    rank: int
    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    output_padding: PerAxis
    output_size: Sequence[int] | None
    activation: str | None
    keep_layout: bool

    def described(self, input: Shape, weight: Shape) -> tuple[Pass, Geometry]:
        arguments = (
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            self.output_padding,
            self.output_size,
        )
        return "dgrad", geometries.transposed_convolution(input, weight, *arguments)

    def output_channels(self, weight: Tensor) -> int:
        return weight.shape[1] * (self.groups if isinstance(self.groups, int) else 1)

    def torchs_call(self) -> TorchsCall | None:
        is_ours = isinstance(self.padding, str) or has_pairs(self.padding) or self.output_size is not None
        arguments = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
        return (
            None
            if is_ours or self.keep_layout
            else (getattr(torch, f"conv_transpose{self.rank}d"), arguments)
        )


class Gradient(NamedTuple):
    """The functions of `tconv.grad`."""

    rank: int
    kind: Pass
    size: Sequence[int]
    """That of the result."""
    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    activation: str | None = None
    keep_layout: bool = False

    def described(self, first: Shape, second: Shape) -> tuple[Pass, Geometry]:
        if self.kind == "dgrad":
            input, weight, gradient = whole_shape("input_size", self.size), second, first
        else:
            input, weight, gradient = first, whole_shape("weight_size", self.size), second
        if len(weight) != self.rank + 2:
            raise ArgumentError(
                f"a {self.rank}D convolution needs a weight of {self.rank + 2} axes, not {list(weight)}"
            )
        geometry = geometries.convolution(
            input, weight, self.stride, self.padding, self.dilation, self.groups
        )
        if gradient != geometry.y_shape:
            raise ArgumentError(
                f"grad_output {list(gradient)} must be {list(geometry.y_shape)}, the output of "
                f"input {list(input)} and weight {list(weight)}"
            )
        return self.kind, geometry

    def torchs_call(self) -> TorchsCall | None:
        return None


Request = Forward | Transposed | Gradient

Fields = tuple[Any, ...]
"""Those of a request that is yet to be built."""


def has_pairs(padding: Padding) -> bool:
    return isinstance(padding, (tuple, list)) and any(isinstance(item, (tuple, list)) for item in padding)
