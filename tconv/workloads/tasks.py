"""A workload's pass as a task, with its check in the interpreter. Importing this imports Triton."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

import torch

from tconv import settings
from tconv.eager import autograd, contest
from tconv.eager.fused_contest import decisions_for
from tconv.eager.planning import Compute
from tconv.eager.site import Site
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate, family_of
from tconv.launch.layout import Layout, dense_strides
from tconv.launch.plan import Plan
from tconv.ops.causal.problem import BACKWARD
from tconv.ops.causal.task import BackwardTask
from tconv.ops.conv import reference
from tconv.ops.conv.layout import is_channels_last
from tconv.ops.conv.problem import ROLES, ConvProblem, ConvSpec, shape_of, tf32_allowed
from tconv.ops.conv.task import ConvTask
from tconv.ops.conv_norm.task import ConvNormTask
from tconv.tuning import forecast, policy
from tconv.tuning.check import random_tensor, require_close
from tconv.tuning.policy import Decision
from tconv.workloads.workload import PAIR, Layer

# The groups, and the channels of each, that a shrunken copy keeps at least.
_COPIES = ((2, 128), (2, 256), (16, 128), (64, 256))


@dataclasses.dataclass(frozen=True)
class LayerTask(ConvTask):
    layer: Layer
    pass_name: str

    @classmethod
    def of(cls, layer: Layer, pass_name: str) -> "LayerTask":
        return cls(layer.problem(pass_name), layer.spec, layer, pass_name)

    def check_without_gpu(self, candidate: Candidate, device: DeviceInfo) -> None:
        check_shrunken(self.layer, self.pass_name, candidate, device)


@dataclasses.dataclass(frozen=True)
class LayerBackwardTask(BackwardTask):
    layer: Layer
    pass_name: str = BACKWARD

    @property
    def pair(self) -> list[LayerTask]:
        return [LayerTask.of(self.layer, pass_name) for pass_name in PAIR]


@dataclasses.dataclass(frozen=True)
class LayerFusedTask(ConvNormTask):
    layer: Layer
    pass_name: str


PassTask = LayerTask | LayerBackwardTask | LayerFusedTask


def task_of(layer: Layer, pass_name: str) -> PassTask:
    if layer.fusion:
        return LayerFusedTask(layer.fused[pass_name], layer, pass_name)
    if pass_name == BACKWARD:
        return LayerBackwardTask(layer.backward, layer.spec, layer)
    return LayerTask.of(layer, pass_name)


def is_left_to_the_pair(task: PassTask, device: DeviceInfo, options: settings.Options) -> bool:
    """Whether this is a one-pass backward that will neither be raced nor serve, even in a CUDA graph."""
    asked = options._replace(objective="device")
    return isinstance(task, LayerBackwardTask) and contest.foreseen(task, device, asked).candidate is None


def decision_for(task: PassTask, device: torch.device | DeviceInfo, options: settings.Options) -> Decision:
    """Who serves a pass. For a device that is only described, nothing is raced."""
    if isinstance(task, LayerFusedTask):
        passes = task.layer.fused
        decisions = decisions_for([*passes.values()], device, options, task.layer.shared_bytes)
        return decisions[list(passes).index(task.pass_name)]
    if isinstance(task, LayerBackwardTask):
        if isinstance(device, DeviceInfo):
            return contest.foreseen(task, device, options)
        return contest.decision_for(task, device, options)
    if isinstance(device, DeviceInfo):
        return forecast.foreseen(task, device, options)
    return policy.decision_for(task, device, options)


def check_shrunken(layer: Layer, pass_name: str, candidate: Candidate, device: DeviceInfo) -> None:
    """Runs a choice in the interpreter, through autograd, on a small copy of the layer.

    Raises KernelError if it is wrong.
    """
    layer = _smallest_for(layer, pass_name, candidate, device)
    if pass_name != "forward":
        # A rounded sum may fall on the other side of a kink, and these passes' kernels do not activate.
        bias = layer.problem(pass_name).bias
        layer = layer._replace(spec=layer.spec._replace(activation=None), bias=bias)
    spec, wanted, cpu = layer.spec, layer.problem(pass_name), torch.device("cpu")
    output_role = ROLES[spec.kind][2]
    generator = torch.Generator().manual_seed(0)
    layouts = (layer.input, layer.weight, layer.gradient or spec.result_layout(output_role))
    input, weight, gradient = (
        random_tensor(shape_of(spec.geometry, role), layout, layer.dtype, generator)
        for role, layout in zip(ROLES[spec.kind], layouts, strict=True)
    )
    is_prelu = spec.activation is not None and spec.activation.name == "prelu"
    extras = [
        random_tensor(gradient.shape[1:2], Layout((1,)), layer.dtype, generator) if is_there else None
        for is_there in (layer.bias, is_prelu)
    ]

    def results(run: reference.WholeCall, dtype: torch.dtype) -> Sequence[torch.Tensor]:
        operands = cast(
            list[torch.Tensor],
            [None if own is None else own.detach().to(dtype) for own in (input, weight, *extras)],
        )
        positions = {"forward": [], "input_grad": [0], "weight_grad": [1, 2] if wanted.bias else [1]}
        leaves = [operands[position].requires_grad_() for position in positions[pass_name]]
        output = run(*operands)
        return torch.autograd.grad(output, leaves, gradient.to(dtype)) if leaves else [output]

    def planner(_: ConvSpec, problem: ConvProblem, *rest: object) -> tuple[Compute | None, bool]:
        return cast(
            Compute, Plan(problem, candidate, device, cpu)
        ) if problem.kind == wanted.kind else None, False

    site = Site(spec, layer.dtype, cpu, settings.Options("triton", None, ""), planner)
    with torch.enable_grad(), tf32_allowed(wanted.tf32):
        ours = results(functools.partial(autograd.convolve, site), layer.dtype)
        for got, expected in zip(ours, results(site.by_torch, torch.float64), strict=True):
            require_close(got.detach(), expected.detach())


def _smallest_for(layer: Layer, pass_name: str, candidate: Candidate, device: DeviceInfo) -> Layer:
    """The smallest copy for which the choice is still legal: a config may span many groups or channels."""
    family = family_of(candidate.family)
    for groups, width in _COPIES:
        problem = (copy := _shrunken(layer, groups, width)).problem(pass_name)
        if family.supports(problem) and candidate.config in family.space(problem, device):
            break
    return copy


def _shrunken(layer: Layer, least_groups: int, least_width: int) -> Layer:
    """The layer with fewer samples, cells, groups and channels, and the same remainders of each."""

    def fewer(count: int, multiple: int) -> int:
        return min(count, multiple + count % multiple)

    geometry = layer.spec.geometry
    groups = fewer(geometry.groups, max(least_groups, 16 if geometry.x_width == geometry.y_width == 1 else 1))
    y_size, x_size = [], []
    for axis, size in enumerate(geometry.y_size):
        # Dropping whole strides keeps the padding at both ends as it is.
        spare_strides = (geometry.x_size[axis] - 1) // geometry.stride[axis]
        dropped = min(size - fewer(size, (32, 8, 3)[geometry.rank - 1]), spare_strides)
        y_size.append(size - dropped)
        x_size.append(geometry.x_size[axis] - dropped * geometry.stride[axis])
    geometry = geometry._replace(
        batch=min(geometry.batch, 2),
        groups=groups,
        x_channels=groups * fewer(geometry.x_width, least_width),
        y_channels=groups * fewer(geometry.y_width, least_width),
        x_size=tuple(x_size),
        y_size=tuple(y_size),
    )
    spec = layer.spec._replace(geometry=geometry)
    input_role, _, output_role = ROLES[spec.kind]
    input_layout = spec.result_layout(input_role)._replace(aligned=layer.input.aligned)
    if layer.gradient:
        is_last = is_channels_last(shape_of(layer.spec.geometry, output_role), layer.gradient.strides)
        strides = dense_strides(shape_of(geometry, output_role), is_last)
        layer = layer._replace(gradient=layer.gradient._replace(strides=strides))
    weight_layout = spec.result_layout("w")._replace(aligned=layer.weight.aligned)
    return layer._replace(spec=spec, input=input_layout, weight=weight_layout)
