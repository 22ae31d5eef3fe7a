"""The autograd Functions of eager calls.

They save what torch's own convolution and activation would, in the same order: see
`engine.saves_through_hooks`.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tconv import engine, torch_api
from tconv.eager.site import ConvStep, Site
from tconv.ops.conv import activation as activations
from tconv.ops.conv import reference
from tconv.ops.conv.problem import Pass
from tconv.ops.conv.schedule import BackwardPass, Name, NeedsGrad, gradients, schedule, sums_bias
from tconv.runtime import deferral, observers

Context = Any
"""What autograd hands a Function, which takes whatever attributes it is given."""

Gradients = tuple[Tensor | None, ...]


class Convolution(torch.autograd.Function):
    """One pass of a site. Backward applies this Function again, which gives gradients of any order."""

    # The classic signature: with `setup_context` a call costs the host about 40 us more.
    @staticmethod
    def forward(
        ctx: Context, step: ConvStep, first: Tensor, second: Tensor, bias: Tensor | None, slope: None
    ) -> Tensor:
        ctx.step = step
        ctx.save_for_backward(first, second)
        if torch_api.is_in_dual_level():
            ctx.save_for_forward(first, second)
        return step.run(first, second, bias)[0]

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> Gradients:  # type: ignore[override]
        if is_dynamo_compiling():
            return _backward_eagerly(Convolution, ctx, gradient)
        first, second = ctx.saved_tensors
        found = _gradients(ctx.step, _needs(ctx), first, second, gradient)
        return None, found.get("first"), found.get("second"), found.get("bias"), None

    @staticmethod
    def jvp(
        ctx: Context, _step: None, of_first: Tensor, of_second: Tensor, of_bias: Tensor | None, _: None
    ) -> Tensor:  # type: ignore[override]
        (first, second), site, kind = ctx.saved_tensors, ctx.step.site, ctx.step.kind
        return _derived(site, kind, of_first, second, of_bias) + _derived(site, kind, first, of_second)


class Activated(torch.autograd.Function):
    """A layer's forward pass with its activation.

    If the activation's gradient needs the pre-activation, that is a second output, through which it is
    differentiated.
    """

    @staticmethod
    def forward(
        ctx: Context, step: ConvStep, first: Tensor, second: Tensor, bias: Tensor | None, slope: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        ctx.step = step
        output, saved = step.run(first, second, bias, None if slope is None else slope.view(-1))
        if slope is None or True in ctx.needs_input_grad[1:4]:
            ctx.save_for_backward(first, second, output if saved is None else saved, slope)
        else:
            ctx.save_for_backward(None, None, saved, slope)
        ctx.set_materialize_grads(False)
        return output, saved

    @staticmethod
    def backward(ctx: Context, gradient: Tensor | None, of_preact: Tensor | None) -> Gradients:  # type: ignore[override]
        if is_dynamo_compiling():
            return _backward_eagerly(Activated, ctx, gradient, of_preact)
        step, needs, (first, second, saved, slope) = ctx.step, _needs(ctx), ctx.saved_tensors
        of_bias = of_slope = None
        if gradient is not None:
            has_graph = not _is_plain_backward()
            passes = schedule(step.kind, step.site.spec.activation, needs, has_graph)
            has_sums = needs.slope or (needs.bias and not sums_bias(passes))
            # With nothing to sum, torch's operator is one pass too, and costs the host less than the kernel.
            by_kernel = has_sums and not has_graph and of_preact is None
            gradient, of_bias, of_slope = _through_activation(step, gradient, by_kernel, saved, slope)
        if (gradient := _sum(gradient, of_preact)) is None:
            return None, None, None, None, None
        found = _gradients(
            step, needs if of_bias is None else needs._replace(bias=False), first, second, gradient
        )
        return None, found.get("first"), found.get("second"), found.get("bias", of_bias), of_slope


class Recomputing(torch.autograd.Function):
    """`Activated` for a layer whose one-pass backward recomputes the pre-activation, and so saves none."""

    @staticmethod
    def forward(
        ctx: Context, step: ConvStep, first: Tensor, second: Tensor, bias: Tensor | None, slope: None
    ) -> Tensor:
        # torch keeps no bias, so the caller may change it.
        ctx.step, ctx.bias = step, None if bias is None else (bias.clone(), bias)
        ctx.save_for_backward(
            first, second, first.new_empty(0) if torch_api.has_saved_tensor_hooks() else None
        )
        return step.run(first, second, bias, None, save_preact=False)[0]

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> Gradients:  # type: ignore[override]
        if is_dynamo_compiling():
            return _backward_eagerly(Recomputing, ctx, gradient)
        (first, second, _), bias = ctx.saved_tensors, ctx.bias[0] if ctx.bias else None
        step, site, needs, is_plain = ctx.step, ctx.step.site, _needs(ctx), _is_plain_backward()
        found: Mapping[Name, Tensor] | None = None
        with deferral.with_a_fallback():
            if is_plain and needs.first and needs.second and site.admits(step.kind, first, second, gradient):
                found = site.one_pass.gradients(
                    first, second, bias, gradient, bias is not None, recomputes=True
                )
            if found is None:
                with observers.hidden():
                    preact = _preact_again(
                        site, first, second, bias if is_plain or not ctx.bias else _placed(*ctx.bias)
                    )
                gradient, _ = activations.differentiate(
                    site.spec.activation, gradient, preact, None, not is_plain
                )
                found = _gradients(step, needs, first, second, gradient)
        return None, found.get("first"), found.get("second"), found.get("bias"), None


@torch_api.without_dynamo
def _backward_eagerly(function: Any, ctx: Context, *gradients: Tensor | None) -> Gradients:
    """For compiled autograd, which would find nothing to compile here but graph breaks."""
    return function.backward(ctx, *gradients)


# torch.func never gets here.
_enter, _enter_activated, _enter_recomputing = map(
    torch_api.bare_apply, (Convolution, Activated, Recomputing)
)


def convolve(
    site: Site, first: Tensor, second: Tensor, bias: Tensor | None, slope: Tensor | None = None
) -> Tensor:
    """The call that the site was made for, by the cheapest route that gives all its gradients.

    The site `uses_kernels`, and `accepts` the tensors.
    """
    is_dual = torch_api.is_in_dual_level()
    wants_gradient = torch.is_grad_enabled() and (
        second.requires_grad or first.requires_grad or (bias is not None and bias.requires_grad)
    )
    step: ConvStep | None
    if wants_gradient and site.saves_a_copy and not site.leaves_all_to_torch(first, second):
        first = first.clone()  # It may lie otherwise than the site's input.
        is_fused = site.spec.activation is not None and not is_dual
        step = site.step("fprop", first, second, bias is not None, is_fused)
    else:
        step = site.forward_step(first, second, bias)
    if step is None or (is_dual and engine.saves_through_hooks()):
        return site.by_torch(first, second, bias, slope)
    if is_dual:
        return activations.activate(_enter(step, first, second, bias, None), site.spec.activation, slope)
    if (
        site.one_pass
        and site.spec.activation
        and wants_gradient
        and first.requires_grad
        and second.requires_grad
        and engine.may_save_less()
        and site.one_pass.will_recompute(first, second, bias is not None)
    ):
        return _enter_recomputing(step.activated(site.spec.activation), first, second, bias, None)
    if not step.fused_problem:
        preact = (
            _enter(step, first, second, bias, None) if wants_gradient else step.run(first, second, bias)[0]
        )
        activation = site.spec.activation
        return preact if activation is None else activations.activate(preact, activation, slope)
    if wants_gradient or (slope is not None and slope.requires_grad and torch.is_grad_enabled()):
        if slope is not None:  # In the shape in which torch's PReLU saves it.
            slope = slope.view(1, -1, *[1] * (first.dim() - 2))
        return _enter_activated(step, first, second, bias, slope)[0]
    return step.run(first, second, bias, slope, save_preact=False)[0]


def weight_gradient_by_torch(site: Site, first: Tensor, second: Tensor, *_: Tensor | None) -> Tensor:
    """The `by_torch` of `tconv.grad`'s weight gradients. torch's operator would save a third tensor."""
    if engine.saves_through_hooks() and not torch_api.is_in_transform():
        return _apply(site.torchs_step("wgrad", first, second), first, second, None)
    return reference.bind(site.spec, "wgrad")(first, second, None)


def _needs(ctx: Context) -> NeedsGrad:
    """What this backward pass is for. `autograd.grad` and `backward(inputs=...)` may want only a part."""
    _, first, second, bias, slope = ctx.needs_input_grad
    if torch_api.wants_every_gradient():
        return NeedsGrad(first, second, bias, slope)
    edges = ctx.next_functions
    second = second and engine.is_waited_for(edges[1][0])
    # The answer can cost the host more than the bias's gradient, which comes with the weight's.
    bias = bias and (second or engine.is_waited_for(edges[2][0]))
    slope = slope and engine.is_waited_for(edges[-1][0])
    first = first and engine.is_waited_for(edges[0][0])
    return NeedsGrad(first, second, bias, slope)


def _gradients(
    step: ConvStep, needs: NeedsGrad, first: Tensor, second: Tensor, gradient: Tensor
) -> Mapping[Name, Tensor]:
    """The wanted ones of the two operands and the bias."""
    site, is_plain = step.site, _is_plain_backward()
    if not is_plain and any(needs[:3]) and engine.saves_through_hooks():
        return _by_torchs_graph(step, needs, first, second, gradient)
    # Without a graph to build, and with the tensors that the call had, the passes need no Function.
    is_direct = is_plain and (needs.first or needs.second) and site.admits(step.kind, first, second, gradient)
    passes = schedule(step.kind, site.spec.activation, needs, create_graph=not is_direct)
    tensors: dict[Name, Tensor] = {"first": first, "second": second, "gradient": gradient}
    if is_direct and not torch_api.may_autocast(gradient):
        found = site.gradients(passes, tensors)
    else:
        with _without_autocast(site):
            if is_direct:
                found = site.gradients(passes, tensors)
            else:
                found = gradients(passes, tensors, functools.partial(_with_graph, site))
    if needs.bias and "bias" not in found:
        found["bias"] = reference.sum_per_channel(gradient)
    return found


def _with_graph(site: Site, backward: BackwardPass, first: Tensor, second: Tensor) -> Sequence[Tensor]:
    return [_derived(site, backward.kind, first, second)]


def _by_torchs_graph(
    step: ConvStep, needs: NeedsGrad, first: Tensor, second: Tensor, gradient: Tensor
) -> Mapping[Name, Tensor]:
    """`_gradients` with `create_graph` inside a checkpoint, where they too must save what torch's would.

    Only torch's own node is sure to, so the pass is done again to get one.
    """
    operands: dict[Name, Tensor] = {"first": first.view_as(first), "second": second.view_as(second)}
    if needs.bias:
        operands["bias"] = gradient.new_zeros(gradient.size(1), requires_grad=True)
    names, run = (
        [name for name in operands if getattr(needs, name)],
        reference.bind(step.site.spec, step.kind),
    )
    with _without_autocast(step.site):
        with engine.bypassing_hooks():
            result = run(operands["first"], operands["second"], operands.get("bias"))
        found = torch.autograd.grad(result, [operands[name] for name in names], gradient, create_graph=True)
    return dict(zip(names, found, strict=True))


def _through_activation(
    step: ConvStep, gradient: Tensor, by_kernel: bool, saved: Tensor, slope: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the pre-activation, the bias (None if it is still to be summed) and the slope."""
    site, forward = step.site, step.fused_problem
    assert forward and forward.activation
    if by_kernel and (kernels := site.activation_gradient(forward, gradient, saved, slope)):
        through, of_bias, of_slopes = kernels(gradient, saved, slope)
        return through, of_bias, None if slope is None else of_slopes.view(slope.shape)
    has_graph = not _is_plain_backward()
    through, of_slope = activations.differentiate(forward.activation, gradient, saved, slope, has_graph)
    # If a hook has changed the dtype of `saved`, the engine would cast between torch's two nodes.
    return through if through.dtype is site.dtype else through.to(site.dtype), None, of_slope


