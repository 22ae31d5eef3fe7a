"""`warm_up`: all that a first step would wait for, done at once and with progress."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, overload

import torch

from tconv import ops, terminal
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.launch.launch import Launch
from tconv.models import cuda_graphs, explanation, running
from tconv.models.keeping import untouched
from tconv.models.summary import Summary
from tconv.runtime import fallback
from tconv.runtime.decision import Decision
from tconv.runtime.deferral import DEFERRED, Deferral, Lookup, Pending, deferrals
from tconv.runtime.observers import ObservedPass, hidden
from tconv.runtime.select import lenient, select
from tconv.tuning import waiting

_Outcomes = dict[tuple[Any, torch.device], Decision]
"""For each problem that was put off."""


@overload
def warm_up() -> contextlib.AbstractContextManager[Summary]: ...
@overload
def warm_up(model: running.Runnable, batch: object) -> Summary: ...
def warm_up(
    model: running.Runnable | None = None, batch: object = running.NO_BATCH
) -> Summary | contextlib.AbstractContextManager[Summary]:
    """Compiles the kernels of a step in parallel, and races them. It gives a report, as `explain` does.

    In `with warm_up():` the step runs once, with its real effects, and PyTorch serves what is not ready. The
    work is done as the block ends. `warm_up(model, batch)` runs steps of its own, and leaves the model and
    the batch as they were.
    """
    if running.is_a_block("warm_up", model, batch):
        return _warming(None)
    assert model is not None
    with untouched(running.module_of(model)):
        with _warming(model):
            running.step(model, batch, for_any_loss=True)
        return explanation.of_a_step(model, batch)


@contextlib.contextmanager
def _warming(model: running.Runnable | None) -> Iterator[Summary]:
    outcomes: _Outcomes = {}
    deferral = Deferral({}, functools.partial(_prepare, outcomes))

    def catch_up() -> None:
        pending = [deferral.pending.pop(key) for key in list(deferral.pending)]
        deferral.prepare(pending)

    def outcome(observed: ObservedPass, device: torch.device) -> Decision | None:
        return outcomes.get((observed.problem, device)) if observed.decision is DEFERRED else None

    with explanation.reporting(model, outcome, "will save") as report, waiting.expected():
        deferrals.append(deferral)
        try:
            with cuda_graphs.before("capture_begin", catch_up):
                yield report
        finally:
            deferrals[:] = [other for other in deferrals if other is not deferral]
        catch_up()


def _prepare(outcomes: _Outcomes, pending: Sequence[Pending]) -> None:
    if not pending:
        return
    lookups = [each.lookup for each in pending]
    for device in dict.fromkeys(lookup.device for lookup in lookups):
        _compile([lookup for lookup in lookups if lookup.device == device], gpu.describe(device))
    # A thread that redraws the bar would disturb the timings.
    with terminal.progress_bar(animated=False) as bar, hidden():
        line = bar.add_task("", total=len(pending))
        for lookup, settle, unless in pending:
            bar.advance(line)
            if unless and outcomes.get((unless.problem, unless.device), DEFERRED).candidate:
                continue
            if found := lookup.op.pass_of(lookup.problem):
                bar.update(line, description=f"{found[0].shape_name} {found[1]}", refresh=True)
            outcomes[lookup.problem, lookup.device] = settle()
        bar.update(line, description=f"passes that are ready: {len(pending)}")


def _compile(lookups: Sequence[Lookup], info: DeviceInfo) -> None:
    if any(fallback.triton_obstacle(op, lookups[0].options) for op in ops.OPS):
        return
    from tconv.workloads import compiling  # Imports Triton.

    compiling.compile_all([launch for lookup in lookups for launch in _launches(lookup, info)], info)


def _launches(lookup: Lookup, info: DeviceInfo) -> Iterator[Launch]:
    """Those of its race or else of its winner, and of the passes that it will be weighed against."""
    from tconv.launch.plan import launches_for

    op, problem, _, options, compete = lookup
    decision = select(op, problem, info, lenient(options)._replace(objective="device"), compete=compete)
    for candidate in decision.to_compile:
        yield from launches_for(problem, candidate, info)
    if compete and decision.to_race and (unfused := op.unfused(problem)):
        for part_op, part in (*unfused.parts, *(required[1:] for required in unfused.requires)):
            yield from _launches(lookup._replace(op=part_op, problem=part), info)
