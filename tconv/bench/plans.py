"""The contenders for passes that no public function runs alone: bare plans, and their baselines."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tconv import ops, settings
from tconv.errors import UnsupportedError
from tconv.runtime import eligibility
from tconv.runtime.contenders import Call, Contenders
from tconv.runtime.plan_cache import PlanCache
from tconv.tuning.task import Inputs


def contenders(problems: Sequence[Any], device: torch.device) -> Contenders:
    """A baseline may be only as costly as the pass, so their results are not compared."""
    rows = [(problem, ops.task_of(problem).make_inputs(device)) for problem in problems]

    def in_order(call_of: Callable[[Any, Inputs], Call]) -> Call:
        calls = [call_of(*row) for row in rows]
        return lambda: [call() for call in calls]

    def by_reference(problem: Any, inputs: Inputs) -> Call:
        if (run := ops.op_of(problem).reference(problem)) is None:
            raise UnsupportedError(f"PyTorch has no way to run {ops.task_of(problem)}")
        return functools.partial(run, *inputs)

    def by_tconv(problem: Any, inputs: Inputs) -> Call:
        if not eligibility.serves_at(device, (options := settings.current()).backend):
            return by_reference(problem, inputs)
        step = PlanCache[Any]().miss(None, ops.op_of(problem), problem, device, options, compete=False)
        return functools.partial(step.run, *inputs)

    def by_torch(problem: Any, inputs: Inputs) -> Call:
        return ops.task_of(problem).baseline(inputs) or by_reference(problem, inputs)

    return Contenders(
        functools.partial(in_order, by_tconv), functools.partial(in_order, by_torch), agree=False
    )
