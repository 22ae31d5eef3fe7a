"""The two functions that each of transformers' modeling files defines, served by tconv's."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tconv import settings
from tconv.causal import functions
from tconv.conv import eligibility

_MODELING_FILE = re.compile(r"transformers\.models\.\w+\.modeling_\w+")
_OURS = (None, "silu", "swish")


def is_modeling_file(name: str) -> bool:
    return bool(_MODELING_FILE.fullmatch(name))


def _has_kernels(x: Tensor) -> bool:
    """Without them the file's own function is the faster, but it cannot keep packed sequences apart."""
    options = settings.current_when_traced() if torch.compiler.is_compiling() else settings.current()
    return eligibility.serves_at(x.device, options.backend)


def _whole(theirs: Callable[..., Tensor]) -> Callable[..., object]:
    def causal_conv1d_fn(
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **others: Any,
    ) -> object:
        seq_idx, cu_seqlens = others.get("seq_idx"), others.get("cu_seqlens")
        helps = seq_idx is not None or cu_seqlens is not None or _has_kernels(hidden_states)
        if dilation != 1 or activation not in _OURS or not helps:
            others |= {"dilation": dilation} if dilation != 1 else {}
            return theirs(hidden_states, weight, bias, activation=activation, **others)
        return functions.causal_conv1d_fn(
            hidden_states, weight, bias, seq_idx, activation=activation, cu_seqlens=cu_seqlens
        )

    return causal_conv1d_fn


def _step(theirs: Callable[..., Tensor]) -> Callable[..., object]:
    def causal_conv1d_update(
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        serving = (
            functions.causal_conv1d_update if activation in _OURS and _has_kernels(hidden_states) else theirs
        )
        return serving(hidden_states, conv_state, weight, bias, activation=activation)

    return causal_conv1d_update


ADAPTERS = {"causal_conv1d_fn": _whole, "causal_conv1d_update": _step}
"""Each makes a replacement from the file's own function, which keeps the calls that tconv cannot help."""
