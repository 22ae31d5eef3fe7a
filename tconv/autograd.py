"""The one autograd Function. Each pass is bilinear, and its two gradients are the other two passes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tconv import reference
from tconv.dispatch import Site
from tconv.problem import PASS_FOR, ROLES, Pass


class Convolution(torch.autograd.Function):
    """One pass of a site. Backward applies this Function again, which gives gradients of any order."""

    # The classic signature: with `setup_context` a call costs the host about 40 us more.
    @staticmethod
    def forward(
        ctx: Any, site: Site, kind: Pass, first: Tensor, second: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.site, ctx.kind = site, kind
        ctx.save_for_backward(first, second)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(first, second)
        return site.run(kind, first, second, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors = dict(zip(ROLES[ctx.kind], (*ctx.saved_tensors, gradient), strict=True))
        gradients: list[Tensor | None] = [None, None, None]
        site, wanted = ctx.site, ctx.needs_input_grad[2:]
        # The fused bias gradient has no graph of its own, so it serves only where none is wanted.
        fused = wanted[1] and wanted[2] and site.operation.fuses_bias_gradient and _is_plain_backward()
        for position, role in enumerate(ROLES[ctx.kind][:2]):
            if wanted[position]:
                kind = PASS_FOR[role]
                first, second = tensors[ROLES[kind][0]], tensors[ROLES[kind][1]]
                if fused and role == "w" and site.accepts(first, second):
                    gradients[2] = gradient.new_empty(gradient.shape[1])
                gradients[position] = _derived(site, kind, first, second, gradients[2])
        if wanted[2] and gradients[2] is None:
            gradients[2] = reference.sum_per_channel(gradient)
        return None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, _site: None, _kind: None, *tangents: Any) -> Tensor:
        first, second = ctx.saved_tensors
        from_first = _derived(ctx.site, ctx.kind, tangents[0], second, tangents[2])
        return from_first + _derived(ctx.site, ctx.kind, first, tangents[1])


def convolve(site: Site, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    """The pass that the site was made for, by the cheapest route that gives all its gradients."""
    # Where torch has won, the Function would only add Python's cost, to the backward pass too.
    if not site.uses_kernels or site.torch_serves_all(first, second) or not site.accepts(first, second, bias):
        return site.by_torch(first, second, bias)
    return _apply(site, site.operation.kind, first, second, bias)


def _derived(site: Site, kind: Pass, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """A pass that differentiation asks for. It keeps its operands' dtype, even inside autocast."""
    if torch.is_autocast_enabled(site.where.type):
        with torch.autocast(site.where.type, enabled=False):
            return _derived(site, kind, first, second, bias)
    if not site.accepts(first, second, bias):
        return reference.bind(site.operation, kind)(first, second, bias)
    return _apply(site, kind, first, second, bias)


def _apply(site: Site, kind: Pass, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    wants_gradient = first.requires_grad or second.requires_grad or (bias is not None and bias.requires_grad)
    if (wants_gradient and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        return Convolution.apply(site, kind, first, second, bias)
    return site.run(kind, first, second, bias)


def _is_plain_backward() -> bool:
    return not torch.is_grad_enabled() and forward_ad._current_level < 0
