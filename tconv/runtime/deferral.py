"""Puts off the lookups of a step, so that `warm_up` can compile for all of them at once."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tconv.runtime.decision import Decision
from tconv.runtime.op import Op
from tconv.settings import Options

DEFERRED = Decision(None, "warm_up has put it off until its block ends", cacheable=False)
"""PyTorch serves, and the caller goes the way that it would go with a kernel, to meet that way's lookups."""


class Lookup(NamedTuple):
    """The arguments of `select`."""

    op: Op
    problem: Any
    device: torch.device
    options: Options
    compete: bool = True


class Pending(NamedTuple):
    lookup: Lookup
    settle: Callable[[], Decision]
    """Races and checks what is due, and keeps the outcome for the caller."""
    unless: Lookup | None = None
    """An earlier one. If a kernel serves that, this pass never runs."""


class Deferral(NamedTuple):
    pending: dict[Hashable, Pending]
    """In the order of asking, on which the outcome of a pass that replaces others depends."""
    prepare: Callable[[Sequence[Pending]], None]
    """Settles some now. Those that shape a compiled graph cannot wait."""

    def add(self, key: Hashable, lookup: Lookup, settle: Callable[[], Decision]) -> None:
        earlier = getattr(_thread, "tried", None)
        unless = earlier[0] if earlier and earlier[0].op.unfused(earlier[0].problem) else None
        if key not in self.pending or unless is None:
            self.pending[key] = Pending(lookup, settle, unless)
        if earlier is not None:
            earlier.append(lookup)


deferrals: list[Deferral] = []
"""One for each open block. The last takes every thread's lookups."""

_thread = threading.local()


@contextlib.contextmanager
def with_a_fallback() -> Iterator[None]:
    """For a block that tries a fused pass, and runs others only if no kernel serves that."""
    _thread.tried = []
    try:
        yield
    finally:
        _thread.tried = None
