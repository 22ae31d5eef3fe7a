"""What tconv asks of autograd's engine, which answers only through private names."""

from typing import Any

import torch
from torch import Tensor


def saves_through_hooks() -> bool:
    """Whether what is saved for a backward pass now goes through hooks, as it does in a checkpoint.

    A checkpoint hands each node the tensors that its recomputation saves, by their order alone. The two
    runs may take different routes, so under hooks every route must save the same tensors.
    """
    return not torch.compiler.is_compiling() and torch.is_grad_enabled() and _has_hooks()


def may_be_recomputing() -> bool:
    """Whether a forward pass runs under hooks within a backward pass, as a checkpoint's second run does."""
    return torch._C._current_graph_task_id() != -1 and _has_hooks()


def _has_hooks() -> bool:
    """`save_on_cpu` does not count: it gives back what it got."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) != "torch.autograd.graph"


def bypassing_hooks() -> torch.autograd.graph.saved_tensors_hooks:
    """Within it, what is saved is unknown to a checkpoint."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)


wants_everything = torch.autograd._is_checkpoint_valid
"""False within `autograd.grad` and `backward(inputs=...)`, where `needs_input_grad` may say too much."""


def is_waited_for(node: Any) -> bool:
    """Whether such a backward pass wants the gradient that goes to a node."""
    if type(node) is not torch._C._functions.AccumulateGrad:  # type: ignore[attr-defined]
        try:
            return torch._C._will_engine_execute_node(node)
        except RuntimeError:  # It will not speak of a node that has no inputs.
            return True
    # For a leaf that error would cost as much as a launch. So one of torch's own nodes is put before the
    # leaf and called: it returns only a gradient that is wanted.
    leaf, had_grad = node.variable, torch.is_grad_enabled()
    torch._C._set_grad_enabled(True)
    try:
        alias: Any = leaf[...].grad_fn
    finally:
        torch._C._set_grad_enabled(had_grad)
    return alias is None or alias(leaf) is not None or alias.next_functions[0][0] is not node


class Watch:
    """Tells whether a tensor has been changed in place since now. It does not keep the tensor's memory."""

    def __init__(self, tensor: Tensor) -> None:
        # A detached tensor shares the counter of changes, and keeps it when it is given other data.
        self._counter = tensor.detach()
        self._counter.data = tensor.new_empty(0)
        self._version = self._counter._version

    def has_changed(self) -> bool:
        return self._counter._version != self._version
