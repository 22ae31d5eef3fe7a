"""A binary for an NVIDIA GPU, with all that CUDA's driver needs to launch it."""

import ctypes
import re
import struct
from typing import Any, NamedTuple

from tconv.errors import KernelError
from tconv.hardware.device import DeviceInfo
from tconv.launch.launch import Launch
from tconv.launch.tensors import TensorSpec
from tconv.launch.triton_api.compiler import compile_launch, run_time_arguments

_FORMATS = {"i32": "<i", "u32": "<I", "i64": "<q", "fp32": "<f", "fp64": "<d"}
_POINTER_BYTES = 8


class Image(NamedTuple):
    binary: bytes
    hash: str
    name: str
    threads: int
    shared_bytes: int
    arguments: list[TensorSpec | bytes]
    """One for each of its parameters: a tensor whose address is due, or a number as it lies in memory."""


def image(launch: Launch, info: DeviceInfo) -> Image:
    """Raises KernelError if the binary has other parameters than Triton 3.6 to 3.9 would give it."""
    binary = compile_launch(launch, info)
    facts: Any = binary.metadata
    arguments = [
        each if isinstance(each, TensorSpec) else _packed(each.value, each.type)
        for each in run_time_arguments(launch)
    ]
    entry = re.search(r"\.entry[^)]*", binary.asm["ptx"])
    declared = [int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", entry[0] if entry else "")]
    # Triton appends pointers to scratch memory of its own, which tconv's kernels do not use.
    arguments += [bytes(_POINTER_BYTES)] * (len(declared) - len(arguments))
    sizes = [_POINTER_BYTES if isinstance(each, TensorSpec) else len(each) for each in arguments]
    if sizes != declared or facts.global_scratch_size or facts.profile_scratch_size:
        raise KernelError(f"this Triton gives {facts.name} parameters that tconv does not know")
    threads = facts.num_warps * info.warp_size
    return Image(binary.asm["cubin"], binary.hash[:16], facts.name, threads, facts.shared, arguments)


def _packed(value: float, type: str) -> bytes:
    """A float beyond float32's range becomes infinite, as in C."""
    return struct.pack(_FORMATS[type], ctypes.c_float(value).value if type == "fp32" else value)
