import re

import pytest
import torch

from tconv import compat

X, FILTER, Y = torch.ones(2, 5, 6, 4), torch.ones(3, 3, 4, 8), torch.ones(2, 3, 4, 8)
A, B = torch.ones(2, 3, 4), torch.ones(2, 4, 5)
MISTAKES = {
    "filter [4, 8] must have 3 to 5 axes": lambda: compat.conv(X, FILTER[0, 0]),
    "filter [3, 3, 0, 8] has an empty axis": lambda: compat.conv(X, FILTER[:, :, :0]),
    "x [6, 4] has too few axes for a 2D filter": lambda: compat.conv(X[0, 0], FILTER),
    "x [2, 0, 6, 4] has an empty spatial axis": lambda: compat.conv(X[:, :0], FILTER),
    "filter [3, 4, 8] must be [height, width,": lambda: compat.depthwise_conv2d(X, FILTER[0]),
    '"NHWC" or "NCHW" for the 2D filter [3, 3, 4, 8], not \'NDHWC\'': lambda: compat.conv(
        X, FILTER, data_format="NDHWC"
    ),
    "x [2, 5, 6, 4] has depth 5 as NCHW, which is no multiple of the 4 of filter [3, 3, 4, 8]": lambda: (
        compat.conv(X, FILTER, data_format="NCHW")
    ),
    "make 2 groups, which do not divide the filter's last axis of 3": lambda: compat.conv(
        X, FILTER[:, :, :2, :3]
    ),
    "has depth 4 as NHWC, but filter [3, 3, 2, 8] takes 2": lambda: compat.depthwise_conv2d(
        X, FILTER[:, :, :2]
    ),
    "has depth 4 as NHWC, but filter [3, 3, 4, 8] takes 8": lambda: compat.conv_transpose(X, FILTER),
    "filter [3, 3, 4, 8] with dilation [3, 3] spans [7, 7] cells, more than the [5, 6] of x [2, 5, 6, 4]": (
        lambda: compat.conv(X, FILTER, dilations=3)
    ),
    "strides [2, 1, 1, 1] must be 1 on the batch and channel": lambda: compat.conv(X, FILTER, [2, 1, 1, 1]),
    "strides [1, 1, 1] must have one value": lambda: compat.conv(X, FILTER, [1, 1, 1]),
    "dilations must be at least 1, not 0": lambda: compat.conv(X, FILTER, dilations=0),
    "must be 0 on the batch and channel axes of NHWC": lambda: compat.conv(
        X, FILTER, 1, [[0, 0], *[[1, 1]] * 3]
    ),
    "padding 'full' is not": lambda: compat.conv(X, FILTER, 1, "full"),
    "rounding 'up' is not": lambda: compat.conv(X, FILTER, rounding="up"),
    "bias [4] must be a scalar, or [8] for the channels of the output [2, 3, 4, 8]": lambda: compat.conv(
        X, FILTER, bias=torch.ones(4)
    ),
    "bias [1, 4] must be a scalar, or [4]": lambda: compat.conv_transpose(Y, FILTER, bias=torch.ones(1, 4)),
    "slope [8, 1, 1] does not broadcast to the output [2, 3, 4, 8]": lambda: compat.conv(
        X, FILTER, activation="prelu", slope=torch.ones(8, 1, 1)
    ),
    "relu, relu6, elu, leaky_relu, prelu, silu, gelu, hardswish": lambda: compat.conv(
        X, FILTER, activation="x"
    ),
    "one dtype, but x has torch.float32, filter has torch.float16": lambda: compat.conv(X, FILTER.half()),
    "one device, but x has cpu, filter has cpu, bias has meta": lambda: compat.conv(
        X, FILTER, bias=torch.ones(8, device="meta")
    ),
    "output_padding [2, 2] must be smaller than stride [2, 2]": lambda: compat.conv_transpose(
        Y, FILTER, strides=2, output_padding=2
    ),
    "output_padding must be 0 when output_shape": lambda: compat.conv_transpose(
        Y, FILTER, [7, 9], 2, output_padding=1
    ),
    "size of output_shape [2, 9, 9, 4] must lie between [7, 9] and [8, 10] for x [2, 3, 4, 8]": lambda: (
        compat.conv_transpose(Y, FILTER, [2, 9, 9, 4], 2)
    ),
    "output_shape [3, 5, 6, 4] must be NHWC with the batch axes [2]": lambda: compat.conv_transpose(
        Y, FILTER, [3, 5, 6, 4]
    ),
    "output_shape [2, 5, 6, 3] has depth 3": lambda: compat.conv_transpose(Y, FILTER, [2, 5, 6, 3]),
    "crops the whole output: x [2, 3, 4, 8] with filter [3, 3, 4, 8]": lambda: compat.conv_transpose(
        Y, FILTER, padding=3
    ),
    "grad [2, 3, 4, 8] must be [2, 4, 4, 8], the output of input_shape [2, 6, 6, 4]": lambda: (
        compat.conv_backprop_input([2, 6, 6, 4], FILTER, Y)
    ),
    "grad [2, 3, 4, 8] must be [2, 3, 4, 6], the output of x [2, 5, 6, 4] and filter [3, 3, 4, 6]": lambda: (
        compat.conv_backprop_filter(X, [3, 3, 4, 6], Y)
    ),
    "filter_shape must be a list of sizes": lambda: compat.conv_backprop_filter(X, 3, Y),
    "a [4] and b [2, 4, 5] must each have at least 2 axes": lambda: compat.matmul(A[0, 0], B),
    "inner sizes 3 and 4 with transpose_a=True and transpose_b=False": lambda: compat.matmul(A, B, True),
    "batch axes of a [2, 3, 4] and b [3, 4, 5] do not broadcast": lambda: compat.matmul(
        A, torch.ones(3, 4, 5)
    ),
    "bias [3] does not broadcast to the output [2, 3, 5]": lambda: compat.matmul(A, B, bias=torch.ones(3)),
    "bias [1, 2, 3, 5] does not broadcast": lambda: compat.matmul(A, B, bias=torch.ones(1, 2, 3, 5)),
    "one dtype, but a has torch.float32, b has torch.float64": lambda: compat.matmul(A, B.double()),
    "activation 'tanh' is unknown": lambda: compat.matmul(A, B, bias=torch.ones(5), activation="tanh"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_in_the_callers_terms(message):
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        MISTAKES[message]()
    assert isinstance(caught.value, RuntimeError)


def test_an_array_is_not_a_tensor():
    with pytest.raises(TypeError, match="filter must be a tensor, not ndarray"):
        compat.conv(X, FILTER.numpy())
