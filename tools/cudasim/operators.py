"""What cuDNN and the CUDA-only kernels compute, on CPU tensors and with the layouts that CUDA's results have.

aten/stand_ins.cpp runs `cudasim::NAME` in place of `aten::NAME`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tools.cudasim.activation import hide_from_dynamo

Sizes = list[int]
Results = tuple[Tensor | None, ...]

aten = torch.ops.aten
_library = torch.library.Library("cudasim", "DEF")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# A larger matrix product, such as that of a roofline, would take a CPU minutes. It gives NaN.
_MOST_MULTIPLY_ADDS = 2**35


def _define(schema: str, function: Callable[..., Any]) -> None:
    def unseen(*arguments: Any, **named: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*arguments, **named)

    hide_from_dynamo(unseen)
    _library.impl(_library.define(schema), unseen, "CPU")


def replaces(operator: Any) -> Callable[[Callable[..., Any]], None]:
    return functools.partial(_define, str(operator._schema).removeprefix("aten::"))


def _wide(tensor: Tensor | None) -> Any:
    """Contiguous, and in the type that a GPU sums in."""
    if tensor is None:
        return None
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()


def _as(values: Tensor, dtype: torch.dtype, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """With the very strides of a new tensor, even on axes of one cell."""
    return torch.empty(values.shape, dtype=dtype, memory_format=layout).copy_(values)


def _suggested(tensor: Tensor) -> torch.memory_format:
    """As C++'s `suggest_memory_format`."""
    return torch._prims_common.suggest_memory_format(tensor)


def _cudnn_layout(first: Tensor, second: Tensor) -> torch.memory_format:
    """Channels-last if either operand is, but never in float64."""
    layout = _CHANNELS_LAST[second.dim()]
    is_last = first.dtype != torch.float64 and layout in (_suggested(first), _suggested(second))
    return layout if is_last else torch.contiguous_format


def _require_one_type(*tensors: Tensor | None) -> None:
    if len(types := {tensor.dtype for tensor in tensors if tensor is not None}) > 1:
        raise RuntimeError(f"Expected tensors of the same type, but got {sorted(map(str, types))}")


def _convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    spare: Sizes | None,
    groups: int,
    layout: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """`spare` is a transposed layer's output padding, and None for any other."""
    _require_one_type(x, w, bias)
    settings = stride, padding, dilation, spare is not None, spare or [0] * len(stride), groups
    return _as(torch.convolution(_wide(x), _wide(w), _wide(bias), *settings), x.dtype, layout)


@replaces(aten.cudnn_convolution.default)
def _cudnn(
    x: Tensor, w: Tensor, padding: Sizes, stride: Sizes, dilation: Sizes, groups: int, *switches: bool
) -> Tensor:
    return _convolve(x, w, None, stride, padding, dilation, None, groups, _cudnn_layout(x, w))


@replaces(aten.cudnn_convolution_transpose.default)
def _cudnn_transposed(
    x: Tensor,
    w: Tensor,
    padding: Sizes,
    spare: Sizes,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    *switches: bool,
) -> Tensor:
    return _convolve(x, w, None, stride, padding, dilation, spare, groups, _cudnn_layout(x, w))


