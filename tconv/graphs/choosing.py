"""Picks the chain that a layer replaces, and the call that takes its place."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import map_arg

from tconv.compiler import library, lookups
from tconv.eager.requests import Transposed
from tconv.graphs import tailoring
from tconv.graphs.calls import MatchedConv
from tconv.graphs.chains import Chain, hinted
from tconv.graphs.hints import Hint
from tconv.graphs.matching import Match
from tconv.graphs.nodes import NormCall, value_of, zeros_in
from tconv.graphs.rewriting import FusedCall, PlainCall
from tconv.launch.layout import Layout
from tconv.ops import op_of
from tconv.ops.conv.activation import parse
from tconv.ops.conv.layer import PASSES, ConvLayer
from tconv.ops.conv.problem import ROLES, allows_tf32
from tconv.ops.conv_norm.layer import ConvNormLayer
from tconv.ops.conv_norm.problem import (
    FUSED_BACKWARD,
    FUSED_FORWARD,
    POOLING_FORWARD,
    STATISTICS_BACKWARD,
    Requirement,
)
from tconv.ops.pointwise.layer import PointwiseLayer
from tconv.runtime import eligibility, fallback
from tconv.runtime.bind import foresee
from tconv.runtime.deferral import Lookup, Pending, deferrals
from tconv.settings import Options

log = logging.getLogger("tconv")


def prepare(matches: Sequence[Match], options: Options) -> None:
    """Under `warm_up`, races together the passes that shape a graph, and so cannot wait."""
    for deferral in deferrals[-1:]:
        due = [lookup for match in matches for lookup in _shaping(match, options)]
        deferral.prepare([Pending(lookup, functools.partial(foresee, *lookup[:4])) for lookup in due])


def _shaping(match: Match, options: Options) -> Iterator[Lookup]:
    device = value_of(match.plain.nodes[-1]).device
    if device.type != "cuda" or not eligibility.serves_at(device, options.backend):
        return
    if match.fused:
        problems = map((fused := fused_layer(match)).problem, fused.passes)
        yield from (Lookup(op_of(problem), problem, device, options) for problem in problems)
    if tailoring.pins_the_layout(match):
        for layer in (plain := plain_layer(match), plain.moved()):
            yield from tailoring.layout_lookups(layer, device, options)


class Replacement(NamedTuple):
    call: PlainCall | FusedCall | None
    """None for a 1x1 layer that stays as it is."""
    hint: Hint


def replacement(match: Match, options: Options) -> Replacement:
    plain, fused = match.plain, match.fused
    layer, device = fused_layer(match) if fused else None, value_of(plain.nodes[-1]).device
    serving, outcomes = _serving(layer, device, options) if layer else ([], [])
    remarks = "; ".join([*outcomes[len(serving) :], *match.obstacles])
    hint = Hint(plain_layer(match), layer, remarks, tailoring.pins_the_layout(match), bool(serving))
    # Dynamo names a weight after its path in the model.
    label, reasons = plain.layer.weight.name, "; ".join([*outcomes, *match.obstacles])
    if fused and serving:
        log.info("%s: fused as %s; %s", label, fused.fusion, reasons)
        mean = match.mean if POOLING_FORWARD in serving else None
        return Replacement(FusedCall(fused, _matched(match, fused, options), tuple(serving), mean), hint)
    if reasons:
        log.info("%s: not fused; %s", label, reasons)
    if match.is_pointwise:
        return Replacement(None, hint)
    matched = _matched(match, plain, options)
    return Replacement(PlainCall(plain, matched, _outlook(matched, plain)), hint)


def _matched(match: Match, chain: Chain, options: Options) -> MatchedConv:
    request, plain = chain.layer.request, match.plain
    return MatchedConv(
        is_transposed=isinstance(request, Transposed),
        arguments=tuple(request),
        slope=chain.layer.slope,
        dtype=value_of(plain.nodes[-1]).dtype,
        channels_last=match.is_channels_last,
        has_pad=bool(zeros_in(plain.nodes[0], request.rank)),
        graph_options=tuple(library.for_a_graph(options)),
    )


def _outlook(matched: MatchedConv, chain: Chain) -> lookups.Outlook:
    with torch.set_grad_enabled(value_of(chain.nodes[-1]).requires_grad):
        spec, (x, weight, bias) = matched.prepared(*map_arg(chain.operands, value_of))
        return lookups.outlook(spec, matched.options, x, weight, bias, None)


def _serving(layer: ConvNormLayer, device: torch.device, options: Options) -> tuple[list[str], list[str]]:
    """The fused passes that have won, and for the log what became of each."""
    serving, outcomes = [], []
    for name in layer.passes if eligibility.serves_at(device, options.backend) else ():
        op = op_of(problem := layer.problem(name))
        decision = foresee(op, problem, device, options)
        fallback.warn_of_miss(decision, op, problem, options)
        outcomes.append(f"{decision.candidate or f'no {name}'} ({decision.reason})")
        if decision.candidate is None:
            break
        serving.append(name)
    return serving, outcomes


def plain_layer(match: Match) -> ConvLayer:
    """With a dense input, as it is when it is weighed against the fused one."""
    layer, result, spec = match.plain.layer, value_of(match.plain.nodes[-1]), match.spec
    wanted = [result.requires_grad and value_of(node).requires_grad for node in (layer.input, layer.weight)]
    return ConvLayer(
        spec=spec,
        dtype=result.dtype,
        input=spec.result_layout(ROLES[spec.kind][0]),
        weight=Layout(hinted(value_of(layer.weight).stride())),
        bias=layer.bias is not None,
        passes=tuple(itertools.compress(PASSES, [True, *wanted])),
        tf32=allows_tf32(result.dtype) if result.dtype is torch.float32 else None,
    )


def fused_layer(match: Match) -> ConvNormLayer:
    chain = match.fused
    assert chain
    weight, result = value_of(chain.layer.weight), value_of(chain.nodes[-1])
    spec = match.spec._replace(
        activation=parse(chain.layer.request.activation),
        channels_last=ROLES["fprop"] if match.is_channels_last or match.is_pointwise else (),
    )
    passes = [FUSED_FORWARD, *[POOLING_FORWARD] * bool(match.mean)]
    passes += chain.fusion.backward_passes() if result.requires_grad and weight.requires_grad else ()
    requirements = [
        _requirement(FUSED_FORWARD, "the depthwise layer beside it", fused_layer(other), FUSED_FORWARD)
        for other in match.neighbours
    ]
    if STATISTICS_BACKWARD in passes:
        # Inductor adds that gradient for nothing, in any kernel of its own that computes dy.
        if match.reader and FUSED_BACKWARD in (reader := fused_layer(match.reader)).passes:
            requirements.append(_requirement(STATISTICS_BACKWARD, "the next layer", reader, FUSED_BACKWARD))
        else:
            passes.remove(STATISTICS_BACKWARD)
    return (PointwiseLayer if match.is_pointwise else ConvNormLayer)(
        spec=spec,
        dtype=result.dtype,
        input=spec.result_layout("x"),
        weight=Layout(hinted(weight.stride())),
        bias=chain.layer.bias is not None,
        tf32=plain_layer(match).tf32 if match.is_pointwise else None,
        passes=tuple(passes),
        fusion=chain.fusion,
        vector_dtypes=(*_dtypes_of(chain.first), *_dtypes_of(chain.second)),
        shared_bytes=match.shared_bytes,
        requirements=tuple(requirements),
    )


def _requirement(own: str, lack: str, other: ConvNormLayer, name: str) -> Requirement:
    problem = other.problem(name)
    return Requirement(own, lack, op_of(problem), problem)


def _dtypes_of(norm: NormCall | None) -> list[torch.dtype | None]:
    """Those of the vectors that the operator gets. Statistics that are computed have the usual one."""
    if norm is None:
        return [None] * 4
    statistics = None if norm.training else value_of(norm.running_mean).dtype
    return [statistics] * 2 + [statistics if node is None else value_of(node).dtype for node in norm[3:5]]
