"""Loads and launches a binary through Triton's own launcher, as AMD's GPUs need."""

import contextlib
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
from tconv.launch.triton_api.compiler import compile_launch, evict, map_leaves

Launcher = Callable[[Sequence[Tensor | None]], None]
"""Launches on the current stream."""


def launcher(launch: Launch, info: DeviceInfo, index: int, positions: Mapping[str, int]) -> Launcher:
    """Loads the binary on the current GPU. `positions` says where among a call's tensors each name lies."""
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
