"""The operators. Each has a folder here, and a line in `OPS`."""

from typing import Any

from tconv.ops.causal.op import CAUSAL_OP
from tconv.ops.conv.op import CONV
from tconv.ops.conv_norm.op import CONV_NORM
from tconv.ops.pointwise.op import POINTWISE
from tconv.ops.user_kernel.op import USER_KERNEL
from tconv.runtime import fallback
from tconv.runtime.op import Op
from tconv.tuning.task import OfflineTask

OPS: list[Op] = [
    CONV,
    CAUSAL_OP,
    CONV_NORM,
    POINTWISE,
    USER_KERNEL,
]
"""A later one may build on an earlier one, and is asked first whether a workload's layer is its own."""


def op_of(problem: Any) -> Op:
    return next(op for op in reversed(OPS) if isinstance(problem, op.problem_types))


def task_of(problem: Any) -> OfflineTask:
    """That of a layer's pass. Imports Triton."""
    task = op_of(problem).task(problem)
    assert isinstance(task, OfflineTask)
    return task


def pass_names() -> list[str]:
    return list(dict.fromkeys(name for op in OPS for name in op.passes))


def triton_fault() -> str | None:
    """Imports every kernel, and says why if that fails."""
    return next(filter(None, map(fallback.triton_fault, OPS)), None)
