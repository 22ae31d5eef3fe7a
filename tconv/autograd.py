"""The autograd Function. Each pass is bilinear, and its two gradients are the other two passes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tconv import activation as activations
from tconv import reference
from tconv.dispatch import Site, Step
from tconv.problem import GRADIENTS, Pass


class Convolution(torch.autograd.Function):
    """One pass of a site. Backward applies this Function again, which gives gradients of any order.

    An activation that needs its sums has them as a second output, through which its own derivative
    is differentiated.
    """

    # The classic signature: with `setup_context` a call costs the host about 40 us more.
    @staticmethod
    def forward(ctx: Any, step: Step, first: Tensor, second: Tensor, bias: Tensor | None, slope: Any) -> Any:
        ctx.step = step
        if not step.fused:
            ctx.save_for_backward(first, second)
            if forward_ad._current_level >= 0:
                ctx.save_for_forward(first, second)
            return step.run(first, second, bias)
        sums = step.site.room_for_sums(first)
        output = step.run(first, second, bias, slope, sums)
        # torch's ELU saves its input where this saves its output. If a checkpoint took one route and its
        # recomputation the other, the gradient would be silently wrong. One more tensor makes it an error.
        mark = (first.new_empty(0),) if step.site.operation.activation.name == "elu" else ()  # type: ignore[union-attr]
        ctx.save_for_backward(first, second, output if sums is None else sums, slope, *mark)
        ctx.set_materialize_grads(False)
        return output, sums

    @staticmethod
    def backward(ctx: Any, gradient: Any, of_sums: Tensor | None = None) -> tuple[Tensor | None, ...]:
        step, wanted = ctx.step, ctx.needs_input_grad[1:]
        site, (first, second, *saved) = step.site, ctx.saved_tensors
        gradients: list[Tensor | None] = [None, None, None, None]
        # A sum that a kernel makes on its way has no graph, so it serves only where none is wanted.
        is_plain = _is_plain_backward()
        with_weight = wanted[1] and wanted[2] and site.operation.fuses_bias_gradient and is_plain
        if step.fused and gradient is not None:
            wants_sums = wanted[3] or (wanted[2] and not with_weight)
            by_kernel = wants_sums and is_plain and of_sums is None
            gradient, gradients[2], gradients[3] = _through_activation(step, gradient, by_kernel, *saved[:2])
        if of_sums is not None:
            gradient = of_sums if gradient is None else gradient + of_sums
        if gradient is None:
            return None, *gradients
        tensors = (first, second, gradient)
        is_direct = is_plain and site.accepts(*tensors)
        for position, (kind, left, right) in enumerate(GRADIENTS[step.kind]):
            if wanted[position]:
                first, second, sums = tensors[left], tensors[right], None
                if is_direct and with_weight and kind == "wgrad":
                    gradients[2] = sums = gradient.new_empty(gradient.size(1))
                if is_direct and not torch._C._is_any_autocast_enabled():
                    gradients[position] = site.step(kind, first, second, sums).run(first, second, sums)
                else:
                    gradients[position] = _derived(site, kind, first, second, sums)
        if wanted[2] and gradients[2] is None:
            gradients[2] = reference.sum_per_channel(gradient)
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _step: None, *tangents: Any) -> Tensor:
        (first, second), (site, kind, *_) = ctx.saved_tensors, ctx.step
        from_first = _derived(site, kind, tangents[0], second, tangents[2])
        return from_first + _derived(site, kind, first, tangents[1])


# `Convolution.apply`, less the Python that torch 2.11 puts around it for torch.func, which never gets here.
_enter = super(torch.autograd.Function, Convolution).apply  # type: ignore[misc]


def convolve(
    site: Site, first: Tensor, second: Tensor, bias: Tensor | None, slope: Tensor | None = None
) -> Tensor:
    """The call that the site was made for, by the cheapest route that gives all its gradients.

    The site `uses_kernels`, and `accepts` the tensors.
    """
    step = site.entrance(first, second, bias)
    if step is None:
        return site.by_torch(first, second, bias, slope)
    if not step.fused and site.operation.activation is not None:
        return activations.activate(_apply(step, first, second, bias), site.operation.activation, slope)
    if not step.fused:
        return _apply(step, first, second, bias)
    if torch.is_grad_enabled():
        for tensor in (second, first, bias, slope):
            if tensor is not None and tensor.requires_grad:
                return _enter(step, first, second, bias, slope)[0]
    return step.run(first, second, bias, slope)


def _through_activation(
    step: Step, gradient: Tensor, by_kernel: bool, kept: Tensor, slope: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the sums, the bias (or None, if it is still to be summed) and the slope.

    With nothing to sum, torch's operator is one pass too, and costs the host less than the kernel.
    """
    site = step.site
    if (
        by_kernel
        and site.accepts(gradient, kept)
        and (plan := site.activation_gradient(step, gradient, kept))
    ):
        return plan(gradient, kept, slope)
    activation: Any = site.operation.activation
    through, of_slope = activations.differentiate(activation, gradient, kept, slope, not _is_plain_backward())
    return through, None, of_slope


def _derived(site: Site, kind: Pass, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """A pass that differentiation asks for. It keeps its operands' dtype, even inside autocast."""
    if torch.is_autocast_enabled(site.where.type):
        with torch.autocast(site.where.type, enabled=False):
            return _derived(site, kind, first, second, bias)
    if not site.accepts(first, second, bias):
        return reference.bind(site.operation, kind)(first, second, bias)
    return _apply(site.step(kind, first, second, bias), first, second, bias)


def _apply(step: Step, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    wants_gradient = second.requires_grad or first.requires_grad or (bias is not None and bias.requires_grad)
    if (wants_gradient and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        return _enter(step, first, second, bias, None)
    return step.run(first, second, bias)


def _is_plain_backward() -> bool:
    return not torch.is_grad_enabled() and forward_ad._current_level < 0
