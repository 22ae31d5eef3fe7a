"""Picks the chain that a layer replaces, and the function that takes its place."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tconv.graphs import calls
from tconv.graphs.calls import FusionHint, MatchedConv
from tconv.graphs.matching import Chain, Match, hinted
from tconv.graphs.nodes import NormCall, value_of, zeros_in
from tconv.launch.layout import Layout
from tconv.ops.conv.activation import parse
from tconv.ops.conv.problem import ROLES
from tconv.ops.conv_norm.layer import ConvNormLayer
from tconv.ops.conv_norm.op import CONV_NORM
from tconv.ops.conv_norm.problem import FUSED_BACKWARD, FUSED_FORWARD, FUSED_PASSES
from tconv.runtime import fallback
from tconv.runtime.bind import foresee
from tconv.runtime.observers import observers
from tconv.settings import Options

log = logging.getLogger("tconv")


def replacement(match: Match, options: Options) -> tuple[Chain, Callable[..., Tensor]]:
    """The function takes x, the weight, the bias, and the arguments of each of the chain's norms."""
    plain, fused = match.plain, match.fused
    is_last = ROLES[match.spec.kind][2] in match.spec.channels_last
    dtype, has_pad = value_of(plain.nodes[-1]).dtype, bool(zeros_in(plain.nodes[0], plain.layer.request.rank))
    matched = MatchedConv(plain.layer.request, plain.layer.slope, dtype, is_last, options, has_pad)
    if observers:
        hint = FusionHint(fused and _layer_of(match, fused), match.obstacles)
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
        first, second = (NormCall(*norm) if norm else None for norm in norms)
        return calls.fused(matched, fused.fusion, FUSED_BACKWARD in serving, x, weight, bias, first, second)

    return fused, run


def _serving(match: Match, chain: Chain, options: Options) -> tuple[list[str], list[str]]:
    """The fused passes that have won, and for the log what became of each."""
    layer, device = _layer_of(match, chain), value_of(chain.nodes[-1]).device
    serving, outcomes = [], []
    for name in layer.passes:
        decision = foresee(CONV_NORM, problem := layer.problem(name), device, options)
        fallback.warn_of_miss(decision, CONV_NORM, problem, options)
        outcomes.append(f"{decision.candidate or f'no {name}'} ({decision.reason})")
        if decision.candidate is None:
            break
        serving.append(name)
    return serving, outcomes


def _layer_of(match: Match, chain: Chain) -> ConvNormLayer:
    weight, result = value_of(chain.layer.weight), value_of(chain.nodes[-1])
    spec = match.spec._replace(
        activation=parse(chain.layer.request.activation),
        channels_last=ROLES["fprop"] if "y" in match.spec.channels_last else (),
    )
    trains = result.requires_grad and weight.requires_grad and chain.first
    return ConvNormLayer(
        spec=spec,
        dtype=result.dtype,
        input=spec.result_layout("x"),
        weight=Layout(hinted(weight.stride())),
        bias=chain.layer.bias is not None,
        passes=FUSED_PASSES if trains else (FUSED_FORWARD,),
        fusion=chain.fusion,
        vector_dtypes=(*_dtypes_of(chain.first), *_dtypes_of(chain.second)),
        shared_bytes=match.shared_bytes,
    )


def _dtypes_of(norm: NormCall | None) -> list[torch.dtype | None]:
    """Those of the vectors that the operator gets. Statistics that are computed have the usual one."""
    if norm is None:
        return [None] * 4
    statistics = None if norm.training else value_of(norm.running_mean).dtype
    return [statistics] * 2 + [statistics if node is None else value_of(node).dtype for node in norm[3:5]]
