"""Between a task's choices and the cache's entries, which know kernels only by name."""

import difflib
import heapq
import math
import re
from collections.abc import Iterable

from tconv.cache import crashes
from tconv.cache.entry import Entry
from tconv.cache.store import Store
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate
from tconv.tuning.task import Task
from tconv.version import is_installed, library_versions

_MOST_LOOKS = 64


def entry_for(task: Task, device: DeviceInfo, kind: str, candidate: Candidate | None, trials: int) -> Entry:
    """An entry without figures, which `choice` wins if there is one."""
    owner = device.name if kind == "measured" else device.arch
    entry = Entry(owner, task.key, kind, "torch", None, None, None, trials, library_versions())
    entry = entry._replace(
        arch=device.arch, sms=device.sms, bandwidth=float(device.bandwidth), cells=task.cells
    )
    if candidate is None:
        return entry
    family, config = candidate
    return entry._replace(winner="triton", family=family.name, revision=family.revision, config=config)


def candidate_in(entry: Entry, task: Task, device: DeviceInfo) -> Candidate | None:
    """The entry's Triton config, if its kernel still offers it for this task."""
    for kernel in task.families:
        if entry.config is not None and (kernel.name, kernel.revision) == (entry.family, entry.revision):
            return task.legal_form(Candidate(kernel, entry.config), device)
    return None


def sound_candidate_in(entry: Entry, task: Task, device: DeviceInfo, store: Store) -> Candidate | None:
    """The same, unless the entry is stale or its config has crashed this model of GPU."""
    candidate = candidate_in(entry, task, device) if is_current(entry, task) else None
    return None if candidate is None or has_crashed(candidate, task, device, store) else candidate


def has_crashed(candidate: Candidate, task: Task, device: DeviceInfo, store: Store) -> bool:
    return crashes.has_crashed(store, device.name, task.key, str(candidate))


def is_current(entry: Entry, task: Task) -> bool:
    """Whether the entry was made with these libraries, and with a kernel that still is as it was."""
    # Format 1 stored a failed compile, which may have been the machine's fault.
    may_pass = entry.clock != "device" and " does not compile for " in (entry.note or "")
    return is_installed(entry.versions) and not task.is_retired(entry) and not may_pass


def nearest_measured(task: Task, device: DeviceInfo, store: Store) -> tuple[Entry | None, Candidate | None]:
    """The nearest entry whose winner on the device can still run, and that winner if it is a kernel."""
    for entry in store.neighbours(device.name, task.key):
        if entry.kind == "measured":
            if not entry.kernel_wins("device"):
                return entry, None
            if candidate := candidate_in(entry, task, device):
                return entry, candidate
    return None, None


def is_tuned_otherwise(task: Task, store: Store, *owners: str) -> bool:
    """Whether the task has an entry for another layout of one tensor, though its config cannot serve.

    A workload cannot foresee the layout of every gradient, so that is no miss.
    """
    entries = (entry for owner in owners for entry in store.neighbours(owner, task.key))
    return any(entry.key.layouts != task.key.layouts and not task.is_retired(entry) for entry in entries)


def kept(entry: Entry, task: Task, device: DeviceInfo, store: Store) -> Entry:
    """Stores a race's entry and returns it, unless another process has stored a better founded one."""
    held = store.exact(device.name, entry.key)
    if held and held.family and held.kind == "measured" and held.trials >= entry.trials:
        if sound_candidate_in(held, task, device, store):
            return held
        # One whose kernel does not take this problem was tuned on another of the same key.
        is_anothers = is_current(held, task) and all(kernel.name != held.family for kernel in task.families)
        if is_anothers and held.trials > entry.trials:
            return entry
    store.put(entry)
    return entry


def first_candidates(task: Task, device: DeviceInfo, store: Store) -> list[Candidate]:
    """The configs most worth a race: the nearest estimate's, the nearest measured one's, the default.

    Where this model of GPU has no entry, the most alike one that has stands in for it.
    """

    def first_in(entries: Iterable[Entry]) -> Candidate | None:
        return next(filter(None, (candidate_in(entry, task, device) for entry in entries)), None)

    estimated, measured = (
        first_in(store.neighbours(owner, task.key)) for owner in (device.arch, device.name)
    )
    alike = (entry for entry in store.alike(task.key) if entry.key.identity == task.key.identity)
    candidates = [estimated, measured or first_in(_of_other_devices(task, device, alike))]
    kernels = task.contenders(device)
    worthy = [
        candidate
        for candidate in (*candidates, task.first_contender(device))
        if candidate and candidate.family in kernels
    ]
    return [candidate for index, candidate in enumerate(worthy) if candidate not in worthy[:index]]


def starting_candidates(
    task: Task, device: DeviceInfo, tuned: Iterable[Entry], winners: int
) -> list[Candidate]:
    """Where a search starts: the default, then this problem's winners on other devices, then those of the
    most alike problems. Of each kind there are up to `winners`.
    """
    tuned = [entry for entry in tuned if entry.may_guide(device)]

    def remoteness(entry: Entry) -> float:
        return task.key.unlikeness(entry.key) + device_distance(entry, device)

    elsewhere = _of_other_devices(task, device, [entry for entry in tuned if entry.key == task.key])
    alike = [
        entry for entry in heapq.nsmallest(_MOST_LOOKS, tuned, key=remoteness) if remoteness(entry) < math.inf
    ]
    candidates = [task.default(device)]
    for entries in (elsewhere, alike):
        most = len(candidates) + winners
        for entry in entries:
            if (
                len(candidates) < most
                and (candidate := candidate_in(entry, task, device))
                and candidate not in candidates
            ):
                candidates.append(candidate)
    return candidates


def _of_other_devices(task: Task, device: DeviceInfo, entries: Iterable[Entry]) -> list[Entry]:
    """Their measured entries, the most alike device's first, and of those the nearest."""
    others = (entry for entry in entries if entry.kind == "measured" and entry.device != device.name)
    others = (
        entry for entry in others if entry.may_guide(device) and task.key.distance(entry.key) < math.inf
    )
    return sorted(others, key=lambda entry: (device_distance(entry, device), task.key.distance(entry.key)))


def device_distance(entry: Entry, device: DeviceInfo) -> float:
    """How poor a guide an entry's device is to this one, on the scale of `Key.unlikeness`."""
    if entry.device in (device.name, device.arch):
        return 0 if entry.device == device.name else 2
    arch, sms = entry.arch or entry.device, entry.sms or device.sms
    if entry.arch is None and entry.kind == "measured":  # Format 1 has only the name to go by.
        return 3 + 4 * (1 - difflib.SequenceMatcher(None, entry.device, device.name).ratio())
    ours, theirs = (re.fullmatch(r"(sm_|gfx)(\d{1,4}).*", own) for own in (device.arch, arch))
    if not (ours and theirs and ours[1] == theirs[1]):
        return 8  # Another maker's.
    generations = min(abs(int(ours[2]) - int(theirs[2])) / 10, 2) + (arch != device.arch)
    return 3 + generations + min(abs(math.log2(max(sms, 1) / device.sms)), 1) + (entry.kind != "measured")
