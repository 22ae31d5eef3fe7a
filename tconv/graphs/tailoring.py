"""The options that the backend gives Inductor for a graph, where its own rules would cost time."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from tconv import tracing
from tconv.graphs import nodes
from tconv.graphs.chains import hinted
from tconv.graphs.matching import Match
from tconv.graphs.nodes import value_of
from tconv.ops.conv.layer import ConvLayer
from tconv.ops.conv.op import CONV
from tconv.runtime import eligibility
from tconv.runtime.deferral import Lookup
from tconv.runtime.select import lenient, select
from tconv.settings import Options

# Inductor counts a channel's vector as a read like any other, and would store a norm's gradient in float32.
RECOMPUTING = {
    "realize_reads_threshold": 16,
    "realize_acc_reads_threshold": 24,
    "realize_opcount_threshold": 100,
}


def norm_cells(graph_nodes: Iterable[Node]) -> int:
    return sum(math.prod(hinted(value_of(node).shape)) for node in graph_nodes if nodes.norm_in(node))


def thresholds(fused_cells: int, all_cells: int) -> dict[str, Any]:
    """`RECOMPUTING` also has Inductor add up a chain of residual blocks again for each reader.

    That costs more than it saves unless most of the norms' work lies round fused layers.
    """
    return RECOMPUTING if 2 * fused_cells > all_cells else {}


def pins_the_layout(match: Match) -> bool:
    """Inductor leaves a training graph NCHW if it has a layer with several channels a group."""
    spec, result = match.spec, value_of(match.plain.nodes[-1])
    is_grouped = spec.geometry.groups > 1 and spec.geometry.w_shape[1] > 1
    is_open = spec.may_be_moved and not match.is_channels_last and tracing.are_static(list(result.shape))
    return is_grouped and is_open and result.requires_grad


def may_move(graph: Graph, layers: Sequence[Match]) -> bool:
    """Whether Inductor is likely to run it channels-last. It does not if its sizes vary."""
    sizes = [size for node in graph.nodes if nodes.is_convolution(node) for size in value_of(node).shape]
    return tracing.are_static(sizes) and not any(map(pins_the_layout, layers))


def layout_lookups(layer: ConvLayer, device: torch.device, options: Options) -> list[Lookup]:
    """Of its passes in that layout."""
    problems = map(layer.problem, layer.passes if eligibility.serves_at(device, options.backend) else ())
    return [Lookup(CONV, problem, device, lenient(options)) for problem in problems]


def layout(layers: Sequence[tuple[ConvLayer, torch.device]], options: Options) -> dict[str, Any]:
    """Channels-last, if the layers that pin the layout take less time that way. Races what is due."""
    totals = [0.0, 0.0]
    for layer, device in layers:
        for at, laid in enumerate((layer, layer.moved())):
            for lookup in layout_lookups(laid, device, options):
                decision = select(*lookup[:4])
                if (times := decision.times_us) is None:
                    return {}
                totals[at] += times[0] if decision.candidate else times[1]
    return {"force_layout_optimization": True} if totals[1] < totals[0] else {}
