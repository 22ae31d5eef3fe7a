"""How an operator runs: it is bound to the plans that serve its arguments, and the bound form is called.

The dispatcher binds at every call. Inductor's wrapper has a `DirectCall` in each operator's place, which
keeps the bound form and hands it the wrapper's own buffers.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tconv import memos, torch_api
from tconv.compiler.library import SchemaValue
from tconv.hardware import gpu
from tconv.launch.layout import VECTOR_BYTES
from tconv.runtime.deferral import deferrals
from tconv.runtime.observers import observers
from tconv.tracing import guard_for

Buffers = Sequence[Tensor | None]
"""One for each of an operator's results, or fewer. None where there is none, or the result is empty."""

Arguments = Sequence[SchemaValue]

Bound = Callable[[Buffers, Arguments], Buffers]
"""Takes buffers and the operator's arguments, and returns its results. Kernels write those into the
buffers. PyTorch returns tensors of its own, which lie alike."""

Binder = Callable[..., Bound | None]
"""Takes an operator's arguments. What it returns serves all that are like them, and None leaves those to the
dispatcher."""

binders: dict[str, Binder] = {}
"""By the operators' names."""

_MOST_GUARDS = 8

Memo = dict[tuple[object, ...], list[tuple[Callable[..., bool], Bound]]]
"""Bound forms, each behind the guard on its tensors."""

_memos: dict[tuple[object, ...], Memo] = memos.new()


def current_memo() -> Memo:
    """The one for torch's switches as they are. A graph asks once in each run. Observers get an empty one."""
    return {} if observers else _memos.setdefault(torch_api.convolution_switches(), {})


class DirectCall:
    """One call of an operator in Inductor's wrapper. Only its tensors and sizes ever change."""

    def __init__(self, name: str, tensors: Sequence[int]) -> None:
        """`tensors` are the positions of those arguments. Every operator has several."""
        self._operator, self._bind = getattr(torch.ops.tconv, name).default, binders[name]
        self._tensors_in = operator.itemgetter(*tensors)

    def __call__(self, memo: Memo, into: Buffers, sizes: tuple[int, ...], arguments: Arguments) -> Buffers:
        """`sizes` are those among the arguments that vary."""
        tensors = self._tensors_in(arguments)
        key = (self, sizes, tensors[0].shape, *[tensor.data_ptr() % VECTOR_BYTES == 0 for tensor in tensors])
        for fits, bound in memo.get(key, ()):
            if fits(*tensors):
                return bound(into, arguments)
        results = self._dispatched(into, arguments)
        if _is_settled(tensors[0].device) and (guard := guard_for(tensors)):
            found = (guard, self._bind(*arguments) or self._dispatched)
            memos.remember(memo, key, [found, *memo.get(key, ())][:_MOST_GUARDS])
        return results

    def _dispatched(self, into: Buffers, arguments: Arguments) -> Buffers:
        """The way of a first call, and of one that is observed. It races and checks what is due."""
        found = self._operator(*arguments)
        results = [found] if isinstance(found, Tensor) else found
        for buffer, result in zip(into, results, strict=True):
            if buffer is not None and _layout_of(buffer) != _layout_of(result):
                raise TypeError(f"{self._operator} gave {_layout_of(result)} for {_layout_of(buffer)}")
        return results


def _is_settled(device: torch.device) -> bool:
    """Whether a lookup now is final, and sees the tensors as later calls will."""
    is_capturing = device.type == "cuda" and gpu.is_capturing(device)
    return not (observers or deferrals or is_capturing or torch_api.is_in_mode())


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.dtype, *tensor.shape, [stride for size, stride in axes if size > 1 and tensor.numel()]


def filled(results: Buffers, like: Tensor) -> tuple[Tensor, ...]:
    """As an operator returns them."""
    return tuple(like.new_empty(0) if result is None else result for result in results)
