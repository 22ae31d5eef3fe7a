"""Checks and times configs on a GPU, with torch as the one to beat."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence

import torch

from tconv import gpu, reference
from tconv.cache.entry import Entry
from tconv.errors import KernelError
from tconv.kernels.activation_gradient import GradientPlan
from tconv.kernels.family import Choice
from tconv.kernels.plan import Plan
from tconv.problem import Operation, Problem
from tconv.tuning.check import Scratch
from tconv.tuning.entries import entry_for
from tconv.tuning.timing import time_calls

log = logging.getLogger("tconv")

MARGIN = 0.05
"""torch keeps the entry unless a kernel is faster by this share, which is more than the noise."""

# Measured on a CPU: what a Python autograd.Function and a memo cost the host beyond a bare launch.
# torch's operators pay none of it, and it decides the layers that the host cannot feed fast enough.
_WRAPPER_US = 20.0
_TRIAL_ROUNDS = 7
_FINAL_ROUNDS = 25


class Track:
    """One problem's scratch tensors on one GPU. Use it inside `isolated()`."""

    def __init__(self, operation: Operation, problem: Problem, where: torch.device) -> None:
        self.problem, self.where, self.device = problem, where, gpu.describe(where)
        self.failures: list[str] = []
        self._scratch = Scratch(problem, where)
        self._operands = self._scratch.operands
        rival = reference.layer(operation) if problem.activation else reference.bind(operation, problem.kind)
        self._rival = functools.partial(rival, *self._operands[:4])
        self._gradient_is_due = bool(problem.activation) and (problem.bias or self._scratch.slope is not None)

    def checked_plan(self, choice: Choice) -> Plan | None:
        """The plan if it compiles, fits and is right. Otherwise the reason joins `failures`."""
        try:
            return self._require_right(choice)
        except KernelError as error:
            self.failures.append(f"{choice}: {error}")
            log.info("rejected %s", self.failures[-1])
            return None

    def quick_time(self, choice: Choice) -> float:
        """The device's time in microseconds. Raises KernelError, untimed, for a choice that fails."""
        call = functools.partial(self._require_right(choice), *self._operands)
        return time_calls([call], self.where, _TRIAL_ROUNDS)[0].device_us

    def _require_right(self, choice: Choice) -> Plan:
        plan = Plan(self.problem, choice, self.device, self.where)
        self._scratch.require_right(functools.partial(plan, poison=True))
        if self._gradient_is_due:
            layout = self.problem.layout(self.problem.roles[2])
            self._scratch.require_right_gradient(
                lambda small: GradientPlan(small, layout, self.device, self.where)
            )
            self._gradient_is_due = False
        return plan

    def final(self, choices: Sequence[Choice], trials: int) -> Entry:
        """Times the choices that pass their check in turns with torch, and names the winner."""
        plans = [plan for choice in choices if (plan := self.checked_plan(choice))]
        calls = [self._rival, *(functools.partial(plan, *self._operands) for plan in plans)]
        rival, *timings = time_calls(calls, self.where, _FINAL_ROUNDS)
        # Host and device work side by side, so in a stream of calls the slower one sets the pace.
        torch_us = max(rival)
        if not plans:
            entry = entry_for(self.problem, self.device, "measured", None, trials)
            return entry._replace(torch_us=torch_us, note=self.failures[-1] if choices else None)
        times = [
            (max(timing.device_us, timing.host_us + _WRAPPER_US), timing.device_us) for timing in timings
        ]
        best = times.index(min(times))
        entry = entry_for(self.problem, self.device, "measured", plans[best].choice, trials)
        winner = "triton" if times[best][0] < torch_us * (1 - MARGIN) else "torch"
        return entry._replace(winner=winner, triton_us=times[best][0], torch_us=torch_us)


@contextlib.contextmanager
def isolated(where: torch.device) -> Iterator[None]:
    """Keeps tuning out of the caller's autograd graph, and the caller's autocast out of tuning."""
    with torch.no_grad(), torch.autocast(where.type, enabled=False):
        yield
