"""Decides who serves a task: a kernel from the cache, or else whoever the miss policy says."""

import contextlib
import logging
from typing import NamedTuple, TypeVar

import torch

from tconv import memos, torch_api
from tconv.cache.entry import Entry
from tconv.cache.store import Store, open_store
from tconv.errors import CacheMissError, KernelError, TransientError
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.launch import on_cpu
from tconv.launch.family import Candidate
from tconv.runtime import fallback
from tconv.runtime.validation import Validated
from tconv.settings import Options
from tconv.tuning import borrowing, entries
from tconv.tuning.entries import candidate_in, has_crashed, is_current
from tconv.tuning.race import Race, isolated
from tconv.tuning.task import OfflineTask, Run, Task
from tconv.tuning.waiting import waiting_for

log = logging.getLogger("tconv")

# Where a race is allowed, an entry serves its own bucket and the next. Further off, the winner
# changes: at batch 1 a kernel no longer saves what it costs the host.
_MOST_DOUBLINGS = 1
_CAPTURING = "nothing is checked or timed during graph capture"
_CRASHED = "its kernel has crashed this model of GPU before"

_Run = TypeVar("_Run", bound=Run)


class Decision(NamedTuple):
    candidate: Candidate | None
    """None is torch."""
    reason: str
    cacheable: bool = True
    """False if it holds for this call alone, because a race or a check is due but cannot be run now."""
    entry: Entry | None = None
    """What it rests on. The times of a borrowed one are discounted, and no timings."""
    is_borrowed: bool = False
    want: str | None = None
    """What the cache lacks, if that is why torch would serve."""

    @property
    def is_wanting(self) -> bool:
        return self.candidate is None and self.want is not None

    def under(self, options: Options) -> "Decision":
        """A kernel that wins on the device still yields if the objective counts its cost to the host."""
        if (
            self.candidate
            and self.entry
            and options.backend != "triton"
            and not self.entry.kernel_wins(options.objective)
        ):
            reason = self.want or f"{self.reason}: the kernel saves less than it costs the host"
            return self._replace(candidate=None, reason=reason)
        return self


# Spares a new length or batch size the look at the disk.
_decisions: dict[tuple[object, ...], Decision] = memos.new()
# Why a config has failed on a layer in this process, whatever the batch. A lack of memory is held only
# against the binaries whose check met it.
_faults: dict[tuple[object, ...], str] = memos.new()
_validated: dict[tuple[Store, torch.device], Validated] = memos.new()


def run_for(task: OfflineTask[_Run], device: torch.device, options: Options) -> tuple[_Run | None, bool]:
    """The kernels to run, or None for torch, and whether the answer may be kept."""
    decision = by_entries(task, device, options)
    tell_want(decision, task, options)
    decision, run = bound(decision, task, device, options)
    return run, decision.cacheable


def unraced_run_for(
    task: OfflineTask[_Run],
    device: torch.device,
    options: Options,
    role: str,
    candidate: Candidate | None = None,
) -> tuple[_Run | None, bool]:
    """The same for a choice, or the default, that serves if it passes its check. `role` is for a warning."""
    decision = Decision(candidate or task.default(on_cpu.device_at(device)), "unraced")
    decision, run = bound(decision, task, device, options, f"{role} fails")
    return run, decision.cacheable


def tuned_choice(task: OfflineTask, device: torch.device, options: Options) -> Candidate | None:
    """That of the nearest entry that has one, whether or not it has won."""
    info, store = on_cpu.device_at(device), open_store(options.cache)
    near = (entry for owner in (info.name, info.arch) for entry in store.neighbours(owner, task.key))
    candidates = filter(None, (candidate_in(entry, task, info) for entry in near))
    return next(
        (candidate for candidate in candidates if not has_crashed(candidate, task, info, store)), None
    )


def decision_for(task: OfflineTask, device: torch.device, options: Options) -> Decision:
    """Who serves a task, and why. A miss is dealt with as the options say."""
    decision = by_entries(task, device, options)
    return decision if options.backend == "triton" else bound(decision, task, device, options)[0]


def tell_want(decision: Decision, task: OfflineTask, options: Options) -> None:
    """A deployed file is meant to hold every layer, so the first that it lacks is worth a warning."""
    if decision.is_wanting and not options.strict and (store := open_store(options.cache)).read_only:
        fallback.lacking(task.key, decision.reason, store)


def on_miss_of(options: Options) -> str:
    return options.on_miss or ("torch" if open_store(options.cache).read_only else "race")


def by_entries(task: OfflineTask, device: torch.device, options: Options) -> Decision:
    """The decision before any binary is compiled for it, or checked."""
    if decision := _decide(task, device, options, may_race=False):
        return decision
    # Threads that miss together would otherwise time each other. One whose layer is cached never waits.
    with memos.lock_for("races"):
        decision = _decide(task, device, options, may_race=True)
    assert decision
    return decision


