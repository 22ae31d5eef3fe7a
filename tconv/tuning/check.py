"""Compares a kernel's result with torch's in float64, on scratch tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tconv import reference
from tconv.activation import activate, differentiate
from tconv.errors import KernelError
from tconv.geometry import Shape
from tconv.layout import Layout
from tconv.problem import Operation, Problem

# Twice the result's own rounding for the 16-bit types; for the others, room for a long sum.
_TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-4, torch.float64: 1e-12}
_TF32_TOLERANCE = 2**-7
_CHUNK_ELEMENTS = 2**25


def random_tensor(
    shape: Shape, layout: Layout, dtype: torch.dtype, generator: torch.Generator, scale: float = 1.0
) -> Tensor:
    """Normal values with these strides and this alignment, drawn without touching torch's own seed."""
    offset = 0 if layout.aligned else 1
    storage = torch.empty(offset + layout.span(shape), dtype=dtype, device=generator.device)
    return storage.normal_(0.0, scale, generator=generator).as_strided(shape, layout.strides, offset)


def require_close(problem: Problem, result: Tensor, expected: Tensor) -> None:
    """Holds every element to a share of its own size plus the typical one. NaN never passes."""
    tolerance = _TF32_TOLERANCE if problem.tf32 else _TOLERANCE[problem.dtype]
    typical = torch.linalg.vector_norm(expected) / math.sqrt(expected.numel())
    wrong = 0
    for got, wanted in zip(
        *(tensor.split(_chunk(tensor.shape)) for tensor in (result, expected)), strict=True
    ):
        wrong += int((~((got - wanted).abs() <= tolerance * (wanted.abs() + typical))).sum())
    if wrong:
        raise KernelError(f"{wrong} of {result.numel()} values differ from torch's")


class Scratch:
    """Random operands laid out as a problem's are, and the result that they should give."""

    def __init__(self, problem: Problem, where: torch.device) -> None:
        first, second, result = problem.roles
        generator = torch.Generator(where).manual_seed(0)
        # Keeps the longest sum within float16, and the bias visible beside it.
        terms = math.prod(problem.shape("y")) * math.prod(problem.shape("w")) // problem.geometry.y_channels
        scale = max(terms / math.prod(problem.shape(result)), 1) ** -0.25
        self.problem = problem
        self.first, self.second = (
            random_tensor(problem.shape(role), problem.layout(role), problem.dtype, generator, scale)
            for role in (first, second)
        )
        channels = (problem.bias_channels,)
        self.bias = random_tensor(channels, Layout((1,)), problem.dtype, generator) if problem.bias else None
        self.expected = self._expected()
        """Before any activation."""
        self.slope = self.sums = None
        if problem.activation and problem.activation.name == "prelu":
            slopes = (1,) if problem.activation.shared else channels
            self.slope = random_tensor(slopes, Layout((1,)), problem.dtype, generator)
        if problem.activation and problem.activation.needs_sums:
            self.sums = self.first.new_empty_strided(problem.shape(result), problem.layout(result).strides)
        self.operands = (self.first, self.second, self.bias)
        """The arguments of the problem's plan."""
        if problem.activation:
            self.operands += (self.slope, self.sums)  # type: ignore[assignment]

    def require_right(self, run: Callable[..., Tensor]) -> None:
        """Raises KernelError unless a pass's result is right, and any sums or bias gradient with it."""
        slope = None if self.slope is None else self.slope.to(self.expected.dtype)
        require_close(
            self.problem, run(*self.operands), activate(self.expected, self.problem.activation, slope)
        )
        if self.sums is not None:
            require_close(self.problem, self.sums, self.expected)
        if self.bias is not None and self.problem.kind == "wgrad":
            parts = self.second.split(_chunk(self.second.shape))
            sums = torch.stack([reference.sum_per_channel(part.double()) for part in parts])
            require_close(self.problem, self.bias, sums.sum(0))

    def require_right_gradient(self, bind: Callable[[Problem], Callable[..., Sequence[Any]]]) -> None:
        """The same for the backward pass of the activation, on two samples: the batch changes no binary."""
        geometry, role = self.problem.geometry, self.problem.roles[2]
        problem = self.problem._replace(geometry=geometry._replace(batch=min(geometry.batch, 2)))
        activation: Any = problem.activation
        generator = torch.Generator(self.first.device).manual_seed(1)
        gradient, kept = (
            random_tensor(problem.shape(role), problem.layout(role), problem.dtype, generator, scale)
            for scale in (math.prod(problem.shape(role)) ** -0.25, 3.0)
        )
        kept = kept if activation.needs_sums else kept.copy_(activate(kept, activation))
        slope = None if self.slope is None else self.slope.double()
        through, of_slope = differentiate(activation, gradient.double(), kept.double(), slope, False)
        expected = (through, reference.sum_per_channel(through), of_slope)
        for got, wanted in zip(bind(problem)(gradient, kept, self.slope, poison=True), expected, strict=True):
            if got is not None and wanted is not None:
                require_close(problem, got, wanted)

    def _expected(self) -> Tensor:
        """Works through the batch in parts, since a float64 copy is four times a 16-bit tensor."""
        problem, geometry = self.problem, self.problem.geometry
        shape = problem.shape(problem.roles[2])
        is_wgrad = problem.kind == "wgrad"
        expected = self.first.new_zeros(shape, dtype=torch.float64 if is_wgrad else problem.accumulator)
        bias = None if self.bias is None else self.bias.double()
        step = min(_chunk(geometry.x_shape), _chunk(geometry.y_shape))
        for start in range(0, geometry.batch, step):
            part = slice(start, start + step)
            first = self.first[part].double()
            run = reference.bind(
                Operation(problem.kind, geometry._replace(batch=len(first)), ()), problem.kind
            )
            if is_wgrad:
                expected += run(first, self.second[part].double(), None)
            else:
                expected[part] = run(first, self.second.double(), bias)
        return expected


def _chunk(shape: Shape) -> int:
    return max(_CHUNK_ELEMENTS // math.prod(shape[1:]), 1)