def _native(
    x: Tensor,
    w: Tensor,
    size: Sizes,
    bias: Tensor | None = None,
    stride: Sizes | None = None,
    padding: Sizes | None = None,
    dilation: Sizes | None = None,
) -> Tensor:
    ones = [1] * len(size)
    settings = stride or ones, padding or [0] * len(size), dilation or ones
    return _convolve(x, w, bias, *settings, None, x.size(1) // w.size(1))


for _name in ("_conv_depthwise2d", "conv_depthwise3d", "slow_conv_dilated2d", "slow_conv_dilated3d"):
    replaces(getattr(aten, _name).default)(_native)
replaces(aten._slow_conv2d_forward.default)(_native)


def _gradients(
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    spare: Sizes | None,
    groups: int,
    of_x: bool,
    of_w: bool,
    of_bias: bool,
    is_cudnn: bool,
) -> Results:
    _require_one_type(dy, x, w)
    settings = stride, padding, dilation, spare is not None, spare or [0] * len(stride), groups
    dx, dw, _ = aten.convolution_backward(_wide(dy), _wide(x), _wide(w), None, *settings, [of_x, of_w, False])
    layouts = [torch.contiguous_format] * 2
    if is_cudnn:  # dy is first given the layout of x.
        layouts = [_cudnn_layout(x, w), _cudnn_layout(x, x)]
    return (
        _as(dx, x.dtype, layouts[0]) if of_x else None,
        _as(dw, w.dtype, layouts[1]) if of_w else None,
        _as(_wide(dy).sum([0, *range(2, dy.dim())]), dy.dtype) if of_bias else None,
    )


_define(
    "convolution_gradients(Tensor dy, Tensor x, Tensor w, int[] stride, int[] padding, int[] dilation,"
    " int[]? spare, int groups, bool of_x, bool of_w, bool of_bias, bool is_cudnn)"
    " -> (Tensor?, Tensor?, Tensor?)",
    _gradients,
)


def _normalise(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """Statistics are float32 for 16-bit tensors too, whatever the types of the parameters."""
    running = [_wide(mean), _wide(variance)]
    y, *saved = aten.native_batch_norm(
        _wide(x), _wide(weight), _wide(bias), *running, training, momentum, eps
    )
    if training and mean is not None and variance is not None:
        mean.copy_(running[0])
        variance.copy_(running[1])
    if not training:
        saved = [running[0].clone(), torch.rsqrt(running[1] + eps)]
    return torch.empty_like(x).copy_(y), *saved


replaces(aten.native_batch_norm.default)(_normalise)
replaces(aten._native_batch_norm_legit.default)(_normalise)


@replaces(aten.native_batch_norm_backward.default)
def _normalise_backward(dy: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Results:
    *statistics, training, eps, wanted = rest
    wide = map(_wide, (dy, x, weight, *statistics))
    dx, *others = aten.native_batch_norm_backward(*wide, training, eps, [True] * 3)
    dtype = x.dtype if weight is None else weight.dtype
    results = torch.empty_like(x).copy_(dx), *(tensor.to(dtype) for tensor in others)
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))


@replaces(aten.cudnn_batch_norm.default)
def _cudnn_normalise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    y, *saved = _normalise(x, weight, bias, mean, variance, training, momentum, eps)
    saved = saved if training else [weight.new_empty(0), weight.new_empty(0)]
    return _as(y, x.dtype, _suggested(x)), *saved, x.new_empty(0, dtype=torch.uint8)


@replaces(aten.cudnn_batch_norm_backward.default)
def _cudnn_normalise_backward(x: Tensor, dy: Tensor, weight: Tensor, *rest: Any) -> Results:
    *statistics, eps, _reserve = rest
    wide = map(_wide, (dy, x, weight, *statistics))
    dx, dweight, dbias = aten.native_batch_norm_backward(*wide, True, eps, [True] * 3)
    return _as(dx, x.dtype, _suggested(x)), dweight, dbias


@replaces(aten.native_layer_norm.default)
def _layer_norm(x: Tensor, shape: Sizes, weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
    _require_one_type(x, weight, bias)
    y, mean, scale = aten.native_layer_norm(_wide(x), shape, _wide(weight), _wide(bias), eps)
    return y.to(x.dtype), mean, scale


@replaces(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    shape: Sizes,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> Results:
    results = aten.native_layer_norm_backward(
        *map(_wide, (dy, x)), shape, mean, scale, *map(_wide, (weight, bias)), wanted
    )
    return tuple(result if result is None else result.to(x.dtype) for result in results)


for _name in ("_softmax", "_log_softmax"):
    # Only CUDA's take 16-bit tensors and give float32.
    _forward, _backward = getattr(aten, _name).default, getattr(aten, f"{_name}_backward_data").default
    replaces(_forward)(
        lambda x, axis, widens, original=_forward: original(x.float() if widens else x, axis, False)
    )
    replaces(_backward)(
        lambda dy, y, axis, dtype, original=_backward: original(dy, y, axis, y.dtype).to(dtype)
    )


@replaces(aten.mm.default)
def _multiply(first: Tensor, second: Tensor) -> Tensor:
    if first.numel() * second.size(-1) > _MOST_MULTIPLY_ADDS:
        return first.new_full((first.size(0), second.size(-1)), torch.nan)
    return torch.mm(first, second)
