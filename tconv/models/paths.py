"""Which module an observed call belongs to."""

import sys
from types import FrameType

import torch
from torch import Tensor

from tconv import torch_api
from tconv.models.report import paths_in
from tconv.runtime.observers import ObservedCall


def callers(call: ObservedCall) -> list[torch.nn.Module]:
    """The modules on this thread's stack, the innermost first. Hooks would miss a direct `forward`."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if "self" in frame.f_code.co_varnames and isinstance(
            module := frame.f_locals.get("self"), torch.nn.Module
        ):
            found.append(module)
        frame = frame.f_back
    if call.is_in_graph:
        # A graph stands in for the modules that it was traced from.
        found = [module for module in found if not isinstance(module, torch.fx.GraphModule)]
        return [owner(found[0], call.weight), *found] if found else []
    return found


def owner(caller: torch.nn.Module, weight: Tensor | None) -> torch.nn.Module:
    """The layer below the caller whose weight it has passed to a function, as Mamba does, or else itself."""
    for module in caller.modules():
        if isinstance(module, torch_api.convolution_classes()):
            parameter = dict(module.named_parameters(recurse=False)).get("weight")
            if (
                parameter is not None
                and weight is not None
                and (weight is parameter or torch_api.base_of(weight) is parameter)
            ):
                return module
    return caller


def _is_helper(module: torch.nn.Module, caller: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is None and all(part is not module for part in caller.modules())


class Paths:
    """Names modules without being told the model: that is the outermost module whose method is running."""

    def __init__(self) -> None:
        # The modules are held, so that no other takes an id.
        self._known: dict[int, tuple[str, torch.nn.Module]] = {}
        self._roots = 0

    def of_call(self, call: ObservedCall) -> str:
        """Empty for a call of the model itself, or outside any."""
        if not (modules := list({id(module): module for module in callers(call)}.values())):
            return ""
        # transformers wraps a function in a module that is no part of the model.
        while len(modules) > 1 and _is_helper(modules[0], modules[1]):
            del modules[0]
        # A checkpoint's recomputation starts at an inner module, which keeps the name that it has.
        for module in reversed(modules):
            if id(module) not in self._known:
                # The parts of a model may be called one by one, and their names would then collide.
                self._roots += 1
                prefix = [f"(model {self._roots})"] * (self._roots > 1)
                for name, child in paths_in(module):
                    self._known.setdefault(id(child), (".".join(filter(None, [*prefix, name])), child))
        return self._known.get(id(owner(modules[0], call.weight)), ("",))[0]
