"""The rules that pick the layout of a result."""

from collections.abc import Sequence

import torch

from tconv import torch_api, tracing
from tconv.launch.layout import innermost_first


def torch_sees_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether this operand of a 2D or 3D layer makes cuDNN return channels-last."""
    if len(shape) < 4 or strides[1] == 0 or 0 in shape[1:]:
        return False
    reached = 0
    for axis in innermost_first(len(shape), channels_last=True):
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
    can_ask = not torch.compiler.is_compiling() or tracing.are_static([tensor.shape[0]])
    return tensor if can_ask and pixel_major.is_contiguous() else pixel_major.contiguous().movedim(-1, 1)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A part of a result without the gaps, in the layout of the whole."""
    return with_layout(tensor, is_channels_last(tensor.shape, tensor.stride()))


def unviewed(tensor: torch.Tensor) -> torch.Tensor:
    """A result as a tensor of its own. Autograd refuses to see a view from `no_grad` changed in place."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not torch_api.may_be_view(tensor):
        return tensor
    # A trace would keep the detach, and a tangent would be lost to it.
    is_followed = torch.jit.is_tracing() or torch_api.is_in_dispatch_mode() or tracing.is_in_dual_level()
    return tensor if is_followed else tensor.detach()
