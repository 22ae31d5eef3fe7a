"""From an observed call of a convolution to the workload layers that it looks up."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tconv import engine
from tconv.launch.layout import Layout
from tconv.ops.causal.conv_layer import ShortConvLayer
from tconv.ops.causal.problem import BACKWARD, has_one_pass_backward
from tconv.ops.conv.layer import PASSES, ConvLayer
from tconv.ops.conv.problem import ConvSpec, allows_tf32
from tconv.ops.conv.schedule import NeedsGrad, schedule, sums_bias
from tconv.runtime import observers
from tconv.runtime.layer import Layer
from tconv.runtime.observers import ObservedCall

_Result = TypeVar("_Result")

Operands = tuple[Tensor, Tensor, Tensor | None]
"""A call's two, batched and after autocast, and its bias."""


def watch(
    run: Callable[[], _Result], spec: ConvSpec, backend: str, operands: Operands, **more: Any
) -> _Result:
    """`more` has further fields of the `ObservedCall`."""
    own = ("weight_grad" if spec.kind == "wgrad" else "forward",)
    return observers.watch(run, lambda: described(spec, backend, operands)._replace(**more), own)


def described(
    spec: ConvSpec, backend: str, operands: Operands, needs: NeedsGrad | None = None
) -> ObservedCall:
    needs = needs or NeedsGrad(*map(engine.may_get_gradient, operands))
    return observers.described(lambda: _layers_of(spec, *operands, needs), backend, *operands[:2])


def _layers_of(
    spec: ConvSpec, first: Tensor, second: Tensor, bias: Tensor | None, needs: NeedsGrad
) -> list[Layer]:
    """A call's passes, with those of the gradients that it `needs`."""
    backward = schedule(spec.kind, spec.activation, needs)
    # `tconv.grad.conv2d_weight` is one pass of a forward layer, and its gradients are the other two.
    forward = spec._replace(kind="fprop") if spec.kind == "wgrad" else spec
    layer = (ShortConvLayer if has_one_pass_backward(forward) else ConvLayer)(
        spec=forward,
        dtype=first.dtype,
        input=Layout.of(first),
        weight=spec.result_layout("w") if spec.kind == "wgrad" else Layout.of(second),
        bias=bias is not None,
        passes=(),
        tf32=allows_tf32(first.dtype) if first.dtype is torch.float32 else None,
    )
    layer = layer.with_gradient(second) if spec.kind == "wgrad" else layer
    kinds = {spec.kind, *(gradient.kind for gradient in backward)}
    passes = tuple(name for name in PASSES if layer.problem(name).kind in kinds)
    if "weight_grad" in passes and layer.problem("weight_grad").bias != sums_bias(backward):
        # The weight's gradient has no bias gradient to sum on its way, and so is another problem.
        plain = layer.bare().replace(passes=passes[1:]).with_alternatives()
        if BACKWARD in plain.passes:
            return [layer.replace(passes=passes[:1]), plain]
        return [layer.replace(passes=passes[:-1]), layer.bare().replace(passes=passes[-1:])]
    return [layer.replace(passes=passes).with_alternatives()]
