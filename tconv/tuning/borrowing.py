"""Where nothing may be raced: which other entry a task may take, and what to say if there is none."""

from typing import NamedTuple

from tconv.cache.entry import Entry
from tconv.cache.key import Key
from tconv.cache.store import Store
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate
from tconv.tuning.entries import candidate_in, device_distance, has_crashed
from tconv.tuning.task import Task

# torch wins small passes, which says little about large ones.
_MOST_GROWTH_OF_A_LOSS = 2


class Loan(NamedTuple):
    recorded: Entry
    discounted: Entry
    """The same, with only as much of its saving as the task can count on."""
    candidate: Candidate | None
    """None if no kernel has won."""
    is_doubtful: bool
    """Whether torch would serve only because the entry was timed on another amount of work."""


def loan_for(task: Task, device: DeviceInfo, store: Store) -> Loan | None:
    """The nearest measured entry of this architecture that is a guide to the task. This card's go first."""
    entries = [
        entry
        for entry in store.alike(task.key)
        if entry.kind == "measured"
        and (entry.device == device.name or (entry.arch == device.arch and entry.may_guide(device)))
    ]
    doubtful = None
    for entry in sorted(entries, key=lambda own: _remoteness(own, task.key, device)):
        if loan := _loan_of(entry, task, device, store):
            if not loan.is_doubtful:
                return loan
            doubtful = doubtful or loan
    return doubtful


def _loan_of(entry: Entry, task: Task, device: DeviceInfo, store: Store) -> Loan | None:
    if (discounted := task.discounted(entry, device)) is None:
        return None
    if entry.kernel_wins("auto"):
        is_doubtful = not discounted.kernel_wins("auto")
    else:
        is_doubtful = task.growth_from(entry) > _MOST_GROWTH_OF_A_LOSS
    if not entry.kernel_wins("device"):
        return Loan(entry, entry, None, is_doubtful)
    if (candidate := candidate_in(entry, task, device)) and not has_crashed(candidate, task, device, store):
        return Loan(entry, discounted, candidate, is_doubtful)
    return None


def differences(entry: Entry, key: Key, device: DeviceInfo) -> str:
    """Such as "plane 64x64 (here 128x128), epilogue none (here bias)"."""
    found = [
        f"{name} {_shown(theirs)} (here {_shown(ours)})" for name, ours, theirs in _unequal(key, entry.key)
    ]
    if entry.kind != "measured":
        found.insert(0, f"an estimate for {entry.device} and no timing")
    elif not entry.may_guide(device):
        found.insert(0, f"the modelled times of the {entry.device}, which serve no other GPU")
    elif entry.device != device.name:
        found.insert(0, f"the GPU {entry.device} ({entry.arch or 'of an unrecorded architecture'})")
    return ", ".join(found) or "a config that this tconv cannot run here"


def want_of(task: Task, device: DeviceInfo, store: Store, doubtful: Entry | None = None) -> str:
    """Why no entry serves. `doubtful` is one that was timed on too different an amount of work."""
    key = task.key
    entries = store.alike(key) or [own for own in store.entries() if type(own.key) is type(key)]
    lack = f"no entry for this GPU, {device.name} ({device.arch})"
    if not entries:
        return f"{lack}, and nothing may be timed"
    nearest = doubtful or min(
        entries, key=lambda own: (len(_unequal(key, own.key)), _remoteness(own, key, device))
    )
    doubt = f", so its {'saving' if nearest.kernel_wins('auto') else 'loss'} may not hold" if doubtful else ""
    return f"{lack}; the nearest is {nearest.key}, which has {differences(nearest, key, device)}{doubt}"


def _remoteness(entry: Entry, key: Key, device: DeviceInfo) -> tuple[object, ...]:
    # The key ends the order, so that it does not depend on how the entries were stored.
    unlikeness = key.unlikeness(entry.key) + len(_unequal(key, entry.key))
    return entry.device != device.name, unlikeness, device_distance(entry, device), entry.device, entry.key


def _unequal(ours: Key, theirs: Key) -> list[tuple[str, object, object]]:
    here, there = (key.identity._asdict() | key.bucket._asdict() for key in (ours, theirs))
    return [(name, value, there[name]) for name, value in here.items() if value != there[name]]


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ("x" if all(isinstance(item, int) for item in value) else " ").join(map(str, value)) or "none"
    return str(value)