def _decide(task: OfflineTask, device: torch.device, options: Options, may_race: bool) -> Decision | None:
    """None if that takes a race, and it may not."""
    info = on_cpu.device_at(device)
    # A key rounds sizes and names layouts loosely, so its problems may differ in the kernels that suit them.
    kernels = tuple(kernel.name for kernel in task.families)
    memo_key = (task.key, kernels, device, options._replace(objective="device"), torch_api.is_deterministic())
    decision = _decisions.get(memo_key) or _decisions.get((memo_key, task.cells))
    if decision and (
        decision.candidate is None or task.legal_form(decision.candidate, info) == decision.candidate
    ):
        return decision.under(options)
    store, on_miss = open_store(options.cache), on_miss_of(options)
    if options.backend == "triton":
        decision = best_kernel(task, info, store, on_miss)
    elif (decision := _winner(task, device, store, on_miss, may_race)) is None:
        return None
    if decision.cacheable:
        # What a borrowed entry is worth depends on the exact size.
        memos.remember(_decisions, (memo_key, task.cells) if decision.is_borrowed else memo_key, decision)
    decision = decision.under(options)
    log.info("%s: %s (%s)", task.key, decision.candidate or "torch", decision.reason)
    return decision


def best_kernel(task: OfflineTask, device: DeviceInfo, store: Store, on_miss: str) -> Decision:
    """For `backend="triton"`, where nothing is raced."""
    key = task.key
    for owner in dict.fromkeys((device.name, device.arch)):
        for entry in store.neighbours(owner, key):
            if (candidate := candidate_in(entry, task, device)) and not has_crashed(
                candidate, task, device, store
            ):
                return Decision(candidate, f"{entry.kind} entry", entry=entry)
            if entry.family is None and entry.key == key and is_current(entry, task):
                raise KernelError(f"no kernel passed its check for {key} on {device.name}: {entry.note}")
    if on_miss == "error" and not entries.is_tuned_otherwise(task, store, device.name, device.arch):
        raise miss(task, device, store)
    if has_crashed(candidate := task.default(device), task, device, store):
        raise KernelError(
            f"{candidate} has crashed a {device.name} for {key}; `tconv tune` finds another config"
        )
    return Decision(candidate, "default config")


def _winner(
    task: OfflineTask, device: torch.device, store: Store, on_miss: str, may_race: bool
) -> Decision | None:
    """For `backend="auto"`, where a kernel serves only after it has beaten torch."""
    info = gpu.describe(device)
    if on_miss in ("race", "tune") and needs_race(task, info, store):
        entry, candidate = entries.nearest_measured(task, info, store)
        if gpu.is_capturing(device):
            return Decision(candidate, _CAPTURING, cacheable=False, entry=entry)
        if can_time():
            search = on_miss == "tune" and not (entry and _is_near(entry, task))
            return _raced(task, device, store, search) if may_race else None
    return stored(task, info, store, on_miss)


def needs_race(task: OfflineTask, device: DeviceInfo, store: Store) -> bool:
    entry, candidate = entries.nearest_measured(task, device, store)
    is_sound = (
        entry and is_current(entry, task) and not (candidate and has_crashed(candidate, task, device, store))
    )
    return not (entry and is_sound and _is_near(entry, task))


def stored(task: OfflineTask, device: DeviceInfo, store: Store, on_miss: str) -> Decision:
    """The winner where nothing is raced: by this layer's nearest entry, or else by one that it borrows."""
    entry, candidate = entries.nearest_measured(task, device, store)
    if entry:
        return Decision(
            candidate, "measured entry" if entry.key == task.key else "nearest measured entry", entry=entry
        )
    if on_miss == "error" and not entries.is_tuned_otherwise(task, store, device.name):
        raise miss(task, device, store)
    if not task.contenders(device):
        return _without_contenders(device)
    if (loan := borrowing.loan_for(task, device, store)) is None:
        want = borrowing.want_of(task, device, store)
        return Decision(None, want, want=want)
    reason = f"borrowed from an entry with {borrowing.differences(loan.recorded, task.key, device)}"
    decision = Decision(loan.candidate, reason, entry=loan.discounted, is_borrowed=True)
    if loan.is_doubtful:
        want = borrowing.want_of(task, device, store, loan.recorded)
        return decision._replace(want=want, reason=reason if loan.candidate else want)
    return decision


def _without_contenders(device: DeviceInfo) -> Decision:
    return Decision(None, f"its kernels need the tensor cores of sm_80 or later, and this is {device.arch}")


