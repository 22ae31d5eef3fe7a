"""What tconv needs from torch's tracers, without importing torch.compile's: that would load Triton."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

import numpy
import torch

from tconv import torch_api
from tconv.torch_api import runs_when_traced

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@runs_when_traced
def is_exporting() -> bool:
    """Traced by torch 2.11, `torch.compiler.is_exporting` is true under torch.compile as well."""
    return torch.compiler.is_exporting()


@runs_when_traced
def is_in_dual_level() -> bool:
    """Whether forward-mode differentiation is on, as it may be for only a part of a trace."""
    return torch_api.is_in_dual_level()


def cannot_read(value: object) -> bool:
    """Whether an argument holds a NumPy integer other than int64, whose value the tracer never knows."""
    if isinstance(value, (tuple, list)):
        return any([cannot_read(item) for item in value])  # noqa: C419 (the tracer has no generators here)
    return isinstance(value, (numpy.ndarray, numpy.integer)) and value.itemsize != 8


def jit_paused() -> contextlib.AbstractContextManager[None]:
    """Within it, sizes are plain numbers again under `torch.jit.trace`, which warns of every test on one."""
    return _without_jit() if torch.jit.is_tracing() else contextlib.nullcontext()


@contextlib.contextmanager
def _without_jit() -> Iterator[None]:
    state = torch_api.swap_jit_trace(None)
    try:
        yield
    finally:
        torch_api.swap_jit_trace(state)


def never_traced(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, once something else has loaded the tracer."""

    @functools.wraps(function)
    def run(*arguments: _Parameters.args, **named: _Parameters.kwargs) -> _Result:
        untraced = torch_api.without_dynamo(function) if torch_api.is_dynamo_loaded() else function
        return untraced(*arguments, **named)

    return run


def guard_for(tensors: tuple[torch.Tensor, ...]) -> Callable[..., bool] | None:
    """Tells whether others have these tensors' types, dtypes, devices, sizes, strides and dispatch keys.

    The keys cover lazy negation, missing storage, and the thread's transforms and tracer, but no mode.
    None if the guard cannot serve: for subclasses, or for one tensor given twice.
    """
    if any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in tensors):
        return None
    return torch_api.tensor_guard(tensors)


def are_static(sizes: Sequence[int | torch.SymInt]) -> bool:
    """Whether a trace knows these sizes. Asking does not tie it to them."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return all([has_static_value(size) for size in sizes])  # noqa: C419 (the tracer has no generators here)
