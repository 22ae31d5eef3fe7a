"""The backend: it replaces a graph's layers, and hands the graph to Inductor."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from tconv import dynamo_api, settings, torch_api
from tconv.compiler.library import when_compiled
from tconv.graphs import calls, nodes
from tconv.graphs.choosing import prepare, replacement
from tconv.graphs.hints import Hint, with_hints
from tconv.graphs.matching import Match, matches
from tconv.graphs.nodes import value_of
from tconv.ops.conv.op import CONV
from tconv.runtime import eligibility, fallback
from tconv.runtime.observers import is_only_for_observers, observers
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
    hints: list[Hint] = []
    if any(isinstance(tensor, Tensor) and tensor.is_meta for tensor in inputs):  # Inductor cannot run those.
        for node in list(module.graph.nodes):
            nodes.drop_if_void(node)
        hints = [replacement(match, settings.current()).hint for match in _taken(module, settings.current())]
        return with_hints(module.forward, hints)
    has_fused = _rewrite(module, when_compiled(settings.current()), hints)
    patches = {**(RECOMPUTING if has_fused else {}), **(options or {})}
    patches |= dynamo_api.marking_as_cacheable([calls.plain, calls.fused], patches)
    return with_hints(dynamo_api.inductor_backend(mode, patches)(module, inputs), hints)


def _rewrite(module: GraphModule, options: Options, hints: list[Hint]) -> bool:
    """Returns whether a layer was fused with a norm. It adds a hint for each layer that it takes."""
    graph, has_fused = module.graph, False
    for node in graph.nodes:
        if nodes.method_of(node) in _RESHAPING_IN_PLACE or dynamo_api.is_transforming(node):
            log.info("a graph with %s is left to Inductor as it is", nodes.name_of(node))
            return False
    for node in list(graph.nodes):
        if name := dynamo_api.checkpointed_body(node):
            has_fused |= _rewrite(getattr(module, name), options, hints)
        nodes.drop_if_void(node)
    taken = _taken(module, options)
    prepare(taken, options)
    for match in taken:
        chain, function, arguments, hint = replacement(match, options)
        chain.replace_with(function, arguments)
        has_fused |= chain is match.fused
        hints.append(hint)
    module.recompile()
    return has_fused


def _taken(module: GraphModule, options: Options) -> list[Match]:
    return [match for match in matches(module.graph) if _is_for_kernels(match, options)]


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
