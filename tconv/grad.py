"""The gradients of a convolution by themselves, with the signatures of `torch.nn.grad`.

All are differentiable, and take every form of padding that the convolutions do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tconv.conv import geometry as geometries
from tconv.conv.geometry import Geometry, Padding, PerAxis
from tconv.dispatch.call import Describe, Described, autocast_dtype, call, require_tensors
from tconv.errors import ArgumentError
from tconv.launch.sizes import Shape

__all__ = ["conv1d_input", "conv1d_weight", "conv2d_input", "conv2d_weight", "conv3d_input", "conv3d_weight"]


def _geometry(
    rank: int, input_shape: Shape, weight_shape: Shape, gradient_shape: Shape, *rest: Any
) -> Geometry:
    if len(weight_shape) != rank + 2:
        raise ArgumentError(
            f"a {rank}D convolution needs a weight of {rank + 2} axes, not {list(weight_shape)}"
        )
    geometry = geometries.convolution(input_shape, weight_shape, *rest)
    if gradient_shape != geometry.y_shape:
        raise ArgumentError(
            f"grad_output {list(gradient_shape)} must be {list(geometry.y_shape)}, the output of "
            f"input {list(input_shape)} and weight {list(weight_shape)}"
        )
    return geometry


def _input(gradient: Shape, weight: Shape, rank: int, size: Any, *rest: Any) -> Described:
    return "dgrad", _geometry(rank, geometries.whole_shape("input_size", size), weight, gradient, *rest), None


def _weight(input: Shape, gradient: Shape, rank: int, size: Any, *rest: Any) -> Described:
    return "wgrad", _geometry(rank, input, geometries.whole_shape("weight_size", size), gradient, *rest), None


def _gradient(describe: Describe, arguments: tuple[Any, ...], **operands: Tensor) -> Tensor:
    require_tensors(**operands)
    first, second = operands.values()
    if autocast_dtype(first) is not None:
        # Like torch's own, these keep their operands' dtype.
        with torch.autocast(first.device.type, enabled=False):
            return call(describe, first, second, None, arguments)
    return call(describe, first, second, None, arguments)


def conv1d_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv1d` with respect to its input."""
    arguments = (1, input_size, stride, padding, dilation, groups)
    return _gradient(_input, arguments, grad_output=grad_output, weight=weight)


def conv1d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv1d` with respect to its weight."""
    arguments = (1, weight_size, stride, padding, dilation, groups)
    return _gradient(_weight, arguments, input=input, grad_output=grad_output)


def conv2d_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv2d` with respect to its input."""
    arguments = (2, input_size, stride, padding, dilation, groups)
    return _gradient(_input, arguments, grad_output=grad_output, weight=weight)


def conv2d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv2d` with respect to its weight."""
    arguments = (2, weight_size, stride, padding, dilation, groups)
    return _gradient(_weight, arguments, input=input, grad_output=grad_output)


def conv3d_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv3d` with respect to its input."""
    arguments = (3, input_size, stride, padding, dilation, groups)
    return _gradient(_input, arguments, grad_output=grad_output, weight=weight)


def conv3d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv3d` with respect to its weight."""
    arguments = (3, weight_size, stride, padding, dilation, groups)
    return _gradient(_weight, arguments, input=input, grad_output=grad_output)
