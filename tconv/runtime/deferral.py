"""Puts off the lookups of a step, so that `warm_up` can compile for all of them at once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tconv.runtime.decision import Decision
from tconv.runtime.op import Op
from tconv.settings import Options

DEFERRED = Decision(None, "it was not ready", cacheable=False)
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


class Deferral(NamedTuple):
    pending: dict[Hashable, Pending]
    """In the order of asking, on which the outcome of a pass that replaces others depends."""
    prepare: Callable[[Sequence[Pending]], None]
    """Settles some now. Those that shape a compiled graph cannot wait."""


deferrals: list[Deferral] = []
"""One for each open block. The last takes every thread's lookups."""
