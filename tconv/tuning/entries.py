"""Between a choice of kernel and a cache entry, which knows kernels only by name."""

import heapq
import math
from collections.abc import Iterable

from tconv.cache import crashes
from tconv.cache.entry import Entry
from tconv.cache.key import Key
from tconv.cache.store import Store
from tconv.conv.problem import Problem
from tconv.hardware.device import Device
from tconv.kernels import FAMILIES, default_choice, families_for
from tconv.launch.family import COPY_KEYS, Choice, Family
from tconv.launch.launch import has_dots
from tconv.version import is_installed, library_versions

_MOST_LOOKS = 64


def entry_for(problem: Problem, device: Device, kind: str, choice: Choice | None, trials: int) -> Entry:
    """An entry without figures, which `choice` wins if there is one."""
    owner = device.name if kind == "measured" else device.arch
    entry = Entry(owner, Key.of(problem), kind, "torch", None, None, None, trials, library_versions())
    if choice is None:
        return entry
    family, config = choice
    return entry._replace(winner="triton", family=family.name, revision=family.revision, config=config)


def choice_in(entry: Entry, problem: Problem, device: Device) -> Choice | None:
    """The entry's Triton config, if its family still offers it for this problem.

    An entry made for another layout may ask for a copy that this problem has no need of, and loses it.
    """
    for family in families_for(problem):
        if entry.config and (family.name, family.revision) == (entry.family, entry.revision):
            space = family.space(problem, device)
            needless = [key for key in COPY_KEYS if not any(config.get(key) for config in space)]
            config = {key: value for key, value in entry.config.items() if key not in needless}
            config |= {key: 0 for key in needless if key in entry.config and key in space[0]}
            if config in space:
                return Choice(family, config)
    return None


def is_retired(entry: Entry) -> bool:
    """Whether the entry names a family that is gone, or that has been revised since."""
    known = [(None, None), *((family.name, family.revision) for family in FAMILIES)]
    return (entry.family, entry.revision) not in known


def is_current(entry: Entry) -> bool:
    """Whether the entry was made with these libraries, and with a family that still is as it was."""
    # Format 1 stored a failed compile, which may have been the machine's fault.
    may_pass = entry.clock != "device" and " does not compile for " in (entry.note or "")
    return is_installed(entry.versions) and not is_retired(entry) and not may_pass


def nearest_measured(problem: Problem, device: Device, store: Store) -> tuple[Entry | None, Choice | None]:
    """The nearest entry whose winner on the device can still run, and that winner if it is a kernel."""
    for entry in store.neighbours(device.name, Key.of(problem)):
        if entry.kind == "measured":
            if not entry.kernel_wins("device"):
                return entry, None
            if choice := choice_in(entry, problem, device):
                return entry, choice
    return None, None


def is_tuned_otherwise(key: Key, store: Store, *owners: str) -> bool:
    """Whether the problem has an entry for another layout of one tensor, though its config cannot serve.

    A workload cannot foresee the layout of every gradient, so that is no miss.
    """
    entries = (entry for owner in owners for entry in store.neighbours(owner, key))
    return any(entry.key.bucket[-3:] != key.bucket[-3:] and not is_retired(entry) for entry in entries)


def kept(entry: Entry, problem: Problem, device: Device, store: Store) -> Entry:
    """Stores a race's entry and returns it, unless another process has stored a better founded one."""
    held = store.exact(device.name, entry.key)
    if held and held.family and held.kind == "measured" and is_current(held) and held.trials >= entry.trials:
        choice = choice_in(held, problem, device)
        if choice and not crashes.has_crashed(store, device.name, entry.key, str(choice)):
            return held
        # One whose family does not take this problem was tuned on another of the same key.
        if held.trials > entry.trials and all(family.name != held.family for family in families_for(problem)):
            return entry
    store.put(entry)
    return entry


def contending_families(problem: Problem, device: Device) -> list[Family]:
    """Those that can win. Without tensor cores, a kernel that is built on dots cannot."""
    return [
        family
        for family in families_for(problem)
        if device.has_tensor_cores
        or not has_dots(family.launches(problem, family.default(problem, device), device))
    ]


def first_choices(problem: Problem, device: Device, store: Store) -> list[Choice]:
    """The configs most worth a race: the nearest estimate's, the nearest measured one's, the default."""
    choices = []
    for owner in (device.arch, device.name):
        stored = (choice_in(entry, problem, device) for entry in store.neighbours(owner, Key.of(problem)))
        choices.append(next(filter(None, stored), None))
    families, default = contending_families(problem, device), default_choice(problem, device)
    if families and default.family not in families:
        default = Choice(families[0], families[0].default(problem, device))
    worthy = [choice for choice in (*choices, default) if choice and choice.family in families]
    return [choice for index, choice in enumerate(worthy) if choice not in worthy[:index]]


def starting_choices(problem: Problem, device: Device, tuned: Iterable[Entry], winners: int) -> list[Choice]:
    """Where a search starts: the default, then legal winners of the most alike problems in `tuned`."""
    key, choices = Key.of(problem), [default_choice(problem, device)]

    def remoteness(entry: Entry) -> float:
        return key.unlikeness(entry.key) + {device.arch: 2, device.name: 0}.get(entry.device, 4)

    for entry in heapq.nsmallest(_MOST_LOOKS, tuned, key=remoteness):
        if len(choices) > winners or remoteness(entry) == math.inf:
            break
        if (choice := choice_in(entry, problem, device)) and choice not in choices:
            choices.append(choice)
    return choices
