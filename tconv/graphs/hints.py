"""What the backend knows of a graph's layers, for the observers of the compiled graph's calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tconv.ops.conv.layer import ConvLayer
from tconv.ops.conv_norm.layer import ConvNormLayer
from tconv.ops.conv_norm.problem import FUSED_FORWARD
from tconv.runtime.observers import ObservedCall, ObservedPass, amending, observers

_STAYED = "Inductor has left the graph NCHW; make the model and its batches channels-last"


class Hint(NamedTuple):
    """A layer that the backend has taken, at the sizes and in the layout that were traced."""

    plain: ConvLayer
    fused: ConvNormLayer | None
    """What joins it if the kernels win."""
    remarks: str
    pins_the_layout: bool
    """Whether its entries in both layouts decide the graph's."""
    has_won: bool
    """Whether a fused call has taken its place."""

    def amend(self, call: ObservedCall) -> ObservedCall | None:
        """None for a lone dense layer, which is of no concern to an observer."""
        call, ran = call._replace(is_matched=True, remarks=self.remarks), call.layers[0]
        if self.plain.spec.is_dense and isinstance(ran, ConvLayer):
            return self._of_a_dense_layer(call, ran)
        if self.pins_the_layout:
            return call._replace(related=[self.plain, self.plain.moved()])
        if self.fused is None or not isinstance(ran, ConvLayer):
            return call
        # The graph may run at other sizes than it was traced at. The choice to fuse rests on both layouts.
        traced = [layer.resized(ran.spec.geometry) for layer in (self.plain, self.fused)]
        related = [*traced, *(layer.moved() for layer in traced if not layer.is_channels_last)]
        layers = call.layers if isinstance(ran, ConvNormLayer) else [traced[1], *call.layers]
        return call._replace(layers=layers, related=related)

    def _of_a_dense_layer(self, call: ObservedCall, ran: ConvLayer) -> ObservedCall | None:
        """Only its fused form is ever tuned."""
        if self.fused is None:
            return (
                call._replace(layers=(), passes=(), obstacle=f"not fused: {self.remarks}")
                if self.remarks
                else None
            )
        fused = self.fused.resized(ran.spec.geometry)
        if isinstance(ran, ConvNormLayer):
            return call._replace(related=[fused])
        by_torch = ObservedPass(fused, FUSED_FORWARD, fused.problem(FUSED_FORWARD))
        call = call._replace(obstacle=_STAYED) if self.has_won else call
        return call._replace(layers=[fused], passes=[by_torch], related=[fused], remarks="")


def with_hints(compiled: Callable[..., Any], hints: Sequence[Hint]) -> Callable[..., Any]:
    """Of layers with equal weights and strides, the calls are taken to come in the graph's order."""
    dense = {hint.plain.spec.geometry.w_shape for hint in hints if hint.plain.spec.is_dense}

    @functools.wraps(compiled)
    def run(*inputs: object) -> Any:
        if not observers:
            return compiled(*inputs)
        with amending(functools.partial(_amend, list(hints)), dense):
            return compiled(*inputs)

    return run


def _amend(left: list[Hint], call: ObservedCall) -> ObservedCall | None:
    for at, hint in enumerate(left):
        if call.layers and hint.plain.filter == call.layers[0].filter:
            return left.pop(at).amend(call)
    return call._replace(is_matched=False)
