"""Compares what a kernel writes with the right values, on trial tensors."""

import collections
import math

import torch
from torch import Tensor

from tconv.errors import KernelError
from tconv.launch.layout import Layout
from tconv.launch.sizes import Shape
from tconv.tuning.task import Inputs, Run, Task

TOLERANCES = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-4, torch.float64: 1e-12}
"""Twice a result's own rounding for the 16-bit types; for the others, room for a long sum."""

TF32_TOLERANCE = 2**-7


def random_tensor(
    shape: Shape, layout: Layout, dtype: torch.dtype, generator: torch.Generator, scale: float = 1.0
) -> Tensor:
    """Normal values with these strides and this alignment, drawn without touching torch's own seed."""
    offset = 0 if layout.aligned else 1
    storage = torch.empty(offset + layout.span(shape), dtype=dtype, device=generator.device)
    return storage.normal_(0.0, scale, generator=generator).as_strided(shape, layout.strides, offset)


def require_right(task: Task, run: Run, inputs: Inputs, results: dict[str, Tensor]) -> None:
    """Raises KernelError unless `results`, of a trial of the run on these inputs, are as the task expects."""
    wrong, checked = collections.Counter[str](), collections.Counter[str]()
    for name, values, part, share in task.expected(inputs):
        got = results[name][part]
        wrong[name] += _count_wrong(got, values, task.tolerance(run, got.dtype) if share is None else share)
        checked[name] += got.numel()
    if unchecked := results.keys() - checked.keys():
        raise TypeError(f"{task.key} expects no values of {sorted(unchecked)}")
    for name, count in checked.items():
        if wrong[name]:
            raise KernelError(f"in {name}, {wrong[name]} of {count} values differ from torch's")


def widened(tensor: Tensor) -> Tensor:
    """In a float type that torch has arithmetic for, and that holds its values."""
    return tensor.to(torch.float32 if tensor.is_floating_point() and tensor.itemsize <= 4 else torch.float64)


def _count_wrong(got: Tensor, expected: Tensor, tolerance: float) -> int:
    """Holds every element to a share of its own size and of the typical one. A NaN passes only for a NaN."""
    if not (got.is_floating_point() or tolerance):
        return int((got != expected).sum())
    expected = widened(expected)
    got = got.to(expected.dtype)
    margin = tolerance * float(torch.linalg.vector_norm(expected)) / math.sqrt(expected.numel())
    return int((~torch.isclose(got, expected, tolerance, margin, equal_nan=True)).sum())
