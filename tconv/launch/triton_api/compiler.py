"""Compiles a launch for a GPU or a target, and disassembles it."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.cache import get_cache_manager

from tconv import memos
from tconv.errors import KernelError, TransientError
from tconv.files import naming
from tconv.hardware.device import DeviceInfo
from tconv.launch.launch import Dynamic, Launch
from tconv.launch.layout import VECTOR_BYTES
from tconv.launch.tensors import TensorSpec
from tconv.launch.triton_api import language

TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
}

# Kept once loaded: Triton unloads a binary that is collected, and a CUDA graph may still point to it.
_binaries: dict[tuple[object, ...], CompiledKernel] = {}


def compile_launch(launch: Launch, info: DeviceInfo, index: int | None = None) -> CompiledKernel:
    """The binary for the GPU of `info`, which need not be present. A GPU loads its own copy, by `index`."""
    with language.compiling():
        return _compile(launch, info, index)


def cache_folder() -> str:
    with language.compiling():
        return triton.knobs.cache.dir


def evict(launch: Launch, info: DeviceInfo, index: int) -> None:
    """Forgets a binary that did not load: Triton would take it for loaded the next time."""
    _binaries.pop((info.arch, index, specialisation(launch).key), None)


def precompile(
    launches: Sequence[Launch],
    info: DeviceInfo,
    then: Callable[[CompiledKernel], object] = lambda binary: None,
) -> Iterator[None]:
    """Compiles on all cores, ahead of `compile_launch`, which is left to report failures.

    Yields once for each launch. `then` is further slow work on each binary.
    """

    def attempt(launch: Launch) -> None:
        with contextlib.suppress(KernelError), language.compiling():
            then(_compile(launch, info, None))

    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for done in as_completed([pool.submit(attempt, launch) for launch in launches]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)


def disassemble(binary: CompiledKernel) -> str:
    """SASS with its resource usage, or AMDGCN with its metadata."""
    if "amdgcn" in binary.asm:
        return binary.asm["amdgcn"]
    return _cuobjdump(binary, "-res-usage") + _cuobjdump(binary, "-sass")


def _cuobjdump(binary: CompiledKernel, option: str) -> str:
    # Disassembling takes most of a second, so the output is kept beside the binary.
    with language.compiling():
        cache, name = get_cache_manager(binary.hash), f"cuobjdump{option}.txt"
    if path := cache.get_file(name):
        return Path(path).read_text()
    tools = triton.knobs.nvidia
    environment = {**os.environ, "NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        with naming(file.name):
            Path(file.name).write_bytes(binary.asm["cubin"])
        command = [tools.cuobjdump.path, option, file.name]
        output = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT, env=environment)
    with naming(cache_folder()):
        cache.put(output, name, binary=False)
    return output


def registers(binary: CompiledKernel) -> int:
    """Those of one thread, on an NVIDIA GPU."""
    return _usage(binary)[0]


def _usage(binary: CompiledKernel) -> tuple[int, int]:
    """Registers and spilled bytes. A binary that does not say is taken to use all it may, and no more."""
    usage = re.search(r"REG:(\d+) STACK:(\d+)", _cuobjdump(binary, "-res-usage"))
    return (int(usage[1]), int(usage[2])) if usage else (255, 0)


def _spills_below(binary: CompiledKernel, most_registers: int) -> bool:
    """Left to itself, ptxas sometimes spills a few values to fit one more program on an SM."""
    used, spilled = _usage(binary)
    return used < most_registers and spilled > 0


class Specialisation(NamedTuple):
    """All that the compiler learns of a launch. Constants and hints go by their paths in the arguments."""

    types: tuple[object, ...]
    constants: dict[tuple[int, ...], object]
    hints: dict[tuple[int, ...], int]
    options: dict[str, int]
    key: tuple[object, ...]


def specialisation(launch: Launch) -> Specialisation:
    constants: dict[tuple[int, ...], object] = {}
    hints: dict[tuple[int, ...], int] = {}

    def declare(leaf: object, path: tuple[int, ...]) -> str:
        if isinstance(leaf, TensorSpec):
            hints[path] = VECTOR_BYTES if leaf.aligned else leaf.dtype.itemsize
            return "*" + TYPES[leaf.dtype]
        if isinstance(leaf, Dynamic):
            hints[path] = leaf.multiple_of
            return leaf.type
        constants[path] = leaf
        return "constexpr"

    types = map_leaves(launch.ordered, declare)
    # Left to itself, Triton 3.9 warns that 3.10 will no longer fuse a product into its sum.
    options = {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": True}
    key = (launch.kernel.fn, types, *constants.values(), *hints.values(), *options.values())
    return Specialisation(types, constants, hints, options, key)


def binaries(launches: Sequence[Launch]) -> tuple[object, ...]:
    """Equal for launches that run the same code."""
    return tuple(specialisation(launch).key for launch in launches)


class _Source(ASTSource):
    """Reads a kernel's Python in one thread at a time: Python 3.11's `ast.parse` may fail in two."""

    def hash(self) -> str:
        with memos.lock_for(_Source):
            return super().hash()

    def make_ir(self, *arguments: Any, **named: Any) -> object:
        with memos.lock_for(_Source):
            return super().make_ir(*arguments, **named)


def _compile(launch: Launch, info: DeviceInfo, index: int | None) -> CompiledKernel:
    types, constants, hints, options, key = specialisation(launch)
    key = (info.arch, index, key)
    if key not in _binaries:
        signature = dict(zip(launch.kernel.arg_names, types, strict=True))
        attributes = {path: [["tt.divisibility", hint]] for path, hint in hints.items() if hint > 1}
        arch = info.arch if info.is_amd else int(info.arch.removeprefix("sm_"))
        target = GPUTarget("hip" if info.is_amd else "cuda", arch, info.warp_size)
        source = _Source(launch.kernel, signature, constants, attributes)
        try:
            binary = triton.compile(source, target, options)
            most_registers = min(255, 2**16 // (launch.warps * info.warp_size))
            if not info.is_amd and _spills_below(binary, most_registers):
                binary = triton.compile(source, target, {**options, "maxnreg": most_registers})
        except (triton.TritonError, RuntimeError, OSError, subprocess.CalledProcessError) as error:
            # ptxas fails alike for a bad kernel, a full disk and Ctrl-C.
            place = f" (Triton writes to {triton.knobs.cache.dir})" if isinstance(error, OSError) else ""
            raise TransientError(
                f"{launch.kernel.__name__} does not compile for {info.arch}: {error}{place}"
            ) from error
        _binaries.setdefault(key, binary)  # Another thread's may be loaded by now.
    if (shared := _binaries[key].metadata.shared) > info.shared_bytes:
        raise KernelError(f"{shared} bytes of shared memory exceed the {info.shared_bytes} of {info.name}")
    return _binaries[key]


def map_leaves(
    values: tuple[object, ...],
    change: Callable[[object, tuple[int, ...]], object],
    path: tuple[int, ...] = (),
) -> tuple[object, ...]:
    items = [
        map_leaves(value, change, (*path, at))
        if isinstance(value, tuple) and not isinstance(value, TensorSpec)
        else change(value, (*path, at))
        for at, value in enumerate(values)
    ]
    return values._make(items) if hasattr(values, "_make") else tuple(items)


def run_time_arguments(launch: Launch) -> list[TensorSpec | Dynamic]:
    """What the binary takes, in order."""
    leaves: list[object] = []
    map_leaves(launch.ordered, lambda leaf, _: leaves.append(leaf))
    return [leaf for leaf in leaves if isinstance(leaf, (TensorSpec, Dynamic))]
