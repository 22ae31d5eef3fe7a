"""The two functions that each of transformers' modeling files defines, served by tconv's."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tconv.causal import functions

_MODELING_FILE = re.compile(r"transformers\.models\.\w+\.modeling_\w+")
_OURS = (None, "silu", "swish")


def is_modeling_file(name: str) -> bool:
    return bool(_MODELING_FILE.fullmatch(name))


def _whole(theirs: Callable[..., Tensor]) -> Callable[..., object]:
    def causal_conv1d_fn(
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **others: Any,
    ) -> object:
        if dilation != 1 or activation not in _OURS:
            return theirs(hidden_states, weight, bias, activation=activation, dilation=dilation, **others)
        seq_idx, cu_seqlens = others.get("seq_idx"), others.get("cu_seqlens")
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
        serving = functions.causal_conv1d_update if activation in _OURS else theirs
        return serving(hidden_states, conv_state, weight, bias, activation=activation)

    return causal_conv1d_update


ADAPTERS = {"causal_conv1d_fn": _whole, "causal_conv1d_update": _step}
"""Each makes a replacement from the file's own function, which keeps the calls that tconv's cannot take."""
