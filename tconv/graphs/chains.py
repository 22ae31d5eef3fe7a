"""Grows a chain of nodes round a layer, as far as one call can replace them. Only `Chain` changes a graph."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tconv.eager.requests import Forward
from tconv.errors import ArgumentError
from tconv.graphs import nodes
from tconv.graphs.nodes import LayerCall, NormCall, name_of, source_of, value_of
from tconv.launch.sizes import Shape
from tconv.ops.conv import geometry as geometries
from tconv.ops.conv.activation import Activation
from tconv.ops.conv.layout import is_channels_last
from tconv.ops.conv.problem import ROLES, ConvSpec
from tconv.ops.conv_norm.problem import BATCH, FUSED_ACTIVATIONS, RUNNING, Fusion

_TAKEN = "{} has joined the layer before"


class Chain(NamedTuple):
    """Nodes that one call can replace. Each is the only reader of the one before."""

    nodes: list[Node]
    layer: LayerCall
    """With the padding and the activation that it has taken in. Its input is the chain's."""
    first: NormCall | None = None
    fusion: Fusion = Fusion()
    second: NormCall | None = None
    """One in training gets only its statistics from the chain. Its node stays, or joins a 1x1 layer."""
    gate: Node | None = None
    """Behind one, the first norm's nodes stay too, since squeeze-excite's mean reads them."""

    @property
    def operands(self) -> tuple[Any, ...]:
        """The nodes of x, the weight and the bias, which may be None."""
        return self.layer.input, self.layer.weight, self.layer.bias

    @property
    def norm_nodes(self) -> list[Node]:
        """Those of the norms whose work it shares."""
        readers = self.nodes[-1].users if self.fusion.after == BATCH else ()
        return [node for node in (*self.nodes, *readers) if nodes.norm_in(node)]

    def replace_with(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        """The last node becomes the call, and so keeps its name and its readers."""
        *others, last = self.nodes
        nodes.become(last, function, arguments)
        for node in reversed(others):
            node.graph.erase_node(node)

    @property
    def shared_bytes(self) -> int:
        """Those of the norms' passes that cost Inductor nothing, since it joins them to their neighbours."""
        source, result = self.layer.input, self.nodes[-1]
        is_alone = len(source.users) == 1 and self.first is not None and not self.first.training
        shared = [source] * (is_alone and not nodes.is_barrier(source))
        shared += [result] * (self.fusion.after == RUNNING and not any(map(nodes.is_barrier, result.users)))
        return sum(2 * math.prod(hinted(value_of(node).shape)) * value_of(node).itemsize for node in shared)


def spec_of(chain: Chain) -> ConvSpec | None:
    """None for a call that is left as it is: without a batch, empty, or of a size that depends on data."""
    layer, result = chain.layer, value_of(chain.nodes[-1])
    tensors = [value_of(layer.input), value_of(layer.weight), result]
    facts = [hinted(numbers) for tensor in tensors for numbers in (tensor.shape, tensor.stride())]
    if not all(facts) or 0 in facts[0] or len(facts[0]) != len(facts[2]):
        return None
    try:
        kind, geometry = layer.request.described(facts[0], facts[2])
    except ArgumentError:  # torch takes more than tconv understands.
        return None
    roles = zip(ROLES[kind], facts[::2], facts[1::2], strict=True)
    return ConvSpec(kind, geometry, tuple(role for role, *layout in roles if is_channels_last(*layout)))


def hinted(numbers: Sequence[int | torch.SymInt]) -> Shape:
    """Their values in the call that is traced, or () if one has none. Asking ties the graph to nothing."""
    values: list[Any] = [n.node.hint if isinstance(n, torch.SymInt) else n for n in numbers]
    return () if None in values else tuple(map(int, values))


def with_padding(chain: Chain, taken: Collection[Node]) -> Chain:
    request, pad = chain.layer.request, chain.layer.input
    if not isinstance(request, Forward) or _obstacle(pad, chain.nodes[0], taken):
        return chain
    if not ((zeros := nodes.zeros_in(pad, request.rank)) and (spec := spec_of(chain))):
        return chain
    geometry = spec.geometry
    after = geometries.padding_as_written(geometry, request.padding, request.rounding)
    padding = tuple(
        (a + pad[0], b + pad[1]) for a, b, pad in zip(geometry.padding, after, zeros, strict=True)
    )
    layer = chain.layer._replace(request=request._replace(padding=padding), input=source_of(pad))  # type: ignore[arg-type]
    return Chain([pad, *chain.nodes], layer)


def with_activation(chain: Chain, allowed: Collection[str] | None = None) -> Chain:
    reader, layer = _reader(chain), chain.layer
    activation = None if isinstance(reader, str) or layer.request.activation else nodes.activation_in(reader)
    if activation is None or isinstance(reader, str) or (allowed and activation.name not in allowed):
        return chain
    slope = activation.slope if activation.name == "leaky_relu" else None
    layer = layer._replace(request=layer.request._replace(activation=activation.name), slope=slope)
    return chain._replace(nodes=[*chain.nodes, reader], layer=layer)


def with_first_norm(chain: Chain, taken: Collection[Node]) -> Chain | str:
    source = chain.layer.input
    longer = _with_norm_of(chain, source, taken)
    return longer if isinstance(longer, str) else _obstacle(source, chain.nodes[0], taken) or longer


def _with_norm_of(chain: Chain, source: Node, taken: Collection[Node]) -> Chain | str:
    """With the norm and the activation that end in `source`, whoever else reads that."""
    activation, longer = nodes.activation_in(source) or Activation("linear"), chain.nodes
    if activation.name not in FUSED_ACTIVATIONS:
        return f"{activation.name} is none of {', '.join(FUSED_ACTIVATIONS[1:])}"
    if source in taken:
        return _TAKEN.format(name_of(source))
    if activation.name != "linear" and (inner := source_of(source)):
        if nodes.norm_in(inner) and (obstacle := _obstacle(inner, source, taken)):
            return obstacle
        source, longer = inner, [source, *longer]
    if (norm := nodes.norm_in(source)) is None:
        return _not_a_norm(source)
    if value_of(norm.input).dtype != value_of(chain.nodes[-1]).dtype:
        return "that norm has another dtype"
    return chain._replace(
        nodes=[*nodes.with_its_call(source), *longer],
        layer=chain.layer._replace(input=norm.input),
        first=norm,
        fusion=chain.fusion._replace(before=activation.name),
    )


def with_second_norm(chain: Chain, taken: Collection[Node]) -> Chain | str:
    if isinstance(reader := _reader(chain), str):
        return reader
    if chain.layer.request.activation:
        return "an activation comes between"
    if (norm := nodes.norm_in(result := nodes.first_result_of(reader))) is None:
        return _not_a_norm(reader)
    if not norm.training and value_of(result).requires_grad:
        return "the gradients of a frozen norm need the layer's own output"
    if norm.training:
        return chain._replace(fusion=chain.fusion._replace(after=BATCH), second=norm)
    longer = [*chain.nodes, *nodes.with_its_call(result)]
    return chain._replace(nodes=longer, fusion=chain.fusion._replace(after=RUNNING), second=norm)


def with_gate(chain: Chain, taken: Collection[Node]) -> Chain | None:
    """Squeeze-excite's product, and the norm and the activation before it unless another chain has those."""
    product = chain.layer.input
    if not (factors := nodes.gate_in(product)) or _obstacle(product, chain.nodes[0], taken):
        return None
    source, gate = factors
    # Any other reader might change the source in place.
    if not all(user is product or nodes.is_plane_mean(user) for user in source.users):
        return None
    if value_of(product).dtype != value_of(chain.nodes[-1]).dtype:
        return None
    chain = Chain(
        [product, *chain.nodes], chain.layer._replace(input=source), fusion=Fusion(gate=True), gate=gate
    )
    as_if_adjacent = _with_norm_of(chain, source, taken)
    if isinstance(as_if_adjacent, str) or (norm := as_if_adjacent.first) is None:
        return chain
    if len(norm.input.users) > 1 or nodes.touch(_between(source, product), [norm.input, *norm[1:5]]):
        return chain
    # They differ if the norm ran under `no_grad`, which the layer would not know of.
    passes_gradients = any(
        value_of(node).requires_grad for node in (norm.input, *norm[3:5]) if node is not None
    )
    is_alike = passes_gradients == value_of(source).requires_grad
    return as_if_adjacent._replace(nodes=chain.nodes) if is_alike else chain


def plane_mean_of(chain: Chain) -> Node | None:
    """The node that averages each plane of the chain's result, if that is the next to run."""
    last = chain.nodes[-1]
    means = (user for user in last.users if nodes.is_plane_mean(user))
    return next((mean for mean in means if all(map(nodes.is_idle, _between(last, mean)))), None)


def _reader(chain: Chain) -> Node | str:
    """The node that goes on from a chain's result, or why there is none."""
    last = chain.nodes[-1]
    reader = next(iter(last.users), None)
    if reader is None or (len(last.users) == 1 and source_of(reader) is not last):
        return "no operator of the graph goes on from there"
    return _obstacle(last, reader, ()) or reader


def _obstacle(source: Node, reader: Node, taken: Collection[Node]) -> str | None:
    """What keeps a node from being computed where its reader is."""
    if source in taken:
        return _TAKEN.format(name_of(source))
    if len(source.users) > 1:
        return f"the result of {name_of(source)} has a second reader"
    other = next((node for node in _between(source, reader) if not nodes.is_idle(node)), None)
    return None if other is None else f"{name_of(other)} runs in between"


def _between(earlier: Node, later: Node) -> Iterator[Node]:
    following = itertools.accumulate(itertools.repeat(None), lambda node, _: node.next, initial=earlier.next)
    return itertools.takewhile(lambda node: node is not later, following)


def _not_a_norm(node: Node) -> str:
    if node.op in ("placeholder", "output"):
        return f"the graph {'ends' if node.op == 'output' else 'begins'} there"
    return f"{name_of(node)} is there, and no batch norm with a fixed momentum"
