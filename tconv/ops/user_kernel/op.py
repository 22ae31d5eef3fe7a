"""Users' own kernels as an operator. A workload cannot describe one, so it has no layers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tconv.cache.key import Key
from tconv.launch.family import Family
from tconv.ops.user_kernel.keys import KernelKey
from tconv.runtime.op import Op
from tconv.tuning.task import Task


@dataclasses.dataclass(frozen=True)
class UserKernel(Op[Any]):
    """Its problem is a `KernelCall`, with live arguments."""

    problem_types = ()

    def key(self, problem: Any) -> KernelKey:
        return problem.key

    def families(self) -> Sequence[Family]:
        """None that could be known before the user's module is imported."""
        return ()

    def is_out_of_sight(self, key: Key) -> bool:
        return isinstance(key, KernelKey)

    def task(self, problem: Any) -> Task:
        from tconv.ops.user_kernel.task import KernelTask

        return KernelTask(problem)


USER_KERNEL = UserKernel()
