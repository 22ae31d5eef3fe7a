"""What a node of Dynamo's graph computes, as far as the pass can use it."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from tconv import dynamo_api
from tconv.compiler.library import GraphCall
from tconv.eager.requests import Forward, Transposed
from tconv.ops.conv.activation import Activation

_OPERANDS = dict.fromkeys(("input", "weight", "bias"))
_FORWARD = {**_OPERANDS, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = {**_OPERANDS, "stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
_NORM = dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias"))
_NORM |= {"training": False, "momentum": 0.1, "eps": 1e-5}

_CONVOLUTIONS = {F.conv1d: 1, F.conv2d: 2, F.conv3d: 3}
_TRANSPOSES = {F.conv_transpose1d: 1, F.conv_transpose2d: 2, F.conv_transpose3d: 3}
_ACTIVATIONS: dict[object, str] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    F.relu6: "relu6",
    F.silu: "silu",
    F.hardswish: "hardswish",
}


class LayerCall(NamedTuple):
    """A depthwise, grouped or transposed convolution."""

    request: Forward | Transposed
    input: Node
    weight: Node
    bias: Node | None
    slope: float | None = None


class NormCall(NamedTuple):
    """The arguments of `F.batch_norm`: nodes in a graph, and tensors when it is traced."""

    input: Any
    running_mean: Any
    running_var: Any
    weight: Any
    bias: Any
    training: bool
    momentum: float
    eps: float


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    """For people: its function."""
    return getattr(node.target, "__name__", str(node.target))


def source_of(node: Node) -> Node | None:
    source = node.args[0] if node.args else node.kwargs.get("input")
    return source if isinstance(source, Node) else None


def layer_in(node: Node) -> LayerCall | None:
    """None also if an argument other than a tensor is computed by the graph."""
    request: Forward | Transposed
    if node.target is operator.getitem and (source := source_of(node)) and is_our_operator(source):
        return _converted_layer(source) if len(source.users) == 1 and node.args[1] == 0 else None
    if rank := _CONVOLUTIONS.get(node.target):  # type: ignore[arg-type]
        *operands, stride, padding, dilation, groups = _arguments(node, _FORWARD)
        request = Forward(rank, stride, padding, dilation, groups, "floor", None, False)
    elif rank := _TRANSPOSES.get(node.target):  # type: ignore[arg-type]
        *operands, stride, padding, extra, groups, dilation = _arguments(node, _TRANSPOSED)
        request = Transposed(rank, stride, padding, dilation, groups, extra, None, None, False)
    else:
        return None
    is_dense = isinstance(request, Forward) and groups == 1
    return LayerCall(request, *operands) if _is_constant(tuple(request)) and not is_dense else None


def is_our_operator(node: Node) -> bool:
    return node.target is torch.ops.tconv.one_pass


def _converted_layer(node: Node) -> LayerCall | None:
    """One of `tconv.conv2d` or of a converted model. Only a 2D forward layer has more to gain."""
    arguments: Any = node.args
    input, weight, bias, slopes, kind, _, *fields = arguments
    call = GraphCall(*fields)
    if kind != "fprop" or slopes is not None or not _is_constant([call.sizes[1:], call.number]):
        return None
    geometry = call.spec().geometry
    if geometry.rank != 2 or min(geometry.padding_after) < 0:
        return None
    padding = tuple(zip(geometry.padding, geometry.padding_after, strict=True))
    request = Forward(
        2, geometry.stride, padding, geometry.dilation, geometry.groups, "floor", call.activation, False
    )
    return LayerCall(request, input, weight, bias, call.number if call.activation == "leaky_relu" else None)


def norm_in(node: Node) -> NormCall | None:
    if node.target is not F.batch_norm:
        return None
    call = NormCall(*_arguments(node, _NORM))
    has_statistics = call.training or call.running_mean is not None
    return call if has_statistics and _is_constant(tuple(call[5:])) and call.momentum is not None else None


def activation_in(node: Node) -> Activation | None:
    target = node.target
    if not _is_constant([node.args[1:], list(node.kwargs.values())]):
        return None
    if target is F.hardtanh:
        limits = _arguments(node, {"input": None, "min_val": -1.0, "max_val": 1.0})[1:]
        return Activation("relu6") if limits == [0, 6] else None
    if target is F.gelu:
        return Activation("gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu")
    if target is F.elu:
        return Activation("elu") if _arguments(node, {"input": None, "alpha": 1.0})[1] == 1 else None
    if target is F.leaky_relu:
        return Activation("leaky_relu", float(_arguments(node, {"input": None, "negative_slope": 0.01})[1]))
    return Activation(_ACTIVATIONS[target]) if target in _ACTIVATIONS else None


def zeros_in(node: Node, rank: int) -> list[tuple[int, int]] | None:
    """If it only adds zeros to the spatial axes: how many, before and after each."""
    if node.target is torch.ops.tconv.copy:  # It stands for the pad of a converted layer.
        return [(0, 0)] * rank
    if node.target not in (F.pad, dynamo_api.pad_function()):
        return None
    _, cells, mode, value = _arguments(node, {"input": None, "pad": (), "mode": "constant", "value": None})
    if not _is_constant([cells, value]) or mode != "constant" or value or min(cells, default=0) < 0:
        return None
    if any(cells[2 * rank :]):
        return None
    cells = [*cells, *[0] * 2 * rank]
    return [(cells[2 * axis], cells[2 * axis + 1]) for axis in reversed(range(rank))]


def is_barrier(node: Node) -> bool:
    """Whether Inductor can join no elementwise work to it."""
    is_converted = node.target is operator.getitem and is_our_operator(node.all_input_nodes[0])
    is_layer = node.target in _CONVOLUTIONS or node.target in _TRANSPOSES or is_our_operator(node)
    return is_layer or is_converted or node.op in ("placeholder", "output")


def is_idle(node: Node) -> bool:
    """Whether work may move past it: it reads no running statistics, and changes at most a count of steps."""
    value = value_of(node)
    if node.target == "add_":
        return isinstance(value, Tensor) and (value.dtype, value.dim()) == (torch.int64, 0)
    is_number = isinstance(value, (int, torch.SymInt, torch.Size))
    if node.target == "to":
        return not any(_holds_statistics(arg) for arg in node.all_input_nodes)
    return is_number or node.op in ("placeholder", "get_attr")


def _holds_statistics(node: Node) -> bool:
    """Whether it shares its memory with the running mean or variance of any norm in the graph."""
    norms = filter(None, map(norm_in, node.graph.find_nodes(op="call_function", target=F.batch_norm)))
    value, buffers = value_of(node), [value_of(arg) for norm in norms for arg in norm[1:3] if arg is not None]
    return isinstance(value, Tensor) and any(
        buffer.untyped_storage() is value.untyped_storage() for buffer in buffers
    )


def _arguments(node: Node, defaults: Mapping[str, Any]) -> list[Any]:
    given = {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}
    return [given[name] for name in defaults]


def _is_constant(value: Any) -> bool:
    found: list[Node] = []
    map_arg(value, found.append)
    return not found
