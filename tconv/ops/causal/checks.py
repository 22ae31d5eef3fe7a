"""The checks of a causal call's arguments. Each error names the argument at fault."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tconv.errors import ArgumentError
from tconv.ops.causal.reference import Sequences

_INDEX_TYPES = (torch.int32, torch.int64)

Sizes = Sequence[tuple[str, int | None]]
"""What each axis stands for, and its size if another tensor has fixed that."""


def activation_of(name: object) -> str | None:
    if name is not None and not (isinstance(name, str) and name in ("silu", "swish")):
        raise ArgumentError(f'activation must be None, "silu" or "swish", not {name!r}')
    return None if name is None else "silu"


def require_types(needed: dict[str, object], optional: dict[str, object]) -> None:
    for name, value in {**needed, **optional}.items():
        if not isinstance(value, Tensor) and (value is not None or name in needed):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def require_sequences(given: Sequences, has_final: bool) -> None:
    x, weight, bias, seq_idx, cu_seqlens, initial = given
    _require_filter(x, weight, bias)
    batch, _, length = x.shape
    _require("seq_idx", seq_idx, x, [("batch", batch), ("tokens", length)], is_index=True)
    require_bounds(x, cu_seqlens)
    if seq_idx is not None and has_final:
        raise ArgumentError("seq_idx cannot go with final states; give cu_seqlens in its place")
    require_states("initial_states", initial, given)


def require_bounds(x: Tensor, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is not None:
        _require("cu_seqlens", cu_seqlens, x, [("sequences + 1", None)], is_index=True)
        if x.shape[0] != 1 or cu_seqlens.shape[0] == 0:
            raise ArgumentError(
                f"cu_seqlens {list(cu_seqlens.shape)} needs one bound or more, "
                f"and x {list(x.shape)} a batch of 1"
            )


def require_states(name: str, states: Tensor | None, given: Sequences) -> None:
    x, (channels, width) = given.x, given.weight.shape
    count = x.shape[0] if given.cu_seqlens is None else given.cu_seqlens.shape[0] - 1
    _require(name, states, x, [("sequences", count), ("channels", channels), ("width - 1", width - 1)])


def require_gradients(given: Sequences, dy: Tensor, dfinal: Tensor | None, dx: Tensor | None) -> None:
    require_sequences(given, dfinal is not None)
    require_states("dfinal_states", dfinal, given)
    axes = list(zip(("batch", "channels", "tokens"), given.x.shape, strict=True))
    _require("dout", dy, given.x, axes)
    _require("dx", dx, given.x, axes)
    _require_own_cells("dx", dx)


def require_step(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache_seqlens: Tensor | None,
    state_indices: Tensor | None,
) -> None:
    _require_filter(x, weight, bias)
    batch, channels, _ = x.shape
    rows = ("batch", batch) if state_indices is None else ("slots", None)
    _require("conv_state", state, x, [rows, ("channels", channels), ("cells", None)])
    if state.shape[2] < weight.shape[1] - 1:
        raise ArgumentError(
            f"conv_state {list(state.shape)} needs {weight.shape[1] - 1} cells or more "
            f"for weight {list(weight.shape)}"
        )
    _require_own_cells("conv_state", state)
    _require("cache_seqlens", cache_seqlens, x, [("batch", batch)], is_index=True)
    _require("conv_state_indices", state_indices, x, [("batch", batch)], is_index=True)


def require_tokens(x: Tensor, state_len: object) -> None:
    _require("x", x, x, [("tokens", None), ("channels", None)])
    if not isinstance(state_len, (int, torch.SymInt)) or isinstance(state_len, bool) or state_len < 0:
        raise ArgumentError(f"state_len must be a whole number that is not negative, not {state_len!r}")


def _require_filter(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _require("x", x, x, [("batch", None), ("channels", None), ("tokens", None)])
    _require("weight", weight, x, [("channels", x.shape[1]), ("width", None)])
    if weight.shape[1] == 0:
        raise ArgumentError(f"weight {list(weight.shape)} has no taps")
    _require("bias", bias, x, [("channels", x.shape[1])])


def _require(name: str, tensor: Tensor | None, x: Tensor, axes: Sizes, is_index: bool = False) -> None:
    if tensor is None:
        return
    sizes = zip(axes, tensor.shape, strict=False)
    if tensor.dim() != len(axes) or any([size is not None and size != actual for (_, size), actual in sizes]):  # noqa: C419 (the tracer has no generators here)
        wanted = ", ".join([word if size is None else f"{word} = {size}" for word, size in axes])
        raise ArgumentError(f"{name} must have the shape [{wanted}], not {list(tensor.shape)}")
    if tensor.dtype not in _INDEX_TYPES if is_index else not tensor.dtype.is_floating_point:
        kinds = "int32 or int64" if is_index else "a floating-point dtype"
        raise ArgumentError(f"{name} must have {kinds}, not {tensor.dtype}")
    if tensor.device != x.device:
        raise ArgumentError(f"{name} must be on x's device, {x.device}, not on {tensor.device}")


def _require_own_cells(name: str, tensor: Tensor | None) -> None:
    for axis in range(0 if tensor is None or tensor.numel() == 0 else tensor.dim()):
        if tensor is not None and tensor.shape[axis] > 1 and tensor.stride(axis) == 0:
            raise ArgumentError(f"{name} is written to, so it cannot be an expanded tensor")
