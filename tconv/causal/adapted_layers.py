"""Keeps a layer that has adapters or hooks on the path that it took without the package.

A model's path for the package reads the weights of its parts without calling them, and would skip those.
"""

import functools
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import nn

from tconv import torch_api
from tconv.tracing import never_traced


def guarded_methods(
    names: Mapping[str, Any], given: Collection[str], tell: Callable[[str], None]
) -> Iterator[tuple[type, str, Callable[..., object]]]:
    """Replacements for the methods of a module's layers that ask for the `given` names, which were None."""
    for layer in list(names.values()):
        if issubclass(type(layer), type) and issubclass(layer, nn.Module):
            for name, method in list(vars(layer).items()):
                is_own = isinstance(method, types.FunctionType) and method.__globals__ is names
                if is_own and name != "__init__" and not set(given).isdisjoint(method.__code__.co_names):
                    yield layer, name, _guarded(method, given, tell)


def _guarded(
    method: types.FunctionType, given: Collection[str], tell: Callable[[str], None]
) -> Callable[..., object]:
    @functools.wraps(method)
    def run(self: nn.Module, *arguments: object, **named: object) -> object:
        for name, part in self.named_children():
            if _is_adapted(part):
                tell(f"the {name} of a {type(self).__name__} has an adapter or a hook")
                return _without(method, given)(self, *arguments, **named)
        return method(self, *arguments, **named)

    return run


def _is_adapted(part: nn.Module) -> bool:
    """Whether to call a linear or convolution layer does more than to apply its weight."""
    for stock in (nn.Linear, nn.Conv1d):
        if isinstance(part, stock):
            return (
                type(part).forward is not stock.forward
                or "forward" in vars(part)
                or torch_api.has_hooks(part)
            )
    is_wrapper = any(isinstance(own, (nn.Linear, nn.Conv1d)) for own in part.children())
    return is_wrapper and hasattr(part, "weight")


@never_traced
def _without(method: types.FunctionType, given: Collection[str]) -> Callable[..., object]:
    """The method as it runs where these names of its module are None. Other threads keep the real ones."""
    names = {**method.__globals__, **dict.fromkeys(given)}
    copy = types.FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)
    copy.__kwdefaults__ = method.__kwdefaults__
    return copy
