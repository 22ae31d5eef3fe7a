"""One kind of call, with the plans of its passes. Only a pass's first run reaches the cache."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tconv import torch_api
from tconv.eager.one_pass import OnePassBackward
from tconv.errors import ArgumentError
from tconv.hardware import gpu
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.launch.sizes import Shape
from tconv.ops.causal.problem import has_one_pass_backward
from tconv.ops.conv import reference
from tconv.ops.conv.activation import Activation, activate
from tconv.ops.conv.op import CONV
from tconv.ops.conv.problem import ROLES, ActivationGradient, ConvProblem, ConvSpec, Pass, shape_of
from tconv.ops.conv.schedule import BackwardPass, Name, NeedsGrad, gradients, schedule
from tconv.runtime import eligibility
from tconv.runtime.bind import Step
from tconv.runtime.deferral import DEFERRED
from tconv.runtime.observers import observers
from tconv.runtime.op import Runner
from tconv.runtime.plan_cache import PlanCache
from tconv.settings import Options
from tconv.tracing import guard_for, never_traced

_MOST_PLANS = 64
_MOST_GUARDS = 8

Mode = tuple[bool, bool]
"""The switches of torch's that a plan depends on: TF32, and determinism."""


class ConvStep(NamedTuple):
    """A pass of a site, planned for its operands' strides and alignment."""

    site: "Site"
    kind: Pass
    run: Runner
    fused_problem: ConvProblem | None = None
    """Its problem, if it applies the activation too."""
    captured: "ConvStep | None" = None
    """What serves in its place during graph capture: a kernel that is faster, but dearer for the host."""
    has_kernels: bool = False
    """Whether `run` is a plan's."""

    def activated(self, activation: Activation) -> "ConvStep":
        """A forward pass that ends in the activation, whoever serves it."""
        return (
            self
            if self.fused_problem
            else self._replace(run=functools.partial(_activated, self.run, activation))
        )


