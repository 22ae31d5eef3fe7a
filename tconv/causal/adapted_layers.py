"""Notices a layer that needs the path which its model has for a machine without the package.

A model's path for the package reads the weights of its parts without calling them. So it would skip their
adapters and hooks, and any tool that catches `F.conv1d`.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.fx
import torch.nn.functional as F
from torch import nn

from tconv import torch_api

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

_layers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
"""By their ids, since a layer need not be hashable."""


def note(layers: Iterable[nn.Module]) -> None:
    """Of the classes that are `guarded`."""
    _layers.update({id(layer): layer for layer in layers})


def guarded(forward: Callable[..., object], step_back: Callable[[str], object]) -> Callable[..., object]:
    """A layer's `forward`, which first gives `step_back` the reason if the package's path will not do."""
    title = forward.__module__

    @functools.wraps(forward)
    def run(self: nn.Module, *arguments: object, **named: object) -> object:
        # One trace cannot take both paths, so its first layer speaks for the later ones.
        reason = _obstacle_in(title) if torch.compiler.is_dynamo_compiling() else None
        if reason := reason or _obstacle(self, arguments):
            step_back(reason)
        return forward(self, *arguments, **named)

    return run


@torch_api.runs_when_traced
def _obstacle_in(title: str) -> str | None:
    layers = [layer for layer in list(_layers.values()) if type(layer).forward.__module__ == title]
    return next(filter(None, (_obstacle(layer, ()) for layer in layers)), None)


def _obstacle(layer: nn.Module, arguments: tuple[object, ...]) -> str | None:
    parts = list(_parts_of(layer))
    if not any([isinstance(_unwrapped(part), nn.Conv1d) for part in parts]):  # noqa: C419 (for the tracer)
        return None
    if any([_is_adapted(part) for part in parts]) or torch_api.has_global_hooks():  # noqa: C419
        return "a layer's linear or convolution parts have adapters or hooks"
    if F.conv1d is not torch.conv1d or (
        torch_api.is_in_function_mode() and not torch.compiler.is_exporting()
    ):
        return "a tool catches its calls of F.conv1d"
    return "torch.fx traces it" if arguments and isinstance(arguments[0], torch.fx.Proxy) else None


def _parts_of(layer: nn.Module) -> Iterator[nn.Module]:
    for part in layer.children():
        yield from _parts_of(part) if isinstance(part, _CONTAINERS) else [part]


def _unwrapped(part: nn.Module) -> nn.Module:
    """An adapter such as PEFT's holds the layer, and shows its weight."""
    inner = [child for child in part.children() if isinstance(child, (nn.Linear, nn.Conv1d))]
    return inner[0] if inner and not isinstance(part, nn.Conv1d) and hasattr(part, "weight") else part


def _is_adapted(part: nn.Module) -> bool:
    """Whether to call a linear or convolution layer does more than to apply its weight."""
    for stock in (nn.Linear, nn.Conv1d):
        if isinstance(part, stock):
            has_other_forward = type(part).forward is not stock.forward or "forward" in part.__dict__
            return has_other_forward or torch_api.has_hooks(part)
    return _unwrapped(part) is not part
