"""Compares a kernel's result with torch's in float64, on scratch tensors."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from tconv.conv import blocks, reference
from tconv.conv.activation import Activation, activate, differentiate
from tconv.conv.problem import Problem
from tconv.errors import KernelError
from tconv.launch.layout import Layout
from tconv.launch.sizes import Shape

# Twice the result's own rounding for the 16-bit types; for the others, room for a long sum.
_TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-4, torch.float64: 1e-12}
_TF32_TOLERANCE = 2**-7

Allocate = Callable[..., Tensor]
"""Takes the arguments of `Tensor.new_empty_strided`."""


def random_tensor(
    shape: Shape, layout: Layout, dtype: torch.dtype, generator: torch.Generator, scale: float = 1.0
) -> Tensor:
    """Normal values with these strides and this alignment, drawn without touching torch's own seed."""
    offset = 0 if layout.aligned else 1
    storage = torch.empty(offset + layout.span(shape), dtype=dtype, device=generator.device)
    return storage.normal_(0.0, scale, generator=generator).as_strided(shape, layout.strides, offset)


def require_close(problem: Problem, result: Tensor, expected: Tensor) -> None:
    """Raises KernelError unless every element is right, to the precision of the problem's dtype."""
    _require_all_close([(result, expected)], _TOLERANCE[problem.dtype])


class Scratch:
    """Random operands, laid out as a problem's are."""

    def __init__(self, problem: Problem, where: torch.device) -> None:
        first, second, result = problem.roles
        generator = torch.Generator(where).manual_seed(0)
        # Keeps the longest sum within float16, and the bias visible beside it.
        scale = max(problem.geometry.multiply_adds / math.prod(problem.shape(result)), 1) ** -0.25
        self.problem = problem
        self.first, self.second = (
            random_tensor(problem.shape(role), problem.layout(role), problem.dtype, generator, scale)
            for role in (first, second)
        )
        channels = (problem.bias_channels,)
        self.bias = random_tensor(channels, Layout((1,)), problem.dtype, generator) if problem.bias else None
        self.slope = _random_slope(problem, generator)

    def operands(self, allocate: Allocate = Tensor.new_empty_strided) -> tuple[Any, ...]:
        """The arguments of the problem's plan. Those that it writes are new, and come from `allocate`."""
        problem, role, bias, sums = self.problem, self.problem.roles[2], self.bias, None
        if bias is not None and problem.kind == "wgrad":
            bias = allocate(bias, bias.shape, (1,))
        if problem.activation is None:
            return self.first, self.second, bias
        if problem.activation.needs_sums:
            sums = allocate(self.first, problem.shape(role), problem.layout(role).strides)
        return self.first, self.second, bias, self.slope, sums

    def require_right(
        self, run: Callable[..., Tensor], allocate: Allocate = Tensor.new_empty_strided, tf32: bool = False
    ) -> None:
        """Raises KernelError unless a pass's result is right, and any sums or bias gradient with it.

        `tf32` says that the kernels multiply in TF32. A problem that merely allows it gets no more room.
        """
        operands = self.operands(allocate)
        result = run(*operands)
        with reference.cudnn_benchmark(False):  # cuDNN's trials would take long, and decide nothing.
            pairs = self._pairs(result, operands[4] if self.problem.activation else None)
            _require_all_close(pairs, _TF32_TOLERANCE if tf32 else _TOLERANCE[self.problem.dtype])
        if self.bias is not None and self.problem.kind == "wgrad":
            sums = sum(reference.sum_per_channel(part.double()) for part in _parts(self.second))
            _require_all_close([(operands[2], sums)], _TF32_TOLERANCE if tf32 else _TOLERANCE[result.dtype])

    def require_right_gradient(self, bind: Callable[[Problem], Callable[..., Any]]) -> None:
        """The same for the backward pass of the activation, on two samples."""
        geometry = self.problem.geometry
        problem = self.problem._replace(geometry=geometry._replace(batch=min(geometry.batch, 2)))
        run = functools.partial(bind(problem), poison=True)
        require_right_gradient(problem, problem.layout(problem.roles[2]), self.first.device, run)

    def _pairs(self, result: Tensor, sums: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        problem, role = self.problem, self.problem.roles[2]
        for block, exact in blocks.exact_results(
            problem.kind, problem.geometry, self.first, self.second, self.bias
        ):
            if sums is not None:
                yield block.of(sums, role), exact
            slope = None if self.slope is None else self.slope.double()
            if slope is not None and len(slope) > 1:
                slope = block.channels_of(slope, role)
            yield block.of(result, role), activate_exactly(exact, problem.activation, slope)


def require_right_gradient(
    problem: Problem, layout: Layout, where: torch.device, run: Callable[..., Any]
) -> None:
    """Raises KernelError unless `run` is the backward pass of the activation, for a gradient that lies so."""
    activation: Any = problem.activation
    role, generator = problem.roles[2], torch.Generator(where).manual_seed(1)
    shape, tolerance = problem.shape(role), _TOLERANCE[problem.dtype]
    gradient = random_tensor(shape, layout, problem.dtype, generator, math.prod(shape) ** -0.25)
    kept = random_tensor(shape, problem.layout(role), problem.dtype, generator, 3.0)
    for part in () if activation.needs_sums else _parts(kept):
        part.copy_(activate(part, activation))
    slope = _random_slope(problem, generator)
    through, *totals = run(gradient, kept, slope)
    sums: list[Any] = [0, 0]

    def pairs() -> Iterator[tuple[Tensor, Tensor]]:
        wide_slope = None if slope is None else slope.double()
        for got, outer, values in zip(*map(_parts, (through, gradient, kept)), strict=True):
            inner, of_slope = differentiate(activation, outer.double(), values.double(), wide_slope, False)
            sums[0] += reference.sum_per_channel(inner)
            sums[1] += 0 if of_slope is None else of_slope
            yield got, inner

    _require_all_close(pairs(), tolerance)
    for total, exact in zip(totals, sums, strict=True):
        if total is not None:
            _require_all_close([(total, exact)], tolerance)


def activate_exactly(sums: Tensor, activation: Activation | None, slope: Tensor | None = None) -> Tensor:
    """`activate`, but for hardswish: on a GPU, torch's multiplies by a float32 1/6 in float64 too."""
    if activation and activation.name == "hardswish":
        return sums * (sums + 3).clamp(0, 6) / 6
    return activate(sums, activation, slope)


def _require_all_close(pairs: Iterable[tuple[Tensor, Any]], tolerance: float) -> None:
    """Holds every element to a share of its own size plus the typical one. NaN never passes."""
    wrong = count = 0
    for got, wanted in pairs:
        typical = torch.linalg.vector_norm(wanted) / math.sqrt(wanted.numel())
        wrong += int((~((got - wanted).abs_() <= (wanted.abs() + typical).mul_(tolerance))).sum())
        count += got.numel()
    if wrong:
        raise KernelError(f"{wrong} of {count} values differ from torch's")


def _random_slope(problem: Problem, generator: torch.Generator) -> Tensor | None:
    if problem.activation is None or problem.activation.name != "prelu":
        return None
    count = 1 if problem.activation.shared else problem.bias_channels
    return random_tensor((count,), Layout((1,)), problem.dtype, generator)


def _parts(tensor: Tensor) -> Iterator[Tensor]:
    """Pieces of a block's size, each with all the channels."""
    axis = max((0, *range(2, tensor.dim())), key=tensor.size)
    if tensor.numel() <= blocks.MOST_ELEMENTS or tensor.size(axis) == 1:
        yield tensor
    else:
        for half in tensor.tensor_split(2, axis):
            yield from _parts(half)
