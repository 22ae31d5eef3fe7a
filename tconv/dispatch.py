"""The way of every public call: check it, find its site, and run it there."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tconv import engine, memos, settings, torch_api, tracing
from tconv.compiler import conv
from tconv.eager import autograd, checks, observing, sites
from tconv.eager.checks import autocast, autocast_dtype
from tconv.eager.requests import Fields, Forward, Gradient, Request, Slope, TorchsCall
from tconv.eager.site import Site
from tconv.errors import ArgumentError
from tconv.ops.conv import activation as activations
from tconv.ops.conv import geometry as geometries
from tconv.ops.conv import reference
from tconv.ops.conv.layout import unviewed
from tconv.ops.conv.problem import ConvSpec
from tconv.ops.conv.reference import WholeCall
from tconv.runtime import eligibility
from tconv.runtime.observers import observers


def call(
    form: type[Request],
    fields: Fields,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    slope: Slope = None,
) -> Tensor:
    """Serves the request `form(*fields)`. A warm call is known by its fields, and never builds it."""
    if is_dynamo_compiling():
        route = _check_and_run_eagerly if tracing.cannot_read(fields) else _check_and_run
        return route(form(*fields), first, second, bias, slope, autocast_dtype(first))
    dtype = autocast_dtype(first) if torch_api.may_autocast(first) else None
    if site := sites.recognise(form, fields, first, second, bias, slope, dtype):
        return _run(site, first, second, bias, slope, dtype)
    return _check_and_run(form(*fields), first, second, bias, slope, dtype)


def _check_and_run(
    request: Request,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Slope,
    dtype: torch.dtype | None,
) -> Tensor:
    """Brings a call to the form that a site has: with a batch, and with a flat slope or none."""
    checks.require_tensors(input=first, weight=second, bias=bias)
    if not is_dynamo_compiling() and sites.as_written(request, slope) is None:
        # NumPy's numbers, a `torch.Size`: the same call as with Python's own.
        request, slope = type(request)(*memos.plain(request)), memos.plain(slope)
    if _is_caught(first, second, bias) and (torchs := _torchs_call(request, first, second, bias)):
        run = functools.partial(torchs[0], first, second, bias, *torchs[1])
        return _as_torch_would(request, _caught(request, run, first, second, bias), slope)
    if isinstance(request, Gradient):
        return _route(request, first, second, bias, slope, dtype)
    is_batched, unfused = checks.is_batched(request.rank, first, second), None
    if isinstance(slope, Tensor) and request.activation == "prelu":
        if checks.can_fuse(slope, request, first, second):
            slope = slope if slope.dim() == 1 else slope.reshape(-1)
        else:
            request, slope, unfused = request._replace(activation=None), None, slope
    result = _route(request, first if is_batched else first.unsqueeze(0), second, bias, slope, dtype)
    result = result if is_batched else unviewed(result.squeeze(0))
    return result if unfused is None else activations.broadcast_prelu(result, autocast(unfused, dtype))


_check_and_run_eagerly = torch_api.without_dynamo(_check_and_run)


def _route(
    request: Request,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Slope,
    dtype: torch.dtype | None,
) -> Tensor:
    """Hands a call in that form to torch, to a tracer, or to its site."""
    is_compiling = torch.compiler.is_compiling()
    # A call that has only now got this form may be known by it.
    if not is_compiling and (
        site := sites.recognise(type(request), tuple(request), first, second, bias, slope, dtype)
    ):
        return _run(site, first, second, bias, slope, dtype)
    if not is_compiling and _is_caught(first, second, bias):
        with tracing.jit_paused():
            spec = checks.described(request, first, second, slope)
        by_torch = reference.layer(spec, as_written=True, untouched=not request.keep_layout)
        return _watched(by_torch, spec, first, second, bias, _as_tensor(slope))
    uncast = (first, second, bias, slope)
    first, second = autocast(first, dtype), autocast(second, dtype)
    bias, slope = autocast(bias, dtype), autocast(slope, dtype)
    if is_compiling or torch.jit.is_tracing():
        return _traced(request, first, second, bias, slope)
    site, slopes = sites.find(request, first, second, bias, slope), _as_tensor(slope)
    if site.uses_kernels and not site.accepts(first, second, bias, slopes):
        return _watched(site.by_torch, site.spec, first, second, bias, slopes)
    sites.learn(site, request, *uncast, dtype)
    return _run(site, first, second, bias, slope, None)


def _run(
    site: Site, first: Tensor, second: Tensor, bias: Tensor | None, slope: Slope, dtype: torch.dtype | None
) -> Tensor:
    """A call that its site accepts, once autocast's `dtype` is applied."""
    slopes = None if slope is None else _as_tensor(slope)
    if dtype is not None:
        if not observers and site.leaves_casts_to_torch(first, second, dtype):
            return site.by_torch(first, second, bias, slopes)
        first, second = autocast(first, dtype), autocast(second, dtype)
        bias, slopes = autocast(bias, dtype), autocast(slopes, dtype)
    if observers:
        run = functools.partial(autograd.convolve, site) if site.uses_kernels else site.by_torch
        return _watched(run, site.spec, first, second, bias, slopes)
    if site.uses_kernels:
        return autograd.convolve(site, first, second, bias, slopes)
    return site.by_torch(first, second, bias, slopes)


