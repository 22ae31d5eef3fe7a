"""Where a site gets its kernels. This is the first step of a call that imports Triton."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from tconv.errors import UnsupportedError
from tconv.launch.layout import Layout
from tconv.ops.causal.problem import BACKWARD, CausalProblem
from tconv.ops.conv.problem import ConvProblem, ConvSpec
from tconv.ops.conv_norm.problem import ConvNormProblem
from tconv.runtime import eligibility
from tconv.settings import Options


class Compute(Protocol):
    """A `Plan`, or torch in its place. It takes and returns a problem's `tensors`; an absent one is None."""

    def __call__(self, *given: Tensor | None, lean: bool = False) -> Sequence[Tensor]: ...


Planner = Callable[[ConvSpec, ConvProblem, torch.device, Options], tuple[Compute | None, bool]]
"""Gives a problem's kernels, or None for torch, and whether that answer may be kept."""


def ask_policy(
    spec: ConvSpec, problem: ConvProblem, device: torch.device, options: Options
) -> tuple[Compute | None, bool]:
    """The usual planner."""
    if not is_triton_usable(options):
        return None, True
    from tconv.ops.conv.task import ConvTask
    from tconv.tuning import policy

    return _as_compute(*policy.run_for(ConvTask(problem, spec), device, options))


def plan_activation_gradient(
    forward: ConvProblem, gradient: Layout, device: torch.device, options: Options
) -> tuple[Compute | None, bool]:
    """The same for the backward pass of a fused activation."""
    from tconv.ops.conv.kernels.activation_gradient import ActivationGradient
    from tconv.ops.conv.task import ActivationGradientTask
    from tconv.tuning import policy

    task = ActivationGradientTask(ActivationGradient(forward, gradient))
    return _as_compute(
        *policy.unraced_run_for(task, device, options, "the kernel for its activation's gradient")
    )


def plan_backward(
    spec: ConvSpec, problem: CausalProblem, device: torch.device, options: Options
) -> tuple[Compute | None, bool]:
    """The same for a layer's one-pass backward. None leaves it to the pair of passes."""
    if not is_triton_usable(options):
        return None, True
    from tconv.eager import contest
    from tconv.ops.causal.task import BackwardTask

    return _as_compute(*contest.run_for(BackwardTask(problem, spec), device, options))


def plan_short_pass(
    problem: CausalProblem, device: torch.device, options: Options
) -> tuple[Compute | None, bool]:
    """The same for a pass of `tconv.causal`, which is never raced."""
    if not is_triton_usable(options):
        return None, True
    from tconv.ops.causal.task import CausalTask
    from tconv.tuning import policy

    task = CausalTask(problem)
    tuned = policy.tuned_choice(task, device, options) if problem.kind == BACKWARD else None
    return _as_compute(*policy.unraced_run_for(task, device, options, "its causal kernel", tuned))


def plan_fused_pass(
    problem: ConvNormProblem, device: torch.device, options: Options
) -> tuple[Compute | None, bool]:
    """The same for a layer with its norms. It has won its race before the graph was built round it."""
    if not is_triton_usable(options):
        return None, True
    from tconv.ops.conv_norm.task import ConvNormTask
    from tconv.tuning import policy

    task = ConvNormTask(problem)
    tuned = policy.tuned_choice(task, device, options)
    return _as_compute(*policy.unraced_run_for(task, device, options, "its fused kernel", tuned))


def _as_compute(plan: Callable[..., object] | None, cacheable: bool) -> tuple[Compute | None, bool]:
    """Python calls a bound method sooner than an object."""
    return None if plan is None else cast(Compute, plan.__call__), cacheable  # type: ignore[operator]


def is_triton_usable(options: Options) -> bool:
    """Warns once if it is not. Under `backend="triton"`, True or an error."""
    if fault := triton_fault():
        if options.backend == "triton":
            raise UnsupportedError(f'backend="triton" cannot serve: {fault}')
        if options.strict:
            raise UnsupportedError(f"strict is set, and no kernel can serve: {fault}")
        _warn_once(f"tconv leaves every layer to torch: {fault}")
    return fault is None


@functools.cache
def triton_fault() -> str | None:
    """Imports Triton and the kernels, and says why if that fails."""
    if not eligibility.has_triton():
        return "Triton is not installed"
    try:
        from tconv.ops.conv import task as tasks  # noqa: F401
    except Exception as error:  # A half-removed Triton, or a frozen program that lacks the kernels' source.
        return f"Triton does not load the kernels ({type(error).__name__}: {error}); `tconv doctor` says more"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
