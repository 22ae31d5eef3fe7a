"""Finds each layer of a graph, with the nodes round it that may join it. It changes nothing."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from tconv.graphs import chains, nodes
from tconv.graphs.chains import Chain, hinted
from tconv.graphs.nodes import LayerCall, value_of
from tconv.launch.layout import Layout
from tconv.ops.conv.activation import parse
from tconv.ops.conv.problem import ROLES, ConvSpec
from tconv.ops.conv_norm.layer import ConvNormLayer
from tconv.ops.conv_norm.problem import BATCH, FUSED_ACTIVATIONS, Fusion
from tconv.ops.pointwise.problem import is_pointwise

_HAS_GAPS = "its input has gaps, or lies otherwise than its output"


class Match(NamedTuple):
    spec: ConvSpec
    """Of the plain chain, at the sizes that were traced."""
    plain: Chain
    fused: Chain | None
    obstacles: list[str]
    """Why no norm joins it, or no more than one."""
    shared_bytes: int
    """Those of the fused chain, counted while the graph was whole."""
    mean: Node | None = None
    """What averages the planes of the fused chain's result."""
    neighbours: Sequence["Match"] = ()
    """For a 1x1 layer: the depthwise ones that it shares a norm or a gate with."""
    reader: "Match | None" = None
    """The layer that applies the second norm, so that its backward pass gives this one's dy."""

    @property
    def is_pointwise(self) -> bool:
        return nodes.dense_layer_in(self.plain.nodes[0]) is not None

    @property
    def is_channels_last(self) -> bool:
        """Of its result. The graph may rely on that."""
        return ROLES[self.spec.kind][2] in self.spec.channels_last


def matches(graph: Graph) -> Iterator[Match]:
    """The depthwise, grouped and transposed layers. No node is in two of them."""
    taken: set[Node] = set()
    for node in graph.nodes:
        if (layer := nodes.layer_in(node)) and (match := _match(node, layer, taken)):
            taken.update(
                match.plain.nodes, *(match.fused.nodes, match.fused.norm_nodes) if match.fused else ()
            )
            yield match


def _match(node: Node, layer: LayerCall, taken: Collection[Node]) -> Match | None:
    chain = chains.with_padding(Chain(nodes.with_its_call(node), layer), taken)
    if (spec := chains.spec_of(chain)) is None:
        return None
    plain, (fused, obstacles) = chains.with_activation(chain), _with_norms(chain, spec, taken)
    activation = parse(plain.layer.request.activation, plain.layer.slope)
    match = Match(spec._replace(activation=activation), plain, fused, obstacles, 0)
    if fused is None:
        return match
    # In training the mean must wait for the batch's statistics.
    may_pool = fused.fusion.after != BATCH and not value_of(fused.nodes[-1]).requires_grad
    return match._replace(
        shared_bytes=fused.shared_bytes, mean=chains.plane_mean_of(fused) if may_pool else None
    )


def _with_norms(chain: Chain, spec: ConvSpec, taken: Collection[Node]) -> tuple[Chain | None, list[str]]:
    if reason := ConvNormLayer.why_unfusable(spec, Fusion()):
        return None, [reason]
    obstacles = []
    for side, longer in (("before", chains.with_first_norm), ("after", chains.with_second_norm)):
        if isinstance(found := longer(chain, taken), str):
            obstacles.append(f"no norm joins {side} it, since {found}")
        else:
            chain = found
    if chain.fusion == Fusion():
        return None, obstacles
    if not _is_dense(chain, spec):
        return None, [_HAS_GAPS]
    has_gradient = value_of(chain.nodes[-1]).requires_grad
    if chain.layer.request.activation:
        if has_gradient or chain.layer.request.activation not in FUSED_ACTIVATIONS:
            return None, ["it has an activation of its own"]
    elif not has_gradient and chain.fusion.after != BATCH:
        chain = chains.with_activation(chain, FUSED_ACTIVATIONS)
    return chain, obstacles


def _is_dense(chain: Chain, spec: ConvSpec) -> bool:
    x = value_of(chain.layer.input)
    return Layout(hinted(x.stride())).is_dense(hinted(x.shape), "y" in spec.channels_last)


def pointwise_matches(graph: Graph, others: Sequence[Match], may_move: bool) -> Iterator[Match]:
    """Every dense 1x1 layer. A norm or a gate joins it only if a fused depthwise layer is beyond that.

    Unless Inductor `may_move` the graph to channels-last, the layer must lie so already.
    """
    fused = [(match, match.fused) for match in others if match.fused]
    taken = {node for match in others for node in (*match.plain.nodes, *(match.fused or match.plain).nodes)}
    makers = {chain.nodes[-1]: match for match, chain in fused}
    readers = {chain.layer.input: match for match, chain in fused if chain.first and chain.first.training}
    for node in graph.nodes:
        if not (layer := nodes.dense_layer_in(node)):
            continue
        chain = plain = Chain([node], layer)
        if not ((spec := chains.spec_of(plain)) and is_pointwise(spec)):
            continue
        neighbours, longer = [], chains.with_gate(chain, taken) or chains.with_first_norm(chain, taken)
        if isinstance(longer, Chain) and (maker := makers.get(longer.layer.input)):
            chain, neighbours = longer, [maker]
        if node in readers and isinstance(longer := chains.with_second_norm(chain, taken), Chain):
            chain, neighbours = longer, [*neighbours, readers[node]]
        obstacles = [] if not neighbours or _is_dense(chain, spec) else [_HAS_GAPS]
        if neighbours and "y" not in spec.channels_last and not may_move:
            obstacles.append("a 1x1 layer must be channels-last, and Inductor may leave this graph as it is")
        joined = chain if neighbours and not obstacles else None
        yield Match(spec, plain, joined, obstacles, 0, neighbours=neighbours)


def linked(found: Sequence[Match]) -> list[Match]:
    """Each with its `reader`."""
    readers = {
        chain.layer.input: match
        for match in found
        if (chain := match.fused) and chain.first and chain.first.training and not chain.gate
    }
    return [
        match._replace(reader=readers.get(match.fused.nodes[-1])) if match.fused else match for match in found
    ]
