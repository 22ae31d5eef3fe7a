"""How launches on CPU tensors run: in Triton's interpreter, unless a tool has put in its own executor."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tconv import memos
from tconv.hardware import gpu
from tconv.hardware.device import DEFAULT_TARGET, DeviceInfo, target
from tconv.launch import triton_api
from tconv.launch.launch import Launch


class Executor(NamedTuple):
    info: DeviceInfo
    """What the plans of calls on CPU tensors are shaped for."""
    run: Callable[[Launch, DeviceInfo, Mapping[str, Tensor]], object]
    """Takes a launch, the device of its plan, and the tensors by name."""


executor = Executor(target(DEFAULT_TARGET), lambda launch, _, tensors: triton_api.interpret(launch, tensors))


def device_at(device: torch.device) -> DeviceInfo:
    return gpu.describe(device) if gpu.is_gpu(device) else executor.info


def run(
    launch: Launch, device: DeviceInfo, positions: Mapping[str, int], tensors: Sequence[Tensor | None]
) -> None:
    named = {name: tensor for name, at in positions.items() if (tensor := tensors[at]) is not None}
    executor.run(launch, device, named)


@contextlib.contextmanager
def executed_by(other: Executor) -> Iterator[None]:
    """For the whole process. Plans are shaped for one device, so no remembered one passes in or out."""
    global executor
    before, executor = executor, other
    memos.forget()
    try:
        yield
    finally:
        executor = before
        memos.forget()
