"""The rule for which entry serves a task. docs/tuning.md states it. Nothing here times or compiles."""

import functools
from collections.abc import Iterable, Iterator

from tconv.cache.entry import Entry
from tconv.cache.key import Key
from tconv.cache.store import Store
from tconv.hardware.cudnn import Switches
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate
from tconv.runtime.decision import Decision
from tconv.tuning.entries import candidate_in, device_distance, has_crashed, has_same_rival, is_current
from tconv.tuning.task import Task

CRASHED = "its kernel has crashed this model of GPU before"

# Further off than the next bucket, the winner changes.
_MOST_DOUBLINGS = 1
# PyTorch wins small passes, which says little about large ones.
_MOST_GROWTH_OF_A_LOSS = 2


class Neighbours:
    """The entries that bear on one key and GPU. Each list is read when it is first needed, nearest first."""

    def __init__(self, store: Store, key: Key, info: DeviceInfo) -> None:
        self.store, self.key, self.info = store, key, info

    @functools.cached_property
    def measured(self) -> list[Entry]:
        """The layer's own, on this model of GPU."""
        return [
            entry for entry in self.store.neighbours(self.info.name, self.key) if entry.kind == "measured"
        ]

    @functools.cached_property
    def estimated(self) -> list[Entry]:
        return [
            entry for entry in self.store.neighbours(self.info.arch, self.key) if entry.kind == "estimated"
        ]

    @functools.cached_property
    def alike(self) -> list[Entry]:
        """Every device's that have the key's label. This card's come first."""
        return sorted(self.store.labelled(self.key.label), key=self.remoteness)

    @functools.cached_property
    def least_unlike(self) -> Entry | None:
        """For the message of a miss. This may read the whole cache."""
        entries = self.alike or [entry for entry in self.store.entries() if type(entry.key) is type(self.key)]
        return min(
            entries,
            key=lambda entry: (len(_unequal(self.key, entry.key)), self.remoteness(entry)),
            default=None,
        )

    def remoteness(self, entry: Entry) -> tuple[object, ...]:
        # The key ends the order, so that it does not depend on how the entries were stored.
        key, unequal = self.key, len(_unequal(self.key, entry.key))
        apart = key.unlikeness(entry.key) + unequal, key.distance(entry.key), unequal
        return (
            entry.device != self.info.name,
            *apart,
            device_distance(entry, self.info),
            entry.device,
            entry.key,
        )

    def to_borrow(self, task: Task) -> Iterator[Entry]:
        """The measured ones of other layers and cards that are a guide to the task."""
        info = self.info
        for entry in self.alike:
            is_this_card = entry.device == info.name
            is_own = is_this_card and entry.key.identity == self.key.identity
            is_guide = is_this_card or (entry.arch == info.arch and entry.may_guide(info))
            if entry.kind == "measured" and is_guide and not is_own and task.may_borrow(entry):
                yield entry


def settled(task: Task, near: Neighbours) -> Decision | None:
    """By an entry that leaves nothing for a race to find out."""
    for entry in near.measured:
        is_fresh = _is_near(entry, task) and is_current(entry, task) and has_same_rival(entry)
        if is_fresh and (decision := _by_entry(entry, task, near, is_borrowed=False)):
            if decision.discounted is None:
                continue
            has_shrunk = any(
                entry.kernel_wins(o) != decision.discounted.kernel_wins(o) for o in ("auto", "device")
            )
            if entry.key == task.key or not has_shrunk:
                return decision
    return None


def by_own_entries(task: Task, near: Neighbours) -> Decision | None:
    return settled(task, near) or _first(_by_entry(entry, task, near, False) for entry in near.measured)


def by_any_entry(task: Task, near: Neighbours) -> Decision:
    """By the nearest entry whose result holds for the task. If there is none, it is a miss."""
    return _by_nearest(task, near) or Decision(None, reason := why_missed(near), miss_reason=reason)


def _by_nearest(task: Task, near: Neighbours) -> Decision | None:
    if (decision := by_own_entries(task, near)) and not decision.miss_reason:
        return decision
    return _first([decision, _first(_by_entry(entry, task, near, True) for entry in near.to_borrow(task))])


def untimed(task: Task, near: Neighbours, reads_estimates: bool) -> Decision | None:
    """For a kernel that serves whether or not it has won: the config of the nearest entry that has one."""

    def decisions() -> Iterator[Decision]:
        if not reads_estimates and (winner := _by_nearest(task, near)) and winner.discounted:
            yield winner
        for entry in near.measured + (near.estimated if reads_estimates else []):
            yield Decision(_usable(entry, task, near), f"{entry.kind} entry", entry)
        for entry in near.to_borrow(task):
            yield Decision(_usable(entry, task, near), _borrowed_from(entry, near), entry, is_borrowed=True)

    found = next((decision for decision in decisions() if decision.candidate), None)
    return found and found._replace(discounted=None, miss_reason=None)


def is_tuned_otherwise(task: Task, entries: Iterable[Entry]) -> bool:
    """Whether the task has an entry for another layout of one tensor, though its config cannot serve.

    A workload cannot foresee the layout of every gradient, so that is no miss.
    """
    return any(entry.key.layouts != task.key.layouts and not task.is_retired(entry) for entry in entries)


