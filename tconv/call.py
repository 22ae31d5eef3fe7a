"""From a public function's arguments to a site: autocast, checks, and the memo that skips the checks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tconv import activation as activations
from tconv import autograd, settings, traced
from tconv.dispatch import Site, remember
from tconv.errors import ArgumentError
from tconv.geometry import Geometry
from tconv.problem import ROLES, Operation, Pass, shape_of

Describe = Callable[..., tuple[Pass, Geometry]]
"""Checks the two operands' shapes and the other arguments, and says which pass they ask for."""

watchers: list[Callable[[Operation, Tensor, Tensor, Tensor | None], None]] = []
"""Each is told of every eager call, with its batched operands and bias as they are after autocast."""

_sites: dict[tuple[Any, ...], Site] = {}


def call(
    describe: Describe,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    arguments: tuple[Any, ...],
    activation: str | None = None,
    slope: Any = None,
    keep_layout: bool = False,
) -> Tensor:
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        operation = _operation(describe, first, second, bias, arguments, activation, slope, keep_layout)
        return traced.convolve(operation, first, second, bias, slope)
    slopes = slope if slope is not None and isinstance(slope, Tensor) else None
    key = (
        describe,
        first.shape,
        first.stride(),
        first.dtype,
        first.device,
        second.shape,
        second.stride(),
        second.dtype,
        second.device,
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        activation,
        slope if slopes is None else (slopes.shape, slopes.dtype, slopes.device),
        keep_layout,
        settings.current(),
    )
    try:
        site = _sites[key, arguments]
    except (KeyError, TypeError):
        site = _site(key, describe, first, second, bias, arguments, activation, slope, keep_layout)
    for watcher in watchers:
        watcher(site.operation, first, second, bias)
    return autograd.convolve(site, first, second, bias, slopes)


def require_tensors(**named: Any) -> None:
    for name, value in named.items():
        if not isinstance(value, Tensor) and not (name == "bias" and value is None):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor as torch's autocast would hand it to a convolution."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor


def _site(
    key: tuple[Any, ...],
    describe: Describe,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    arguments: tuple[Any, ...],
    *rest: Any,
) -> Site:
    """Reached by a first call, and by every call whose arguments hold a list."""
    try:
        full_key = (key, _frozen(arguments))
        if site := _sites.get(full_key):
            return site
    except TypeError:  # Symbolic sizes, or an argument that the checks are about to refuse.
        full_key = None
    operation = _operation(describe, first, second, bias, arguments, *rest)
    site = Site(operation, first.device, settings.current())
    return remember(_sites, full_key, site) if full_key else site


def _frozen(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple([_frozen(item) for item in value])
    if isinstance(value, Tensor):
        raise TypeError("a tensor hashes by identity, and its value may change")
    return value


def _operation(
    describe: Describe,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    arguments: tuple[Any, ...],
    activation: Any,
    slope: Any,
    keep_layout: bool,
) -> Operation:
    kind, geometry = describe(_shape(first), _shape(second), *arguments)
    fused = activations.parse(activation, slope)
    extras = {name: own for name, own in (("bias", bias), ("slope", slope)) if isinstance(own, Tensor)}
    tensors = [first, second, *extras.values()]
    for quality in ("dtype", "device"):
        found = [getattr(tensor, quality) for tensor in tensors]
        if any(value != found[0] for value in found):
            *others, last = ["input", "weight", *extras]
            names = f"{', '.join(others)} and {last}" if extras else "the two operands"
            raise ArgumentError(f"{names} must have one {quality}, not {', '.join(map(str, found))}")
    channels = shape_of(geometry, ROLES[kind][2])[1]
    if bias is not None and _shape(bias) != (channels,):
        raise ArgumentError(
            f"bias {list(bias.shape)} must have one value for each of {channels} output channels"
        )
    return Operation.of(kind, geometry, first.stride(), second.stride(), keep_layout, fused)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    # torch.jit.trace turns sizes into tensors.
    return tuple([int(size) if isinstance(size, Tensor) else size for size in tensor.shape])
