"""Between a task's candidates and the cache's entries, which know families only by name."""

import difflib
import heapq
import math
import re
from collections.abc import Iterable
from typing import Any

from tconv.cache import crashes
from tconv.cache.entry import Entry
from tconv.cache.key import Key
from tconv.cache.store import Store
from tconv.hardware.cudnn import Switches
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate
from tconv.tuning.task import Task
from tconv.version import is_installed, library_versions

_MOST_LOOKS = 64


def entry_for(task: Task, info: DeviceInfo, kind: str, candidate: Candidate | None, trials: int) -> Entry:
    """An entry without figures, which `candidate` wins if there is one."""
    owner = info.name if kind == "measured" else info.arch
    entry = Entry(owner, task.key, kind, "torch", None, None, None, trials, library_versions())
    entry = entry._replace(arch=info.arch, sms=info.sms, bandwidth=float(info.bandwidth), cells=task.cells)
    if (task.layer_name, task.pass_name) != (task.key.layer_name, task.key.pass_name):
        entry = entry._replace(layer_name=task.layer_name, pass_name=task.pass_name)
    if candidate is None:
        return entry
    family, config = candidate
    return entry._replace(winner="triton", family=family.name, revision=family.revision, config=config)


def candidate_in(entry: Entry, task: Task, info: DeviceInfo) -> Candidate | None:
    """The entry's Triton config, upgraded if its family has been revised, if it is legal for this task."""
    if entry.family is None or entry.revision is None or entry.config is None:
        return None
    return carried(entry.family, entry.revision, entry.config, task, info)


def carried(
    name: str, revision: int, stored: dict[str, Any], task: Task, info: DeviceInfo
) -> Candidate | None:
    """The same for a family's config that is stored elsewhere."""
    for family in task.families:
        if family.name == name:
            config = family.carried(stored, revision)
            return None if config is None else task.legal_form(Candidate(family, config), info)
    return None


def tuned_entry(task: Task, info: DeviceInfo, store: Store, key: Key | None = None) -> Entry | None:
    """The best founded entry of this very key and environment whose config can serve."""
    key = key or task.key
    same = (entry for entry in store.neighbours(info.name, key) if entry.key == key and has_same_rival(entry))
    return next((entry for entry in same if sound_candidate_in(entry, task, info, store)), None)


def has_same_rival(entry: Entry) -> bool:
    """Whether a race under this process's cuDNN switches could tell nothing new."""
    now = Switches.current()
    if not entry.kernel_wins("device"):  # A search of its algorithms would only make PyTorch faster.
        now = now._replace(benchmark=False)
    return entry.torch_us is None or entry.rival.covers(now)


def sound_candidate_in(entry: Entry, task: Task, info: DeviceInfo, store: Store) -> Candidate | None:
    """`candidate_in`, unless the entry is stale or its config has crashed this model of GPU."""
    candidate = candidate_in(entry, task, info) if is_current(entry, task) else None
    return None if candidate is None or has_crashed(candidate, task, info, store) else candidate


def has_crashed(candidate: Candidate, task: Task, info: DeviceInfo, store: Store) -> bool:
    return crashes.has_crashed(store, info.name, task.key, str(candidate))


def is_current(entry: Entry, task: Task) -> bool:
    """Whether the entry was made with these libraries, and with a family that still is as it was."""
    # Format 1 stored a failed compile, which may have been the machine's fault.
    may_pass = entry.clock != "device" and " does not compile for " in (entry.note or "")
    return is_installed(entry.versions) and not task.is_retired(entry) and not may_pass


def first_candidates(task: Task, info: DeviceInfo, store: Store) -> list[Candidate]:
    """The configs most worth a race: the nearest estimate's, the nearest measured one's, the default.

    Where this model of GPU has no entry, the most alike one that has stands in for it.
    """

    def first_in(entries: Iterable[Entry]) -> Candidate | None:
        return next(filter(None, (candidate_in(entry, task, info) for entry in entries)), None)

    estimated, measured = (first_in(store.neighbours(owner, task.key)) for owner in (info.arch, info.name))
    alike = (entry for entry in store.labelled(task.key.label) if entry.key.identity == task.key.identity)
    candidates = [estimated, measured or first_in(_of_other_devices(task, info, alike))]
    families = task.contenders(info)
    worthy = [
        candidate
        for candidate in (*candidates, task.first_contender(info))
        if candidate and candidate.family in families
    ]
    return [candidate for index, candidate in enumerate(worthy) if candidate not in worthy[:index]]


def starting_candidates(
    task: Task, info: DeviceInfo, tuned: Iterable[Entry], winners: int
) -> list[Candidate]:
    """Where a search starts: the default, then this problem's winners on other devices, then those of the
    most alike problems. Of each kind there are up to `winners`.
    """
    tuned = [entry for entry in tuned if entry.may_guide(info)]

    def remoteness(entry: Entry) -> float:
        return task.key.unlikeness(entry.key) + device_distance(entry, info)

    elsewhere = _of_other_devices(task, info, [entry for entry in tuned if entry.key == task.key])
    alike = [
        entry for entry in heapq.nsmallest(_MOST_LOOKS, tuned, key=remoteness) if remoteness(entry) < math.inf
    ]
    candidates = [task.default(info)]
    for entries in (elsewhere, alike):
        most = len(candidates) + winners
        for entry in entries:
            if (
                len(candidates) < most
                and (candidate := candidate_in(entry, task, info))
                and candidate not in candidates
            ):
                candidates.append(candidate)
    return candidates


def _of_other_devices(task: Task, info: DeviceInfo, entries: Iterable[Entry]) -> list[Entry]:
    """Their measured entries, the most alike device's first, and of those the nearest."""
    others = (entry for entry in entries if entry.kind == "measured" and entry.device != info.name)
    others = (entry for entry in others if entry.may_guide(info) and task.key.distance(entry.key) < math.inf)
    return sorted(others, key=lambda entry: (device_distance(entry, info), task.key.distance(entry.key)))


def device_distance(entry: Entry, info: DeviceInfo) -> float:
    """How poor a guide an entry's device is to this one, on the scale of `Key.unlikeness`."""
    if entry.device in (info.name, info.arch):
        return 0 if entry.device == info.name else 2
    arch, sms = entry.arch or entry.device, entry.sms or info.sms
    if entry.arch is None and entry.kind == "measured":  # Format 1 has only the name to go by.
        return 3 + 4 * (1 - difflib.SequenceMatcher(None, entry.device, info.name).ratio())
    ours, theirs = (re.fullmatch(r"(sm_|gfx)(\d{1,4}).*", name) for name in (info.arch, arch))
    if not (ours and theirs and ours[1] == theirs[1]):
        return 8  # Another maker's.
    generations = min(abs(int(ours[2]) - int(theirs[2])) / 10, 2) + (arch != info.arch)
    return 3 + generations + min(abs(math.log2(max(sms, 1) / info.sms)), 1) + (entry.kind != "measured")
