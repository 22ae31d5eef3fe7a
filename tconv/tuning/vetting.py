"""Checks each binary once in a process, before it first serves a call.

An entry names a config, and one config is several binaries, by the alignment of a call's sizes.
"""

from collections.abc import Callable, Sequence

import torch

from tconv.conv.problem import Operation, Problem
from tconv.hardware import gpu
from tconv.kernels import activation_gradient
from tconv.kernels.activation_gradient import GradientPlan
from tconv.kernels.plan import Plan, launches_for
from tconv.launch.launch import Launch
from tconv.launch.triton_api import binaries
from tconv.tuning import race


class Vetted:
    """The binaries that have given right values on one GPU."""

    def __init__(self, where: torch.device) -> None:
        self._where, self._binaries = where, set[object]()

    def has(self, launches: Sequence[Launch]) -> bool:
        return self._binaries.issuperset(binaries(launches))

    def add(self, launches: Sequence[Launch]) -> None:
        self._binaries.update(binaries(launches))

    def check(self, operation: Operation, plan: Plan) -> None:
        """Raises KernelError or CrashError unless the plan's binaries are right."""
        device = gpu.describe(self._where)
        small = _fewest_samples(plan.problem, lambda own: launches_for(own, plan.choice, device))
        with race.isolated(self._where):
            race.Track(operation, small, self._where).require_right(plan.choice)
        self.add(plan.launches)

    def check_gradient(self, plan: GradientPlan) -> None:
        device, layout = gpu.describe(self._where), plan.gradient
        small = _fewest_samples(
            plan.problem, lambda own: activation_gradient.launches_for(own, layout, device)
        )
        with race.isolated(self._where):
            race.require_right_gradient_plan(GradientPlan(small, layout, device, self._where))
        self.add(plan.launches)


def _fewest_samples(problem: Problem, launches_of: Callable[[Problem], Sequence[Launch]]) -> Problem:
    """The problem on two samples, or on more where two would run other binaries.

    They may, where the batch decides a weight gradient's splits or the width of the offsets.
    """
    wanted, batch = binaries(launches_of(problem)), 2
    while batch < problem.geometry.batch:
        small = problem._replace(geometry=problem.geometry._replace(batch=batch))
        if binaries(launches_of(small)) == wanted:
            return small
        batch *= 2
    return problem
