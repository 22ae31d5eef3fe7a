"""Searches the configs of a recorded call. Every launch is in a worker, under a time limit."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import torch

from tconv import settings
from tconv.adoption import recording, stored_calls
from tconv.adoption.report import Row, gain_of
from tconv.cache.store import Store
from tconv.errors import KernelError
from tconv.ops.user_kernel import widening
from tconv.ops.user_kernel.sample import LaunchGrid
from tconv.ops.user_kernel.selection import Call
from tconv.tuning.tuner import MEASURED_TRIALS


class Search(NamedTuple):
    device: torch.device
    store: Store
    is_wider: bool
    trials: int | None
    timeout: float
    deadline: float


def tune(path: Path, header: recording.Header, search: Search) -> Row:
    """Raises OutOfTimeError if the deadline comes before the kernel's own configs are all tried."""
    selection, call, grids = stored_calls.rebuilt(header, recording.contents_of(path, header), search.device)
    trials, home = search.trials or call.spec.trials, header.kernel.module
    spec = dataclasses.replace(call.spec, trials=trials, isolate=True, timeout=search.timeout, home=home)
    call = call._replace(spec=spec)
    options = settings.current()._replace(cache=str(search.store.path), on_miss="tune", strict=False)
    kernel_call = call.for_trials(grids)
    decision = selection.chooser(call, kernel_call, options, deadline=search.deadline).choose()
    if decision.has_failed:
        raise KernelError(decision.reason)
    row = Row.of(call.key, decision)
    if decision.findings and decision.findings.is_vacuous:
        row.note = "nothing is stored, since the recorded values are zeros or NaN; record real data"
    elif search.is_wider:
        number = kernel_call.candidates.index(decision.candidate)
        _widen(row, call, number, grids[number], search)
    return row


def _widen(row: Row, call: Call, number: int, grid: LaunchGrid | str, search: Search) -> None:
    """Adds the search round the winner of the kernel's own list to its row."""
    configs = widening.configs_round(call.configs[number], call.spec.function, call.binary_of)
    trials = min(search.trials or MEASURED_TRIALS, len(configs))
    entry = widening.entry_at(call.wider_key, search.device, search.store)
    if entry is None or entry.trials < trials:
        wider = call._replace(
            spec=dataclasses.replace(call.spec, trials=trials), configs=configs, key=call.wider_key
        )
        kernel_call = wider.for_trials([grid] * len(configs))
        decision = widening.search(
            kernel_call, call.binary_of(configs[0]), search.device, search.store, search.deadline
        )
        row.tried = (row.tried or 0) + len(decision.times or ())
        row.disagreed = (row.disagreed or 0) + decision.mismatches
        row.note, entry = decision.reason, decision.entry
    if entry and entry.config:
        row.config, row.note, row.device, row.wider_gain = (
            entry.config,
            entry.note,
            entry.device,
            gain_of(entry),
        )
        row.gain = (row.gain or (1 if len(call.configs) == 1 else 0)) * (row.wider_gain or 1) or None
        if entry.trials < trials:
            row.note = f"{row.note}, after {entry.trials} of {trials} trials"
