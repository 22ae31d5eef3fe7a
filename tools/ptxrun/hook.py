"""Has tconv's launches on CPU tensors run their compiled PTX."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from unittest import mock

from torch import Tensor

from tconv import memos
from tconv.hardware import gpu
from tconv.hardware.device import DEFAULT_TARGET, DeviceInfo
from tconv.launch import triton_api
from tconv.launch.launch import Launch
from tconv.launch.plan import Plan, Tensors
from tconv.launch.tensors import TensorSpec
from tools.ptxrun import machine
from tools.ptxrun.executor import require_core
from tools.ptxrun.ptx import PtxError, parse


def run_launch(
    launch: Launch, info: DeviceInfo, tensors: Mapping[str, Tensor], sample: int | None = None
) -> machine.Run:
    """Runs the binary for `info`'s GPU, on tensors by name: every block, or `sample` random ones."""
    if info.is_amd:
        raise PtxError(f"not supported: {info.arch} has no PTX")
    arguments = [
        machine.Pointer(tensors[arg.name], arg.access != "read")
        if isinstance(arg, TensorSpec)
        else (float if arg.type.startswith("fp") else int)(arg.value)
        for arg in triton_api.run_time_arguments(launch)
    ]
    binary = triton_api.compile_launch(launch, info)
    blocks = random.Random(0).sample(range(launch.programs), min(sample, launch.programs)) if sample else None
    return machine.run(parse(binary.asm["ptx"]), launch.programs, arguments, binary.metadata.shared, blocks)


@contextlib.contextmanager
def compiled(arch: str = DEFAULT_TARGET) -> Iterator[list[machine.Run]]:
    """Within it, `backend="triton"` on CPU tensors runs PTX for `arch`. Yields a list of the runs so far.

    A `Plan` that is called within it runs the PTX for its own device.
    """
    require_core()
    runs: list[machine.Run] = []

    def execute(plan: Plan, launch: Launch, positions: Mapping[str, int], tensors: Tensors) -> None:
        named = {name: tensor for name, at in positions.items() if (tensor := tensors[at]) is not None}
        runs.append(run_launch(launch, plan.info, named))

    # A plan is shaped for one device, so no remembered one may pass in or out.
    memos.forget()
    try:
        with mock.patch.object(Plan, "_interpret", execute), mock.patch.object(gpu, "DEFAULT_TARGET", arch):
            yield runs
    finally:
        memos.forget()
