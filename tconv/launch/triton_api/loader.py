"""Loads a binary on a GPU, and launches it at the least cost to the host."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from tconv import memos
from tconv.errors import KernelError
from tconv.hardware.device import DeviceInfo
from tconv.launch.launch import Dynamic, Launch
from tconv.launch.tensors import TensorSpec
from tconv.launch.triton_api.compiler import TYPES, compile_launch, evict, map_leaves, run_time_arguments
from tconv.launch.triton_api.patches import replaced

Launcher = Callable[[Sequence[Tensor | None]], None]
"""Launches on the current stream."""

# Arguments in another order would reach the kernel unnoticed, so only a launcher that was read is called.
_KNOWN_VERSIONS = ("3.6.", "3.7.", "3.8.", "3.9.")


def launcher(launch: Launch, info: DeviceInfo, index: int, positions: Mapping[str, int]) -> Launcher:
    """Loads the binary on the current GPU. `positions` says where among a call's tensors each name lies."""
    if triton.__version__.startswith(_KNOWN_VERSIONS):
        return _private_launcher(launch, info, index, positions)
    return _public_launcher(launch, info, index, positions)


def _private_launcher(launch: Launch, info: DeviceInfo, index: int, positions: Mapping[str, int]) -> Launcher:
    # Triton's launcher walks every argument on every call, and a stencil holds hundreds of constants.
    # So it is built for a flat signature of what the binary really takes.
    arguments = run_time_arguments(launch)
    kinds = ["*" + TYPES[arg.dtype] if isinstance(arg, TensorSpec) else arg.type for arg in arguments]
    flat = types.SimpleNamespace(fn=launch.kernel, signature=dict(enumerate(kinds)), constants={})
    # Before the compile, which a machine with no libcuda or no C compiler need not wait for.
    stream = triton.runtime.driver.active.get_current_stream
    with _loading(launch, info, index) as binary, replaced(binary, "src", flat):
        run = binary.run.__call__  # Python calls a bound method sooner than an object.
        # After the binary come its metadata and the hooks of Triton's own profiler, which are left out.
        fixed = [launch.programs, 1, 1, None, binary.function, binary.packed_metadata, None, None, None]
    places = enumerate(arguments, len(fixed))
    pointers = [(at, positions[arg.name]) for at, arg in places if isinstance(arg, TensorSpec)]
    fixed += [None if isinstance(arg, TensorSpec) else arg.value for arg in arguments]

    def run_with(tensors: Sequence[Tensor | None]) -> None:
        values = fixed.copy()
        values[3] = stream(index)
        for at, position in pointers:
            values[at] = tensors[position].data_ptr()  # type: ignore[union-attr]
        run(*values)

    return run_with


def _public_launcher(launch: Launch, info: DeviceInfo, index: int, positions: Mapping[str, int]) -> Launcher:
    """Costs the host 10 to 25 microseconds more, since Triton walks the constants too at every call."""
    with _loading(launch, info, index) as binary:
        run = binary[launch.programs, 1, 1]
    stream = triton.runtime.driver.active.get_current_stream
    pointers: list[tuple[int, tuple[int, ...], int]] = []

    def settled(leaf: object, path: tuple[int, ...]) -> object:
        if isinstance(leaf, TensorSpec):
            pointers.append((path[0], path[1:], positions[leaf.name]))
        return leaf.value if isinstance(leaf, Dynamic) else leaf

    fixed = list(map_leaves(launch.ordered, settled))

    def run_with(tensors: Sequence[Any]) -> None:
        values = fixed.copy()
        for at, within, position in pointers:
            values[at] = _with_leaf(values[at], within, tensors[position].data_ptr())
        run(*values, stream=stream(index))

    return run_with


def _with_leaf(value: Any, path: tuple[int, ...], leaf: int) -> object:
    """Triton's launcher takes a plain tuple for a named one."""
    if not path:
        return leaf
    at = path[0]
    return (*value[:at], _with_leaf(value[at], path[1:], leaf), *value[at + 1 :])


@contextlib.contextmanager
def _loading(launch: Launch, info: DeviceInfo, index: int) -> Iterator[CompiledKernel]:
    binary = compile_launch(launch, info, index)
    try:
        with memos.lock_for(binary.hash):
            yield binary
    except BaseException as error:
        evict(launch, info, index)
        if isinstance(error, triton.OutOfResources):
            raise KernelError(f"{launch.kernel.__name__} does not fit {info.name}: {error}") from error
        raise
