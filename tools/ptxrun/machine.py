"""Runs a parsed kernel on CPU tensors."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tools.ptxrun.executor import REGION_BITS, Counts, Program, Region, require_core
from tools.ptxrun.ptx import Kernel, PtxError


class Run(NamedTuple):
    kernel: Kernel
    table: np.ndarray
    """The `Counts` of each statement, scaled to the whole grid."""

    @property
    def counts(self) -> Counts:
        return Counts(*self.table.sum(0).tolist())


class Pointer(NamedTuple):
    tensor: Tensor
    writable: bool = True


def run(
    kernel: Kernel,
    programs: int,
    arguments: Sequence[Pointer | float],
    shared_bytes: int,
    blocks: Sequence[int] | None = None,
) -> Run:
    """Runs a grid of one axis, or only its `blocks`. Raises PtxError at the first fault."""
    pointers = [argument for argument in arguments if isinstance(argument, Pointer)]
    # Pointers to one address must stay equal, since a kernel may compare them.
    starts = list(dict.fromkeys(pointer.tensor.data_ptr() for pointer in pointers))
    regions = [_region_of([arg for arg in pointers if arg.tensor.data_ptr() == start]) for start in starts]
    # Triton adds two pointers to scratch memory, which stay null.
    if len(kernel.parameters) != len(arguments) + 2:
        raise PtxError(f"{kernel.name} takes {len(kernel.parameters) - 2} arguments, not {len(arguments)}")

    def bits_of(argument: Pointer | float, kind: str) -> int:
        if isinstance(argument, Pointer):
            index = starts.index(argument.tensor.data_ptr())
            return ((index + 1) << REGION_BITS) + regions[index].first
        if isinstance(argument, float):
            return int.from_bytes(struct.pack("<d" if "64" in kind else "<f", argument), "little")
        return argument % 2**64

    parameters = map(bits_of, arguments, (kind for _, kind in kernel.parameters))
    chosen = range(programs) if blocks is None else blocks
    counts = Program(kernel, require_core()).run((programs, 1, 1), chosen, parameters, regions, shared_bytes)
    table = np.array(counts).reshape(-1, len(Counts._fields))
    return Run(kernel, table * (programs / max(len(chosen), 1)))


def _region_of(pointers: list[Pointer]) -> Region:
    """The storage starts on a line, as it does in CUDA's allocator, unless it is itself misaligned."""
    tensor = pointers[0].tensor
    if not tensor.is_cpu:
        raise PtxError(f"a tensor is on {tensor.device}, not on the CPU")
    first = int(tensor.storage_offset()) * tensor.itemsize + tensor.untyped_storage().data_ptr() % 16
    end = first + max(_span_bytes(pointer.tensor) for pointer in pointers)
    return Region(tensor.data_ptr(), first, end, any(pointer.writable for pointer in pointers))


def _span_bytes(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0
