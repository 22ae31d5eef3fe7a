"""Finds each layer of a graph, with the nodes round it that may join it. It changes nothing."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tconv.eager.requests import Forward
from tconv.errors import ArgumentError
from tconv.graphs import nodes
from tconv.graphs.nodes import LayerCall, NormCall, name_of, source_of, value_of
from tconv.launch.layout import Layout
from tconv.launch.sizes import Shape
from tconv.ops.conv import geometry as geometries
from tconv.ops.conv.activation import Activation, parse
from tconv.ops.conv.layout import is_channels_last
from tconv.ops.conv.problem import ROLES, ConvSpec
from tconv.ops.conv_norm.problem import BATCH, FUSED_ACTIVATIONS, RUNNING, Fusion, why_unfusable


class Chain(NamedTuple):
    """Nodes that one call can replace. Each is the only reader of the one before."""

    nodes: list[Node]
    layer: LayerCall
    """With the padding and the activation that it has taken in. Its input is the chain's."""
    first: NormCall | None = None
    fusion: Fusion = Fusion()
    second: NormCall | None = None

    @property
    def operands(self) -> tuple[Any, ...]:
        """The nodes of x, the weight and the bias, which may be None."""
        return self.layer.input, self.layer.weight, self.layer.bias

    def replace_with(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        """The last node becomes the call, and so keeps its name and its readers."""
        *others, last = self.nodes
        last.op, last.target, last.args, last.kwargs = "call_function", function, arguments, {}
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


class Match(NamedTuple):
    spec: ConvSpec
    """Of the plain chain, at the sizes that were traced."""
    plain: Chain
    fused: Chain | None
    obstacles: list[str]
    """Why no norm joins it, or no more than one."""
    shared_bytes: int
    """Those of the fused chain, counted while the graph was whole."""

    @property
    def is_channels_last(self) -> bool:
        """Of its result. The graph may rely on that."""
        return ROLES[self.spec.kind][2] in self.spec.channels_last


def matches(graph: Graph) -> Iterator[Match]:
    """No node is in two of them."""
    taken: set[Node] = set()
    for node in graph.nodes:
        if (layer := nodes.layer_in(node)) and (match := _match(node, layer, taken)):
            taken.update(match.plain.nodes, match.fused.nodes if match.fused else ())
            yield match


def _match(node: Node, layer: LayerCall, taken: Collection[Node]) -> Match | None:
    chain = _with_padding(Chain(nodes.with_its_call(node), layer), taken)
    if (spec := _spec(chain)) is None:
        return None
    plain, (fused, obstacles) = _with_activation(chain), _with_norms(chain, spec, taken)
    activation = parse(plain.layer.request.activation, plain.layer.slope)
    return Match(
        spec._replace(activation=activation), plain, fused, obstacles, fused.shared_bytes if fused else 0
    )


def _spec(chain: Chain) -> ConvSpec | None:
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


def _with_padding(chain: Chain, taken: Collection[Node]) -> Chain:
    request, pad = chain.layer.request, chain.layer.input
    if not isinstance(request, Forward) or _obstacle(pad, chain.nodes[0], taken):
        return chain
    if not ((zeros := nodes.zeros_in(pad, request.rank)) and (spec := _spec(chain))):
        return chain
    geometry = spec.geometry
    after = geometries.padding_as_written(geometry, request.padding, request.rounding)
    padding = tuple(
        (a + pad[0], b + pad[1]) for a, b, pad in zip(geometry.padding, after, zeros, strict=True)
    )
    layer = chain.layer._replace(request=request._replace(padding=padding), input=source_of(pad))  # type: ignore[arg-type]
    return Chain([pad, *chain.nodes], layer)


def _with_activation(chain: Chain, allowed: Collection[str] | None = None) -> Chain:
    reader, layer = _reader(chain), chain.layer
    activation = None if isinstance(reader, str) or layer.request.activation else nodes.activation_in(reader)
    if activation is None or isinstance(reader, str) or (allowed and activation.name not in allowed):
        return chain
    slope = activation.slope if activation.name == "leaky_relu" else None
    layer = layer._replace(request=layer.request._replace(activation=activation.name), slope=slope)
    return chain._replace(nodes=[*chain.nodes, reader], layer=layer)


def _with_norms(chain: Chain, spec: ConvSpec, taken: Collection[Node]) -> tuple[Chain | None, list[str]]:
    if reason := why_unfusable(spec):
        return None, [reason]
    obstacles = []
    for side, longer in (("before", _with_first_norm), ("after", _with_second_norm)):
        if isinstance(found := longer(chain, taken), str):
            obstacles.append(f"no norm joins {side} it, since {found}")
        else:
            chain = found
    if chain.fusion == Fusion():
        return None, obstacles
    x, has_gradient = value_of(chain.layer.input), value_of(chain.nodes[-1]).requires_grad
    if not Layout(hinted(x.stride())).is_dense(hinted(x.shape), "y" in spec.channels_last):
        return None, ["its input has gaps, or lies otherwise than its output"]
    if chain.layer.request.activation:
        if has_gradient or chain.layer.request.activation not in FUSED_ACTIVATIONS:
            return None, ["it has an activation of its own"]
    elif not has_gradient and chain.fusion.after != BATCH:
        chain = _with_activation(chain, FUSED_ACTIVATIONS)
    return chain, obstacles


def _with_first_norm(chain: Chain, taken: Collection[Node]) -> Chain | str:
    source, longer = chain.layer.input, chain.nodes
    activation = nodes.activation_in(source) or Activation("linear")
    if activation.name not in FUSED_ACTIVATIONS:
        return f"{activation.name} is none of {', '.join(FUSED_ACTIVATIONS[1:])}"
    if activation.name != "linear" and (inner := source_of(source)):
        if obstacle := _obstacle(source, longer[0], taken):
            return obstacle
        source, longer = inner, [source, *longer]
    if (norm := nodes.norm_in(source)) is None:
        return _not_a_norm(source)
    if value_of(norm.input).dtype != value_of(chain.nodes[-1]).dtype:
        return "that norm has another dtype"
    layer = chain.layer._replace(input=norm.input)
    return _obstacle(source, longer[0], taken) or Chain(
        [*nodes.with_its_call(source), *longer], layer, norm, Fusion(activation.name)
    )


def _with_second_norm(chain: Chain, taken: Collection[Node]) -> Chain | str:
    if isinstance(reader := _reader(chain), str):
        return reader
    if chain.layer.request.activation:
        return "an activation comes between"
    if (norm := nodes.norm_in(result := nodes.first_result_of(reader))) is None:
        return _not_a_norm(reader)
    if not norm.training and value_of(result).requires_grad:
        return "the gradients of a frozen norm need the layer's own output"
    fusion = chain.fusion._replace(after=BATCH if norm.training else RUNNING)
    return chain._replace(nodes=[*chain.nodes, *nodes.with_its_call(result)], fusion=fusion, second=norm)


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
        return f"{name_of(source)} has joined the layer before"
    if len(source.users) > 1:
        return f"the result of {name_of(source)} has a second reader"
    following = itertools.accumulate(itertools.repeat(None), lambda node, _: node.next, initial=source.next)
    other = next(node for node in following if node is reader or not nodes.is_idle(node))
    return None if other is reader else f"{name_of(other)} runs in between"


def _not_a_norm(node: Node) -> str:
    if node.op in ("placeholder", "output"):
        return f"the graph {'ends' if node.op == 'output' else 'begins'} there"
    return f"{name_of(node)} is there, and no batch norm with a fixed momentum"
