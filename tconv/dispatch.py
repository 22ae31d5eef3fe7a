"""The warm path from a call to its plans. Only a first call reaches the cache, or imports Triton."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tconv import gpu, reference
from tconv.dynamo import runs_when_traced
from tconv.errors import UnsupportedError
from tconv.geometry import Shape
from tconv.layout import VECTOR_BYTES, Layout
from tconv.problem import DTYPES, GRADIENTS, ROLES, Operation, Pass, Problem, allows_tf32, shape_of
from tconv.reference import Run
from tconv.settings import Options

_KERNEL_DTYPES = frozenset(DTYPES.values())
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MOST_PLANS = 64
_MOST_SITES = 4096
_in_transform = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_storage = torch._C._has_storage

_Value = TypeVar("_Value")
Mode = tuple[bool, bool]
"""The switches of torch's that a plan depends on: TF32, and deterministic algorithms."""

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
    ):
        self.operation, self.where, self.backend = operation, where, options.backend
        self.by_torch = reference.layer(operation)
        self.uses_kernels = wants_kernels(operation, where, self.backend)
        self._activates = operation.activation is not None
        self._planner = planner or functools.partial(_ask_policy, operation, where, options)
        result = ROLES[operation.kind][2]
        self._sums: Any = None
        if operation.activation and operation.activation.needs_sums:
            self._sums = shape_of(operation.geometry, result), operation.result_layout(result).strides
        self._torch_won: set[tuple[Mode, Pass]] = set()
        self._torch_serves_all: set[tuple[object, ...]] = set()
        """The modes, with whether each operand wants a gradient, in which torch has won every pass due."""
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
            self._note_winner(_mode(first), kind, kernels is None and reference.is_native(geometry))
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

    def entrance(self, first: Tensor, second: Tensor, bias: Tensor | None) -> Step | None:
        """The step of the call itself, or None if torch should have it and its gradients.

        Where torch has won, the Function would only add Python's cost, to the backward pass too.
        """
        mode = _mode(first)
        if self._torch_serves_all:
            has_graph = torch.is_grad_enabled()
            if (
                mode,
                has_graph and first.requires_grad,
                has_graph and second.requires_grad,
            ) in self._torch_serves_all:
                return None
        # Forward-mode differentiation is left to torch's activation.
        fused = self._activates and forward_ad._current_level < 0
        # The site's own key holds the strides.
        key = (not first.data_ptr() % VECTOR_BYTES, not second.data_ptr() % VECTOR_BYTES, fused, mode)
        return self._plans.get(key) or self._plan(
            key, self.operation.kind, first, second, bias is not None, fused
        )

    def accepts(self, *tensors: Tensor | None) -> bool:
        """Whether the kernels can take these tensors now. Under `backend="triton"`, True or an error."""
        obstacle = "torch.func transforms" if _in_transform() else None
        for tensor in tensors:
            if tensor is None:
                continue
            if type(tensor) not in _PLAIN_TYPES:
                obstacle = f"the tensor subclass {type(tensor).__name__}"
            elif tensor.dtype not in _KERNEL_DTYPES:
                obstacle = f"tensors of {tensor.dtype}"
            elif not _has_storage(tensor) or tensor.is_neg() or tensor._is_zerotensor():
                obstacle = (
                    obstacle or "tensors whose values do not lie in memory (batched, lazily negated or zero)"
                )
        if self.backend != "triton":
            # A dispatch mode expects to see torch's operators, and must not see a race's.
            return obstacle is None and not _dispatch_modes()
        if obstacle := obstacle or _lacks(self.where):
            raise _unsupported(obstacle)
        return True

    def _note_winner(self, mode: Mode, kind: Pass, is_torch: bool) -> None:
        self._torch_won = self._torch_won | {(mode, kind)} if is_torch else self._torch_won - {(mode, kind)}
        gradients = [needed for needed, _, _ in GRADIENTS[self.operation.kind]]
        self._torch_serves_all = {
            (mode, *wanted)
            for mode, won in self._torch_won
            for wanted in itertools.product((False, True), repeat=2)
            if won == self.operation.kind
            and all((mode, needed) in self._torch_won for needed in itertools.compress(gradients, wanted))
        }


def wants_kernels(operation: Operation, where: torch.device, backend: str) -> bool:
    # Meta tensors hold nothing to compute, and without input channels torch returns no output channels.
    if backend == "torch" or where.type == "meta" or operation.geometry.x_channels == 0:
        return False
    return backend == "triton" or (gpu.is_gpu(where) and _has_triton())


def can_trace(tensors: tuple[Any, ...], backend: str) -> bool:
    """`Site.accepts`, as far as a trace can know."""
    obstacle = "torch.func transforms" if _in_transform() else _lacks(tensors[0].device)
    if tensors[0].dtype not in _KERNEL_DTYPES:
        obstacle = f"tensors of {tensors[0].dtype}"
    for tensor in tensors:
        if tensor is not None and type(tensor) not in _PLAIN_TYPES:
            obstacle = f"the tensor subclass {type(tensor).__name__}"
    if obstacle and backend == "triton":
        raise _unsupported(obstacle)
    return obstacle is None


def remember(memo: dict[Any, _Value], key: Any, value: _Value) -> _Value:
    """Adds to a memo of sites, which forgets its oldest key when it is full."""
    if len(memo) >= _MOST_SITES:
        memo.pop(next(iter(memo)), None)
    memo[key] = value
    return value


def _unsupported(obstacle: str) -> UnsupportedError:
    return UnsupportedError(f'backend="triton" cannot serve {obstacle}; "auto" leaves that to torch')


def _zeros(
    kind: Pass, shape: Shape, strides: Shape, first: Tensor, second: Tensor, bias: Tensor | None
) -> Tensor:
    """Any pass over an empty batch."""
    if kind == "wgrad" and bias is not None:
        bias.zero_()
    return first.new_empty_strided(shape, strides).zero_()


def _mode(operand: Tensor) -> Mode:
    return allows_tf32(operand.dtype), torch.are_deterministic_algorithms_enabled()


def _lacks(where: torch.device) -> str | None:
    """What keeps the kernels from any tensor on this device."""
    if not _has_triton():
        return "a machine without Triton"
    return None if where.type == "cpu" or gpu.is_gpu(where) else f"tensors on {where}"


@runs_when_traced
def _has_triton() -> bool:
    return _find_triton()


@functools.cache
def _find_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _ask_policy(
    operation: Operation, where: torch.device, options: Options, problem: Problem
) -> tuple[Run | None, bool]:
    from tconv import policy  # Imports Triton.

    return policy.plan_for(operation, problem, where, options)
