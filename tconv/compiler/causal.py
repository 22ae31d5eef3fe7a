"""The operators of the causal filters. Each returns an empty tensor in place of a result that is absent."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tconv.compiler import binding
from tconv.compiler.binding import Bound
from tconv.compiler.library import OPTIONS, GraphOptions, SchemaValue, library
from tconv.eager import causal
from tconv.launch.layout import dense_strides
from tconv.ops.causal.reference import Sequences
from tconv.runtime.op import Runner

_OPTIONS = len(GraphOptions._fields)


def _define(
    name: str,
    arguments: str,
    results: int,
    run: Callable[..., Any],
    fake: Callable[..., object],
    bind: Callable[..., Bound | None] = lambda *values: None,
) -> None:
    """The functions take the arguments before the options. `run` and `bind` take an `Options` too, and their
    results are laid out as `fake` says, also if the reference has served.
    """

    def with_options(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *values: function(*values[:-_OPTIONS], GraphOptions(*values[-_OPTIONS:]).options)

    def real(*values: SchemaValue) -> object:
        found = with_options(run)(*values)
        return found if isinstance(found, Tensor) else binding.filled(found, values[0])

    returned = f"({', '.join(['Tensor'] * results)})" if results > 1 else "Tensor"
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    library.define(f"{name}({arguments}, {OPTIONS}) -> {returned}", tags=tags)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tconv::{name}", lambda *values: fake(*values[:-_OPTIONS]), lib=library)
    binding.binders[name] = with_options(bind)


def _on_leading(count: int, run: Runner | None) -> Bound | None:
    """For a plan that takes an operator's first arguments."""
    return run and (lambda into, values: run(*values[:count], into=into))


def _bind_forward(*values: SchemaValue) -> Bound | None:
    given = Sequences(*values[:6])
    return None if given.cu_seqlens is not None else _on_leading(6, causal.forward_plan(given, *values[6:]))


def _bind_backward(*values: SchemaValue) -> Bound | None:
    given, (activation, dy, dfinal, options) = Sequences(*values[:6]), values[6:]
    if given.cu_seqlens is not None:
        return None
    run = causal.backward_plan((*given, dy, dfinal), activation, options)
    return run and (lambda into, values: run(*values[:6], *values[7:9], into=into))


def _room_for_states(like: Tensor, sequences: int, cells: int) -> Tensor:
    shape = (sequences, like.shape[1], cells)
    return like.new_empty_strided(shape, dense_strides(shape, channels_last=True))


def _fake_forward(*values: SchemaValue) -> tuple[Tensor, Tensor]:
    (x, weight, _, _, cu_seqlens, _), has_final = values[:6], values[7]
    count = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return torch.empty_like(x), _room_for_states(x, count, weight.shape[1] - 1) if has_final else x.new_empty(
        0
    )


def _fake_backward(*values: SchemaValue) -> tuple[Tensor, ...]:
    x, weight, bias, _, _, initial = values[:6]
    dbias = x.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    dinitial = x.new_empty(0) if initial is None else _room_for_states(initial, *initial.shape[::2])
    return torch.empty_like(x), weight.new_empty(weight.shape), dbias, dinitial


_OPERANDS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? cu_seqlens, Tensor? initial, "
    "str? activation"
)
_define(
    "causal",
    f"{_OPERANDS}, bool has_final",
    2,
    lambda *values: causal.forward(Sequences(*values[:6]), *values[6:]),
    _fake_forward,
    _bind_forward,
)
_define(
    "causal_backward",
    f"{_OPERANDS}, Tensor dy, Tensor? dfinal",
    4,
    lambda *values: causal.backward(Sequences(*values[:6]), values[6], values[7], values[8], None, values[9]),
    _fake_backward,
    _bind_backward,
)
_define(
    "causal_update",
    "Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor? cache_seqlens, Tensor? state_indices, "
    "str? activation",
    1,
    causal.update,
    lambda x, *_: torch.empty_like(x),
    lambda *values: _on_leading(6, causal.update_plan(values[:6], *values[6:])),
)
_define(
    "causal_states",
    "Tensor x, Tensor cu_seqlens, SymInt count",
    1,
    causal.last_tokens,
    lambda x, cu_seqlens, count: _room_for_states(x, cu_seqlens.shape[0] - 1, count),
)
