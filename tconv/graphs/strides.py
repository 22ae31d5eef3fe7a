"""Gives an exported graph's examples the strides that its tensors will have.

`torch.export` traces with cuDNN off, so a channels-last model's examples turn contiguous at its first layer.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from tconv import torch_api, tracing
from tconv.errors import ArgumentError
from tconv.graphs import nodes
from tconv.graphs.nodes import value_of


@contextlib.contextmanager
def refreshed(module: GraphModule) -> Iterator[None]:
    """The examples stay so after the block, unless it raises or the graph relies on the exported strides.

    It may, since `torch.export` drops a `contiguous()` that has nothing to do in its trace.
    """
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    exported = {node: node.meta["val"] for graph in graphs for node in graph.nodes if "val" in node.meta}
    may_stay = False
    try:
        relying = list(_refresh(module))
        yield
        may_stay = not relying
    finally:
        for node, example in () if may_stay else exported.items():
            node.meta["val"] = example


def _refresh(module: GraphModule) -> Iterator[Node]:
    """Yields the nodes that rely on the exported strides. A node whose sizes vary keeps its example."""
    for node in module.graph.nodes:
        if nodes.name_of(node) == "wrap_with_autocast":
            with torch.autocast(*node.args[:4]):
                yield from _refresh_block(node, getattr(module, node.args[4].target), node.args[5:])
        elif nodes.name_of(node) == "wrap_with_set_grad_enabled":
            yield from _refresh_block(node, getattr(module, node.args[1].target), node.args[2:])
        elif (nodes.method_of(node) or "").startswith("as_strided"):
            yield node
        elif _is_computable(node):
            # Aliases, since an operator may change its operand's shape in place.
            given: Any = torch_api.map_tensors(Tensor.detach, map_arg((node.args, node.kwargs), value_of))
            try:
                example = node.target(*given[0], **given[1])
            except (RuntimeError, ValueError):  # A view.
                yield node
                continue
            if nodes.is_convolution(node) and example.dtype != value_of(node).dtype:
                raise ArgumentError(
                    f"{node.name} was exported in {value_of(node).dtype}, and would now run in "
                    f"{example.dtype}; call lower under the same autocast as torch.export.export"
                )
            node.meta["val"] = example


def _refresh_block(call: Node, body: GraphModule, operands: Any) -> Iterator[Node]:
    for placeholder, operand in zip(body.graph.find_nodes(op="placeholder"), operands, strict=True):
        placeholder.meta["val"] = map_arg(operand, value_of)
    yield from _refresh(body)
    call.meta["val"] = map_arg(body.graph.output_node().args[0], value_of)


def _is_computable(node: Node) -> bool:
    is_operator = nodes.method_of(node) or node.target in (operator.getitem, torch.ops.tconv.planned.default)
    values = map(value_of, (node, *node.all_input_nodes))
    return bool(is_operator and node.all_input_nodes) and all(map(_is_static, values))


def _is_static(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_static, value))
    return isinstance(value, Tensor) and torch_api.is_fake(value) and tracing.are_static(list(value.shape))
