"""`explain`: who serves each layer and pass of a step, and why."""

import contextlib
from collections.abc import Iterator
from typing import overload

import torch

from tconv import ops, settings
from tconv.cache.store import open_store
from tconv.errors import UnsupportedError
from tconv.hardware import device as devices
from tconv.hardware.device import DeviceInfo
from tconv.models import cuda_graphs, running
from tconv.models.interception import observing
from tconv.models.keeping import untouched
from tconv.models.summary import Summary
from tconv.models.tally import Decide, Tally
from tconv.runtime import eligibility
from tconv.runtime.bind import foresee
from tconv.runtime.decision import Decision
from tconv.runtime.observers import ObservedPass
from tconv.runtime.select import cards_of, lenient, on_miss_of


@overload
def explain(*, target: str | None = None) -> contextlib.AbstractContextManager[Summary]: ...
@overload
def explain(model: running.Runnable, batch: object, *, target: str | None = None) -> Summary: ...
def explain(
    model: running.Runnable | None = None, batch: object = running.NO_BATCH, *, target: str | None = None
) -> Summary | contextlib.AbstractContextManager[Summary]:
    """Gives a report to print: the time that tconv saves in a step, and who serves each pass.

    `with explain() as report:` observes the step that the block runs. `explain(model, batch)` runs one, and
    leaves the model and the batch as they were. With a `target`, such as "sm_90", PyTorch serves, nothing is
    raced, and the report has the plan for that architecture.
    """
    info = None if target is None else _card_of(target)
    if running.is_a_block("explain", model, batch):
        return _planning(None, info) if info else reporting(None)
    assert model is not None
    options, root = settings.current(), running.module_of(model)
    with untouched(root):
        if info:
            with _planning(model, info) as report:
                running.forward(model, batch)
            return report
        if not options.strict and on_miss_of(options) != "error":
            return of_a_step(model, batch)

        def error_if_any(observed: ObservedPass, device: torch.device) -> None:
            if observed.decision:
                foresee(ops.op_of(observed.problem), observed.problem, device, options)

        with settings.options(**lenient(options)._asdict()):
            return of_a_step(model, batch, error_if_any)


def of_a_step(model: running.Runnable, batch: object, decide: Decide = lambda *_: None) -> Summary:
    """For a model that is `untouched`."""
    with reporting(model, decide) as report:
        running.step(model, batch)
    return report


@contextlib.contextmanager
def reporting(
    model: running.Runnable | None,
    decide: Decide = lambda *_: None,
    verb: str = "saves",
    info: DeviceInfo | None = None,
) -> Iterator[Summary]:
    """The report is filled in as the block ends, with what has run so far if it raises."""
    root, options = None if model is None else running.module_of(model), settings.current()
    report, tally = Summary(), Tally(root, is_planning=info is not None)
    try:
        with observing(tally.observe), cuda_graphs.before("replay", tally.count_replay):
            yield report
    finally:
        findings = tally.findings(options, decide)
        if root is model and not tally.replays:  # A method is not meant to run every layer.
            findings += tally.idle_layers()
        report.fill(findings, verb, info, tally.replays)


@contextlib.contextmanager
def _planning(model: running.Runnable | None, info: DeviceInfo) -> Iterator[Summary]:
    options = settings.current()

    def planned(observed: ObservedPass, _: torch.device) -> Decision:
        if options.backend == "torch":
            return Decision(None, eligibility.TURNED_OFF)
        return foresee(ops.op_of(observed.problem), observed.problem, info, options)

    with reporting(model, planned, "would save", info) as report, settings.options(backend="torch"):
        yield report


def _card_of(target: str) -> DeviceInfo:
    """A GPU of that architecture that the cache has entries for, or else the target itself."""
    info = devices.target(target)
    if fault := ops.triton_fault():
        raise UnsupportedError(f"a plan for a target needs the kernels, and {fault}")
    return cards_of(info, open_store(settings.current().cache))[0]