def has_near_entry(task: Task, near: Neighbours) -> bool:
    """Whether one of any environment has a config for a race to take, or a loss."""
    return any(_is_near(entry, task) and _by_entry(entry, task, near, False) for entry in near.measured)


def _first(decisions: Iterable[Decision | None]) -> Decision | None:
    """The first that is in no doubt, or else the first."""
    doubtful = None
    for decision in filter(None, decisions):
        if not decision.miss_reason:
            return decision
        doubtful = doubtful or decision
    return doubtful


def _by_entry(entry: Entry, task: Task, near: Neighbours, is_borrowed: bool) -> Decision | None:
    """None if a kernel has won that cannot run here."""
    candidate = candidate_in(entry, task, near.info) if entry.kernel_wins("device") else None
    if entry.kernel_wins("device") and not candidate:
        return None
    if candidate and has_crashed(candidate, task, near.info, near.store):
        # If no other entry serves, `bind` refuses this one, and says why.
        return None if is_borrowed else Decision(candidate, "measured entry", entry, miss_reason=CRASHED)
    growth, is_near = task.growth_from(entry), not is_borrowed and _is_near(entry, task)
    discounted, doubt = _discounted(entry, task, near.info, growth, is_near), None
    if candidate and not _has_met_torchs_best(entry):
        candidate, doubt = None, "saving"
    elif entry.kernel_wins("auto"):
        # Where only the layer's size has taken its saving, no entry could do better than PyTorch.
        doubt = "saving" if is_borrowed and not discounted.kernel_wins("auto") else None
    elif growth > _MOST_GROWTH_OF_A_LOSS and not is_near:
        doubt = "loss"
    miss_reason = doubt and f"{why_missed(near, entry)}, so its {doubt} may not hold"
    if miss_reason and not candidate:
        reason = miss_reason
    elif is_borrowed:
        reason = _borrowed_from(entry, near)
    else:
        reason = "measured entry" if entry.key == task.key else "nearest measured entry"
    has_failed = entry.family is None and not miss_reason
    return Decision(candidate, reason, entry, discounted, growth, is_borrowed, miss_reason, has_failed)


def _usable(entry: Entry, task: Task, near: Neighbours) -> Candidate | None:
    candidate = candidate_in(entry, task, near.info)
    return None if candidate is None or has_crashed(candidate, task, near.info, near.store) else candidate


def _is_near(entry: Entry, task: Task) -> bool:
    return task.key.distance(entry.key) <= _MOST_DOUBLINGS


def _has_met_torchs_best(entry: Entry) -> bool:
    """A win over PyTorch's own choice of kernels also holds where a switch narrows that choice."""
    return has_same_rival(entry) or entry.rival.covers(Switches(benchmark=Switches.current().benchmark))


def _discounted(entry: Entry, task: Task, info: DeviceInfo, growth: float, is_near: bool) -> Entry:
    """A saving shrinks with the work, and is never taken to grow."""
    if entry.torch_us is None or entry.triton_us is None:
        return entry
    if entry.clock != "device":  # Format 1 has no device times to discount.
        return entry if growth >= 1 or is_near else entry._replace(winner="torch")
    share = min(growth, 1)
    return entry._replace(
        triton_us=entry.triton_us * share,
        torch_us=entry.torch_us * share - task.lacked_us(entry, info) / max(growth, 1),
        noise_us=(entry.noise_us or 0) * share,
    )


def _borrowed_from(entry: Entry, near: Neighbours) -> str:
    return f"borrowed from an entry with {_differences(entry, near)}"


def why_missed(near: Neighbours, nearest: Entry | None = None) -> str:
    card = f"this GPU, {near.info.name} ({near.info.arch})"
    if (nearest := nearest or near.least_unlike) is None:
        return f"no entry for {card}, and nothing may be timed"
    lack = f"no entry that holds on {card}" if nearest in near.measured else f"no entry for {card}"
    return f"{lack}; the nearest is {nearest.title()}, which has {_differences(nearest, near)}"


def _differences(entry: Entry, near: Neighbours) -> str:
    """Such as "plane 64x64 (here 128x128), epilogue none (here bias)"."""
    unequal = _unequal(near.key, entry.key)
    found = [f"{name} {_shown(theirs)} (here {_shown(ours)})" for name, ours, theirs in unequal]
    if entry.kind != "measured":
        found.insert(0, f"an estimate for {entry.device} and no timing")
    elif not entry.may_guide(near.info):
        found.insert(0, f"the modelled times of the {entry.device}, which serve no other GPU")
    elif entry.device != near.info.name:
        found.insert(0, f"the GPU {entry.device} ({entry.arch or 'of an unrecorded architecture'})")
    if not _has_met_torchs_best(entry):
        now = Switches.current()
        found.append(f"PyTorch's time under {entry.rival.unlike(now)} (here {now.unlike(entry.rival)})")
    return ", ".join(found) or "a config that this tconv cannot run here"


def _unequal(ours: Key, theirs: Key) -> list[tuple[str, object, object]]:
    here, there = (key.identity._asdict() | key.bucket._asdict() for key in (ours, theirs))
    return [(name, value, there[name]) for name, value in here.items() if value != there[name]]


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ("x" if all(isinstance(item, int) for item in value) else " ").join(map(str, value)) or "none"
    return str(value)
