"""What a caller keeps of its decisions, so that a warm call only looks its step up."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

from tconv.hardware import gpu
from tconv.runtime import eligibility, fallback
from tconv.runtime.bind import Step, bind
from tconv.runtime.decision import Decision
from tconv.runtime.deferral import DEFERRED, Lookup, deferrals
from tconv.runtime.observers import ObservedCall, hidden, observers, watched
from tconv.runtime.op import Op
from tconv.runtime.select import select
from tconv.settings import Options
from tconv.tracing import never_traced

_Step = TypeVar("_Step")


class PlanCache(Generic[_Step]):
    """Use it as `plans.get(key) or plans.miss(key, ...)`. The key is the caller's own, so it can be cheap.

    It must tell apart all that the problem and the options depend on. Every pass comes through here, so this
    is also where observers learn who serves it, and where `warm_up` puts its lookup off.
    """

    def __init__(self, most: int = 4096) -> None:
        self._most = most
        self._steps: dict[Hashable, Step] = {}
        self._adapted: dict[Hashable, _Step] = {}

    def get(self, key: Hashable) -> _Step | None:
        return None if observers else self._adapted.get(key)

    def clear(self) -> None:
        self._adapted.clear()
        self._steps.clear()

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
        lookup = Lookup(op, problem, device, options, compete)
        if (step := self._steps.get(key)) is None:
            settle = functools.partial(self._settle, key, lookup, adapt)
            if (deferral := deferrals[-1:]) and _may_wait(lookup):
                deferral[0].add((self, key), lookup, lambda: settle().decision)
                step = Step(op.reference(problem), DEFERRED)
            else:
                step = settle()
        if observers:
            step = (
                step.captured if step.captured and gpu.is_capturing(device) else step._replace(captured=None)
            )
            where = ObservedCall((), device, options.backend)
            step = step._replace(run=watched(op, problem, step.decision, step.run, where))
        return adapt(step)

    def _settle(self, key: Hashable, lookup: Lookup, adapt: Callable[[Step], Any]) -> Step:
        with hidden():
            step = _step_for(*lookup)
        if step.decision.cacheable:
            if len(self._steps) >= self._most:
                self.clear()  # Unlike picking a key to drop, this is safe among threads.
            self._adapted[key], self._steps[key] = adapt(step), step
        return step


def _may_wait(lookup: Lookup) -> bool:
    """A graph that is being captured would keep PyTorch for ever."""
    device = lookup.device
    is_served = device.type == "cuda" and eligibility.serves_at(device, lookup.options.backend)
    return is_served and not gpu.is_capturing(device)


def _step_for(op: Op, problem: Any, device: torch.device, options: Options, compete: bool) -> Step:
    if reason := eligibility.why_not_at(device, options.backend):
        return Step(op.reference(problem), Decision(None, reason))
    decision = select(op, problem, device, options, compete=compete)
    fallback.warn_of_miss(decision, op, problem, options)
    step = bind(op, problem, decision, device, options)
    if decision.candidate or options.objective != "auto":
        return step
    # A replayed graph costs the host nothing. Its kernel is checked now, since it cannot be then.
    options = options._replace(objective="device")
    captured = bind(op, problem, select(op, problem, device, options, compete=compete), device, options)
    return step._replace(
        decision=step.decision._replace(cacheable=captured.decision.cacheable),
        captured=captured if captured.decision.candidate else None,
    )
