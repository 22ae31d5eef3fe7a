"""What tconv needs from torch's tracers, without importing torch.compile's: that would load Triton."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy
import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def runs_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`: the tracer calls the function, and keeps its answer."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_when_traced
def is_exporting() -> bool:
    """Traced by torch 2.11, `torch.compiler.is_exporting` is true under torch.compile as well."""
    return torch.compiler.is_exporting()


@runs_when_traced
def is_in_dual_level() -> bool:
    """Whether forward-mode differentiation is on, as it may be for only a part of a trace."""
    return torch.autograd.forward_ad._current_level >= 0


def cannot_read(value: Any) -> bool:
    """Whether an argument holds a NumPy integer other than int64, whose value the tracer never knows."""
    if isinstance(value, (tuple, list)):
        return any([cannot_read(item) for item in value])  # noqa: C419 (the tracer has no generators here)
    return isinstance(value, (numpy.ndarray, numpy.integer)) and value.itemsize != 8


def jit_paused() -> contextlib.AbstractContextManager[None]:
    """Within it, sizes are plain numbers again under `torch.jit.trace`, which warns of every test on one."""
    return _without_jit() if torch.jit.is_tracing() else contextlib.nullcontext()


@contextlib.contextmanager
def _without_jit() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def never_traced(function: _Function) -> _Function:
    """`torch.compiler.disable`, once something else has loaded the tracer."""

    @functools.wraps(function)
    def run(*arguments: Any, **named: Any) -> Any:
        is_loaded = "torch._dynamo" in sys.modules
        return (torch._disable_dynamo(function) if is_loaded else function)(*arguments, **named)

    return cast(_Function, run)


def guard_for(tensors: tuple[torch.Tensor, ...]) -> Callable[..., bool] | None:
    """Tells whether others have these tensors' types, dtypes, devices, sizes, strides and dispatch keys.

    The keys cover lazy negation and missing storage, and the thread's transforms, dispatch modes and tracer.
    None if the guard cannot serve: for subclasses, for one tensor given twice, or if torch no longer has it.
    """
    if torch._C._len_torch_dispatch_stack():  # The guard sees that there is a dispatch mode, but not which.
        return None
    if any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in tensors):
        return None
    try:
        guards: Any = torch._C._dynamo.guards
        fits = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return fits if fits(*tensors) else None
    except (AttributeError, TypeError):
        return None


def are_static(sizes: list[Any]) -> bool:
    """Whether a trace knows these sizes. Asking does not tie it to them."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return all([has_static_value(size) for size in sizes])  # noqa: C419 (the tracer has no generators here)
