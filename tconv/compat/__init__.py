"""TensorFlow-style tensors: channels-last shapes and `[*kernel, in / groups, out]` filters.

Each function hands views of its operands to tconv's own, and returns a contiguous tensor.
"""

from tconv.compat.convolutions import (
    conv,
    conv_backprop_filter,
    conv_backprop_input,
    conv_transpose,
    depthwise_conv2d,
)
from tconv.compat.products import matmul

__all__ = [
    "conv",
    "conv_backprop_filter",
    "conv_backprop_input",
    "conv_transpose",
    "depthwise_conv2d",
    "matmul",
]