def _placed(values: Tensor, live: Tensor) -> Tensor:
    """A bias's values in the forward pass, whatever it holds now, with its place in the graph."""
    return values + (live - live.detach()).to(values)


def _preact_again(site: Site, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    """By the forward pass's own kernel where it can serve, since a cache may have no other."""
    site.require_operands("fprop", first, second)
    with engine.bypassing_hooks() if engine.saves_through_hooks() else contextlib.nullcontext():
        if site.accepts(first, second) and not torch_api.is_in_dual_level():
            step = site.step("fprop", first, second, bias is not None, fused=True)
            if step.fused_problem:
                return _enter_activated(step, first, second, bias, None)[1]
        with _without_autocast(site):
            return reference.bind(site.spec, "fprop")(first, second, bias)


def _derived(site: Site, kind: Pass, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """A pass that differentiation asks for."""
    site.require_operands(kind, first, second, bias)
    with _without_autocast(site):
        if site.uses_kernels and site.accepts(first, second, bias):
            return _apply(site.step(kind, first, second, bias is not None), first, second, bias)
        return reference.bind(site.spec, kind)(first, second, bias)


def _apply(step: ConvStep, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    if engine.wants_gradient(first, second, bias) or torch_api.is_in_dual_level():
        return _enter(step, first, second, bias, None)
    return step.run(first, second, bias)[0]


def _without_autocast(site: Site) -> contextlib.AbstractContextManager[object]:
    """A derived pass keeps its operands' dtype."""
    is_on = torch.amp.is_autocast_available(site.device.type) and torch.is_autocast_enabled(site.device.type)
    return torch.autocast(site.device.type, enabled=False) if is_on else contextlib.nullcontext()


def _is_plain_backward() -> bool:
    return not torch.is_grad_enabled() and not torch_api.is_in_dual_level()


def _sum(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    return left if right is None else right if left is None else left + right
