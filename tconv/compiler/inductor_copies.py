"""Has Inductor drop each `tconv::copy` that guards nothing. Importing this registers the rules.

Within a traced step no tensor is changed in place. So only memory that the caller shares needs the copy.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from tconv import torch_api

_COPY = torch.ops.tconv.copy.default


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or str(node.target) == "aten._unsafe_view.default"


def _with_views(node: Node) -> Iterator[Node]:
    yield node
    for user in filter(_is_view, node.users):
        yield from _with_views(user)


def _is_shared(node: Node) -> bool:
    """Whether its memory may be that of an input or an output of the graph.

    The examples' storages cannot say: they are stale where Inductor has dropped a `clone`.
    """
    while _is_view(node):
        node = node.all_input_nodes[0]
    readers = [user for view in _with_views(node) for user in view.users]
    # What is written back to an input may be computed in place there.
    leaves = any(user.op == "output" or user.target is torch.ops.aten.copy_.default for user in readers)
    return leaves or node.op != "call_function"


def _drop(match: Any, tensor: Node) -> None:
    match.output_node().replace_all_uses_with(tensor)
    match.erase_nodes()


# Before the step is split in two, when its outputs are still the caller's alone.
torch_api.inductor("register_graph_pattern")(
    torch_api.inductor("CallFunctionVarArgs")(_COPY),
    lambda match: not _is_shared(match.output_node().args[0]),
    pass_dict=torch_api.last_patterns("joint_graph"),
)(_drop)
torch_api.inductor("register_lowering")(_COPY, type_promotion_kind=None)(torch_api.inductor("clone"))
