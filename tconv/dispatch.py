"""The warm path from a call to its plans. Only a first call reaches the cache, or imports Triton."""

import collections
import functools
import importlib.util
from collections.abc import Callable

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


class Site:
    """One kind of call, by its shapes, strides, dtype, device and options, with the plans of its passes.

    The autograd graph holds it, so a backward pass follows its forward pass's options on any thread.
    """

    def __init__(
        self, operation: Operation, where: torch.device, options: Options, planner: Planner | None = None
    ):
        self.operation, self.where, self.backend = operation, where, options.backend
        self.by_torch = reference.bind(operation, operation.kind)
        wanted = self.backend == "triton" or (self.backend == "auto" and gpu.is_gpu(where) and _has_triton())
        # Without input channels there is nothing to compute, and torch returns no output channels.
        self.uses_kernels = wanted and operation.geometry.x_channels > 0
        self._planner = planner or functools.partial(_ask_policy, operation, where, options)
        self._torch_won: dict[tuple[bool, bool], set[Pass]] = collections.defaultdict(set)
        self._plans: dict[tuple[object, ...], Run] = {}

    def run(self, kind: Pass, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        """One pass, outside autograd."""
        # The binary is compiled for these alignments, and nothing checks them again at launch.
        key = (
            kind,
            first.stride(),
            second.stride(),
            first.data_ptr() % VECTOR_BYTES == 0,
            second.data_ptr() % VECTOR_BYTES == 0,
            bias is None,
            _mode(first),
        )
        plan = self._plans.get(key) or self._plan(key, kind, first, second, bias is not None)
        return plan(first, second, bias if bias is None else bias.contiguous())

    def _plan(self, key: tuple[object, ...], kind: Pass, first: Tensor, second: Tensor, bias: bool) -> Run:
        geometry, result = self.operation.geometry, ROLES[kind][2]
        if geometry.batch == 0:
            shape, strides = shape_of(geometry, result), self.operation.result_layout(result).strides
            return functools.partial(_zeros, kind, shape, strides)
        problem = self.operation.problem(kind, first.dtype, Layout.of(first), Layout.of(second), bias)
        kernels, lasting = self._planner(problem)
        plan = kernels or reference.bind(self.operation, kind)
        if lasting:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
            # With a padded copy torch would save other tensors than the Function does, and
            # checkpointing needs a recomputed call to save the same ones.
            if kernels is None and reference.is_native(geometry):
                self._torch_won[_mode(first)].add(kind)
            else:
                self._torch_won[_mode(first)].discard(kind)
        return plan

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
