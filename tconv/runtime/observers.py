"""Shows eager calls to `record`, `warm_up` and `explain`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tconv import torch_api
from tconv.launch.tensors import dtype_name
from tconv.runtime.eligibility import KERNEL_DTYPES, PLAIN_TYPES
from tconv.runtime.layer import Layer


class ObservedCall(NamedTuple):
    layers: Sequence[Layer]
    """What it looks up, with the gradients that autograd will ask for. Fused ones come first."""
    device: torch.device
    weight: Tensor | None
    """By which its module is found."""
    result: Tensor | None
    """The tensor whose gradient its backward passes get."""
    obstacle: str = ""
    """Why it has no layers."""
    remarks: str = ""
    """What else `explain` should say of it."""
    is_in_graph: bool = False
    """Whether a graph of `backend="tconv"` makes it."""
    moved: Sequence[Layer] = ()
    """Its layers as the compiler may lay them out."""


Observer = Callable[[ObservedCall], None]

observers: list[Observer] = []

_amendment: contextvars.ContextVar[Callable[[ObservedCall], ObservedCall] | None] = contextvars.ContextVar(
    "tconv.amendment", default=None
)


def tell(
    layers: Callable[[], Sequence[Layer]], input: Tensor, weight: Tensor | None, result: Tensor | None
) -> None:
    """For an operator's eager call, if there are `observers`. `layers` is asked only of real tensors."""
    if _is_tunable(input, weight):
        call = ObservedCall(layers(), input.device, weight, result)
    else:
        obstacle = f"no kernel takes this {dtype_name(input.dtype)} {list(input.shape)} on {input.device}"
        call = ObservedCall((), input.device, weight, None, obstacle)
    if amend := _amendment.get():
        call = amend(call)
    for observer in tuple(observers):
        observer(call)


@contextlib.contextmanager
def amending(amend: Callable[[ObservedCall], ObservedCall]) -> Iterator[None]:
    """For a caller that knows more of this thread's calls in a block than their operator does."""
    token = _amendment.set(amend)
    try:
        yield
    finally:
        _amendment.reset(token)


def _is_tunable(input: Tensor, weight: Tensor | None) -> bool:
    """Whether a kernel could serve the call. Meta and fake tensors do not have the real layouts."""
    operands = [input] if weight is None else [input, weight]
    return (
        not torch_api.is_in_transform()
        and all(type(tensor) in PLAIN_TYPES for tensor in operands)
        and all(torch_api.has_storage(tensor) and not tensor.is_meta for tensor in operands)
        and all(tensor.dtype in KERNEL_DTYPES and tensor.numel() for tensor in operands)
    )
