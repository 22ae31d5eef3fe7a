"""Compiles the kernels of many passes ahead of their first calls. Imports Triton."""

from collections.abc import Iterable, Sequence

from tconv import terminal
from tconv.conv.problem import ROLES
from tconv.hardware.device import Device
from tconv.kernels.activation_gradient import CHOICE, ActivationGradient
from tconv.launch import triton_api
from tconv.launch.family import Choice
from tconv.launch.launch import Launch
from tconv.launch.plan import launches_for
from tconv.workloads.tasks import LayerTask, PassTask


def launches_of(task: PassTask, choices: Sequence[Choice], device: Device) -> list[Launch]:
    """With the kernel that differentiates a fused activation, if training may want it."""
    launches = [launch for choice in choices for launch in launches_for(task.problem, choice, device)]
    trains = len(task.layer.passes) > 1 or task.layer.bias
    if choices and trains and isinstance(task, LayerTask) and task.problem.activation:
        gradient = task.operation.result_layout(ROLES[task.operation.kind][2])
        launches += launches_for(ActivationGradient(task.problem, gradient), CHOICE, device)
    return launches


def compile_all(launches: Iterable[Launch], device: Device) -> None:
    """On all cores, with a progress bar. A failure is left for `triton_api.compile_launch` to report."""
    distinct = list({triton_api.binaries([launch]): launch for launch in launches}.values())
    with terminal.progress_bar(shown=bool(distinct)) as bar:
        task = bar.add_task(f"compiling {len(distinct)} kernels for {device.arch}", total=len(distinct))
        for _ in triton_api.precompile(distinct, device):
            bar.advance(task)
