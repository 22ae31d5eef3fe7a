"""The autograd Functions. Each pass is bilinear, and its two gradients are the other two passes.

They save what torch's own convolution and activation would, in the same order: see
`engine.saves_through_hooks`.
"""

import contextlib
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tconv import engine
from tconv.conv import activation as activations
from tconv.conv import reference
from tconv.conv.problem import GRADIENTS, Pass
from tconv.dispatch.site import Site, Step
from tconv.errors import TconvError

Wanted = tuple[bool, bool, bool, bool]
"""For the first operand, the second, the bias and the slope."""


class Convolution(torch.autograd.Function):
    """One pass of a site. Backward applies this Function again, which gives gradients of any order."""

    # The classic signature: with `setup_context` a call costs the host about 40 us more.
    @staticmethod
    def forward(ctx: Any, step: Step, first: Tensor, second: Tensor, bias: Tensor | None, slope: None) -> Any:
        ctx.step = step
        ctx.save_for_backward(first, second)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(first, second)
        return step.run(first, second, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx.step, _wanted(ctx), (*ctx.saved_tensors, gradient), None), None

    @staticmethod
    def jvp(ctx: Any, _step: None, *tangents: Any) -> Tensor:
        (first, second), (site, kind, *_) = ctx.saved_tensors, ctx.step
        return _derived(site, kind, tangents[0], second, tangents[2]) + _derived(
            site, kind, first, tangents[1]
        )


class Activated(torch.autograd.Function):
    """A layer's forward pass with its activation.

    What the activation's gradient is computed from is a second output, through which that gradient is
    differentiated: the sums, or the output under another name.
    """

    @staticmethod
    def forward(ctx: Any, step: Step, first: Tensor, second: Tensor, bias: Tensor | None, slope: Any) -> Any:
        ctx.step, ctx.watch = step, None
        kept = step.site.room_for_sums(first)
        output = step.run(first, second, bias, None if slope is None else slope.view(-1), kept)
        if kept is None and step.site.operation.activation.name != "relu":  # type: ignore[union-attr]
            # torch keeps the sums here, so the caller may change the output in place. Backward then computes
            # it again. A node of torch's that a recomputation feeds could not, and gets a copy.
            ctx.watch = engine.Watch(output)
            ctx.bias = None if bias is None else (bias, bias.detach(), _version_of(bias))
            kept = output.clone() if engine.may_be_recomputing() else output.data
        if slope is None or True in ctx.needs_input_grad[1:4]:
            ctx.save_for_backward(first, second, output if kept is None else kept, slope)
        else:
            ctx.save_for_backward(None, None, kept, slope)
        ctx.set_materialize_grads(False)
        return output, kept

    @staticmethod
    def backward(ctx: Any, gradient: Any, of_kept: Tensor | None) -> tuple[Tensor | None, ...]:
        step, wanted, (first, second, kept, slope) = ctx.step, _wanted(ctx), ctx.saved_tensors
        of_bias = of_slope = None
        if ctx.watch is not None:
            gradient, of_kept = _sum(gradient, of_kept), None
            if ctx.watch.has_changed():
                kept = _output_again(ctx, first, second)
            elif torch.is_grad_enabled():  # The new graph keeps it, while the output may yet be changed.
                kept = kept.clone()
        if gradient is not None:
            is_plain = _is_plain_backward()
            wants_sums = wanted[3] or (wanted[2] and not _sums_bias_with_weight(step.site, wanted, is_plain))
            by_kernel = wants_sums and is_plain and of_kept is None
            gradient, of_bias, of_slope = _through_activation(step, gradient, by_kernel, kept, slope)
        if (gradient := _sum(gradient, of_kept)) is None:
            return None, None, None, None, None
        return None, *_gradients(step, wanted, (first, second, gradient), of_bias), of_slope


# `apply`, less the Python that torch 2.11 puts around it for torch.func, which never gets here.
_enter = super(torch.autograd.Function, Convolution).apply  # type: ignore[misc]
_enter_activated = super(torch.autograd.Function, Activated).apply  # type: ignore[misc]


def convolve(
    site: Site, first: Tensor, second: Tensor, bias: Tensor | None, slope: Tensor | None = None
) -> Tensor:
    """The call that the site was made for, by the cheapest route that gives all its gradients.

    The site `uses_kernels`, and `accepts` the tensors.
    """
    step = site.entrance(first, second, bias)
    if step is None or (forward_ad._current_level >= 0 and engine.saves_through_hooks()):
        return site.by_torch(first, second, bias, slope)
    if not step.fused and site.operation.activation is not None:
        return activations.activate(_apply(step, first, second, bias), site.operation.activation, slope)
    if not step.fused:
        return _apply(step, first, second, bias)
    if torch.is_grad_enabled():
        for tensor in (second, first, bias, slope):
            if tensor is not None and tensor.requires_grad:
                if slope is not None:  # In the shape in which torch's PReLU saves it.
                    slope = slope.view(1, -1, *[1] * (first.dim() - 2))
                return _enter_activated(step, first, second, bias, slope)[0]
    return step.run(first, second, bias, slope)


def weight_gradient_by_torch(site: Site, first: Tensor, second: Tensor, bias: None, slope: None) -> Tensor:
    """The `by_torch` of `tconv.grad`'s weight gradients. torch's operator would save a third tensor."""
    if engine.saves_through_hooks() and not torch._C._are_functorch_transforms_active():
        return _apply(site.torchs_step("wgrad"), first, second, None)
    return reference.bind(site.operation, "wgrad")(first, second, None)


