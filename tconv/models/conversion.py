"""`convert` and `revert`.

Both change a layer's class, and no value in it. The module stays the same object, so its parameters, its
hooks and whatever refers to them, such as an optimizer or DDP, are untouched.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize

from tconv import nn, torch_api
from tconv.models.report import InPlaceReport, labelled_modules, some

_OURS: dict[type, type] = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__}
_TORCHS = {ours: torchs for torchs, ours in _OURS.items()}
_LAZY = {getattr(torch.nn, f"Lazy{name}") for name in nn.__all__}
_WIDEST_NARROW_GROUP = 16
_METHODS = ("forward", "_conv_forward")
_ADVICE = "tconv.enable() reaches it"


class Outcome(NamedTuple):
    layer: str
    kind: str
    outcome: str
    reason: str | None = None


def convert(
    model: torch.nn.Module, filter: Callable[[str, torch.nn.Module], object] | None = None
) -> InPlaceReport[Outcome]:
    """Has tconv compute a model's depthwise, grouped and transposed layers, in place.

    With a `filter`, it takes only those for which `filter(name, layer)` is true.
    Returns a report to print, and not the model: the layers that it took, and those that it skipped and why.
    """
    if not (filter is None or callable(filter)):
        raise TypeError(f"filter must be a function of a layer's name and the layer, not {filter!r}")
    rows, dense, taken = [], [], []
    for name, module in labelled_modules(model):
        if _is_scripted_layer(module):
            rows.append(Outcome(name, "scripted", "skipped", "TorchScript has compiled it"))
        elif not isinstance(module, torch_api.convolution_classes()):
            continue
        elif is_ours(module):
            nn._use_plain_numbers(module)
            rows.append(Outcome(name, _kind(module), "already converted"))
        elif _kind(module) == "dense":
            dense.append(name)
        elif reason := obstacle(module):
            rows.append(Outcome(name, _kind(module), "skipped", reason))
        elif filter and not filter(name, module):
            rows.append(Outcome(name, _kind(module), "skipped", "the filter leaves it out"))
        else:
            taken.append((name, module))
            rows.append(Outcome(name, _kind(module), "converted"))
    # Only now, so that a filter that raises changes nothing.
    for _, module in taken:
        _rebase(module, _OURS[_base(module)])
        nn._use_plain_numbers(module)
    notes = [f"Dense, and so left to torch: {some(dense)}"] if dense else []
    if wide := [name for name, module in taken if not _may_gain(module)]:
        notes.append(f"Unlikely to gain, with over {_WIDEST_NARROW_GROUP} channels in a group: {some(wide)}")
    return InPlaceReport("convert", rows, [*notes, f"{_tally(rows, 'converted')}, {len(dense)} dense"])


def revert(model: torch.nn.Module) -> InPlaceReport[Outcome]:
    """Makes each `tconv.nn` layer torch's again, in place, unless that would change its result."""
    rows = []
    for name, module in labelled_modules(model):
        if not is_ours(module):
            continue
        if _base(module) not in _TORCHS:
            reason = f"{_base(module).__name__} is a subclass"
        elif isinstance(module, nn._Layer) and (extra := module._beyond_torch()):
            reason = f"torch's layer has no {extra}"
        else:
            reason = None
            _rebase(module, _TORCHS[_base(module)])
        rows.append(Outcome(name, _kind(module), "skipped" if reason else "reverted", reason))
    return InPlaceReport("revert", rows, [_tally(rows, "reverted")])


def is_ours(module: torch.nn.Module) -> bool:
    return issubclass(_base(module), nn._Layer)


def _base(module: Any) -> type:
    """The class that computes the layer: the one below its parametrizations, or a lazy layer's next."""
    cls = parametrize.type_before_parametrizations(module) if _has_generated_class(module) else type(module)
    return module.cls_to_become if cls in _LAZY else cls


def _has_generated_class(module: torch.nn.Module) -> bool:
    """Whether the module's class is the one that a parametrization made, with nothing stacked on it."""
    return parametrize.is_parametrized(module) and len(type(module).__bases__) == 1


def _rebase(module: Any, base: type) -> None:
    if type(module) in _LAZY:
        # Its first call replaces its class with this one.
        module.cls_to_become = base
        if base in _OURS:
            del module.cls_to_become
        return
    vars(module).pop("cls_to_become", None)
    if _has_generated_class(module):
        # That class holds the properties that compute the weight. Deep copies share it, so it is not edited.
        base = type(f"Parametrized{base.__name__}", (base,), dict(vars(type(module))))
    kept = _kept_methods(module)
    module.__class__ = base
    vars(module).update(
        {name: types.MethodType(getattr(base, method), module) for name, method in kept.items()}
    )


def _kept_methods(module: torch.nn.Module) -> dict[str, str]:
    """The attributes that hold a method of the layer's class, bound to it, each with that method's name.

    accelerate's hooks keep `forward` so, to call it from their own, and put it back when they are removed.
    """
    return {
        name: method
        for name, value in vars(module).items()
        for method in _METHODS
        if isinstance(value, types.MethodType)
        and value.__self__ is module
        and value.__func__ is getattr(type(module), method, None)
    }


def obstacle(module: torch.nn.Module) -> str | None:
    """Why `convert` cannot take one of torch's layers."""
    base = _base(module)
    if any(parent.__name__ == "FSDPModule" for parent in base.__mro__):
        return "fully_shard has wrapped it; convert before sharding"
    if base not in _OURS:
        if not issubclass(base, tuple(_OURS)):
            return f"{base.__module__}.{base.__name__} is not one of torch.nn's convolutions"
        return f"{base.__name__} is a subclass, and may compute something else; {_ADVICE}"
    for method in _METHODS:
        if method in vars(module) and method not in _kept_methods(module).values():
            return f"its {method} has been replaced; {_ADVICE}"
    return None


def _is_scripted_layer(module: torch.nn.Module) -> bool:
    name = getattr(module, "original_name", None) if isinstance(module, torch.jit.ScriptModule) else None
    return name in nn.__all__


def _kind(module: torch.nn.Module) -> str:
    if module.transposed:
        return "transposed"
    if module.groups == 1:
        return "dense"
    return "depthwise" if module.groups == module.in_channels else "grouped"


def _may_gain(module: Any) -> bool:
    """Wider groups, and so most transposed layers, are ordinary GEMMs, where cuDNN is at its best."""
    return min(module.in_channels or 1, module.out_channels) // module.groups <= _WIDEST_NARROW_GROUP


def _tally(rows: list[Outcome], done: str) -> str:
    outcomes = [row.outcome for row in rows]
    kinds = dict.fromkeys([done, *outcomes, "skipped"])
    return ", ".join(f"{outcomes.count(kind)} {kind}" for kind in kinds)
