"""What a caller keeps of its decisions, so that a warm call only looks its step up."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from tconv.runtime import fallback
from tconv.runtime.bind import Step, bind
from tconv.runtime.op import Op
from tconv.runtime.select import select
from tconv.settings import Options
from tconv.tracing import never_traced

_Step = TypeVar("_Step")


class PlanCache(dict[Hashable, _Step]):
    """Use it as `plans.get(key) or plans.miss(key, ...)`. The key is the caller's own, so it can be cheap.

    It must tell apart all that the problem and the options depend on.
    """

    def __init__(self, most: int = 4096) -> None:
        self._most = most

    @never_traced
    def miss(
        self,
        key: Hashable,
        op: Op,
        problem: Any,
        device: torch.device,
        options: Options,
        *,
        compete: bool = True,
        adapt: Callable[[Step], Any] = lambda step: step,
    ) -> _Step:
        """Selects and binds, and keeps the step if that is final. `adapt` makes it the caller's own type."""
        decision = select(op, problem, device, options, compete=compete)
        fallback.warn_of_miss(decision, op, problem, options)
        step = bind(op, problem, decision, device, options)
        if decision.candidate is None and options.objective == "auto":
            # A replayed graph costs the host nothing. Its kernel is checked now, since it cannot be then.
            options = options._replace(objective="device")
            captured = bind(
                op, problem, select(op, problem, device, options, compete=compete), device, options
            )
            step = step._replace(
                decision=step.decision._replace(cacheable=captured.decision.cacheable),
                captured=captured if captured.decision.candidate else None,
            )
        adapted = adapt(step)
        if step.decision.cacheable:
            if len(self) >= self._most:
                self.clear()  # Unlike picking a key to drop, this is safe among threads.
            self[key] = adapted
        return adapted
