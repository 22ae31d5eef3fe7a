"""Has tconv's launches on CPU tensors run their compiled PTX."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

from tconv.hardware.device import DEFAULT_TARGET, Device, target
from tconv.launch import on_cpu, triton_api
from tconv.launch.launch import Buffer, Dynamic, Launch
from tconv.launch.triton_api.compiler import map_leaves
from tools.ptxrun import machine
from tools.ptxrun.ptx import PtxError, parse


def run_launch(
    launch: Launch, device: Device, tensors: Sequence[Any], sample: int | None = None
) -> machine.Run:
    """Runs the binary that `device` would, on tensors by slot: every block, or `sample` random ones."""
    if device.is_amd:
        raise PtxError(f"not supported: {device.arch} has no PTX")
    arguments: list[machine.Pointer | float] = []

    def collect(leaf: Any, _: tuple[int, ...]) -> None:
        if isinstance(leaf, Buffer):
            arguments.append(machine.Pointer(tensors[leaf.slot], leaf.slot in launch.writes))
        elif isinstance(leaf, Dynamic):
            arguments.append(float(leaf.value) if leaf.type.startswith("fp") else int(leaf.value))

    map_leaves((*launch.pointers, *launch.scalars), collect)
    binary = triton_api.compile_launch(launch, device)
    blocks = random.Random(0).sample(range(launch.programs), min(sample, launch.programs)) if sample else None
    return machine.run(parse(binary.asm["ptx"]), launch.programs, arguments, binary.metadata.shared, blocks)


@contextlib.contextmanager
def compiled(arch: str = DEFAULT_TARGET) -> Iterator[list[machine.Run]]:
    """Within it, `backend="triton"` on CPU tensors runs PTX for `arch`. Yields a list of the runs so far.

    A `Plan` that is called within it runs the PTX for its own device.
    """
    machine.require_core()
    runs: list[machine.Run] = []

    def execute(launch: Launch, device: Device, tensors: Sequence[Any]) -> None:
        runs.append(run_launch(launch, device, tensors))

    with on_cpu.executed_by(on_cpu.Executor(target(arch), execute)):
        yield runs
