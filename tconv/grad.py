"""The gradients of a convolution by themselves, with the signatures of `torch.nn.grad`.

All are differentiable, and take every form of padding that the convolutions do.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tconv.dispatch import call
from tconv.eager.checks import autocast_dtype, require_tensors
from tconv.eager.requests import Gradient
from tconv.ops.conv.geometry import Padding, PerAxis

__all__ = ["conv1d_input", "conv1d_weight", "conv2d_input", "conv2d_weight", "conv3d_input", "conv3d_weight"]


def _gradient(request: Gradient, **operands: Tensor) -> Tensor:
    require_tensors(**operands)
    first, second = operands.values()
    if autocast_dtype(first) is not None:
        # Like torch's own, these keep their operands' dtype.
        with torch.autocast(first.device.type, enabled=False):
            return call(Gradient, tuple(request), first, second)
    return call(Gradient, tuple(request), first, second)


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
    request = Gradient(1, "dgrad", input_size, stride, padding, dilation, groups)
    return _gradient(request, grad_output=grad_output, weight=weight)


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
    request = Gradient(1, "wgrad", weight_size, stride, padding, dilation, groups)
    return _gradient(request, input=input, grad_output=grad_output)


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
    request = Gradient(2, "dgrad", input_size, stride, padding, dilation, groups)
    return _gradient(request, grad_output=grad_output, weight=weight)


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
    request = Gradient(2, "wgrad", weight_size, stride, padding, dilation, groups)
    return _gradient(request, input=input, grad_output=grad_output)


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
    request = Gradient(3, "dgrad", input_size, stride, padding, dilation, groups)
    return _gradient(request, grad_output=grad_output, weight=weight)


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
    request = Gradient(3, "wgrad", weight_size, stride, padding, dilation, groups)
    return _gradient(request, input=input, grad_output=grad_output)
