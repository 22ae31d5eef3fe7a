"""Tasks for bare problems, and the race's check of whatever computes one."""

import torch

from tconv.ops.conv.problem import ConvSpec
from tconv.ops.conv.task import ConvTask
from tconv.tuning import check

CPU = torch.device("cpu")


def task_of(problem):
    return ConvTask(problem, ConvSpec(problem.kind, problem.geometry, (), problem.activation))


def require_right(problem, run, inputs=None):
    """`run` is a plan, or a function from the inputs to the results by name."""
    task = task_of(problem)
    inputs = inputs or task.make_inputs(CPU)
    check.require_right(task, run, inputs, run.trial(inputs) if hasattr(run, "trial") else run(*inputs))
