"""The backend: it replaces a graph's layers, and hands the graph to Inductor."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from tconv import dynamo_api, settings, torch_api
from tconv.compiler.library import when_compiled
from tconv.graphs import calls, nodes, tailoring
from tconv.graphs.choosing import prepare, replacement
from tconv.graphs.hints import Hint, with_hints
from tconv.graphs.matching import Match, linked, matches, pointwise_matches
from tconv.graphs.nodes import value_of
from tconv.graphs.rewriting import FusedCall
from tconv.ops.conv.layer import ConvLayer
from tconv.ops.conv.op import CONV
from tconv.runtime import eligibility, fallback
from tconv.runtime.observers import is_only_for_observers, observers
from tconv.settings import Options

log = logging.getLogger("tconv")

# After one of these, a node's example no longer shows what the node returned.
_RESHAPING_IN_PLACE = ["t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"]
_RESHAPING_IN_PLACE += ["as_strided_", "resize_", "set_", "detach_"]


class _Circumstances:
    @property
    def text(self) -> str:
        """All that the pass reads beside the graph. Dynamo compiles again when this changes."""
        switches = torch_api.cudnn_switches(), torch_api.is_deterministic()
        return str((settings.current(), switches))

    @property
    def is_observed(self) -> bool:
        return bool(observers)


circumstances = _Circumstances()


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Tensor],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., object]:
    """`mode` and `options` are those of `torch.compile`."""
    dynamo_api.guard_on(__name__, "circumstances", "text")
    if any(isinstance(tensor, Tensor) and tensor.is_meta for tensor in inputs):  # Inductor cannot run those.
        for node in list(module.graph.nodes):
            nodes.drop_if_void(node)
        hints = [replacement(match, settings.current()).hint for match in _taken(module, settings.current())]
        return with_hints(module.forward, hints)
    ours, found = when_compiled(settings.current()), _Findings()
    _rewrite(module, ours, found)
    patches = tailoring.thresholds(found.fused_cells, found.norm_cells) | tailoring.layout(
        found.pinning, ours
    )
    patches |= options or {}
    patches |= dynamo_api.marking_as_cacheable(
        [calls.plain, calls.fused, calls.normalized, calls.pooled], patches
    )
    return with_hints(dynamo_api.inductor_backend(mode, patches)(module, inputs), found.hints)


@dataclasses.dataclass
class _Findings:
    """Of a graph with its checkpointed blocks."""

    hints: list[Hint] = dataclasses.field(default_factory=list)
    """One for each layer that was taken."""
    pinning: list[tuple[ConvLayer, torch.device]] = dataclasses.field(default_factory=list)
    """Those for whose sake Inductor would leave the graph NCHW."""
    norm_cells: int = 0
    fused_cells: int = 0


def _rewrite(module: GraphModule, options: Options, found: _Findings) -> None:
    graph = module.graph
    for node in graph.nodes:
        if _reshapes_in_place(node) or dynamo_api.is_transforming(node):
            log.info("a graph with %s is left to Inductor as it is", nodes.name_of(node))
            return
    for node in list(graph.nodes):
        if name := dynamo_api.checkpointed_body(node):
            _rewrite(getattr(module, name), options, found)
        nodes.drop_if_void(node)
    taken = _taken(module, options)
    prepare(taken, options)
    found.norm_cells += tailoring.norm_cells(graph.nodes)
    # All is decided while the graph is whole.
    chosen = [replacement(match, options) for match in taken]
    fused = [call.chain for call, _ in chosen if isinstance(call, FusedCall)]
    found.fused_cells += tailoring.norm_cells({node for chain in fused for node in chain.norm_nodes})
    for match, (call, hint) in zip(taken, chosen, strict=True):
        found.hints.append(hint)
        if hint.pins_the_layout:
            found.pinning.append((hint.plain, value_of(match.plain.nodes[-1]).device))
        if call:
            call.insert()
    module.recompile()


def _reshapes_in_place(node: Node) -> bool:
    """An exported program detaches each of its constants."""
    is_constant = (source := nodes.source_of(node)) and nodes.method_of(source) == "lift_fresh_copy"
    return nodes.method_of(node) in _RESHAPING_IN_PLACE and not is_constant


def _taken(module: GraphModule, options: Options) -> list[Match]:
    """In the graph's order."""
    found = [match for match in matches(module.graph) if _is_for_kernels(match, options)]
    if any(match.fused for match in found):
        may_move = tailoring.may_move(module.graph, found)
        found += [
            match
            for match in pointwise_matches(module.graph, found, may_move)
            if _is_for_kernels(match, options)
        ]
    return sorted(linked(found), key=lambda match: match.plain.nodes[-1])


def _is_for_kernels(match: Match, options: Options) -> bool:
    chain = match.fused or match.plain
    given = [value_of(arg) for node in chain.nodes for arg in node.all_input_nodes]
    tensors = [value for value in given if isinstance(value, Tensor)]
    if not all(
        dynamo_api.fakes_a_plain_tensor(tensor) and tensor.dtype in eligibility.KERNEL_DTYPES
        for tensor in tensors
    ):
        return False
    if eligibility.serves_at(tensors[0].device, options.backend):
        return not fallback.triton_obstacle(CONV, options)
    dynamo_api.guard_on(__name__, "circumstances", "is_observed")
    return is_only_for_observers(tensors[0].device, options)
