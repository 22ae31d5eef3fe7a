"""Puts the cache's winners into the graph of an exported program."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from tconv import tracing
from tconv.compiler import planned
from tconv.compiler.planned import Planned
from tconv.graphs import nodes
from tconv.graphs.chains import Chain
from tconv.graphs.choosing import fused_layer, plain_layer
from tconv.graphs.matching import Match, matches
from tconv.graphs.nodes import NormCall, value_of
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.ops import op_of
from tconv.ops.conv.layer import ConvLayer
from tconv.ops.conv.layout import is_channels_last
from tconv.runtime import eligibility
from tconv.runtime.decision import Decision
from tconv.runtime.select import lenient, select
from tconv.settings import Options


class Choice(NamedTuple):
    """What is to become of one layer."""

    node: Node
    decision: Decision
    chain: Chain | None = None
    plan: Planned | None = None

    def apply(self) -> None:
        if not (self.chain and self.plan):
            return
        with self.node.graph.inserting_before(self.chain.nodes[-1]):
            operands = [_cast(node, self.plan.layer.dtype) for node in self.chain.operands]
            operands += [*_vectors_of(self.chain.first), *_vectors_of(self.chain.second)]
        result = value_of(self.chain.nodes[-1])
        arguments = (*operands, self.plan.text, is_channels_last(result.shape, result.stride()))
        self.chain.replace_with(torch.ops.tconv.planned.default, arguments)


def choices(graph: Graph, target: DeviceInfo | None, options: Options) -> Iterator[Choice]:
    """One for each depthwise, grouped or transposed layer. With no `target`, each is for its own device."""
    found = {node: match for match in matches(graph) for node in match.plain.nodes}
    dense = (node for node in graph.nodes if nodes.is_convolution(node) and not nodes.layer_in(node))
    # In inference Inductor runs a graph with dense 2D layers channels-last, and some others.
    is_moved = any(value_of(node).dim() == 4 for node in dense)
    for node in graph.nodes:
        if node.target is torch.ops.tconv.planned.default:
            yield Choice(node, Decision(None, "it is lowered already"), plan=planned.read(node.args[-2]))
        elif nodes.layer_in(node):
            obstacle = _obstacle(node, found.get(node), target, options)
            yield (
                Choice(node, obstacle) if obstacle else _choice(node, found[node], is_moved, target, options)
            )


def _obstacle(
    node: Node, match: Match | None, target: DeviceInfo | None, options: Options
) -> Decision | None:
    """It `has_failed` if a kernel could serve the layer, but not in this program."""
    values = [value_of(each) for each in (node, *node.all_input_nodes)]
    if values[0].dtype not in eligibility.KERNEL_DTYPES:
        return Decision(None, f"no kernel takes {values[0].dtype}")
    if not tracing.are_static([size for value in values for size in value.shape]):
        return Decision(None, "its sizes vary; export the model without dynamic_shapes", has_failed=True)
    if match is None:
        return Decision(None, "its input is empty or has no batch")
    device = torch.device("cuda") if target else values[0].device
    if reason := eligibility.why_not_at(device, options.backend):
        return Decision(None, reason, has_failed=options.backend != "torch")
    if (target or gpu.info_of(device)).is_amd:
        return Decision(None, "a package can hold only kernels for NVIDIA's GPUs", has_failed=True)
    return Decision(None, reason) if (reason := match.spec.why_torch(options.backend)) else None


def _choice(node: Node, match: Match, is_moved: bool, target: DeviceInfo | None, options: Options) -> Choice:
    """The longest chain that a kernel wins. One that the cache lacks gives way to a shorter one."""
    device, left = value_of(node).device, list[Decision]()
    info, never_racing = target or gpu.info_of(device), lenient(options)._replace(on_miss="torch")
    for chain, layer in _forms(match):
        for laid in dict.fromkeys([layer.moved(), layer] if is_moved else [layer, layer.moved()]):
            problem = laid.problem(laid.passes[0])
            decision = select(op_of(problem), problem, info, never_racing)
            if decision.candidate:
                eps = [norm.eps if norm else 0.0 for norm in (chain.first, chain.second)]
                plan = Planned.of(laid, eps, decision.candidate)
                if target or (checked := planned.step_of(plan.text, device).decision).candidate:
                    return Choice(node, decision, chain, plan)
                decision = checked
            if chain is not match.fused:
                left.append(decision)
            if not decision.is_miss:
                break
    return Choice(node, left[0] if left[-1].is_miss else left[-1])


def _forms(match: Match) -> Iterator[tuple[Chain, ConvLayer]]:
    """With its norms, and then without."""
    plain, fused = match.plain, match.fused
    if fused and not any(norm and norm.training for norm in (fused.first, fused.second)):
        yield fused, _forward_of(fused_layer(match))
    yield plain, _forward_of(plain_layer(match))


def _forward_of(layer: ConvLayer) -> ConvLayer:
    return layer.replace(passes=layer.passes[:1], weight=layer.spec.result_layout("w"))


def _cast(node: Node | None, dtype: torch.dtype) -> Node | None:
    """As autocast would."""
    return (
        node if node is None or value_of(node).dtype == dtype else _call(torch.ops.aten.to.dtype, node, dtype)
    )


def _vectors_of(norm: NormCall | None) -> list[Node | None]:
    if norm is None:
        return [None] * 4
    mean = norm.running_mean
    gamma = norm.weight or _call(torch.ops.aten.ones_like.default, mean)
    return [mean, norm.running_var, gamma, norm.bias or _call(torch.ops.aten.zeros_like.default, mean)]


def _call(operator: Any, source: Node, *arguments: Any) -> Node:
    node = source.graph.call_function(operator, (source, *arguments))
    node.meta["val"] = operator(*map_arg(node.args, value_of))
    return node
