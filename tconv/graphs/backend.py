"""The backend: it replaces a graph's layers, and hands the graph to Inductor."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from tconv import dynamo_api, settings, torch_api
from tconv.graphs import calls, causal, nodes
from tconv.graphs.choosing import replacement
from tconv.graphs.matching import Chain, Match, matches
from tconv.graphs.nodes import value_of
from tconv.ops.conv.op import CONV
from tconv.runtime import eligibility, fallback
from tconv.runtime.observers import observers
from tconv.settings import Options

log = logging.getLogger("tconv")

# Inductor counts a channel's vector as a read like any other, and would store a norm's gradient in float32.
RECOMPUTING = {
    "realize_reads_threshold": 16,
    "realize_acc_reads_threshold": 24,
    "realize_opcount_threshold": 100,
}
# After one of these, a node's example no longer shows what the node returned.
_RESHAPING_IN_PLACE = ["t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"]
_RESHAPING_IN_PLACE += ["as_strided_", "resize_", "set_", "detach_"]


class _Circumstances:
    @property
    def text(self) -> str:
        """All that the pass reads beside the graph. Dynamo compiles again when this changes."""
        switches = torch_api.cudnn_switches(), torch_api.is_deterministic()
        return "observed" if observers else str((settings.current(), switches))


circumstances = _Circumstances()


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Tensor],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., object]:
    """`mode` and `options` are those of `torch.compile`."""
    dynamo_api.guard_on(__name__, "circumstances", "text")
    has_fused = _rewrite(module, settings.current())
    if observers:
        return module.forward
    patches = {**(RECOMPUTING if has_fused else {}), **(options or {})}
    return dynamo_api.inductor_backend(mode, patches)(module, inputs)


def _rewrite(module: GraphModule, options: Options) -> bool:
    """Returns whether a layer was fused with a norm."""
    graph, has_fused = module.graph, False
    for node in graph.nodes:
        if node.target in _RESHAPING_IN_PLACE or dynamo_api.is_transforming(node):
            log.info("a graph with %s is left to Inductor as it is", nodes.name_of(node))
            return False
    for node in list(graph.nodes):
        if name := dynamo_api.checkpointed_body(node):
            has_fused |= _rewrite(getattr(module, name), options)
            node.target = calls.without_checkpoint if observers else node.target
        _drop_if_void(node)
    replaced: dict[Node, Node] = {}
    for match in list(matches(graph)):
        if _is_for_kernels(match, options):
            chain, function = replacement(match, options)
            _replace(chain, function, replaced)
            has_fused |= chain is match.fused
    for node in graph.nodes if observers else ():
        node.target = calls.observed_operator if nodes.is_our_operator(node) else node.target
        node.target = causal.OBSERVED.get(node.target, node.target)
    module.recompile()
    return has_fused


def _drop_if_void(node: Node) -> None:
    """A converted layer that torch serves leaves these behind, between itself and its norm."""
    source, result = nodes.source_of(node), value_of(node)
    if source and node.target == "contiguous" and result is not None and result is value_of(source):
        node.replace_all_uses_with(source)
    if node.target in ("contiguous", "movedim") and not node.users:
        node.graph.erase_node(node)


def _is_for_kernels(match: Match, options: Options) -> bool:
    chain = match.fused or match.plain
    given = [value_of(arg) for node in chain.nodes for arg in node.all_input_nodes]
    tensors = [value for value in given if isinstance(value, Tensor)]
    if not all(
        dynamo_api.fakes_a_plain_tensor(tensor) and tensor.dtype in eligibility.KERNEL_DTYPES
        for tensor in tensors
    ):
        return False
    return bool(observers) or (
        eligibility.serves_at(tensors[0].device, options.backend)
        and not fallback.triton_obstacle(CONV, options)
    )


def _replace(chain: Chain, function: Callable[..., Tensor], replaced: dict[Node, Node]) -> None:
    last, graph = chain.nodes[-1], chain.nodes[-1].graph
    norms = [norm and (None, *norm[1:]) for norm in (chain.first, chain.second)]
    arguments: Any = map_arg((*chain.layer[1:4], *norms), lambda node: replaced.get(node, node))
    function.__name__ = function.__qualname__ = "tconv_layer"
    with graph.inserting_after(last):
        replaced[last] = node = graph.call_function(function, arguments)
    node.meta = last.meta
    last.replace_all_uses_with(node)
    for replaced_node in reversed(chain.nodes):
        graph.erase_node(replaced_node)
