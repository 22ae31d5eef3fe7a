"""Tasks for bare problems, and the race's check of whatever computes one."""

import torch

from tconv.conv.problem import Operation
from tconv.dispatch.tasks import ConvolutionTask
from tconv.tuning import check

CPU = torch.device("cpu")


def task_of(problem):
    return ConvolutionTask(problem, Operation(problem.kind, problem.geometry, (), problem.activation))


def require_right(problem, run, inputs=None):
    """`run` is a plan, or a function from the inputs to the results by name."""
    task = task_of(problem)
    inputs = inputs or task.make_inputs(CPU)
    check.require_right(task, run, inputs, run.trial(inputs) if hasattr(run, "trial") else run(*inputs))
