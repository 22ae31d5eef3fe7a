"""What a bare problem's task offers, and the race's check of whatever computes one."""

import torch

from tconv.ops import OPS, task_of
from tconv.ops.conv.kernels import activation_gradient
from tconv.tuning import check

CPU = torch.device("cpu")
ALL_FAMILIES = [family for op in OPS for family in op.families()]
FAMILIES = [
    family
    for family in ALL_FAMILIES
    if family is not activation_gradient.FAMILY
    and set(family.scope.passes) <= {"fprop", "dgrad", "wgrad", "backward"}
]
"""Those that may serve a plain convolution's passes."""


def families_for(problem):
    return task_of(problem).families


def default_candidate(problem, info):
    return task_of(problem).default(info)


def all_candidates(problem, info):
    return task_of(problem).candidates(info)


def require_right(problem, run, inputs=None):
    """`run` is a plan, or a function from the inputs to the results by name."""
    task = task_of(problem)
    inputs = inputs or task.make_inputs(CPU)
    check.require_right(task, run, inputs, run.trial(inputs) if hasattr(run, "trial") else run(*inputs))
