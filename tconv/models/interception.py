"""`enable` and `disable`: Python kernels for `aten::conv1d` and its kin, in torch's dispatcher.

There they catch every alias of `F.conv1d`, on every thread and in a checkpoint's recomputation, after
autocast. The fallback calls `aten::convolution`, which lies below them, so it cannot recurse. Observers get
the same kernels, and two more for that operator and its gradients, which compiled graphs call.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tconv import dynamo_api, engine, functional, torch_api
from tconv.eager import aten_calls
from tconv.runtime.eligibility import KERNEL_DTYPES, PLAIN_TYPES
from tconv.runtime.observers import Observer, observers

# Inference mode skips the autograd keys and reaches BackendSelect. A kernel at the CPU or CUDA key would
# serve there too, but would stop torch.export and torch.compile from decomposing the operator.
_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta", "BackendSelect")

_lock = threading.Lock()
_enabled = False
_observer_count = 0
_libraries: dict[Callable[[torch.library.Library], list[Any]], tuple[torch.library.Library, list[Any]]] = {}
"""For each function that has registered kernels, those and their operators."""
# The dispatcher frees a kernel as it is removed, while another thread may be waiting for the GIL inside it.
_kept_alive: list[object] = []

_UNEVEN = 'in a checkpoint, tconv.enable leaves an uneven padding="same" to PyTorch; tconv.convert takes it'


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
    """Shows an observer tconv's calls on every thread, and PyTorch's convolutions that tconv could take."""
    global _observer_count
    with _lock:
        _settle(_enabled, _observer_count + 1)
        _observer_count += 1
        observers.append(observer)
    try:
        with dynamo_api.outside_the_budget():
            yield
    finally:
        with _lock:
            observers.remove(observer)
            _observer_count -= 1
            _settle(_enabled, _observer_count)


def _settle(is_enabled: bool, observer_count: int) -> None:
    """Leaves the kernels registered only while they are needed, since dense calls pay for them too."""
    for register, is_needed in (
        (_catch_functions, is_enabled or observer_count),
        (_watch_operators, observer_count),
    ):
        if is_needed and register not in _libraries:
            library = torch.library.Library("aten", "IMPL")
            _libraries[register] = library, register(library)
        elif not is_needed and register in _libraries:
            library, operators = _libraries.pop(register)
            torch_api.remove_kernels(library)
            for operator in operators:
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


def _catch_functions(library: torch.library.Library) -> list[Any]:
    for operator, name, is_transposed in _operators():
        _register(library, operator, _kernel(operator, getattr(functional, name), is_transposed), _KEYS)
    return [operator for operator, _, _ in _operators()]


def _watch_operators(library: torch.library.Library) -> list[Any]:
    aten = torch.ops.aten
    watchers = {
        aten.convolution.default: aten_calls.of_operator,
        aten.convolution_backward.default: aten_calls.of_gradients,
    }
    for operator, watcher in watchers.items():
        kernel = functools.partial(_watching, operator, watcher)
        _register(library, operator, kernel, ["BackendSelect"], with_keyset=True)
    return list(watchers)


def _watching(operator: object, watcher: Callable[..., object], keys: object, *arguments: object) -> object:
    return watcher(torch_api.below(operator, keys, "BackendSelect"), *arguments)


def _register(
    library: torch.library.Library,
    operator: Any,
    kernel: Callable[..., object],
    keys: Sequence[str],
    with_keyset: bool = False,
) -> None:
    for key in keys:
        # Or else Dynamo would compile the kernel, where a graph break has left a call to eager code.
        library.impl(operator, torch.compiler.disable(kernel), key, with_keyset=with_keyset)
        _kept_alive.append(torch.library.get_kernel(operator, key))


def _kernel(operator: object, function: Callable[..., Tensor], transposed: bool) -> Callable[..., Tensor]:
    by_torch = torch_api.decomposition_of(operator)

    def kernel(*arguments: Any) -> Tensor:
        # The dispatcher leaves out trailing arguments that have their defaults. The seventh is groups.
        if not transposed and (len(arguments) < 7 or arguments[6] == 1):
            return by_torch(*arguments)
        obstacle = ""
        if _enabled and _is_plain_call(*arguments):
            # A checkpoint's other run may be torch's alone, and no route of tconv's saves that copy.
            if not (engine.saves_through_hooks() and _pads_a_copy(*arguments)):
                return function(*arguments)
            obstacle = _UNEVEN
        return aten_calls.of_function(by_torch, transposed, obstacle, *arguments)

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
