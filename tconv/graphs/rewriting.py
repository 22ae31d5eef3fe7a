"""Puts the functions of `calls` into a graph, in the places of their chains."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from tconv.compiler.lookups import Outlook
from tconv.graphs import calls
from tconv.graphs.calls import MatchedConv
from tconv.graphs.chains import Chain
from tconv.graphs.nodes import NormCall, become, value_of
from tconv.ops.conv_norm.problem import BATCH, RUNNING, Fusion


class PlainCall(NamedTuple):
    chain: Chain
    matched: MatchedConv
    outlook: Outlook

    def insert(self) -> None:
        self.chain.replace_with(calls.plain, (tuple(self.matched), tuple(self.outlook), *self.chain.operands))


class FusedCall(NamedTuple):
    chain: Chain
    matched: MatchedConv
    passes: tuple[str, ...]
    """Those that have won."""
    mean: Node | None
    """The node whose work `pooling_forward` does."""

    def insert(self) -> None:
        """After those of the layers before it."""
        chain, last = self.chain, self.chain.nodes[-1]
        first, second = chain.first, chain.second if chain.fusion.after == RUNNING else None
        if first and first.training and chain.gate:  # The norm's own node updates them.
            first = first._replace(running_mean=None, running_var=None)
        facts = (tuple(self.matched), tuple(chain.fusion), self.passes)
        operands = (
            *chain.operands,
            chain.gate,
            *(norm and _with_statistics(norm) for norm in (first, second)),
        )
        with last.graph.inserting_before(last):
            call = last.graph.call_function(calls.fused, (*facts, *operands))
        chain.replace_with(operator.getitem, (call, 0))
        if chain.second and chain.fusion.after == BATCH:
            (norm,) = last.users
            become(norm, calls.normalized, (last, _with_statistics(chain.second), self.matched.channels_last))
        if self.mean:
            become(self.mean, calls.pooled, (call, value_of(self.mean).dim()))


def _with_statistics(norm: NormCall) -> tuple[Any, ...]:
    """In place of its input, it has the results of the fused call that gives its statistics, if one does."""
    source = norm.input.args[0] if norm.input.target is operator.getitem else None
    is_given = (
        norm.training and source and source.target is calls.fused and Fusion(*source.args[1]).after == BATCH
    )
    return (source if is_given else None, *norm[1:])