def _wanted(ctx: Any) -> Wanted:
    """What this backward pass is for. `autograd.grad` and `backward(inputs=...)` may want only a part."""
    _, first, second, bias, slope = ctx.needs_input_grad
    if engine.wants_everything():
        return first, second, bias, slope
    edges = ctx.next_functions
    second = second and engine.is_waited_for(edges[1][0])
    # The answer can cost the host more than the bias's gradient, which comes with the weight's.
    bias = bias and (second or engine.is_waited_for(edges[2][0]))
    slope = slope and engine.is_waited_for(edges[-1][0])
    first = first and engine.is_waited_for(edges[0][0])
    return first, second, bias, slope


def _gradients(
    step: Step, wanted: Wanted, tensors: tuple[Any, ...], of_bias: Tensor | None
) -> list[Tensor | None]:
    """Those of the two operands and the bias, from the operands and the result's gradient.

    `of_bias` is given if it has been summed already.
    """
    site, gradient, is_plain = step.site, tensors[2], _is_plain_backward()
    if not is_plain and any(wanted[:3]) and engine.saves_through_hooks():
        return _by_torchs_graph(step, wanted, *tensors)
    gradients = [None, None, of_bias]
    is_direct = is_plain and (wanted[0] or wanted[1]) and site.admits(step.kind, tensors)
    for position, (kind, left, right) in enumerate(GRADIENTS[step.kind]):
        if wanted[position]:
            first, second, sums = tensors[left], tensors[right], None
            if is_direct and kind == "wgrad" and _sums_bias_with_weight(site, wanted, is_plain):
                gradients[2] = sums = gradient.new_empty(gradient.size(1))
            if is_direct and not torch._C._is_any_autocast_enabled():
                gradients[position] = site.step(kind, first, second, sums).run(first, second, sums)
            else:
                gradients[position] = _derived(site, kind, first, second, sums)
    if wanted[2] and gradients[2] is None:
        gradients[2] = reference.sum_per_channel(gradient)
    return gradients


def _by_torchs_graph(
    step: Step, wanted: Wanted, first: Tensor, second: Tensor, gradient: Tensor
) -> list[Tensor | None]:
    """`_gradients` with `create_graph` inside a checkpoint, where they too must save what torch's would.

    Only torch's own node is sure to, so the pass is done again to get one.
    """
    bias = gradient.new_zeros(gradient.size(1), requires_grad=True) if wanted[2] else None
    operands: Any = (first.view_as(first), second.view_as(second), bias)
    with _without_autocast(step.site):
        with engine.bypassing_hooks():
            result = reference.bind(step.site.operation, step.kind)(*operands)
        inputs = list(itertools.compress(operands, wanted))
        found = iter(torch.autograd.grad(result, inputs, gradient, create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted[:3]]


def _sums_bias_with_weight(site: Site, wanted: Wanted, is_plain: bool) -> bool:
    """A sum that a kernel makes on its way has no graph, so it serves only where none is wanted."""
    return wanted[1] and wanted[2] and is_plain and site.operation.fuses_bias_gradient


def _through_activation(
    step: Step, gradient: Tensor, by_kernel: bool, kept: Tensor, slope: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the sums, the bias (or None, if it is still to be summed) and the slope.

    With nothing to sum, torch's operator is one pass too, and costs the host less than the kernel.
    """
    site = step.site
    if by_kernel and (plan := site.activation_gradient(step, gradient, kept, slope)):
        return plan(gradient, kept, slope)
    activation: Any = site.operation.activation
    through, of_slope = activations.differentiate(activation, gradient, kept, slope, not _is_plain_backward())
    # If a hook has changed the dtype of `kept`, the engine would cast between torch's two nodes.
    return through if through.dtype is site.dtype else through.to(site.dtype), None, of_slope


def _output_again(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
    site, bias = ctx.step.site, None
    if ctx.bias is not None:
        live, bias, version = ctx.bias
        if _version_of(live) != version:
            raise TconvError(
                "the output and the bias of a convolution with an activation have both been changed in place "
                "before its backward pass, which needs one of them"
            )
        # Its values then, which an assignment to `.data` has left alone, and its place in the graph.
        bias = bias + (live - live.detach()).to(bias)
    site.require_operands(ctx.step.kind, first, second)
    with _without_autocast(site):
        return site.by_torch(first, second, bias, None)


def _derived(site: Site, kind: Pass, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """A pass that differentiation asks for."""
    site.require_operands(kind, first, second, bias)
    with _without_autocast(site):
        if site.uses_kernels and site.accepts(first, second, bias):
            return _apply(site.step(kind, first, second, bias), first, second, bias)
        return reference.bind(site.operation, kind)(first, second, bias)


def _apply(step: Step, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    wants_gradient = second.requires_grad or first.requires_grad or (bias is not None and bias.requires_grad)
    if (wants_gradient and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        return _enter(step, first, second, bias, None)
    return step.run(first, second, bias)


def _without_autocast(site: Site) -> contextlib.AbstractContextManager[object]:
    """A derived pass keeps its operands' dtype."""
    is_on = torch._C._is_any_autocast_enabled() and torch.amp.is_autocast_available(site.where.type)
    return torch.autocast(site.where.type, enabled=False) if is_on else contextlib.nullcontext()


def _is_plain_backward() -> bool:
    return not torch.is_grad_enabled() and forward_ad._current_level < 0


def _sum(left: Any, right: Any) -> Any:
    return left if right is None else right if left is None else left + right


def _version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
