"""From a public function's arguments to a site: autocast, checks, and the memo that skips the checks."""

import functools
import marshal
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tconv import memos, settings, tracing
from tconv.conv import activation as activations
from tconv.conv import eligibility, reference
from tconv.conv.geometry import Geometry
from tconv.conv.problem import ROLES, Operation, Pass, shape_of
from tconv.dispatch import autograd, traced
from tconv.dispatch.site import Site
from tconv.errors import ArgumentError
from tconv.launch.sizes import Shape

Described = tuple[Pass, Geometry, Shape | None]
"""A call's pass and geometry, and for a forward layer the padding after as the caller wrote it."""

Describe = Callable[..., Described]
"""Checks the two operands' shapes and the other arguments, and says which pass they ask for."""

watchers: list[Callable[[Operation, Tensor, Tensor, Tensor | None, Tensor], None]] = []
"""Each is told of every eager call: its batched operands and bias after autocast, and its result."""

_sites: dict[tuple[Any, ...], Site] = memos.new()
# Small layers are decided by the host's microseconds, and each question put to a tensor costs a quarter
# of one. So a warm call asks one guard, in C++, whether its tensors and its thread's modes are as before.
_shortcuts: dict[tuple[Any, ...], tuple[tuple[Callable[..., bool], Site], ...]] = memos.new()
_MOST_SHORTCUTS_A_KEY = 16
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def call(
    describe: Describe,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    arguments: tuple[Any, ...],
    activation: str | None = None,
    slope: Any = None,
    keep_layout: bool = False,
    prepare: Callable[..., Tensor] | None = None,
) -> Tensor:
    """`prepare` takes the same arguments, checks and reshapes them, and calls again. A call that is known
    as it stands has no need of it.
    """
    key = site = None
    dtype = autocast_dtype(first) if _is_any_autocast_enabled() and isinstance(first, Tensor) else None
    slopes = slope if slope is not None and isinstance(slope, Tensor) else None
    if not is_dynamo_compiling():
        tensors: tuple[Tensor, ...] = (first, second) if bias is None else (first, second, bias)
        if slopes is not None:
            tensors += (slopes,)
        written = (arguments, activation, slope if slopes is None else (), keep_layout)
        try:
            key = (
                marshal.dumps(written, memos.EXACT),
                describe,
                first.shape,
                bias is None,
                dtype,
                settings.current(),
            )
            for fits, known in _shortcuts.get(key, ()):
                if fits(*tensors):
                    site = known
                    break
        except (
            ValueError,
            TypeError,
            AttributeError,
        ):  # Other types, symbolic sizes, or what will be refused.
            key = None
        if site is None and memos.key_of(written) is None:
            key, written = None, memos.plain(written)
            if memos.key_of(written):  # NumPy's numbers, a `torch.Size`: the same call as with Python's own.
                slope = written[2] if slopes is None else slopes
                return call(describe, first, second, bias, written[0], written[1], slope, written[3], prepare)
    elif tracing.cannot_read(arguments):
        return _eagerly(describe, first, second, bias, arguments, activation, slope, keep_layout, prepare)
    if site is None and prepare:
        return prepare(describe, first, second, bias, arguments, activation, slope, keep_layout)
    if site is None and is_for_a_subclass(first, second, bias) and not torch.compiler.is_compiling():
        with tracing.jit_paused():
            operation, _ = _described(describe, first, second, arguments, activation, slope, keep_layout)
        result = reference.layer(operation, as_written=True)(first, second, bias, slopes)
        return _watched(operation, first, second, bias, result)
    if dtype is not None:
        if site is not None and not watchers and site.leaves_casts_to_torch(first, second, dtype):
            return site.by_torch(first, second, bias, slopes)
        first, second, bias = autocast(first, dtype), autocast(second, dtype), autocast(bias, dtype)
        if slopes is not None:
            slope = slopes = autocast(slopes, dtype)
    if site is None:
        given = (describe, first, second, bias, arguments, activation, slope, keep_layout)
        if torch.compiler.is_compiling():
            return traced.convolve(*_operation(*given), first, second, bias, slope)
        if torch.jit.is_tracing():
            with tracing.jit_paused():
                described = _operation(*given)
            return traced.convolve(*described, first, second, bias, slope)
        site = _site(*given)
        if site.uses_kernels and not site.accepts(first, second, bias, slopes):
            return _watched(site.operation, first, second, bias, site.by_torch(first, second, bias, slopes))
        if key and (guard := tracing.guard_for(tensors)):
            memos.remember(_shortcuts, key, ((guard, site), *_shortcuts.get(key, ()))[:_MOST_SHORTCUTS_A_KEY])
    if site.uses_kernels:
        result = autograd.convolve(site, first, second, bias, slopes)
    else:
        result = site.by_torch(first, second, bias, slopes)
    return _watched(site.operation, first, second, bias, result) if watchers else result


