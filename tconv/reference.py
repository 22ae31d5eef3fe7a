"""The three passes in torch: the fallback, and the rival in every race.

Each is the very operator that torch's own layer would run, wherever torch can express the padding.
All are differentiable.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tconv.geometry import Geometry
from tconv.layout import with_layout
from tconv.problem import ROLES, Operation, Pass, Role, shape_of

Run = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A pass with its geometry bound: `(first, second, bias) -> result`. wgrad writes to its `bias`."""

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSES = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


def bind(operation: Operation, kind: Pass) -> Run:
    """One pass of `operation`. Its own result has the promised layout; gradients lie as torch leaves them."""
    if kind == "fprop":
        run = _fprop(operation.geometry)
    elif kind == "dgrad" and operation.kind == "dgrad":
        run = _transposed(operation.geometry)
    else:
        run = _gradient(operation, ROLES[kind][2])
    if kind != operation.kind:
        return run
    channels_last = ROLES[kind][2] in operation.channels_last
    return lambda first, second, bias: with_layout(run(first, second, bias), channels_last)


def is_native(geometry: Geometry) -> bool:
    """Whether torch's symmetric padding expresses the geometry, so that nothing is padded or cut."""
    return geometry.padding_after == geometry.padding


def sum_per_channel(gradient: Tensor) -> Tensor:
    """The gradient of a bias."""
    axes = [0, *range(2, gradient.dim())]
    if gradient.is_cuda:
        return gradient.sum(axes)  # CUDA's reduction keeps float32 sums by itself.
    return gradient.sum(axes, dtype=torch.promote_types(gradient.dtype, torch.float32)).to(gradient.dtype)


def _fprop(geometry: Geometry) -> Run:
    convolve = _CONVOLUTIONS[geometry.rank - 1]
    stride, padding, dilation, groups = geometry.stride, geometry.padding, geometry.dilation, geometry.groups
    if is_native(geometry):
        return lambda x, w, bias: convolve(x, w, bias, stride, padding, dilation, groups)
    return lambda x, w, bias: convolve(_pad(x, geometry), w, bias, stride, 0, dilation, groups)


def _transposed(geometry: Geometry) -> Run:
    transpose = _TRANSPOSES[geometry.rank - 1]
    stride, padding, dilation, groups = geometry.stride, geometry.padding, geometry.dilation, geometry.groups
    if is_native(geometry):
        spare = geometry.spare
        return lambda y, w, bias: transpose(y, w, bias, stride, padding, spare, groups, dilation)

    def run(y: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        x = _crop(transpose(y, w, None, stride, 0, 0, groups, dilation), geometry)
        # Cropping can leave cells that no tap reaches, and they hold the bias too.
        return x if bias is None else x + bias.view(-1, *[1] * geometry.rank)

    return run


def _gradient(operation: Operation, role: Role) -> Run:
    """The gradient of x or of w, through the operator behind torch's backward pass."""
    geometry = operation.geometry
    native = is_native(geometry)
    inner = geometry if native else geometry._replace(x_size=geometry.covered, padding=(0,) * geometry.rank)
    shape = shape_of(inner, role)
    strides = operation._replace(geometry=inner).result_layout(role).strides
    mask = (role == "x", role == "w", False)
    settings = (inner.stride, inner.padding, inner.dilation, False, (0,) * inner.rank, inner.groups, mask)

    def run(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        # Only its shape and layout are read. A dense one saves torch from copying it.
        blank = first.new_empty_strided(shape, strides)
        if role == "w":
            if bias is not None:
                bias.copy_(sum_per_channel(second))
            x = first if native else _pad(first, geometry)
            return torch.ops.aten.convolution_backward(second, x, blank, None, *settings)[1]
        dx = torch.ops.aten.convolution_backward(first, blank, second, None, *settings)[0]
        return dx if native else _crop(dx, geometry)

    return run


def _pad(x: Tensor, geometry: Geometry) -> Tensor:
    """x as the `covered` cells that its windows read."""
    return _shift(x, list(geometry.padding), geometry.covered)


def _crop(covered: Tensor, geometry: Geometry) -> Tensor:
    """The inverse of `_pad`."""
    return _shift(covered, [-before for before in geometry.padding], geometry.x_size)


def _shift(tensor: Tensor, shifts: list[int], size: tuple[int, ...]) -> Tensor:
    """Moves each spatial axis along by its shift, within a frame of zeros of `size`."""
    pads: list[int] = []
    for shift, old, new in zip(shifts, tensor.shape[2:], size, strict=True):
        pads = [max(shift, 0), max(new - shift - old, 0), *pads]
    tensor = F.pad(tensor, pads) if any(pads) else tensor
    for axis, (shift, new) in enumerate(zip(shifts, size, strict=True), 2):
        tensor = tensor.narrow(axis, max(-shift, 0), new)
    return tensor
