"""Finds the site of an eager call: by a shortcut if the call is as before, and else by checking it."""

import functools
import marshal
from collections.abc import Callable

import torch
from torch import Tensor

from tconv import memos, settings, torch_api, tracing
from tconv.eager import autograd, checks
from tconv.eager.requests import Fields, Request, Slope
from tconv.eager.site import Site
from tconv.ops.conv import reference
from tconv.ops.conv.torchs_layout import laid_out_as_torchs

_MOST_SHORTCUTS_A_KEY = 16
# From arguments of other types, from symbolic sizes, or from what will be refused.
_NO_KEY = (ValueError, TypeError, AttributeError)

_sites: dict[tuple[object, ...], Site] = memos.new()
# Small layers are decided by the host's microseconds, and each question put to a tensor costs a quarter
# of one. So a warm call asks one guard, in C++, whether its tensors are as before.
_shortcuts: dict[tuple[object, ...], tuple[tuple[Callable[..., bool], Site], ...]] = memos.new()


def recognise(
    form: type[Request],
    fields: Fields,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Slope,
    autocast: torch.dtype | None,
) -> Site | None:
    """The site of a call that has passed every check before. Its arguments may be anything at all."""
    if torch_api.is_in_mode():
        return None
    try:
        key, tensors = _shortcut_key(form, fields, first, second, bias, slope, autocast)
        for fits, site in _shortcuts.get(key, ()):
            if fits(*tensors):
                return site
    except _NO_KEY:
        pass
    return None


def learn(
    site: Site,
    request: Request,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Slope,
    autocast: torch.dtype | None,
) -> None:
    """Has `recognise` give the site for such calls. The tensors are those before autocast's casts."""
    try:
        key, tensors = _shortcut_key(type(request), tuple(request), first, second, bias, slope, autocast)
        others = _shortcuts.get(key, ())
    except _NO_KEY:
        return
    # An argument that is not Python's own may change unseen.
    if as_written(request, slope) and not torch_api.is_in_mode() and (guard := tracing.guard_for(tensors)):
        memos.remember(_shortcuts, key, ((guard, site), *others)[:_MOST_SHORTCUTS_A_KEY])


def _shortcut_key(
    form: type[Request],
    fields: Fields,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Slope,
    autocast: torch.dtype | None,
) -> tuple[tuple[object, ...], tuple[Tensor, ...]]:
    """The key, and the tensors for the guards under it."""
    tensors: tuple[Tensor, ...] = (first, second) if bias is None else (first, second, bias)
    if slope is not None:
        fields += (() if isinstance(slope, Tensor) else slope,)
        tensors += (slope,) if isinstance(slope, Tensor) else ()
    return (
        marshal.dumps(fields, memos.EXACT),
        form,
        first.shape,
        bias is None,
        autocast,
        settings.current(),
        torch_api.cudnn_switches(),
    ), tensors


def find(request: Request, first: Tensor, second: Tensor, bias: Tensor | None, slope: Slope) -> Site:
    """The site of calls with these arguments, whatever their tensors' types and the thread's modes."""
    written, options = as_written(request, slope), settings.current()
    # The question must not reach a mode, nor a GPU that only a fake tensor names. torch serves there.
    asks_torch = not (request.keep_layout or torch_api.is_in_dispatch_mode())
    try:
        tensors = [
            (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
            if isinstance(tensor, Tensor)
            else None
            for tensor in (first, second, bias, slope)
        ]
        key = (written, type(request), *tensors, options, asks_torch, torch_api.cudnn_switches())
        if site := _sites.get(key):
            return site
    except TypeError:  # Symbolic sizes.
        written = None
    spec = checks.checked(request, first, second, bias, slope)
    if asks_torch:
        spec = laid_out_as_torchs(spec, first.dtype, first.device)
    site = Site(spec, first.dtype, first.device, options)
    site.by_torch = reference.layer(spec, first.is_complex(), untouched=not request.keep_layout)
    if spec.kind == "wgrad" and not first.is_complex():
        site.by_torch = functools.partial(autograd.weight_gradient_by_torch, site)
    if spec.kind == "fprop" and request.padding == "same" and request.torchs_call():
        site.saves_a_copy = not reference.is_native(spec.geometry)
    return memos.remember(_sites, key, site) if written else site


def as_written(request: Request, slope: Slope) -> bytes | None:
    """A key for the arguments, if they are Python's own numbers and text."""
    return memos.key_of((() if isinstance(slope, Tensor) else slope, *request))
