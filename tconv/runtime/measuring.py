"""The race or the search that a call runs on a miss."""

import torch

from tconv.cache.entry import Entry
from tconv.cache.store import Store
from tconv.errors import TransientError
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.runtime import fallback, serving, validation
from tconv.tuning import entries
from tconv.tuning.race import Race, isolated
from tconv.tuning.task import OfflineTask, Task
from tconv.tuning.waiting import waiting_for


def measure(task: Task, device: torch.device, store: Store, searches: bool) -> str:
    """Gives the store an entry, unless that fails. Returns the reason for the decision that follows."""
    assert isinstance(task, OfflineTask)
    info, doubt = gpu.describe(device), None
    candidates = entries.first_candidates(task, info, store)
    candidates = [
        candidate for candidate in candidates if not entries.has_crashed(candidate, task, info, store)
    ]
    if not (candidates or searches):
        return fallback.leave_to_torch(task, serving.CRASHED)
    gpu.synchronize(device)  # An error of the caller's own earlier work comes out here, as it is.
    try:
        if searches:
            from tconv.tuning.tuner import Measuring

            # With no journal to own, ranks that miss together need not wait for each other.
            with waiting_for(f"searching the configs of {task}"), Measuring(device, store=store) as tuner:
                entry = tuner.tune(task, store.entries(), tuner.default_trials)
        else:
            with waiting_for(f"compiling kernels for {task}, to race them"), isolated(device):
                race = Race(task, device)
                entry, doubt = race.final(candidates, len(candidates)), race.doubt
            if doubt and entry.family is None:
                raise TransientError(doubt)
            if fastest := entries.candidate_in(entry, task, info):
                validation.note_valid(task, fastest, device, store)
    except Exception as error:
        return fallback.after_error(error, "no kernel could be tried", task, device, store)
    _keep(entry, task, info, store, in_memory=bool(doubt))
    if entry.family is None:
        return fallback.leave_to_torch(task, entry.note or "no kernel can serve")
    return f"just measured, and not stored: {doubt}" if doubt else "just measured"


def _keep(entry: Entry, task: Task, info: DeviceInfo, store: Store, in_memory: bool) -> None:
    """Of ranks that race together, all take the entry that was stored first."""
    if (held := entries.tuned_entry(task, info, store)) and held.trials >= entry.trials:
        return

    def replaces(other: Entry) -> bool:
        # One whose kernel does not take this problem was made for another problem of the same key.
        is_anothers = other.family and all(family.name != other.family for family in task.families)
        return entry.supersedes(other) and not is_anothers

    (store.remember if in_memory else store.put)(entry, replaces)
