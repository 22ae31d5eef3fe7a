"""What a node computes, as far as the pass can use it. Its graph is Dynamo's, or an exported program's."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tconv import dynamo_api
from tconv.compiler.library import GraphCall
from tconv.eager.requests import Forward, Transposed
from tconv.ops.conv.activation import Activation

_OPERANDS = dict.fromkeys(("input", "weight", "bias"))
_FORWARD = {**_OPERANDS, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = {**_OPERANDS, "stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
_NORM = dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias"))
_NORM |= {"training": False, "momentum": 0.1, "eps": 1e-5}

_EITHER_WAY = dict.fromkeys((*_OPERANDS, "stride", "padding", "dilation", "transposed", "extra", "groups"))
_ATENS_NORM = ("input", "weight", "bias", "running_mean", "running_var")

aten = torch.ops.aten


def _forms(name: str) -> list[object]:
    """A function of `torch.nn.functional`, and aten's operators with its name and arguments."""
    return [getattr(F, name), *(getattr(aten, each) for each in (name, f"{name}_") if hasattr(aten, each))]


_CONVOLUTIONS = {form: rank for rank in (1, 2, 3) for form in _forms(f"conv{rank}d")}
_TRANSPOSES = {form: rank for rank in (1, 2, 3) for form in _forms(f"conv_transpose{rank}d")}
_NORMS: dict[object, Mapping[str, Any]] = {
    F.batch_norm: _NORM,
    aten.batch_norm: dict.fromkeys((*_ATENS_NORM, "training", "momentum", "eps")),
    dynamo_api.frozen_norm_operator(): dict.fromkeys((*_ATENS_NORM, "momentum", "eps")) | {"training": False},
}
_ACTIVATIONS = {
    **dict.fromkeys((torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **{
        form: name
        for name in ("relu", "relu6", "silu", "hardswish", "hardtanh", "gelu", "elu", "leaky_relu")
        for form in _forms(name)
    },
}


class LayerCall(NamedTuple):
    """A convolution."""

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
    return node.meta.get("example_value", node.meta.get("val"))


def _function_of(node: Node) -> Any:
    """An operator stands for all its overloads."""
    return getattr(node.target, "overloadpacket", node.target)


def method_of(node: Node) -> str | None:
    """The name of the tensor's method that it calls, or of aten's operator."""
    is_atens = str(node.target).startswith("aten.")
    return name_of(node) if is_atens or node.op == "call_method" else None


def name_of(node: Node) -> str:
    """For people: its function."""
    return getattr(_function_of(node), "__name__", str(node.target))


def source_of(node: Node) -> Node | None:
    source = node.args[0] if node.args else node.kwargs.get("input")
    return source if isinstance(source, Node) else None


def with_its_call(node: Node) -> list[Node]:
    """The node, after the call whose first result it picks, if nothing else reads that call."""
    call = source_of(node) if node.target is operator.getitem and node.args[1] == 0 else None
    return [call, node] if call and len(call.users) == 1 and isinstance(value_of(call), tuple) else [node]


def first_result_of(call: Node) -> Node:
    """The node that has it."""
    return next((user for user in call.users if with_its_call(user)[0] is call), call)


def is_convolution(node: Node) -> bool:
    """Whether it is one of torch's, dense or not."""
    return (function := _function_of(node)) in _CONVOLUTIONS | _TRANSPOSES or function is aten.convolution


def layer_in(node: Node) -> LayerCall | None:
    """A depthwise, grouped or transposed one."""
    if (call := with_its_call(node)[0]) is not node:
        return _converted_layer(call) if is_our_operator(call) else None
    return layer if (layer := _torchs_layer(node)) and not _is_dense(layer) else None


def dense_layer_in(node: Node) -> LayerCall | None:
    return layer if (layer := _torchs_layer(node)) and _is_dense(layer) else None


def _is_dense(layer: LayerCall) -> bool:
    return isinstance(layer.request, Forward) and layer.request.groups == 1


def _torchs_layer(node: Node) -> LayerCall | None:
    """None also if an argument other than a tensor is computed by the graph."""
    request: Forward | Transposed
    if (function := _function_of(node)) is aten.convolution:
        *operands, stride, padding, dilation, is_transposed, extra, groups = _arguments(node, _EITHER_WAY)
        rank = value_of(operands[1]).dim() - 2
        request = Forward(rank, stride, padding, dilation, groups, "floor", None, False)
        if is_transposed:
            request = Transposed(rank, stride, padding, dilation, groups, extra, None, None, False)
    elif rank := _CONVOLUTIONS.get(function):
        *operands, stride, padding, dilation, groups = _arguments(node, _FORWARD)
        request = Forward(rank, stride, padding, dilation, groups, "floor", None, False)
    elif rank := _TRANSPOSES.get(function):
        *operands, stride, padding, extra, groups, dilation = _arguments(node, _TRANSPOSED)
        request = Transposed(rank, stride, padding, dilation, groups, extra, None, None, False)
    else:
        return None
    return LayerCall(request, *operands) if _is_constant(tuple(request)) else None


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
    maker = with_its_call(node)[0]
    if (defaults := _NORMS.get(_function_of(maker))) is None or not isinstance(value_of(node), Tensor):
        return None
    call = NormCall(**dict(zip(defaults, _arguments(maker, defaults), strict=True)))
    has_statistics = call.training or call.running_mean is not None
    return call if has_statistics and _is_constant(tuple(call[5:])) and call.momentum is not None else None


def activation_in(node: Node) -> Activation | None:
    name = _ACTIVATIONS.get(_function_of(node))
    if name == "hardtanh":
        limits = _arguments(node, {"input": None, "min_val": -1.0, "max_val": 1.0})[1:]
        return Activation("relu6") if limits == [0, 6] else None
    if name == "gelu":
        return Activation("gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu")
    if name == "elu":
        scales = {} if node.target is F.elu else {"scale": 1, "input_scale": 1}
        factors = _arguments(node, {"input": None, "alpha": 1, **scales})[1:]
        return Activation("elu") if all(factor == 1 for factor in factors) else None
    if name == "leaky_relu":
        slope = _arguments(node, {"input": None, "negative_slope": 0.01})[1]
        return Activation("leaky_relu", float(slope)) if _is_constant(slope) else None
    return Activation(name) if name else None


def gate_in(node: Node) -> tuple[Node, Node] | None:
    """If it multiplies each plane of a tensor by a factor: that tensor, and the factors."""
    if _function_of(node) not in (operator.mul, torch.mul, aten.mul, "mul") or node.kwargs:
        return None
    for source, gate in itertools.permutations(node.all_input_nodes, 2):
        values = [value_of(each) for each in (node, source, gate)]
        if all(
            isinstance(value, Tensor) and (value.dtype, value.dim()) == (values[0].dtype, 4)
            for value in values
        ):
            sizes = zip(
                (*values[0].shape, *values[0].shape[:2], 1, 1),
                (*values[1].shape, *values[2].shape),
                strict=True,
            )
            if all(statically_known_true(wanted == size) for wanted, size in sizes):
                return source, gate
    return None


def is_plane_mean(node: Node) -> bool:
    """Whether it averages each plane of a batch of images, in their dtype."""
    function, source = _function_of(node), source_of(node)
    if function in _forms("adaptive_avg_pool2d"):
        is_whole = _arguments(node, {"input": None, "output_size": None})[1] in (1, (1, 1), [1, 1])
    elif function in (torch.mean, aten.mean, "mean"):
        axes = _arguments(node, {"input": None, "dim": None})[1]
        is_whole = (
            isinstance(axes, (list, tuple)) and _is_constant(axes) and {axis % 4 for axis in axes} == {2, 3}
        )
    else:
        return False
    if not is_whole or source is None or "out" in node.kwargs:
        return False
    return (value_of(source).dim(), value_of(source).dtype) == (4, value_of(node).dtype)


def zeros_in(node: Node, rank: int) -> list[tuple[int, int]] | None:
    """If it only adds zeros to the spatial axes: how many, before and after each."""
    if node.target is torch.ops.tconv.copy:  # It stands for the pad of a converted layer.
        return [(0, 0)] * rank
    if (function := _function_of(node)) is aten.constant_pad_nd:
        _, cells, value, mode = _arguments(node, {"input": None, "pad": (), "value": 0, "mode": "constant"})
    elif function in (F.pad, aten.pad, dynamo_api.pad_function()):
        _, cells, mode, value = _arguments(
            node, {"input": None, "pad": (), "mode": "constant", "value": None}
        )
    else:
        return None
    if not _is_constant([cells, value]) or mode != "constant" or value or min(cells, default=0) < 0:
        return None
    if any(cells[2 * rank :]):
        return None
    cells = [*cells, *[0] * 2 * rank]
    return [(cells[2 * axis], cells[2 * axis + 1]) for axis in reversed(range(rank))]


def is_barrier(node: Node) -> bool:
    """Whether Inductor can join no elementwise work to it."""
    is_converted = node.target is operator.getitem and is_our_operator(node.all_input_nodes[0])
    is_layer = is_convolution(node) or is_our_operator(node)
    return is_layer or is_converted or node.op in ("placeholder", "output")


def is_idle(node: Node) -> bool:
    """Whether work may move past it: it reads no running statistics, and changes at most a count of steps."""
    value = value_of(node)
    if method_of(node) == "add_":
        return isinstance(value, Tensor) and (value.dtype, value.dim()) == (torch.int64, 0)
    is_number = isinstance(value, (int, torch.SymInt, torch.Size))
    if method_of(node) == "to":
        norms = filter(None, map(norm_in, node.graph.nodes))
        return not touch([node], [arg for norm in norms for arg in norm[1:3]])
    return is_number or node.op in ("placeholder", "get_attr")


def touch(some: Iterable[Node], tensors: Iterable[Node | None]) -> bool:
    """Whether any of these nodes takes a tensor that shares its memory with one of those."""
    storages = [value_of(tensor).untyped_storage() for tensor in tensors if tensor is not None]
    given = (value_of(arg) for node in some for arg in node.all_input_nodes)
    return any(
        value.untyped_storage() is own for value in given if isinstance(value, Tensor) for own in storages
    )


def become(node: Node, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", function, arguments, {}


def drop_if_void(node: Node) -> None:
    """A converted layer that torch serves leaves these behind, between itself and its norm."""
    source, result = source_of(node), value_of(node)
    if source and node.target == "contiguous" and result is not None and result is value_of(source):
        node.replace_all_uses_with(source)
    if method_of(node) in ("contiguous", "movedim") and not node.users:
        node.graph.erase_node(node)


def _arguments(node: Node, defaults: Mapping[str, Any]) -> list[Any]:
    given = {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}
    return [_settled(given[name]) for name in defaults]


def _settled(argument: Any) -> Any:
    """Under `dynamic=True` a module's floats are inputs. Reading one ties the graph to its value, as torch's
    own norms and activations would.
    """
    value = value_of(argument) if isinstance(argument, Node) else None
    return float(value) if isinstance(value, torch.SymFloat) and value.node.has_hint() else argument


def _is_constant(value: Any) -> bool:
    found: list[Node] = []
    map_arg(value, found.append)
    return not found
