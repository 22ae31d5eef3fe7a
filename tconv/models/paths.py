"""Which module an observed call belongs to."""

import collections
import sys
import weakref
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv import torch_api
from tconv.models.report import paths_in
from tconv.runtime.eligibility import PLAIN_TYPES
from tconv.runtime.layer import Layer
from tconv.runtime.observers import ObservedCall, Origin

_MOST_AWAITING = 1024


class Place(NamedTuple):
    """Where a layer was called."""

    call: ObservedCall
    """The forward one, if it was seen."""
    path: str = ""
    """Empty for a call of the model itself, or outside any."""
    module: torch.nn.Module | None = None
    callers: tuple[torch.nn.Module, ...] = ()
    """The modules whose methods were running, the innermost first."""


class Paths:
    """Names modules without being told the model: that is the outermost module whose method is running."""

    def __init__(self, model: torch.nn.Module | None = None) -> None:
        self.roots: list[torch.nn.Module] = []
        # The modules are held, so that no other takes an id.
        self._known: dict[int, tuple[str, torch.nn.Module]] = {}
        self._turns: dict[tuple[object, ...], int] = {}
        self._latest: dict[tuple[object, ...], Place] = {}
        self._awaiting: dict[tuple[object, ...], collections.deque[Place]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_MOST_AWAITING)
        )
        """For each size and pass, the calls that may yet run that pass."""
        self._origins = weakref.WeakKeyDictionary[Origin, Place]()
        if model is not None:
            self._add(model)

    def place(self, call: ObservedCall) -> Place:
        """On the call's own thread."""
        if call.is_backward:
            return self._of_forward(call)
        place = self._of_stack(call)
        if place.module is None and torch_api.may_be_in_backward():  # A compiled checkpoint's second run.
            return self._of_forward(call)
        if call.origin:
            self._origins[call.origin] = place
        for layer in call.layers[:1]:
            self._latest[size := _size(layer)] = place
            for name in _passes_to_come(call):
                waiting = self._awaiting[size, name]
                # A checkpoint's second run stands for its first.
                if not (torch_api.may_be_in_backward() and any(p.module is place.module for p in waiting)):
                    waiting.append(place)
        return place

    def name(self, module: torch.nn.Module) -> str:
        return self._known.get(id(module), ("",))[0]

    def _of_forward(self, call: ObservedCall) -> Place:
        """A gradient runs outside its module. In a compiled graph, those of one size come in reverse."""
        if call.is_backward and call.origin and call.origin in self._origins:
            return self._origins[call.origin]
        size = _size(call.layers[0]) if call.layers else ()
        places = [waiting.pop() for ran in call.passes if (waiting := self._awaiting[size, ran.name])]
        return places[0] if places else self._latest.get(size, Place(call))

    def _of_stack(self, call: ObservedCall) -> Place:
        modules = _callers()
        # transformers wraps a function in a module that is no part of the model.
        while len(modules) > 1 and _is_helper(modules[0], modules[1]):
            del modules[0]
        # A checkpoint's second run starts at an inner module, which keeps the name that it has.
        for module in reversed(modules):
            if id(module) not in self._known:
                self._add(module)
        kept = call._replace(weight=None, passes=(), origin=None)
        if not modules:
            return Place(kept)
        owner = self._owner(modules[0], call)
        return Place(kept, self.name(owner), owner, tuple(modules))

    def _add(self, root: torch.nn.Module) -> None:
        # The parts of a model may be called one by one, and their names would then collide.
        self.roots.append(root)
        prefix = [f"(model {len(self.roots)})"] * (len(self.roots) > 1)
        for name, child in paths_in(root):
            self._known.setdefault(id(child), (".".join(filter(None, [*prefix, name])), child))

    def _owner(self, caller: torch.nn.Module, call: ObservedCall) -> torch.nn.Module:
        """The layer below the caller whose weight the call has, as in Mamba or a compiled graph, or itself.

        A weight that has been cast or moved does not say whose it is. Layers that it fits then take turns.
        """
        if call.weight is None:
            return caller
        layers = [
            module for module in caller.modules() if isinstance(module, torch_api.convolution_classes())
        ]
        owners = [
            layer for layer in layers if _shares(call.weight, torch_api.parameters_of(layer).get("weight"))
        ]
        filter = call.layers[0].filter if call.layers else None
        alike = [layer for layer in layers if _filter_of(layer) == filter]
        is_a_copy = not owners and not any(_shares(call.weight, own) for own in caller.parameters())
        if not (candidates := alike if is_a_copy else owners):
            return caller
        # Several layers may also share one weight.
        turn = self._turns[id(caller), filter] = self._turns.get((id(caller), filter), -1) + 1
        return candidates[turn % len(candidates)]


def _passes_to_come(call: ObservedCall) -> set[str]:
    """Those of all its forms, but for any that the form which ran has no need of."""
    ran = call.layers[-1]
    needless = {other for name in ran.passes for other in ran.replaced_by(name)} - set(ran.passes)
    return {name for layer in (*call.layers, *call.related) for name in layer.passes} - needless


def _callers() -> list[torch.nn.Module]:
    """The modules on this thread's stack, the innermost first. Hooks would miss a direct `forward`."""
    found = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        module = _self_of(frame) if "self" in frame.f_code.co_varnames else None
        # One that is still in its constructor may have no members yet.
        if (
            isinstance(module, torch.nn.Module)
            and hasattr(module, "training")
            and not _is_a_traced_graph(module)
        ):
            found[id(module)] = module
        frame = frame.f_back
    return list(found.values())


def _self_of(frame: FrameType) -> Any:
    names = frame.f_locals
    found = names.get("self")
    # Before Python 3.13 that is a copy, which would keep the frame's tensors alive until it returns. It is
    # emptied unless another has it too, beside the frame, this name and the argument.
    if isinstance(names, dict) and sys.getrefcount(names) == 3:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            names.pop(name, None)
    return found


def _is_a_traced_graph(module: torch.nn.Module) -> bool:
    """torch.compile's stand in for the modules that they were traced from, and hold no parameters."""
    return isinstance(module, torch.fx.GraphModule) and next(module.parameters(), None) is None


def _is_helper(module: torch.nn.Module, caller: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is None and all(part is not module for part in caller.modules())


def _shares(weight: Tensor, parameter: Tensor | None) -> bool:
    """Whether it is the parameter, or a view of it. A compiled graph's views name no base."""
    if parameter is None or weight is parameter or torch_api.base_of(weight) is parameter:
        return parameter is not None
    have_addresses = all(
        type(each) in PLAIN_TYPES and not torch_api.is_symbolic(each) for each in (weight, parameter)
    )
    return have_addresses and weight.data_ptr() == parameter.data_ptr()


def _filter_of(layer: Any) -> tuple[object, ...]:
    """As `Layer.filter`. A parametrized weight is not computed for it."""
    first, second = (layer.in_channels, layer.out_channels)[:: 1 if layer.transposed else -1]
    shape = (first, second // layer.groups, *layer.kernel_size)
    return layer.transposed, shape, tuple(layer.stride), tuple(layer.dilation), layer.groups


def _size(layer: Layer) -> tuple[object, ...]:
    return tuple(layer.input_shape), layer.filter
