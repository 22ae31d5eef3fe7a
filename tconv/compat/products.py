"""A fused matrix product, as a convolution of one tap.

A convolution's groups share one axis with its channels, and so does its result's. That decides which
operand can be viewed as the input and which as the weight, if the result is to come out row-major.
"""

import math
from typing import Any

from torch import Tensor

from tconv import functional, grad
from tconv.compat.operands import aligned, checked_operands, per_channel
from tconv.errors import ArgumentError
from tconv.launch.sizes import Shape
from tconv.ops.conv.activation import activate, broadcast_prelu, parse
from tconv.ops.conv.layout import unviewed


def matmul(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    slope: float | Tensor | None = None,
) -> Tensor:
    """`activation(a @ b + bias)`, where `transpose_a` and `transpose_b` swap an operand's last two axes.

    The batch axes broadcast against each other, and `bias` and PReLU's `slope` to the result.
    """
    a, b, bias, slope = checked_operands(a=a, b=b, bias=bias, slope=slope)
    parsed, shape = parse(activation, slope), _result_shape(a, b, transpose_a, transpose_b)
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    bias = None if bias is None else aligned("bias", bias, shape)
    slope = aligned("slope", slope, shape) if isinstance(slope, Tensor) else slope

    if a.numel() == 0 or b.numel() == 0:
        result, done = a @ b, {}  # Nothing to compute, and a convolution refuses an empty axis.
    elif math.prod(b.shape[:-2]) == 1:
        done = _fusable(shape, range(len(shape) - 1, len(shape)), bias, activation, slope)
        result = _by_one_matrix(a, b.view(b.shape[-2:]), done)
    else:
        a, b = (operand[(None,) * (len(shape) - operand.dim())] for operand in (a, b))
        result, done = _by_groups(a, b, shape, bias, activation, slope)

    result = unviewed(result.contiguous().view(shape))
    if bias is not None and "bias" not in done:
        result = result + bias
    if "activation" in done:
        return result
    return broadcast_prelu(result, slope) if isinstance(slope, Tensor) else activate(result, parsed)


def _result_shape(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Shape:
    if a.dim() < 2 or b.dim() < 2:
        raise ArgumentError(f"a {list(a.shape)} and b {list(b.shape)} must each have at least 2 axes")
    rows, depth = (a.shape[-1], a.shape[-2]) if transpose_a else a.shape[-2:]
    b_depth, columns = (b.shape[-1], b.shape[-2]) if transpose_b else b.shape[-2:]
    if depth != b_depth:
        raise ArgumentError(
            f"a {list(a.shape)} and b {list(b.shape)} have inner sizes {depth} and {b_depth} "
            f"with transpose_a={transpose_a} and transpose_b={transpose_b}"
        )
    axes = max(a.dim(), b.dim())
    pairs = list(zip(*[(1,) * (axes - x.dim()) + tuple(x.shape[:-2]) for x in (a, b)], strict=True))
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise ArgumentError(f"the batch axes of a {list(a.shape)} and b {list(b.shape)} do not broadcast")
    return (*[right if left == 1 else left for left, right in pairs], rows, columns)


def _fusable(
    shape: Shape,
    channel_axes: range,
    bias: Tensor | None,
    activation: str | None,
    slope: float | Tensor | None,
) -> dict[str, Any]:
    """The arguments that a convolution can take over, if these axes of the result are its channels."""
    fused = {}
    if bias is not None:
        fused["bias"] = per_channel(bias, shape, channel_axes)
        if fused["bias"] is None:
            return {}
    if isinstance(slope, Tensor):
        slope = slope.view(1) if slope.numel() == 1 else per_channel(slope, shape, channel_axes)
        if slope is None:
            return fused
    return {**fused, "activation": activation, "slope": slope}


def _by_one_matrix(a: Tensor, b: Tensor, fused: dict[str, Any]) -> Tensor:
    """a's rows are pixels, and b is the weight.

    b is read in whichever direction makes it channels-last. Then so is the result, however a lies.
    """
    pixels = a.reshape(-1, 1, *a.shape[-2:]).movedim(-1, 1)
    function, matrix = (functional.conv_transpose2d, b) if _is_row_major(b) else (functional.conv2d, b.mT)
    weight = matrix.view(matrix.shape[0], 1, 1, matrix.shape[1]).movedim(-1, 1)
    return function(pixels, weight, **fused).movedim(1, -1)


def _by_groups(a: Tensor, b: Tensor, shape: Shape, *epilogue: Any) -> tuple[Tensor, dict[str, Any]]:
    """b's columns are pixels, and each matrix of a is a group's weight. Also returns what was fused."""
    *batch, rows, columns = shape
    # The leading axes that a lacks are the convolution's batch.
    shared = next((axis for axis in range(len(batch)) if a.shape[axis] != 1), len(batch))
    samples, groups, depth = math.prod(batch[:shared]), math.prod(batch[shared:]), a.shape[-1]
    a, b = a.expand(*a.shape[:shared], *batch[shared:], rows, depth), b.expand(*batch, depth, columns)
    if samples == 1 and _is_row_major(a) and not _is_row_major(b):
        # Both lie along the summed axis, as the operands of a weight gradient do.
        input, gradient = b.mT.reshape(1, -1, depth), a.reshape(1, -1, depth)
        return grad.conv1d_weight(input, (groups * rows, columns, 1), gradient, groups=groups), {}
    fused = _fusable(shape, range(shared, len(batch) + 1), *epilogue)
    function, matrices = (functional.conv1d, a) if _is_row_major(a) else (functional.conv_transpose1d, a.mT)
    weight = matrices.reshape(-1, matrices.shape[-1], 1)
    return function(b.reshape(samples, groups * depth, columns), weight, groups=groups, **fused), fused


def _is_row_major(matrix: Tensor) -> bool:
    return matrix.shape[-2] == 1 or (matrix.shape[-1] > 1 and matrix.stride(-1) <= matrix.stride(-2))
