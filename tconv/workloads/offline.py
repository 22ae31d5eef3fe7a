"""What a layer's kernels show without a GPU: their compiled figures, and their values on a small copy."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tconv import settings
from tconv.conv import reference
from tconv.conv.layout import is_channels_last
from tconv.conv.problem import ROLES, Operation, Problem, floor_us, shape_of, tf32_allowed
from tconv.dispatch import autograd
from tconv.dispatch.site import Site
from tconv.hardware.device import Device
from tconv.kernels import default_choice
from tconv.kernels.plan import Plan
from tconv.launch import estimate
from tconv.launch.family import Choice
from tconv.launch.layout import Layout, dense_strides
from tconv.tuning.check import random_tensor, require_close
from tconv.workloads.workload import Layer

_COMPILE_BATCH = 16
# The groups, and the channels of each, that a shrunken copy keeps at least.
_COPIES = ((2, 128), (2, 256), (16, 128), (64, 256))


def compiled_ahead(passes: Sequence[tuple[Layer, str]], device: Device) -> Iterator[tuple[Layer, str]]:
    """Yields the passes, with their default configs compiled several at a time."""
    for start in range(0, len(passes), _COMPILE_BATCH):
        batch = passes[start : start + _COMPILE_BATCH]
        problems = [layer.problem(pass_name) for layer, pass_name in batch]
        estimate.prepare([(problem, default_choice(problem, device)) for problem in problems], device)
        yield from batch


def inspect_pass(
    layer: Layer, pass_name: str, device: Device, dump_stem: Path | None = None
) -> dict[str, Any]:
    """The figures of a pass's default config, from its compiled code."""
    problem = layer.problem(pass_name)
    choice = default_choice(problem, device)
    figures = estimate.estimate(problem, choice, device)
    if dump_stem:
        estimate.dump(problem, choice, device, dump_stem)
    input_role, _, output_role = ROLES[layer.operation.kind]
    elements = math.prod(problem.shape(output_role if pass_name == "forward" else input_role))
    return {
        "name": layer.name,
        "pass": pass_name,
        "family": choice.family.name,
        "config": choice.config,
        "kind": "estimated",
        "target": device.arch,
        "registers": figures.registers,
        "spill_bytes": figures.spill_bytes,
        "shared_bytes": figures.shared_bytes,
        "instructions_per_element": figures.instructions / elements,
        "floor_us": floor_us(problem, device),
        "bound_us": figures.bound_us,
    }


def check_shrunken(layer: Layer, pass_name: str, choice: Choice, device: Device) -> None:
    """Runs a choice in the interpreter, through autograd, on a small copy of the layer.

    Raises KernelError if it is wrong.
    """
    layer = _smallest_for(layer, pass_name, choice, device)
    if pass_name != "forward":
        # A rounded sum may fall on the other side of a kink, and these passes' kernels do not activate.
        bias = layer.problem(pass_name).bias
        layer = layer._replace(operation=layer.operation._replace(activation=None), bias=bias)
    operation, wanted, cpu = layer.operation, layer.problem(pass_name), torch.device("cpu")
    output_role = ROLES[operation.kind][2]
    generator = torch.Generator().manual_seed(0)
    layouts = (layer.input, layer.weight, layer.gradient or operation.result_layout(output_role))
    input, weight, gradient = (
        random_tensor(shape_of(operation.geometry, role), layout, layer.dtype, generator)
        for role, layout in zip(ROLES[operation.kind], layouts, strict=True)
    )
    is_prelu = operation.activation is not None and operation.activation.name == "prelu"
    extras = [
        random_tensor(gradient.shape[1:2], Layout((1,)), layer.dtype, generator) if is_there else None
        for is_there in (layer.bias, is_prelu)
    ]

    def results(run: reference.Layer, dtype: torch.dtype) -> Sequence[torch.Tensor]:
        operands: Any = [None if own is None else own.detach().to(dtype) for own in (input, weight, *extras)]
        positions = {"forward": [], "input_grad": [0], "weight_grad": [1, 2] if wanted.bias else [1]}
        leaves = [operands[position].requires_grad_() for position in positions[pass_name]]
        output = run(*operands)
        return torch.autograd.grad(output, leaves, gradient.to(dtype)) if leaves else [output]

    def planner(_: Operation, problem: Problem, *rest: Any) -> tuple[Plan | None, bool]:
        return Plan(problem, choice, device, cpu) if problem.kind == wanted.kind else None, False

    site = Site(operation, layer.dtype, cpu, settings.Options("triton", None, ""), planner)
    with torch.enable_grad(), tf32_allowed(wanted.tf32):
        ours = results(functools.partial(autograd.convolve, site), layer.dtype)
        for got, expected in zip(ours, results(site.by_torch, torch.float64), strict=True):
            require_close(wanted, got.detach(), expected.detach())


def _smallest_for(layer: Layer, pass_name: str, choice: Choice, device: Device) -> Layer:
    """The smallest copy for which the choice is still legal: a config may span many groups or channels."""
    for groups, width in _COPIES:
        problem = (copy := _shrunken(layer, groups, width)).problem(pass_name)
        if choice.family.supports(problem) and choice.config in choice.family.space(problem, device):
            break
    return copy


def _shrunken(layer: Layer, least_groups: int, least_width: int) -> Layer:
    """The layer with fewer samples, cells, groups and channels, and the same remainders of each."""

    def fewer(count: int, multiple: int) -> int:
        return min(count, multiple + count % multiple)

    geometry = layer.operation.geometry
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
    operation = layer.operation._replace(geometry=geometry)
    input_role, _, output_role = ROLES[operation.kind]
    input_layout = operation.result_layout(input_role)._replace(aligned=layer.input.aligned)
    if layer.gradient:
        is_last = is_channels_last(shape_of(layer.operation.geometry, output_role), layer.gradient.strides)
        strides = dense_strides(shape_of(geometry, output_role), is_last)
        layer = layer._replace(gradient=layer.gradient._replace(strides=strides))
    weight_layout = operation.result_layout("w")._replace(aligned=layer.weight.aligned)
    return layer._replace(operation=operation, input=input_layout, weight=weight_layout)
