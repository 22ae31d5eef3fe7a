"""Between a task's choices and the cache's entries, which know kernels only by name."""

import heapq
import math
from collections.abc import Iterable

from tconv.cache import crashes
from tconv.cache.entry import Entry
from tconv.cache.store import Store
from tconv.hardware.device import Device
from tconv.launch.family import Choice
from tconv.tuning.task import Task
from tconv.version import is_installed, library_versions

_MOST_LOOKS = 64


def entry_for(task: Task, device: Device, kind: str, choice: Choice | None, trials: int) -> Entry:
    """An entry without figures, which `choice` wins if there is one."""
    owner = device.name if kind == "measured" else device.arch
    entry = Entry(owner, task.key, kind, "torch", None, None, None, trials, library_versions())
    if choice is None:
        return entry
    family, config = choice
    return entry._replace(winner="triton", family=family.name, revision=family.revision, config=config)


def choice_in(entry: Entry, task: Task, device: Device) -> Choice | None:
    """The entry's Triton config, if its kernel still offers it for this task."""
    for kernel in task.kernels:
        if entry.config is not None and (kernel.name, kernel.revision) == (entry.family, entry.revision):
            return task.legal_form(Choice(kernel, entry.config), device)
    return None


def sound_choice_in(entry: Entry, task: Task, device: Device, store: Store) -> Choice | None:
    """The same, unless the entry is stale or its config has crashed this model of GPU."""
    choice = choice_in(entry, task, device) if is_current(entry, task) else None
    return None if choice is None or has_crashed(choice, task, device, store) else choice


def has_crashed(choice: Choice, task: Task, device: Device, store: Store) -> bool:
    return crashes.has_crashed(store, device.name, task.key, str(choice))


def is_current(entry: Entry, task: Task) -> bool:
    """Whether the entry was made with these libraries, and with a kernel that still is as it was."""
    # Format 1 stored a failed compile, which may have been the machine's fault.
    may_pass = entry.clock != "device" and " does not compile for " in (entry.note or "")
    return is_installed(entry.versions) and not task.is_retired(entry) and not may_pass


def nearest_measured(task: Task, device: Device, store: Store) -> tuple[Entry | None, Choice | None]:
    """The nearest entry whose winner on the device can still run, and that winner if it is a kernel."""
    for entry in store.neighbours(device.name, task.key):
        if entry.kind == "measured":
            if not entry.kernel_wins("device"):
                return entry, None
            if choice := choice_in(entry, task, device):
                return entry, choice
    return None, None


def is_tuned_otherwise(task: Task, store: Store, *owners: str) -> bool:
    """Whether the task has an entry for another layout of one tensor, though its config cannot serve.

    A workload cannot foresee the layout of every gradient, so that is no miss.
    """
    entries = (entry for owner in owners for entry in store.neighbours(owner, task.key))
    return any(entry.key.layouts != task.key.layouts and not task.is_retired(entry) for entry in entries)


def kept(entry: Entry, task: Task, device: Device, store: Store) -> Entry:
    """Stores a race's entry and returns it, unless another process has stored a better founded one."""
    held = store.exact(device.name, entry.key)
    if held and held.family and held.kind == "measured" and held.trials >= entry.trials:
        if sound_choice_in(held, task, device, store):
            return held
        # One whose kernel does not take this problem was tuned on another of the same key.
        is_anothers = is_current(held, task) and all(kernel.name != held.family for kernel in task.kernels)
        if is_anothers and held.trials > entry.trials:
            return entry
    store.put(entry)
    return entry


def first_choices(task: Task, device: Device, store: Store) -> list[Choice]:
    """The configs most worth a race: the nearest estimate's, the nearest measured one's, the default."""
    choices = []
    for owner in (device.arch, device.name):
        stored = (choice_in(entry, task, device) for entry in store.neighbours(owner, task.key))
        choices.append(next(filter(None, stored), None))
    kernels = task.contenders(device)
    worthy = [
        choice for choice in (*choices, task.first_contender(device)) if choice and choice.family in kernels
    ]
    return [choice for index, choice in enumerate(worthy) if choice not in worthy[:index]]


def starting_choices(task: Task, device: Device, tuned: Iterable[Entry], winners: int) -> list[Choice]:
    """Where a search starts: the default, then legal winners of the most alike problems in `tuned`."""
    choices = [task.default(device)]

    def remoteness(entry: Entry) -> float:
        return task.key.unlikeness(entry.key) + {device.arch: 2, device.name: 0}.get(entry.device, 4)

    for entry in heapq.nsmallest(_MOST_LOOKS, tuned, key=remoteness):
        if len(choices) > winners or remoteness(entry) == math.inf:
            break
        if (choice := choice_in(entry, task, device)) and choice not in choices:
            choices.append(choice)
    return choices
