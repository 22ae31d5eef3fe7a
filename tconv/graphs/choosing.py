"""Picks the chain that a layer replaces, and the function that takes its place."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tconv import dispatch
from tconv.graphs import calls
from tconv.graphs.calls import FusionHint, MatchedConv
from tconv.graphs.matching import Chain, Match, hinted
from tconv.graphs.nodes import NormCall, value_of, zeros_in
from tconv.launch.layout import Layout
from tconv.ops.conv.activation import parse
from tconv.ops.conv.problem import ROLES
from tconv.ops.conv_norm.problem import FUSED_BACKWARD, FUSED_FORWARD, passes_of
from tconv.settings import Options

log = logging.getLogger("tconv")


def replacement(match: Match, options: Options) -> tuple[Chain, Callable[..., Tensor]]:
    """The function takes x, the weight, the bias, and the arguments of each of the chain's norms."""
    plain, fused = match.plain, match.fused
    is_last = ROLES[match.spec.kind][2] in match.spec.channels_last
    dtype, has_pad = value_of(plain.nodes[-1]).dtype, bool(zeros_in(plain.nodes[0], plain.layer.request.rank))
    matched = MatchedConv(plain.layer.request, plain.layer.slope, dtype, is_last, options, has_pad)
    if dispatch.observers:
        activation = fused and parse(fused.layer.request.activation)
        hint = FusionHint(fused and fused.fusion, activation, match.obstacles, match.shared_bytes)
        return plain, lambda *tensors: calls.observed(matched, hint, *tensors[:3])
    serving, outcomes = _serving(match, fused, options) if fused else ([], [])
    # Dynamo names a weight after its path in the model.
    label, reasons = plain.layer.weight.name, "; ".join([*outcomes, *match.obstacles])
    if fused is None or FUSED_FORWARD not in serving:
        log.info("%s: not fused; %s", label, reasons)
        return plain, lambda *tensors: calls.plain(matched, *tensors[:3])
    log.info("%s: fused as %s; %s", label, fused.fusion, reasons)
    matched = matched._replace(request=fused.layer.request, slope=None)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *norms: Sequence[Any] | None) -> Tensor:
        first, second = (NormCall(*own) if own else None for own in norms)
        return calls.fused(matched, fused.fusion, FUSED_BACKWARD in serving, x, weight, bias, first, second)

    return fused, run


def _serving(match: Match, chain: Chain, options: Options) -> tuple[list[str], list[str]]:
    """The fused passes that have won, and for the log what became of each."""
    from tconv.eager.fused_contest import decisions_for  # Imports Triton.

    layer, weight, result = chain.layer, value_of(chain.layer.weight), value_of(chain.nodes[-1])
    spec = match.spec._replace(activation=parse(layer.request.activation))
    layout, trains = Layout(hinted(weight.stride())), result.requires_grad and weight.requires_grad
    passes = passes_of(spec, chain.fusion, result.dtype, layout, layer.bias is not None, trains)
    found = {
        own.kind: decision
        for own, decision in zip(
            passes, decisions_for(passes, result.device, options, match.shared_bytes), strict=True
        )
    }
    outcomes = [f"{own.candidate or f'no {kind}'} ({own.reason})" for kind, own in found.items()]
    return [kind for kind, own in found.items() if own.candidate], outcomes
