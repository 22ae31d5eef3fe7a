"""The least time that any kernel could take for a pass."""

from typing import Protocol

from tconv.hardware.device import DeviceInfo, rates
from tconv.launch.tensors import Problem


class CostedProblem(Problem, Protocol):
    @property
    def least_bytes(self) -> int:
        """Those of its operands and results, once each."""

    @property
    def multiply_adds(self) -> int: ...

    @property
    def dot_type(self) -> str | None:
        """A dtype's name or "tf32", if tensor cores can do its multiply-adds."""


def floor_us(problem: CostedProblem, info: DeviceInfo) -> float:
    """The time to move each operand and result once, or to do the multiply-adds, whichever is longer."""
    peak = rates(info)
    rate = peak.tensor_multiply_adds if problem.dot_type else peak.float32_multiply_adds
    return max(problem.least_bytes / peak.memory_bytes, problem.multiply_adds / rate)
