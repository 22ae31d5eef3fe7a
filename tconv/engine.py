"""What tconv asks of autograd's engine."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from tconv import torch_api


def saves_through_hooks() -> bool:
    """Whether what is saved for a backward pass now goes through hooks, as it does in a checkpoint.

    A checkpoint hands each node the tensors that its recomputation saves, by their order alone. The two
    runs may take different routes, so under hooks every route must save the same tensors.
    """
    return (
        not torch.compiler.is_compiling() and torch.is_grad_enabled() and torch_api.has_saved_tensor_hooks()
    )


def is_checkpointed() -> bool:
    return saves_through_hooks() and torch_api.may_be_in_checkpoint()


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(
        # The tracer has no generators here.
        [tensor is not None and tensor.requires_grad for tensor in tensors]  # noqa: C419
    )


def may_get_gradient(tensor: Tensor | None) -> bool:
    """For an operand of a call. A compiled graph's tensors do not say, so in training each one may."""
    return tensor is not None and (wants_gradient(tensor) or torch_api.is_in_a_functions_forward())


def may_save_less() -> bool:
    """Whether a Function may save an empty tensor in place of one that its backward pass will not read."""
    # Hooks within a backward pass may be those of a checkpoint's second run.
    may_be_recomputing = torch_api.may_be_in_backward() and torch_api.has_saved_tensor_hooks()
    return not (torch_api.may_be_in_checkpoint() or may_be_recomputing)


def bypassing_hooks() -> torch.autograd.graph.saved_tensors_hooks:
    """Within it, what is saved is unknown to a checkpoint."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)


def saving_in_its_place(*tensors: Tensor | None) -> torch.autograd.graph.saved_tensors_hooks:
    """The same, but the checkpoint gets these tensors, as from a Function that its other run may call."""
    _Saving.apply(*tensors)
    return bypassing_hooks()


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[0].new_empty(0)


def is_waited_for(node: Node) -> bool:
    """Whether `autograd.grad` or `backward(inputs=...)` wants the gradient that goes to a node."""
    if type(node).__name__ != "AccumulateGrad":
        return torch_api.may_execute(node)
    # Asked of a leaf, the engine raises, which costs as much as a launch. So one of torch's own nodes is put
    # before the leaf and called: it returns only a gradient that is wanted.
    leaf, had_grad = node.variable, torch.is_grad_enabled()  # type: ignore[attr-defined]
    torch_api.set_grad_enabled(True)
    try:
        alias = leaf[...].grad_fn
    finally:
        torch_api.set_grad_enabled(had_grad)
    return alias is None or alias(leaf) is not None or alias.next_functions[0][0] is not node
