"""`enable` and `disable`: Python kernels for `aten::conv1d` and its kin, in torch's dispatcher.

There they catch every alias of `F.conv1d`, on every thread and in a checkpoint's recomputation, after
autocast. The fallback calls `aten::convolution`, which lies below them, so it cannot recurse.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tconv import dynamo_api, engine, functional, settings, torch_api
from tconv.graphs import backend
from tconv.runtime.eligibility import KERNEL_DTYPES, PLAIN_TYPES
from tconv.runtime.observers import Observer, observers

# Inference mode skips the autograd keys and reaches BackendSelect. A kernel at the CPU or CUDA key would
# serve there too, but would stop torch.export and torch.compile from decomposing the operator.
_KEYS = ("AutogradCPU", "AutogradCUDA", "BackendSelect")

_lock = threading.Lock()
_enabled = False
_observer_count = 0
_library: torch.library.Library | None = None
# The dispatcher frees a kernel as it is removed, while another thread may be waiting for the GIL inside it.
_kept_alive: list[object] = []
_eager = contextlib.ExitStack()
_thread = threading.local()


def enable() -> contextlib.AbstractContextManager[None]:
    """Has tconv compute every depthwise, grouped or transposed `torch.nn.functional` call in the process.

    That lasts until `disable`. As `with tconv.enable():`, it lasts until the block ends.
    """
    global _enabled
    with _lock:
        _settle(True, _observer_count)
        was_enabled, _enabled = _enabled, True
    return _Enabled(was_enabled)


class _Enabled(contextlib.AbstractContextManager[None]):
    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        enable()

    def __exit__(self, *exception: object) -> None:
        if not self._was_enabled:
            disable()


def disable() -> None:
    """Undoes `enable`. Converted layers stay converted."""
    global _enabled
    with _lock:
        _enabled = False
        _settle(False, _observer_count)


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Shows an observer tconv's calls on every thread, and the calls that `enable` would take.

    Torch still computes the latter. Compiled code runs eagerly meanwhile, or its calls could not be seen.
    tconv's own backend still finds what it would fuse, and then runs its graphs eagerly.
    """
    global _observer_count
    with _lock:
        _settle(_enabled, _observer_count + 1)
        if not _observer_count:
            _eager.enter_context(dynamo_api.eager_but_for(backend.compile_graph))
        _observer_count += 1
        observers.append(observer)
    try:
        yield
    finally:
        with _lock:
            observers.remove(observer)
            _observer_count -= 1
            _settle(_enabled, _observer_count)
            if not _observer_count:
                _eager.close()


def is_only_observed() -> bool:
    """For an observer: whether the call at hand is one that would not have reached tconv unobserved."""
    return getattr(_thread, "only_observed", False)


def _settle(is_enabled: bool, observer_count: int) -> None:
    """Leaves the kernels registered only while they are needed, since dense calls pay for them too."""
    global _library
    if is_enabled or observer_count:
        _library = _library or _register()
    elif _library:
        torch_api.remove_kernels(_library)
        _library = None
        for operator, _, _ in _operators():
            torch_api.forget_dispatch(operator)


def _operators() -> Iterator[tuple[Any, str, bool]]:
    """Each of torch's, with the name of its function and whether it is transposed."""
    for rank in (1, 2, 3):
        plain, transposed = f"conv{rank}d", f"conv_transpose{rank}d"
        overloads = (
            (plain, "default"),
            (plain, "padding"),
            (transposed, "default" if rank == 1 else "input"),
        )
        for name, overload in overloads:
            yield getattr(getattr(torch.ops.aten, name), overload), name, name == transposed


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for operator, name, is_transposed in _operators():
        # Or else Dynamo would compile the kernel, where a graph break has left a call to eager code.
        kernel = torch.compiler.disable(_kernel(operator, getattr(functional, name), is_transposed))
        for key in _KEYS:
            library.impl(operator, kernel, key)
            _kept_alive.append(torch.library.get_kernel(operator, key))
    return library


def _kernel(operator: object, function: Callable[..., Tensor], transposed: bool) -> Callable[..., Tensor]:
    by_torch = torch_api.decomposition_of(operator)

    def kernel(*arguments: Any) -> Tensor:
        # The dispatcher leaves out trailing arguments that have their defaults. The seventh is groups.
        is_dense = not transposed and (len(arguments) < 7 or arguments[6] == 1)
        if is_dense or not _is_plain_call(*arguments):
            return by_torch(*arguments)
        if not (engine.saves_through_hooks() and _pads_a_copy(*arguments)):
            return by_tconv(*arguments)
        # A checkpoint's other run may be torch's alone, and no route of tconv's saves that copy.
        if _observer_count:
            with engine.bypassing_hooks():
                by_tconv(*arguments)
        return by_torch(*arguments)

    def by_tconv(*arguments: Any) -> Tensor:
        if _enabled:
            return function(*arguments)
        _thread.only_observed = True
        try:
            with settings.options(backend="torch"):
                return function(*arguments)
        finally:
            _thread.only_observed = False

    return kernel


def _pads_a_copy(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    *_: object,
) -> bool:
    """Whether torch's "same" needs more zeros after than before."""
    if padding != "same":
        return False
    return any((taps - 1) * step % 2 for taps, step in zip(weight.shape[2:], itertools.cycle(dilation)))


def _is_plain_call(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    *_: object,
) -> bool:
    """Whether real tensors are being convolved eagerly, with a padding that torch accepts too."""
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch_api.is_in_mode()
        or torch_api.is_in_transform()
    ):
        return False
    if isinstance(padding, str) and padding != "valid" and (padding != "same" or set(stride) != {1}):
        return False
    return all(
        type(tensor) in PLAIN_TYPES
        and tensor.dtype in KERNEL_DTYPES
        and tensor.layout is torch.strided
        and (tensor.is_cuda or tensor.is_cpu)
        and not torch_api.is_functional(tensor)
        for tensor in ((input, weight) if bias is None else (input, weight, bias))
    )
