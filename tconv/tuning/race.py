"""Checks and times configs on a GPU, with torch as the one to beat."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tconv.cache.entry import Entry
from tconv.conv import reference
from tconv.conv.problem import Operation, Problem
from tconv.errors import CrashError, KernelError, PassingError
from tconv.hardware import gpu
from tconv.kernels.activation_gradient import GradientPlan
from tconv.kernels.plan import Plan
from tconv.launch.family import Choice
from tconv.launch.guards import Guards
from tconv.tuning.check import Scratch, require_right_gradient
from tconv.tuning.entries import entry_for
from tconv.tuning.timing import device_times

log = logging.getLogger("tconv")

BUSY = "its times vary too much to be kept, as they do while other work shares the GPU"

_TRIAL_ROUNDS = 7
_FINAL_ROUNDS = 25


class Track:
    """One problem's scratch tensors on one GPU. Use it inside `isolated()`."""

    def __init__(self, operation: Operation, problem: Problem, where: torch.device) -> None:
        self.problem, self.where, self.device = problem, where, gpu.describe(where)
        self.failures: list[str] = []
        self.doubt: str | None = None
        """Why the last final's entry must not be stored: something went wrong that may pass."""
        self._scratch = Scratch(problem, where)
        self._rival = (
            reference.layer(operation) if problem.activation else reference.bind(operation, problem.kind)
        )

    def require_right(self, choice: Choice) -> Plan:
        """The plan if it compiles, fits and is right. Otherwise raises KernelError or CrashError."""
        plan = Plan(self.problem, choice, self.device, self.where)
        guards = Guards()
        run = functools.partial(_run_guarded, plan, guards, str(choice))
        self._scratch.require_right(run, guards.allocate, plan.uses_tf32)
        return plan

    def checked_plan(self, choice: Choice) -> Plan | None:
        """The same, but a KernelError's reason joins `failures`."""
        try:
            return self.require_right(choice)
        except KernelError as error:
            self.failures.append(f"{choice}: {error}")
            if isinstance(error, PassingError):
                self.doubt = self.failures[-1]
            log.info("rejected %s", self.failures[-1])
            return None

    def quick_time(self, choice: Choice) -> float:
        """The device's time in microseconds. Raises KernelError, untimed, for a choice that fails."""
        call = functools.partial(self.require_right(choice), *self._scratch.operands())
        with _blamed(self.where, [str(choice)]):
            (time,) = device_times([call], self.where, _TRIAL_ROUNDS)
        if not time.is_steady:
            raise PassingError(BUSY)
        return time.median

    def final(self, choices: Sequence[Choice], trials: int) -> Entry:
        """Times the choices that pass their check in turns with torch. The entry has the fastest."""
        self.doubt = None
        plans = [plan for choice in choices if (plan := self.checked_plan(choice))]
        operands = self._scratch.operands()
        calls = [functools.partial(self._rival, *operands[:4])]
        calls[0]()  # A crash of torch's own is not to be laid on a kernel.
        calls += [functools.partial(plan, *operands) for plan in plans]
        with _blamed(self.where, [str(plan.choice) for plan in plans]):
            rival, *times = device_times(calls, self.where, _FINAL_ROUNDS)
        if not all(time.is_steady for time in (rival, *times)):
            self.doubt = self.doubt or BUSY
        conditions: dict[str, Any] = {
            "torch_us": rival.median,
            "cudnn_benchmark": bool(torch.backends.cudnn.benchmark),
        }
        if not plans:
            entry = entry_for(self.problem, self.device, "measured", None, trials)
            return entry._replace(**conditions, note=self.failures[-1] if choices else None)
        best, plan = min(zip(times, plans, strict=True), key=lambda pair: pair[0].median)
        noise_us = (best.high - best.median) + (rival.median - rival.low)
        entry = entry_for(self.problem, self.device, "measured", plan.choice, trials)
        entry = entry._replace(**conditions, triton_us=best.median, noise_us=noise_us)
        return entry._replace(winner="triton" if entry.kernel_wins("auto") else "torch")


def require_right_gradient_plan(plan: GradientPlan) -> None:
    """The check of `Track.require_right`, for the backward pass of an activation."""
    run = functools.partial(_run_guarded, plan, Guards(), GradientPlan.NAME)
    require_right_gradient(plan.problem, plan.gradient, plan.where, run)


@contextlib.contextmanager
def isolated(where: torch.device) -> Iterator[None]:
    """Keeps tuning out of the caller's autograd graph, and the caller's autocast out of tuning."""
    with torch.no_grad(), torch.autocast(where.type, enabled=False):
        yield


def _run_guarded(plan: Any, guards: Guards, name: str, *operands: Any) -> Any:
    with _blamed(plan.where, [name]):
        results = plan.allocating(guards.allocate)(*operands, poison=True)
    guards.require_intact()
    return results


@contextlib.contextmanager
def _blamed(where: torch.device, kernels: list[str]) -> Iterator[None]:
    """Names these kernels if the GPU crashes in the block. A GPU reports a crash at some later call."""
    gpu.synchronize(where)
    try:
        yield
        gpu.synchronize(where)
    except RuntimeError as error:
        if kernels and gpu.is_crash(error):
            cause = str(error).strip().splitlines()[0]
            raise CrashError(f"tconv's kernel {' or '.join(kernels)} crashed: {cause}", kernels) from error
        raise
