"""Loads a binary on a GPU, and launches it at the least cost to the host."""

import types
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import triton

from tconv import memos
from tconv.errors import KernelError
from tconv.hardware.device import Device
from tconv.launch.launch import Buffer, Dynamic, Launch
from tconv.launch.triton_api.compiler import TYPES, compile_launch, evict, map_leaves


def launcher(launch: Launch, device: Device, index: int) -> Callable[[Sequence[Any]], None]:
    """Loads the binary on the current GPU. The function takes the tensors by slot, on the current stream."""
    leaves: list[Any] = []
    map_leaves((*launch.pointers, *launch.scalars), lambda leaf, _: leaves.append(leaf))
    arguments = [leaf for leaf in leaves if isinstance(leaf, (Buffer, Dynamic))]
    # Triton's launcher walks every argument on every call, and a stencil holds hundreds of constants.
    # So it is built for a flat signature of what the binary really takes.
    kinds = ["*" + TYPES[leaf.dtype] if isinstance(leaf, Buffer) else leaf.type for leaf in arguments]
    flat = types.SimpleNamespace(fn=launch.kernel, signature=dict(enumerate(kinds)), constants={})
    # Before the compile, which a machine with no libcuda or no C compiler need not wait for.
    stream = triton.runtime.driver.active.get_current_stream
    binary = compile_launch(launch, device, index)
    try:
        with memos.lock_for(binary.hash), mock.patch.object(binary, "src", flat):
            run = binary.run
    except BaseException as error:
        evict(launch, device, index)
        if isinstance(error, triton.OutOfResources):
            raise KernelError(f"{launch.kernel.__name__} does not fit {device.name}: {error}") from error
        raise

    # After the binary come its metadata and the hooks of Triton's own profiler, which are left out.
    fixed = [launch.programs, 1, 1, None, binary.function, binary.packed_metadata, None, None, None]
    pointers = [(at, leaf.slot) for at, leaf in enumerate(arguments, len(fixed)) if isinstance(leaf, Buffer)]
    fixed += [None if isinstance(leaf, Buffer) else leaf.value for leaf in arguments]

    def step(tensors: Sequence[Any]) -> None:
        values = fixed.copy()
        values[3] = stream(index)
        for at, slot in pointers:
            values[at] = tensors[slot].data_ptr()
        run(*values)

    return step