def _watched(
    run: WholeCall, spec: ConvSpec, first: Tensor, second: Tensor, bias: Tensor | None, slope: Tensor | None
) -> Tensor:
    call = functools.partial(run, first, second, bias, slope)
    return (
        observing.watch(call, spec, settings.current().backend, (first, second, bias))
        if observers
        else call()
    )


def _traced(request: Request, first: Tensor, second: Tensor, bias: Tensor | None, slope: Slope) -> Tensor:
    with tracing.jit_paused():
        spec, after = checks.checked(request, first, second, bias, slope), None
        if isinstance(request, Forward):
            after = geometries.padding_as_written(spec.geometry, request.padding, request.rounding)
            is_fitted = request.padding == "same" and max(spec.geometry.stride) > 1
    if after is not None and is_fitted and torch.jit.is_tracing():
        return reference.for_a_traced_size(spec, not request.keep_layout)(
            first, second, bias, _as_tensor(slope)
        )
    return conv.convolve(spec, after, not request.keep_layout, first, second, bias, _as_tensor(slope))


def _is_caught(*tensors: Tensor | None) -> bool:
    """Whether a subclass or a mode may compute torch's function itself. It must get the tensors uncast."""
    is_caught = eligibility.handles_functions(*tensors) or torch_api.is_in_function_mode()
    return is_caught and settings.current_when_traced().backend != "triton"


def _torchs_call(request: Request, *tensors: Tensor | None) -> TorchsCall | None:
    """None for a "same" that only a mode catches, in a checkpoint. The mode is off in the other run, and
    torch's padded copy would not fit what that saves.
    """
    may_differ = request.padding == "same" and engine.saves_through_hooks()
    return None if may_differ and not eligibility.handles_functions(*tensors) else request.torchs_call()


def _caught(
    request: Request, run: Callable[[], Tensor], input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Runs torch's own function, for a subclass or a mode to catch."""
    if torch.compiler.is_compiling() or not observers:
        return run()
    try:
        spec = checks.checked(request._replace(activation=None), input, weight, bias, None)
    except ArgumentError:  # torch takes more than tconv understands.
        return run()
    return observing.watch(run, spec, settings.current().backend, (input, weight, bias))


def _as_torch_would(request: Request, preact: Tensor, slope: Slope) -> Tensor:
    """Ends a call whose pre-activation torch's own function has given."""
    activation, rank = activations.parse(request.activation, slope), request.rank
    if not isinstance(slope, Tensor):
        return activations.activate(preact, activation)
    if not checks.is_per_channel(slope, rank, preact.dim(), preact.shape[-rank - 1]):
        return activations.broadcast_prelu(preact, autocast(slope, autocast_dtype(preact)))
    is_batched = preact.dim() == rank + 2
    result = activations.activate(
        preact if is_batched else preact.unsqueeze(0), activation, slope.reshape(-1)
    )
    return result if is_batched else unviewed(result.squeeze(0))


def _as_tensor(slope: Slope) -> Tensor | None:
    """Leaky ReLU's number is part of the spec."""
    return slope if isinstance(slope, Tensor) else None