def require_tensors(**named: Any) -> None:
    for name, value in named.items():
        if not isinstance(value, Tensor) and not (name == "bias" and value is None):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast casts to on this tensor's device, if it is on."""
    if not _is_any_autocast_enabled():
        return None
    device = tensor.device.type
    # torch 2.11 cannot trace the question whether a device has autocast.
    is_available = device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)
    return torch.get_autocast_dtype(device) if is_available and torch.is_autocast_enabled(device) else None


def autocast(tensor: Any, dtype: torch.dtype | None) -> Any:
    """A tensor, or None, as torch's autocast would hand it to a convolution."""
    if tensor is None or dtype is None or (own := tensor.dtype) is dtype or own is torch.float64:
        return tensor
    return tensor.to(dtype=dtype) if own.is_floating_point else tensor


def show(
    describe: Describe,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    arguments: tuple[Any, ...],
    result: Tensor,
) -> None:
    """Tells the watchers of a call that torch has had as it stood, if it is one that tconv understands."""
    try:
        operation, _ = _operation(describe, first, second, bias, arguments, None, None, False)
    except ArgumentError:
        return
    _watched(operation, first, second, bias, result)


def _watched(
    operation: Operation, first: Tensor, second: Tensor, bias: Tensor | None, result: Tensor
) -> Tensor:
    for watcher in tuple(watchers):
        watcher(operation, first, second, bias, result)
    return result


_eagerly = torch._disable_dynamo(call)


def is_for_a_subclass(*tensors: Tensor | None) -> bool:
    """Such a tensor must reach torch's function as it is: a cast would lose what it holds."""
    return eligibility.handles_functions(*tensors) and settings.current_when_traced().backend != "triton"


def _site(
    describe: Describe,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    arguments: tuple[Any, ...],
    activation: Any,
    slope: Any,
    keep_layout: bool,
) -> Site:
    """The site of calls with these arguments, whatever their tensors' types and the thread's modes."""
    written = memos.key_of((arguments, activation, () if isinstance(slope, Tensor) else slope, keep_layout))
    try:
        tensors = [
            (own.shape, own.stride(), own.dtype, own.device) if isinstance(own, Tensor) else None
            for own in (first, second, bias, slope)
        ]
        key = (written, describe, *tensors, settings.current())
        if site := _sites.get(key):
            return site
    except TypeError:  # Symbolic sizes.
        written = None
    operation, _ = _operation(describe, first, second, bias, arguments, activation, slope, keep_layout)
    site = Site(operation, first.dtype, first.device, settings.current())
    if first.is_complex():
        site.by_torch = reference.layer(operation, as_written=True)
    elif operation.kind == "wgrad":
        site.by_torch = functools.partial(autograd.weight_gradient_by_torch, site)
    return memos.remember(_sites, key, site) if written else site


def _operation(
    describe: Describe,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    arguments: tuple[Any, ...],
    activation: Any,
    slope: Any,
    keep_layout: bool,
) -> tuple[Operation, Shape | None]:
    operation, after = _described(describe, first, second, arguments, activation, slope, keep_layout)
    extras = {name: own for name, own in (("bias", bias), ("slope", slope)) if isinstance(own, Tensor)}
    tensors = [first, second, *extras.values()]
    for quality in ("dtype", "device"):
        found = [getattr(tensor, quality) for tensor in tensors]
        if any(value != found[0] for value in found):
            *others, last = ["input", "weight", *extras]
            names = f"{', '.join(others)} and {last}" if extras else "the two operands"
            raise ArgumentError(f"{names} must have one {quality}, not {', '.join(map(str, found))}")
    channels = shape_of(operation.geometry, ROLES[operation.kind][2])[1]
    if bias is not None and tuple(bias.shape) != (channels,):
        raise ArgumentError(
            f"bias {list(bias.shape)} must have one value for each of {channels} output channels"
        )
    return operation, after


def _described(
    describe: Describe,
    first: Tensor,
    second: Tensor,
    arguments: tuple[Any, ...],
    activation: Any,
    slope: Any,
    keep_layout: bool,
) -> tuple[Operation, Shape | None]:
    """The operation, with only its shapes and arguments checked."""
    kind, geometry, after = describe(tuple(first.shape), tuple(second.shape), *arguments)
    fused = activations.parse(activation, slope)
    return Operation.of(kind, geometry, first.stride(), second.stride(), keep_layout, fused), after
