"""Shows observers the convolutions that PyTorch computes with no part of tconv's. Each runs as it would."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tconv import settings, torch_api
from tconv.eager import checks, observing
from tconv.eager.requests import Forward, Transposed
from tconv.errors import ArgumentError
from tconv.launch.layout import dense_strides
from tconv.ops.conv.layer import PAIR
from tconv.ops.conv.layout import torch_sees_channels_last
from tconv.ops.conv.problem import ConvSpec
from tconv.ops.conv.schedule import NeedsGrad
from tconv.ops.conv.torchs_layout import laid_out_as_torchs
from tconv.runtime import observers
from tconv.runtime.observers import ObservedCall


def of_function(by_torch: Callable[..., Tensor], transposed: bool, obstacle: str, *arguments: Any) -> Tensor:
    """`F.conv2d` and its kin. The dispatcher leaves out the last arguments if they have their defaults."""
    input, weight, *given = arguments
    defaults = [None, 1, 0, 0, 1, 1] if transposed else [None, 1, 0, 1, 1]
    bias, stride, padding, *rest = given + defaults[len(given) :]
    output_padding, groups, dilation = rest if transposed else [0, *reversed(rest)]

    def describe() -> ObservedCall:
        batched = input if input.dim() == weight.dim() else input.unsqueeze(0)
        geometry = (stride, padding, dilation, transposed, output_padding, groups)
        call = _described((batched, weight, bias), geometry)
        return call._replace(route="function", obstacle=call.obstacle or obstacle)

    return observers.watch(lambda: by_torch(*arguments), describe) if _is_new() else by_torch(*arguments)


def of_operator(by_torch: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`aten::convolution`, which compiled graphs call. So does its own second derivative."""
    if type(arguments[0]) is Tensor and arguments[0].is_meta:
        by_torch = functools.partial(_as_on_a_gpu, by_torch)
    if not _is_new():
        return by_torch(*arguments)
    if _is_in("ConvolutionBackwardBackward0"):
        if origin := observers.running_origin():  # That of a function of `tconv.grad`.
            observers.show_gradients(origin, None)
            origin.due = set()  # The node may take many operators for one pass.
        return by_torch(*arguments)
    if _is_dense(*arguments[3:]) and not observers.wants_dense(arguments[1]):
        return by_torch(*arguments)
    return observers.watch(lambda: by_torch(*arguments), lambda: _described(arguments[:3], arguments[3:]))


def of_gradients(by_torch: Callable[..., object], *arguments: Any) -> object:
    """`aten::convolution_backward`. Compiled graphs call it, and autograd's own node for an eager call."""
    gradient, input, weight, _, *geometry, wanted = arguments
    if not _is_new():
        return by_torch(*arguments)
    if _is_in("ConvolutionBackward0"):
        if origin := observers.running_origin():
            observers.show_gradients(
                origin, gradient, [*itertools.compress(PAIR, (not wanted[0], not wanted[1]))]
            )
        return by_torch(*arguments)
    if _is_dense(*geometry):
        return by_torch(*arguments)

    def describe() -> ObservedCall:
        # Only whether there is a bias counts.
        call = _described((input, weight, gradient if wanted[2] else None), geometry, NeedsGrad(*wanted))
        return call._replace(
            layers=[layer.with_gradient(gradient) for layer in call.layers], is_backward=True
        )

    return observers.watch(lambda: by_torch(*arguments), describe, PAIR)


def _as_on_a_gpu(by_torch: Callable[..., Tensor], input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """On the meta device a result is always contiguous, and a plan would then be for the wrong layout."""
    result = by_torch(input, weight, *rest)
    is_last = any(torch_sees_channels_last(tensor.shape, tensor.stride()) for tensor in (input, weight))
    return result.new_empty_strided(result.shape, dense_strides(result.shape, True)) if is_last else result


def _is_new() -> bool:
    """Whether it belongs to the step, and not to another call, a trace or a compiler's benchmark."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or torch_api.is_in_compiler()
    return bool(observers.observers) and observers.is_outside() and not is_traced


def _is_in(autograds_node: str) -> bool:
    return (node := torch_api.running_node()) is not None and node.name() == autograds_node


def _is_dense(*geometry: Any) -> bool:
    transposed, _, groups = geometry[3:]
    return groups == 1 and not transposed


def _described(operands: Any, geometry: Any, needs: NeedsGrad | None = None) -> ObservedCall:
    """`geometry` has the arguments of `aten::convolution`."""
    (input, weight, _), backend = operands, settings.current().backend
    try:
        spec = _spec(input, weight, *geometry)
    except ArgumentError as error:  # torch takes more than tconv understands.
        return ObservedCall((), input.device, backend, weight, obstacle=f"no kernel takes it: {error}")
    return observing.described(spec, backend, operands, needs)._replace(route="operator")


def _spec(input: Tensor, weight: Tensor, *geometry: Any) -> ConvSpec:
    stride, padding, dilation, transposed, extra, groups = (
        value[0] if isinstance(value, (list, tuple)) and len(value) == 1 else value for value in geometry
    )
    common = (weight.dim() - 2, stride, padding, dilation, groups)
    request = (
        Transposed(*common, extra, None, None, False)
        if transposed
        else Forward(*common, "floor", None, False)
    )
    spec = checks.described(request, input, weight, None)
    return spec if torch_api.is_fake(input) else laid_out_as_torchs(spec, input.dtype, input.device)
