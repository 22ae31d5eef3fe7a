"""What a graph calls in place of the causal operators while it runs eagerly for an observer."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from tconv.causal import routes
from tconv.compiler.library import SchemaValue
from tconv.ops.causal.reference import Sequences
from tconv.runtime import observers


def _in_graph() -> contextlib.AbstractContextManager[None]:
    return observers.amending(lambda call: call._replace(is_in_graph=True))


def _forward(*values: SchemaValue) -> tuple[Tensor, Tensor]:
    with _in_graph():
        y, final = routes.convolve(Sequences(*values[:6]), values[6], values[7], private=())
    return y, y.new_empty(0) if final is None else final


def _update(*values: SchemaValue) -> Tensor:
    with _in_graph():
        return routes.update(values[:6], values[6])  # type: ignore[arg-type]


def _states(*values: SchemaValue) -> Tensor:
    with _in_graph():
        return routes.last_tokens(*values[:3])


OBSERVED: dict[object, Callable[..., object]] = {
    torch.ops.tconv.causal: _forward,
    torch.ops.tconv.causal_update: _update,
    torch.ops.tconv.causal_states: _states,
}
