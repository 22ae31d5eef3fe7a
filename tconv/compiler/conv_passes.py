"""What the operators of a convolution run. Importing this gives them their implementations."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tconv import memos, torch_api
from tconv.compiler import binding, library, lookups
from tconv.compiler.binding import Arguments, Bound, Buffers
from tconv.compiler.library import GraphCall, SchemaValue
from tconv.eager import observing
from tconv.eager.site import Site
from tconv.ops.conv import activation as activations
from tconv.ops.conv.layer import ConvLayer
from tconv.ops.conv.layout import with_layout
from tconv.ops.conv.problem import ROLES, Pass
from tconv.ops.conv.schedule import Name, NeedsGrad, schedule
from tconv.runtime import deferral, observers
from tconv.runtime.bind import Step
from tconv.runtime.observers import ObservedCall

_OPERANDS: tuple[Name, ...] = ("first", "second", "gradient")
"""The tensors that `tconv::gradients` takes."""

_sites: dict[tuple[object, ...], Site] = memos.new()


def _site_of(call: GraphCall, like: Tensor, slope: Tensor | None = None) -> Site:
    slopes = slope is not None and slope.numel()
    key = (*call.sizes, *call[1:], like.dtype, like.device, slopes, torch_api.cudnn_switches())
    if (site := _sites.get(key)) is None:
        options_for = functools.partial(lookups.options_for, call, like.device)
        site = Site(call.spec(slope), like.dtype, like.device, call.options, options_for)
        memos.remember(_sites, key, site)
    return site


def _bind_pass(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
    kind: Pass,
    side: bool,
    *call: SchemaValue,
) -> Bound:
    site = _site_of(GraphCall(*call), first, slope)
    site.require_operands(kind, first, second)  # A saved tensor may have come back through a hook.
    spec, sums_bias, device = site.spec, side and kind == "wgrad", site.device.type
    step = site.step(kind, first, second, sums_bias or bias is not None, spec.activation is not None)
    run = step.run

    def by_kernels(into: Buffers, given: Arguments) -> Buffers:
        return run(*given[:4], save_preact=side, into=into)

    def by_torch(into: Buffers, given: Arguments) -> Buffers:
        if torch.is_autocast_enabled(device):  # It has done its work before the operator.
            with torch.autocast(device, enabled=False):
                return by_torch(into, given)
        results = run(*given[:4], save_preact=side)
        if not step.fused_problem:
            # The graph was promised a dense tensor of its own, and torch may return a view in any layout.
            preact = with_layout(results[0], ROLES[kind][2] in spec.channels_last)
            preact = preact.clone() if preact.storage_offset() else preact
            result = activations.activate(preact, spec.activation, given[3])
            results = result, results[1] if sums_bias else preact
        return results[0], results[1] if side else None

    return by_kernels if step.has_kernels else by_torch


def _bind_gradients(
    first: Tensor, second: Tensor, gradient: Tensor, wanted: Sequence[bool], *fields: SchemaValue
) -> Bound:
    call, tensors = GraphCall(*fields).following(first, second), (first, second, gradient)
    site, passes = _site_of(call, first), schedule(call.called, None, NeedsGrad(*wanted))
    if site.one_pass and site.one_pass.replaces(passes) and site.admits(call.called, *tensors):
        step = site.one_pass.step(*tensors, passes[1].sums_bias, recomputes=False)
        if step.run:
            return lambda into, given: _in_one_pass(step, into, given[0], given[1], None, given[2])
    bound = []
    for backward in passes:
        left, right, at = map(_OPERANDS.index, (backward.first, backward.second, backward.gives))
        run = _bind_pass(tensors[left], tensors[right], None, None, backward.kind, backward.sums_bias, *call)
        bound.append((run, left, right, at, backward.sums_bias))

    def one_by_one(into: Buffers, given: Arguments) -> Buffers:
        results = list(into or [None] * 3)
        for run, left, right, at, sums_bias in bound:
            buffers = (results[at], results[2] if sums_bias else None)
            results[at], dbias = run(buffers, (given[left], given[right], None, None))
            if sums_bias:
                results[2] = dbias
        return results

    return one_by_one


def _in_one_pass(step: Step, into: Buffers, x: Tensor, w: Tensor, bias: Tensor | None, dy: Tensor) -> Buffers:
    assert step.run
    return step.run(x, w, bias, None, None, None, dy, None, into=into)[:3]


def _bind_recomputed(
    first: Tensor, second: Tensor, bias: Tensor | None, gradient: Tensor, *fields: SchemaValue
) -> Bound | None:
    """None if the one-pass backward does not serve."""
    call = GraphCall(*fields)
    site = _site_of(call.following(first, second), first)
    if not (site.one_pass and site.admits(call.called, first, second, gradient)):
        return None
    step = site.one_pass.step(first, second, gradient, bias is not None, recomputes=True)
    return (lambda into, given: _in_one_pass(step, into, *given[:4])) if step.run else None


def _run(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    return binding.filled(_bind_pass(*arguments)((), arguments), arguments[0])


def _run_gradients(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    return binding.filled(_bind_gradients(*arguments)((), arguments), arguments[0])


@deferral.with_a_fallback()
def _run_recomputed(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    if bound := _bind_recomputed(*arguments):
        return binding.filled(bound((), arguments), arguments[0])
    (first, second, bias, gradient), call = arguments[:4], GraphCall(*arguments[4:])
    activation = call.spec().activation
    assert activation
    with observers.hidden():
        _, preact = _run(first, second, bias, None, call.called, True, *call)
    gradient, _ = activations.differentiate(activation, gradient, preact, None, False)
    wanted = (True, True, bias is not None)
    return _run_gradients(first, second, gradient, wanted, *call._replace(activation=None))


def _run_observably(
    first: Tensor, second: Tensor, bias: Tensor | None, slope: Tensor | None, kind: Pass, *rest: SchemaValue
) -> tuple[Tensor, ...]:
    run = functools.partial(_run, first, second, bias, slope, kind, *rest)
    if not observers.observers or kind != (call := GraphCall(*rest[1:])).called:
        return run()

    def describe() -> ObservedCall:
        found = observing.described(call.spec(slope), call.backend, (first, second, bias))
        if first.is_cuda:
            return found
        # For a GPU, the compiler may pick the other layout.
        layers = [layer for layer in found.layers if isinstance(layer, ConvLayer) and layer.spec.may_be_moved]
        traced = [layer.laid_out(library.roles_in(call.traced)) for layer in layers]
        return found._replace(related=[*traced, *(layer.moved() for layer in layers)])

    return observers.watch(run, describe)


def _copy(tensor: Tensor) -> Tensor:
    copy, cells = library.room_like(tensor), tuple(slice(None if step else 1) for step in tensor.stride())
    copy[cells] = tensor[cells]  # Once along an expanded axis.
    return copy


library.library.impl("copy", _copy, "CompositeExplicitAutograd")
library.library.impl("one_pass", _run_observably, "CompositeExplicitAutograd")
library.library.impl("gradients", _run_gradients, "CompositeExplicitAutograd")
library.library.impl("recomputed", _run_recomputed, "CompositeExplicitAutograd")
binding.binders.update(one_pass=_bind_pass, gradients=_bind_gradients, recomputed=_bind_recomputed)
