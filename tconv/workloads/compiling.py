"""Compiles the kernels of many passes ahead of their first calls. Imports Triton."""

from collections.abc import Iterable, Sequence

from tconv import terminal
from tconv.hardware.device import DeviceInfo
from tconv.launch import triton_api
from tconv.launch.family import Candidate
from tconv.launch.launch import Launch
from tconv.launch.plan import launches_for
from tconv.ops.conv.kernels.activation_gradient import CANDIDATE, ActivationGradient
from tconv.ops.conv.problem import ROLES
from tconv.workloads.tasks import LayerTask, PassTask


def launches_of(task: PassTask, candidates: Sequence[Candidate], device: DeviceInfo) -> list[Launch]:
    """With the kernel that differentiates a fused activation, if training may want it."""
    launches = [
        launch for candidate in candidates for launch in launches_for(task.problem, candidate, device)
    ]
    trains = len(task.layer.passes) > 1 or task.layer.bias
    if candidates and trains and isinstance(task, LayerTask) and task.problem.activation:
        gradient = task.spec.result_layout(ROLES[task.spec.kind][2])
        launches += launches_for(ActivationGradient(task.problem, gradient), CANDIDATE, device)
    return launches


def compile_all(launches: Iterable[Launch], device: DeviceInfo) -> None:
    """On all cores, with a progress bar. A failure is left for `triton_api.compile_launch` to report."""
    distinct = list({triton_api.binaries([launch]): launch for launch in launches}.values())
    with terminal.progress_bar(shown=bool(distinct)) as bar:
        task = bar.add_task(f"compiling {len(distinct)} kernels for {device.arch}", total=len(distinct))
        for _ in triton_api.precompile(distinct, device):
            bar.advance(task)
