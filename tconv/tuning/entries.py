"""Between a choice of kernel and a cache entry, which knows kernels only by name."""

import heapq
import math
from collections.abc import Iterable

from tconv.cache.entry import Entry
from tconv.cache.key import Key
from tconv.cache.store import Store
from tconv.device import Device
from tconv.kernels import FAMILIES, default_choice, families_for
from tconv.kernels.family import Choice
from tconv.problem import Problem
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
            needless = {key: 0 for key in family.layout_keys if not any(config[key] for config in space)}
            if (config := entry.config | needless) in space:
                return Choice(family, config)
    return None


def is_retired(entry: Entry) -> bool:
    """Whether the entry names a family that is gone, or that has been revised since."""
    known = [(None, None), *((family.name, family.revision) for family in FAMILIES)]
    return (entry.family, entry.revision) not in known


def is_current(entry: Entry) -> bool:
    """Whether the entry was made with these libraries, and with a family that still is as it was."""
    return is_installed(entry.versions) and not is_retired(entry)


def first_choices(problem: Problem, device: Device, store: Store) -> list[Choice]:
    """The configs most worth a race: the nearest estimate's, the nearest measured one's, the default."""
    choices = []
    for owner in (device.arch, device.name):
        stored = (choice_in(entry, problem, device) for entry in store.neighbours(owner, Key.of(problem)))
        choices.append(next(filter(None, stored), None))
    choices.append(default_choice(problem, device))
    return [choice for index, choice in enumerate(choices) if choice and choice not in choices[:index]]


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
