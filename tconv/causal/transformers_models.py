"""The functions that transformers' modeling files define from 5.15 on, served by tconv's.

Each adapter makes a replacement from the file's own function, which keeps every call that tconv cannot help.
"""

import inspect
import re
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tconv import engine, settings, torch_api
from tconv.causal import functions, routes
from tconv.ops.causal import reference
from tconv.runtime import eligibility

_MODELING_FILE = re.compile(r"transformers\.models\.\w+\.modeling_\w+")
_DECORATOR = "use_kernel_func_from_hub_with_fallback"
_OURS = (None, "silu", "swish")
_BOUNDS = ("cu_seqlens", "cu_seq_lens_q")
_NEW_TOKENS = "tconv_new_tokens"

_Function = Callable[..., Any]
_Names = MutableMapping[str, Any]


def is_modeling_file(name: str) -> bool:
    return bool(_MODELING_FILE.fullmatch(name))


def defined_in(title: str, names: _Names) -> Iterator[tuple[str, _Names, str]]:
    """The functions that a modeling file, or a copy of one, defines. Each comes with the place to replace it.

    Beside the kernels package such a function is a module. It stays, since pickle finds it by its name.
    """
    if is_modeling_file(title) or _DECORATOR in names:
        for name in _ADAPTERS:
            if callable(original := names.get(name)) and getattr(original, "__module__", None) == title:
                yield (
                    (name, vars(original), "forward")
                    if isinstance(original, torch.nn.Module)
                    else (name, names, name)
                )


def adapted(name: str, original: _Function) -> _Function | None:
    """None if the file's function has other parameters than those that tconv knows."""
    theirs = original.forward if isinstance(original, torch.nn.Module) else original
    adapt, known = _ADAPTERS[name]
    parameters = inspect.signature(theirs).parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    return adapt(theirs) if re.fullmatch(known, " ".join(named)) else None


def _has_kernels(*tensors: Tensor | None) -> bool:
    """Without them the file's own function is the faster, and it is what a tracer or a quantizer expects."""
    is_plain = all([tensor is None or type(tensor) in eligibility.PLAIN_TYPES for tensor in tensors])  # noqa: C419 (the tracer has no generators here)
    if not is_plain or F.conv1d is not torch.conv1d:
        return False
    if engine.is_checkpointed() and not torch_api.is_in_function_mode():
        # A dispatch mode may cover only one of the two runs, and both must save the same tensors.
        device = next(tensor.device for tensor in tensors if tensor is not None)
        return eligibility.serves_at(device, settings.current().backend)
    return routes.has_kernels(tensors)


def _is_caught_in_a_checkpoint(x: Tensor) -> bool:
    """A function mode is off in a backward pass, so the checkpoint's other run may be tconv's."""
    is_caught = engine.is_checkpointed() and torch_api.is_in_function_mode()
    return is_caught and eligibility.serves_at(x.device, settings.current().backend)


def _bounds_in(others: dict[str, Any]) -> Tensor | None:
    bounds = [others[name] for name in _BOUNDS if others.get(name) is not None]
    return bounds[0] if bounds else None


def _ids_of(x: Tensor, others: dict[str, Any]) -> Tensor | None:
    """A call's packing, in any of its forms, as `seq_idx`.

    Bounds count the new tokens of all rows. A cache puts its own before those, and they go with the first.
    """
    (batch, _, length), ids = x.shape, others.get("seq_idx")
    if ids is None:
        if (bounds := _bounds_in(others)) is None:
            return None
        new = others.get(_NEW_TOKENS, length)
        bounds = reference.rising(bounds.to(x.device))
        # Bounds that leave tokens out count no padding. In one row the rest joins the last sequence, and in
        # several rows their places are unknown.
        is_inner = (bounds < bounds[-1]) & ((bounds[-1] >= batch * new) | (batch == 1))
        ids = reference.bounds_passed(bounds * is_inner, batch * new).view(batch, new).int()
    ids = ids.to(x.device).expand(batch, -1)
    cached = length - ids.shape[1]
    return torch.cat([ids[:, :1].expand(batch, cached), ids], 1) if cached > 0 else ids


def _whole(theirs: _Function) -> _Function:
    def causal_conv1d_fn(
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **others: Any,
    ) -> object:
        if dilation != 1:
            others["dilation"] = dilation
        elif activation in _OURS:
            is_packed = others.get("seq_idx") is not None or _bounds_in(others) is not None
            if is_packed or _has_kernels(hidden_states, weight, bias):
                ids = _ids_of(hidden_states, others)
                return functions.causal_conv1d_fn(hidden_states, weight, bias, ids, activation=activation)
            if _is_caught_in_a_checkpoint(hidden_states):
                with engine.saving_in_its_place(hidden_states, weight, bias):
                    return theirs(hidden_states, weight, bias, activation=activation, **others)
        return theirs(hidden_states, weight, bias, activation=activation, **others)

    return causal_conv1d_fn


def _step(theirs: _Function) -> _Function:
    def causal_conv1d_update(
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **others: Any,
    ) -> Tensor:
        tensors = (hidden_states, conv_state, weight, bias)
        if activation in _OURS and not others and _has_kernels(*tensors):
            return functions.causal_conv1d_update(*tensors, activation)
        return theirs(*tensors, activation=activation, **others)

    return causal_conv1d_update


def _layer(theirs: _Function) -> _Function:
    def causal_conv1d_forward(conv1d: object, hidden_states: Tensor, *more: Any, **others: Any) -> Tensor:
        """It calls the other two. Only here can the new tokens still be told from those of a cache."""
        if _bounds_in(others) is not None:
            others[_NEW_TOKENS] = hidden_states.shape[-1]
        return theirs(conv1d, hidden_states, *more, **others)

    return causal_conv1d_forward


_ADAPTERS = {
    "causal_conv1d_fn": (_whole, "hidden_states weight bias activation( dilation)?"),
    "causal_conv1d_update": (_step, "hidden_states conv_state weight bias activation"),
    "causal_conv1d_forward": (_layer, "conv1d hidden_states .*"),
}
"""Each with the parameters that it knows."""