class Site:
    """One kind of call, by its shapes, strides, dtype, device and options, with the plans of its passes.

    The autograd graph holds it, so a backward pass follows its forward pass's options on any thread.
    """

    def __init__(
        self,
        spec: ConvSpec,
        dtype: torch.dtype,
        device: torch.device,
        options: Options,
        options_for: Callable[[ConvProblem], Options] | None = None,
    ):
        """`options_for` may have a pass looked up under other options than the call's."""
        self.spec, self.dtype, self.device, self.backend = spec, dtype, device, options.backend
        self._options = options
        self.by_torch = reference.layer(spec)
        self.saves_a_copy = False
        """Of x, where torch's own function would save a padded one, and so lets the caller change x."""
        self.uses_kernels = eligibility.serves_at(device, self.backend) and not spec.why_torch(self.backend)
        self._torch_casts = reference.follows_autocast(spec, device)
        self._activates = spec.activation is not None
        self._options_for = options_for or (lambda problem: options)
        has_one_pass = spec.geometry.batch != 0 and has_one_pass_backward(spec)
        self.one_pass = OnePassBackward(spec, dtype, device, options) if has_one_pass else None
        self._shapes = {kind: [shape_of(spec.geometry, role) for role in ROLES[kind]] for kind in ROLES}
        self._torch_won: set[tuple[Mode, Pass]] = set()
        self._torch_serves_all: set[tuple[object, ...]] = set()
        """The modes, with whether each operand wants a gradient, in which torch has won every pass due."""
        self._differs_in_capture = False
        self._plans = PlanCache[ConvStep](_MOST_PLANS)
        self._guards: dict[Pass, tuple[Callable[..., bool], ...]] = {}
        self._activation_gradients = PlanCache[Step](_MOST_PLANS)

    def step(self, kind: Pass, first: Tensor, second: Tensor, bias: bool, fused: bool = False) -> ConvStep:
        """One pass, outside autograd. If torch wins one that should be `fused`, it comes unactivated."""
        # The binary is compiled for these alignments, and nothing checks them again at launch.
        key = (
            kind,
            first.stride(),
            second.stride(),
            first.data_ptr() % VECTOR_BYTES == 0,
            second.data_ptr() % VECTOR_BYTES == 0,
            bias,
            fused,
            _mode(self.dtype),
        )
        step = self._plans.get(key) or self._plan(key, kind, first, second, bias, fused)
        return step if step.captured is None or not gpu.is_capturing(self.device) else step.captured

    def gradients(self, passes: Sequence[BackwardPass], tensors: Mapping[Name, Tensor]) -> dict[Name, Tensor]:
        """A backward step, outside autograd, on tensors that the site `admits`."""
        return (self.one_pass and self.one_pass.in_place_of(passes, tensors)) or gradients(
            passes, tensors, self._run
        )

    def _run(self, backward: BackwardPass, first: Tensor, second: Tensor) -> Sequence[Tensor]:
        return self.step(backward.kind, first, second, backward.sums_bias).run(first, second)

    @never_traced
    def _plan(
        self, key: tuple[object, ...], kind: Pass, first: Tensor, second: Tensor, bias: bool, fused: bool
    ) -> ConvStep:
        if self.spec.geometry.batch == 0:
            return self._step_without_samples(kind)
        problem = self.spec.problem(kind, self.dtype, Layout.of(first), Layout.of(second), bias, fused)
        adapt = functools.partial(self._adapted, problem, fused)
        return self._plans.miss(key, CONV, problem, self.device, self._options_for(problem), adapt=adapt)

    def _adapted(self, problem: ConvProblem, fused: bool, step: Step) -> ConvStep:
        kind, is_torch = problem.kind, step.decision.candidate is None

        def by_kernels(step: Step) -> ConvStep:
            return ConvStep(self, kind, cast(Runner, step.run), problem if fused else None, has_kernels=True)

        # A second derivative repeats the call's own pass without the activation, and says nothing of it.
        if step.decision.cacheable and (fused or kind != self.spec.kind or not self.spec.activation):
            # torch's own route may keep a padded copy for the backward pass, where the Function keeps x.
            keeps_no_more = self.saves_a_copy or reference.is_native(self.spec.geometry)
            self._note_winner(_mode(self.dtype), kind, is_torch and keeps_no_more)
        if not is_torch:
            return by_kernels(step)
        self._differs_in_capture |= step.captured is not None
        run = cast(Runner, step.run or CONV.reference(problem._replace(activation=None)))
        if step.decision is DEFERRED and problem.activation:
            return ConvStep(self, kind, run).activated(problem.activation)._replace(fused_problem=problem)
        return ConvStep(self, kind, run, captured=step.captured and by_kernels(step.captured))

    def torchs_step(self, kind: Pass, first: Tensor, second: Tensor) -> ConvStep:
        problem = self.spec.problem(kind, self.dtype, Layout(first.stride()), Layout(second.stride()), False)
        return ConvStep(self, kind, cast(Runner, CONV.reference(problem)))

    def _step_without_samples(self, kind: Pass) -> ConvStep:
        shape, strides = self._shapes[kind][2], self.spec.result_layout(ROLES[kind][2]).strides

        def run(*given: Tensor | None, save_preact: bool = True, into: Any = ()) -> Sequence[Tensor]:
            dbias = torch.zeros(self.spec.geometry.y_channels, dtype=self.dtype, device=self.device)
            return dbias.new_empty_strided(shape, strides).zero_(), dbias

        return ConvStep(self, kind, run)

    def activation_gradient(
        self, forward: ConvProblem, gradient: Tensor, saved: Tensor, slope: Tensor | None
    ) -> Runner | None:
        """The kernel for the backward pass of a fused step's activation, or None for torch's operators."""
        if slope is not None:
            slopes = forward.slope_tensor.elements
            if (slope.numel(), slope.dtype, slope.device) != (slopes, self.dtype, self.device):
                return None
        if not (self._is_like(self._shapes[forward.kind][2], saved) and self.accepts(gradient, saved, slope)):
            return None
        # A hook on saved tensors may hand back a copy that lies otherwise.
        if Layout.of(saved) != forward.layout(forward.roles[2]):
            return None
        layout = Layout.of(gradient)
        step = self._activation_gradients.get(layout) or self._activation_gradients.miss(
            layout, CONV, ActivationGradient(forward, layout), self.device, self._options
        )
        return step.run

    def forward_step(self, first: Tensor, second: Tensor, bias: Tensor | None) -> ConvStep | None:
        """The step of the call itself, or None if torch should have it and its gradients.

        Where torch has won, the Function would only add Python's cost, to the backward pass too.
        """
        mode = _mode(self.dtype)
        if self._torch_serves_all and not observers and self._is_torchs(mode, first, second):
            return None
        # Forward-mode differentiation is left to torch's activation.
        fused = self._activates and not torch_api.is_in_dual_level()
        # The site's own key holds the strides.
        key = (not first.data_ptr() % VECTOR_BYTES, not second.data_ptr() % VECTOR_BYTES, fused, mode)
        step = self._plans.get(key) or self._plan(key, self.spec.kind, first, second, bias is not None, fused)
        return step if step.captured is None or not gpu.is_capturing(self.device) else step.captured

    def leaves_casts_to_torch(self, first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
        """Whether `by_torch` is due, and can take the tensors uncast: autocast's own casts are quicker."""
        return self._torch_casts and (not self.uses_kernels or self._is_torchs(_mode(dtype), first, second))

    def leaves_all_to_torch(self, first: Tensor, second: Tensor) -> bool:
        """Whether torch has won the call's pass and those of its gradients."""
        return self._is_torchs(_mode(self.dtype), first, second)

    def _is_torchs(self, mode: Mode, first: Tensor, second: Tensor) -> bool:
        has_graph = torch.is_grad_enabled()
        case = (mode, has_graph and first.requires_grad, has_graph and second.requires_grad)
        return case in self._torch_serves_all and not (
            self._differs_in_capture and gpu.is_capturing(self.device)
        )

    def accepts(self, *tensors: Tensor | None) -> bool:
        return eligibility.accepts(tensors, self.device, self.backend)

    def admits(self, kind: Pass, *tensors: Tensor) -> bool:
        """Whether kernels can take the two operands of a pass and its result's gradient as they come back.

        A hook, or an assignment to `.data`, may have put anything in their place since the call's checks.
        """
        for fits in () if torch_api.is_in_mode() else self._guards.get(kind, ()):
            if fits(*tensors):
                return True
        if not (
            self.uses_kernels
            and all(map(self._is_like, self._shapes[kind], tensors))
            and self.accepts(*tensors)
        ):
            return False
        if not torch_api.is_in_mode() and (guard := guard_for(tensors)):
            self._guards[kind] = (guard, *self._guards.get(kind, ()))[:_MOST_GUARDS]
        return True

    def require_operands(self, kind: Pass, first: Tensor, second: Tensor, bias: Tensor | None = None) -> None:
        """Refuses, as torch does, the operands of a pass that are no longer of the call's kind."""
        shapes = self._shapes[kind]
        channels = shapes[1 if kind == "wgrad" else 2][1:2]
        for shape, tensor in zip((*shapes[:2], channels), (first, second, bias), strict=True):
            if tensor is not None and not self._is_like(shape, tensor):
                raise ArgumentError(
                    f"a derivative of this convolution needs a {self.dtype} tensor {list(shape)} on "
                    f"{self.device}, not a {tensor.dtype} tensor {list(tensor.shape)} on {tensor.device}; a "
                    "tangent, a saved-tensor hook or an assignment to .data must keep those"
                )

    def _is_like(self, shape: Shape, tensor: Tensor) -> bool:
        return tensor.dtype is self.dtype and tensor.shape == shape and tensor.device == self.device

    def _note_winner(self, mode: Mode, kind: Pass, is_torch: bool) -> None:
        self._torch_won = self._torch_won | {(mode, kind)} if is_torch else self._torch_won - {(mode, kind)}
        self._torch_serves_all = {
            (mode, *wanted)
            for mode, won in self._torch_won
            for wanted in itertools.product((False, True), repeat=2)
            if won == self.spec.kind
            and all(
                (mode, backward.kind) in self._torch_won
                for backward in schedule(won, None, NeedsGrad(*wanted))
            )
        }


def _activated(
    run: Runner, activation: Activation, *given: Tensor | None, save_preact: bool = True
) -> Sequence[Any]:
    """PyTorch's pass and activation, with the results of a fused kernel."""
    preact, slope = run(*given[:3])[0], given[3] if len(given) > 3 else None
    preact = preact.clone() if preact.storage_offset() else preact
    return activate(preact, activation, slope), preact if activation.needs_preact else None


def _mode(dtype: torch.dtype) -> Mode:
    return dtype is torch.float32 and torch_api.convolutions_use_tf32(), torch_api.is_deterministic()
