"""What the policy would decide, read from the cache alone. The device need not be present."""

from tconv.cache.store import Store, open_store
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo, is_simulated
from tconv.launch.family import Candidate
from tconv.settings import Options
from tconv.tuning import entries, policy
from tconv.tuning.policy import Decision
from tconv.tuning.task import OfflineTask


def cards_of(target: DeviceInfo, store: Store, unrecorded: bool = False) -> list[DeviceInfo]:
    """The GPUs of an architecture that have entries, or else the target itself.

    With `unrecorded`, also those whose entries do not name their architecture. A simulated GPU counts only
    in a process that runs on it.
    """
    archs = (target.arch, None) if unrecorded else (target.arch,)
    measured = (entry for entry in store.entries() if entry.kind == "measured" and entry.arch in archs)
    cards = {
        entry.device: target._replace(
            name=entry.device, sms=entry.sms or target.sms, bandwidth=entry.bandwidth or target.bandwidth
        )
        for entry in measured
        if not is_simulated(entry.device) or _is_at_hand(entry.device)
    }
    return list(cards.values()) or [target]


def _is_at_hand(name: str) -> bool:
    return (device := gpu.current()) is not None and gpu.describe(device).name == name


def planned(task: OfflineTask, device: DeviceInfo, options: Options) -> Decision:
    """By a measured entry, or else the kernel that a race would start with."""
    store = open_store(options.cache)
    if options.backend != "triton" and (stored := policy.stored(task, device, store, "torch")).entry:
        return stored.under(options._replace(objective="device"))
    return policy.best_kernel(task, device, store, "torch")


def foreseen(task: OfflineTask, device: DeviceInfo, options: Options) -> Decision:
    """The same, unless no race will come, as with a deployed file."""
    if options.backend == "triton" or (on_miss := policy.on_miss_of(options)) in ("race", "tune"):
        return planned(task, device, options).under(options)
    return policy.stored(task, device, open_store(options.cache), on_miss).under(options)


def due_choices(task: OfflineTask, device: DeviceInfo, options: Options) -> list[Candidate]:
    """Those that a first call compiles."""
    store, on_miss = open_store(options.cache), policy.on_miss_of(options)
    if options.backend == "triton":
        return list(filter(None, [policy.best_kernel(task, device, store, "torch").candidate]))
    if on_miss in ("race", "tune") and policy.can_time() and policy.needs_race(task, device, store):
        return entries.first_candidates(task, device, store)
    decision = policy.stored(task, device, store, "torch").under(options._replace(objective="device"))
    return [decision.candidate] if decision.candidate else []


def has_torch_won(task: OfflineTask, device: DeviceInfo, options: Options) -> bool:
    """Whether a call outside graph capture would go to torch, with no race and no error."""
    store, on_miss = open_store(options.cache), policy.on_miss_of(options)
    if on_miss == "torch" or (on_miss != "error" and not (policy.can_time() and task.contenders(device))):
        decision = policy.stored(task, device, store, "torch").under(options)
        return decision.candidate is None and not (options.strict and decision.is_wanting)
    entry, candidate = entries.nearest_measured(task, device, store)
    is_torchs = entry is not None and (candidate is None or not entry.kernel_wins(options.objective))
    return is_torchs and not policy.needs_race(task, device, store)


def has_entry(task: OfflineTask, device: DeviceInfo, options: Options) -> bool:
    return policy.stored(task, device, open_store(options.cache), "torch").entry is not None
