"""What an operator gives the benchmark: the ways to run some passes of a layer."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv.tuning.timing import Setting

Call = Callable[[], Any]
"""Runs the passes, and returns their results."""

Maker = Callable[[], Call]


class Contenders(NamedTuple):
    tconv: Maker
    """It is made, and called, under the options that pick its config."""
    torch: Maker
    """Plain PyTorch."""
    others: Mapping[str, Maker] = {}
    """PyTorch's other ways, and the operator's `peers`."""
    compiled: Maker | None = None
    """PyTorch under torch.compile."""
    switches: Mapping[str, Setting] = {}
    """Settings under which PyTorch may be faster."""
    setting: Setting = contextlib.nullcontext
    """What must hold for them all."""
    agree: bool = True
    """Whether they all compute the same values."""


class Differentiated:
    """A call that runs a function through autograd. For gradients alone, the function runs once, here."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        operands: Sequence[Tensor | None],
        needs_grad: Sequence[bool],
        gradient: Tensor | None,
        has_forward: bool,
    ) -> None:
        self._function, self._gradient = function, gradient
        self._operands = [None if operand is None else operand.detach() for operand in operands]
        self._leaves = [
            operand.requires_grad_()
            for operand, is_needed in zip(self._operands, needs_grad, strict=True)
            if is_needed and operand is not None
        ]
        self._output = None if has_forward else function(*self._operands)

    def __call__(self) -> tuple[Tensor, ...]:
        if self._output is not None:
            return torch.autograd.grad(self._output, self._leaves, self._gradient, retain_graph=True)
        output = self._function(*self._operands)
        if not self._leaves:
            return (output,)
        return (*torch.autograd.grad(output, self._leaves, self._gradient), output.detach())


def compiled(function: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    # Dynamo stops compiling a function after a few shapes, and would then time eager torch.
    torch.compiler.reset()
    mode = "max-autotune-no-cudagraphs" if device.type == "cuda" else None
    return torch.compile(function, fullgraph=True, dynamic=False, mode=mode)