def _raced(task: OfflineTask, device: torch.device, store: Store, search: bool) -> Decision:
    """Races or searches, and stores the entry unless a failure that may pass has had a part in it."""
    key, info, doubt = task.key, gpu.describe(device), None
    if not (worthy := entries.first_candidates(task, info, store)):
        return _without_contenders(info)
    candidates = [candidate for candidate in worthy if not has_crashed(candidate, task, info, store)]
    if not (candidates or search):
        return Decision(None, fallback.leave_to_torch(key, _CRASHED))
    gpu.synchronize(device)  # An error of the caller's own earlier work comes out here, as it is.
    try:
        if search:
            from tconv.tuning.tuner import Measuring

            # With no journal to own, ranks that miss together need not wait for each other.
            with waiting_for(f"searching the configs of {key}"), Measuring(device, store=store) as tuner:
                entry = tuner.tune(task, store.entries(), tuner.default_trials)
        else:
            with waiting_for(f"compiling kernels for {key}, to race them"), isolated(device):
                race = Race(task, device)
                entry, doubt = race.final(candidates, len(candidates)), race.doubt
            if doubt and entry.family is None:
                raise TransientError(doubt)
            if fastest := candidate_in(entry, task, info):
                _validated.setdefault((store, device), Validated()).update(task.binaries(fastest, info))
    except Exception as error:
        return Decision(None, fallback.after_error(error, "no kernel could be tried", key, device, store))
    entry = entry if doubt else entries.kept(entry, task, info, store)
    if entry.family is None:
        return Decision(None, fallback.leave_to_torch(key, entry.note or "no kernel can serve"))
    candidate = candidate_in(entry, task, info) if entry.kernel_wins("device") else None
    return Decision(
        candidate, f"just measured, and not stored: {doubt}" if doubt else "just measured", entry=entry
    )


def bound(
    decision: Decision, task: OfflineTask[_Run], device: torch.device, options: Options, failure: str = ""
) -> tuple[Decision, _Run | None]:
    """The decision with its kernels. Under `strict`, torch serves only where it has won."""
    due, (decision, run) = decision, _vetted_run(decision, task, device, options, failure)
    if options.strict and run is None:
        entry, info = due.entry, on_cpu.device_at(device)
        has_lost = entry and entry.family and not entry.kernel_wins(options.objective) and not due.is_wanting
        if not has_lost and task.contenders(info):
            error = CacheMissError if due.is_wanting else KernelError
            raise error(f"strict is set, and no kernel can serve {task.key}: {decision.reason}")
    return decision, run


def _vetted_run(
    decision: Decision, task: OfflineTask[_Run], device: torch.device, options: Options, failure: str
) -> tuple[Decision, _Run | None]:
    """Under `backend="auto"` the decision becomes torch unless every binary is right."""
    if (candidate := decision.candidate) is None:
        return decision, None
    key, info = task.key, on_cpu.device_at(device)
    if options.backend == "triton":
        with (
            waiting_for(f"compiling {candidate} for {key}")
            if gpu.is_gpu(device)
            else contextlib.nullcontext()
        ):
            return decision, task.bind(candidate, info, device)
    store = open_store(options.cache)
    validated = _validated.setdefault((store, device), Validated())
    case = (key.identity, key.form, str(candidate), device, store)
    if case not in _faults and has_crashed(candidate, task, info, store):
        _faults[case] = fallback.leave_to_torch(key, f"{failure}: {_CRASHED}" if failure else _CRASHED)
    attempt: tuple[object, ...] = case
    doing = failure or "its cached config does not compile"
    if case not in _faults:
        try:
            binaries = task.binaries(candidate, info)
            if (attempt := (case, binaries)) in _faults:
                return decision._replace(candidate=None, reason=_faults[attempt]), None
            if gpu.is_capturing(device) and not validated.issuperset(binaries):
                return decision._replace(candidate=None, reason=_CAPTURING, cacheable=False), None
            if validated.issuperset(binaries):
                return decision, task.bind(candidate, info, device)
            with waiting_for(f"compiling and checking {candidate} for {key}"):
                run = task.bind(candidate, info, device)
                doing = failure or "its cached config fails its check"
                validated.check(task, candidate, device)
            return decision, run
        except Exception as error:
            attempt = attempt if isinstance(error, torch.OutOfMemoryError) else case
            _faults[attempt] = fallback.after_error(error, doing, key, device, store)
    return decision._replace(candidate=None, reason=_faults[attempt]), None


def can_time() -> bool:
    return not (torch_api.is_deterministic() or gpu.launches_block())


def _is_near(entry: Entry, task: OfflineTask) -> bool:
    return task.key.distance(entry.key) <= _MOST_DOUBLINGS


def miss(
    task: Task,
    device: DeviceInfo,
    store: Store,
    remedy: str = "add the layer to a workload and run `tconv tune`",
) -> CacheMissError:
    return CacheMissError(
        f'on_miss="error": the cache {store.path} has no entry for {task.key} on {device.name}; {remedy}'
    )
