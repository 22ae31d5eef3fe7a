"""The warm path from a call to its plans. Only a first call reaches the cache, or imports Triton."""

import collections
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv import gpu, reference
from tconv.errors import UnsupportedError
from tconv.geometry import Shape
from tconv.layout import VECTOR_BYTES, Layout
from tconv.problem import DTYPES, PASS_FOR, ROLES, Operation, Pass, Problem, allows_tf32, shape_of
from tconv.reference import Run
from tconv.settings import Options

_KERNEL_DTYPES = frozenset(DTYPES.values())
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MOST_PLANS = 64

Planner = Callable[[Problem], tuple[Run | None, bool]]
"""Gives a problem's kernels, or None for torch, and whether that answer may be kept."""


class Step(NamedTuple):
    """A pass of a site, planned for its operands' strides and alignment."""

    site: "Site"
    kind: Pass
    run: Callable[..., Tensor]
    fused: bool = False
    """Whether it applies the activation too, and so takes the arguments of a `Plan`."""


class Site:
    """One kind of call, by its shapes, strides, dtype, device and options, with the plans of its passes.

    The autograd graph holds it, so a backward pass follows its forward pass's options on any thread.
    """

    def __init__(
        self,
        operation: Operation,
        where: torch.device,
        options: Options,
        planner: Planner | None = None,
        as_written: bool = False,
    ):
        self.operation, self.where, self.backend = operation, where, options.backend
        self.by_torch = reference.layer(operation, as_written)
        wanted = self.backend == "triton" or (self.backend == "auto" and gpu.is_gpu(where) and _has_triton())
        # Without input channels there is nothing to compute, and torch returns no output channels.
        self.uses_kernels = wanted and operation.geometry.x_channels > 0
        self._planner = planner or functools.partial(_ask_policy, operation, where, options)
        result = ROLES[operation.kind][2]
        self._sums: Any = None
        if operation.activation and operation.activation.needs_sums:
            self._sums = shape_of(operation.geometry, result), operation.result_layout(result).strides
        self._torch_won: dict[tuple[bool, bool], set[Pass]] = collections.defaultdict(set)
        self._plans: dict[tuple[object, ...], Step] = {}
        self._gradients: dict[tuple[object, ...], Any] = {}

    def step(
        self, kind: Pass, first: Tensor, second: Tensor, bias: Tensor | None, fused: bool = False
    ) -> Step:
        """One pass, outside autograd. If torch wins one that should be `fused`, it comes unactivated."""
        # The binary is compiled for these alignments, and nothing checks them again at launch.
        key = (
            kind,
            first.stride(),
            second.stride(),
            first.data_ptr() % VECTOR_BYTES == 0,
            second.data_ptr() % VECTOR_BYTES == 0,
            bias is None,
            fused,
            _mode(first),
        )
        return self._plans.get(key) or self._plan(key, kind, first, second, bias is not None, fused)

    def _plan(
        self, key: tuple[object, ...], kind: Pass, first: Tensor, second: Tensor, bias: bool, fused: bool
    ) -> Step:
        geometry, result = self.operation.geometry, ROLES[kind][2]
        if geometry.batch == 0:
            shape, strides = shape_of(geometry, result), self.operation.result_layout(result).strides
            return Step(self, kind, functools.partial(_zeros, kind, shape, strides))
        problem = self.operation.problem(kind, first.dtype, Layout.of(first), Layout.of(second), bias, fused)
        kernels, lasting = self._planner(problem)
        step = Step(
            self, kind, kernels or reference.bind(self.operation, kind), fused and kernels is not None
        )
        if lasting:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = step
        # A second derivative repeats the call's own pass without the activation, and says nothing of it.
        if lasting and (fused or kind != self.operation.kind or not self.operation.activation):
            # With a padded copy torch would save other tensors than the Function does, and
            # checkpointing needs a recomputed call to save the same ones.
            if kernels is None and reference.is_native(geometry):
                self._torch_won[_mode(first)].add(kind)
            else:
                self._torch_won[_mode(first)].discard(kind)
        return step

    def room_for_sums(self, operand: Tensor) -> Tensor | None:
        """A tensor like the result, if the activation's gradient needs the sums."""
        return self._sums and operand.new_empty_strided(*self._sums)

    def activation_gradient(self, fused: Step, gradient: Tensor, kept: Tensor) -> Any:
        """The kernel for the backward pass of a fused step's activation, or None for torch's operators."""
        # A hook on saved tensors may hand back a copy that lies otherwise.
        key = (Layout.of(gradient), Layout.of(kept))
        if key not in self._gradients:
            from tconv import policy

            if len(self._gradients) >= _MOST_PLANS:
                self._gradients.clear()
            self._gradients[key] = policy.gradient_plan_for(fused.run, *key, strict=self.backend == "triton")
        return self._gradients[key]

    def torch_serves_all(self, first: Tensor, second: Tensor) -> bool:
        """Whether torch's own operator has won the call and every gradient that it will need."""
        kind, won = self.operation.kind, self._torch_won[_mode(first)]
        if kind not in won:
            return False
        operands = zip(ROLES[kind], (first, second), strict=False)
        needed = (PASS_FOR[role] for role, operand in operands if operand.requires_grad)
        return not torch.is_grad_enabled() or won.issuperset(needed)

    def accepts(self, *tensors: Tensor | None) -> bool:
        """Whether the kernels can take these tensors now. Under `backend="triton"`, True or an error."""
        obstacle = _obstacle(tensors)
        if self.backend != "triton":
            # A dispatch mode expects to see torch's operators, and must not see a race's.
            return obstacle is None and not torch._C._len_torch_dispatch_stack()
        if not _has_triton():
            obstacle = "a machine without Triton"
        elif self.where.type != "cpu" and not gpu.is_gpu(self.where):
            obstacle = f"tensors on {self.where}"
        if obstacle:
            raise UnsupportedError(f'backend="triton" cannot serve {obstacle}; "auto" leaves that to torch')
        return True


def _zeros(
    kind: Pass, shape: Shape, strides: Shape, first: Tensor, second: Tensor, bias: Tensor | None
) -> Tensor:
    """Any pass over an empty batch."""
    if kind == "wgrad" and bias is not None:
        bias.zero_()
    return first.new_empty_strided(shape, strides).zero_()


def _mode(operand: Tensor) -> tuple[bool, bool]:
    """The switches of torch's that a plan depends on."""
    return allows_tf32(operand.dtype), torch.are_deterministic_algorithms_enabled()


def _obstacle(tensors: tuple[Tensor | None, ...]) -> str | None:
    if torch._C._are_functorch_transforms_active():
        return "torch.func transforms"
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES:
            return f"the tensor subclass {type(tensor).__name__}"
        if tensor.dtype not in _KERNEL_DTYPES:
            return f"tensors of {tensor.dtype}"
        if not torch._C._has_storage(tensor) or tensor.is_neg() or tensor._is_zerotensor():
            return "tensors whose values do not lie in memory (batched, lazily negated or zero)"
    return None


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _ask_policy(
    operation: Operation, where: torch.device, options: Options, problem: Problem
) -> tuple[Run | None, bool]:
    from tconv import policy  # Imports Triton.

    return policy.plan_for(operation, problem, where, options)
