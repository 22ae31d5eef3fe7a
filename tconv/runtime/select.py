"""`select`: who serves a problem. It reads the cache by the rule of `serving`, and races what is due."""

import logging
from typing import Any

import torch

from tconv import memos, torch_api
from tconv.cache.store import Store, open_store
from tconv.errors import CacheMissError, KernelError
from tconv.hardware import gpu
from tconv.hardware.cudnn import Switches
from tconv.hardware.device import DeviceInfo, is_simulated
from tconv.runtime import fallback, measuring, serving
from tconv.runtime.decision import Decision
from tconv.runtime.op import Op, Unfused
from tconv.runtime.serving import Neighbours
from tconv.settings import Options
from tconv.tuning import entries
from tconv.tuning.task import Task

log = logging.getLogger("tconv")

CAPTURING = "nothing is checked or timed during graph capture"

AnyDevice = torch.device | DeviceInfo
"""One that is only described makes a dry run: nothing is raced, and the GPU need not be present."""

# Spares a new length or batch size the look at the disk. Only a race reads it again, so that `explain` and
# the plans that are kept rest on the same entries.
_neighbours: dict[tuple[object, ...], Neighbours] = memos.new()
# What became of this process's races. One that has left no entry is not run again.
_outcomes: dict[tuple[object, ...], str] = memos.new()


def select(op: Op, problem: Any, device: AnyDevice, options: Options, *, compete: bool = True) -> Decision:
    """The decision before any binary is compiled for it, or checked.

    Unless it must `compete`, a kernel serves untimed, with the config that it would have won with, or else
    its default. So it does under `backend="triton"`, and where PyTorch has no such operator. A dry run takes
    the first candidate of a race that is due to win it.
    """
    if fault := fallback.triton_obstacle(op, options):
        return Decision(None, fault)
    task, unfused = op.task(problem), op.unfused(problem) if compete else None
    if not (compete and task.has_rival):
        decision = _untimed(task, device, options, is_required=False)
    elif options.backend == "triton":
        decision = _untimed(task, device, options, is_required=not (unfused and unfused.is_optional))
        if unfused and unfused.is_optional and not _has_own_entry(decision):
            related = [*unfused.parts, *(required[1:] for required in unfused.requires)]
            parts = (select(*part, device, lenient(options)) for part in related)
            if on_miss_of(options) == "error" or any(map(_has_own_entry, parts)):
                decision = Decision(None, "it has no entry, so the unfused passes serve")
    elif unfused:
        decision = _against(unfused, task, device, options)
    else:
        decision = _against_torch(task, device, options)
    if not isinstance(device, DeviceInfo):
        log.info("%s: %s (%s)", task, decision.candidate or "torch", decision.reason)
    return decision


def lenient(options: Options) -> Options:
    """The options under which a miss is no error."""
    return options._replace(strict=False, on_miss="torch" if options.on_miss == "error" else options.on_miss)


def on_miss_of(options: Options) -> str:
    return options.on_miss or ("torch" if open_store(options.cache).read_only else "race")


def may_race(options: Options) -> bool:
    return on_miss_of(options) in ("race", "tune") and not why_not_timed()


def why_not_timed() -> str | None:
    """The switch under which a race would spoil a run that must repeat, or would time the host."""
    if not torch_api.is_deterministic():
        return gpu.launches_block()
    is_global = torch.are_deterministic_algorithms_enabled()
    return "torch.use_deterministic_algorithms" if is_global else "torch.backends.cudnn.deterministic"


def miss(
    task: Task,
    info: DeviceInfo,
    store: Store,
    remedy: str = "add the layer to a workload and run `tconv tune`",
) -> CacheMissError:
    return CacheMissError(
        f'on_miss="error": the cache {store.path} has no entry for {task} on {info.name}; {remedy}'
    )


def cards_of(target: DeviceInfo, store: Store, unrecorded: bool = False) -> list[DeviceInfo]:
    """For a dry run: the GPUs of an architecture that have entries, or else the target itself.

    With `unrecorded`, also those whose entries do not name their architecture. A simulated GPU counts only
    in a process that runs on it.
    """
    archs = (target.arch, None) if unrecorded else (target.arch,)
    cards = {
        entry.device: target._replace(
            name=entry.device, sms=entry.sms or target.sms, bandwidth=entry.bandwidth or target.bandwidth
        )
        for entry in store.entries()
        if entry.kind == "measured" and entry.arch in archs
        if not is_simulated(entry.device)
        or ((here := gpu.current()) and gpu.describe(here).name == entry.device)
    }
    return list(cards.values()) or [target]


def _near(task: Task, device: AnyDevice, options: Options, afresh: bool = False) -> Neighbours:
    store = open_store(options.cache)
    if isinstance(device, DeviceInfo):
        return Neighbours(store, task.key, device)
    key = (task.key, device, options._replace(objective="device"))
    if afresh or (near := _neighbours.get(key)) is None:
        near = memos.remember(_neighbours, key, Neighbours(store, task.key, gpu.info_of(device)))
    return near


def _has_own_entry(decision: Decision) -> bool:
    return decision.entry is not None and not decision.is_borrowed


def _untimed(task: Task, device: AnyDevice, options: Options, is_required: bool) -> Decision:
    """If an entry `is_required`, `on_miss="error"` raises for the lack of one."""
    near, is_forced, on_miss = _near(task, device, options), options.backend == "triton", on_miss_of(options)
    info, store = near.info, near.store
    may_search = (
        on_miss == "tune" and not is_forced and may_race(options) and isinstance(device, torch.device)
    )
    if may_search and not serving.has_near_entry(task, near) and len(task.candidates(info)) > 1:
        assert isinstance(device, torch.device)
        if gpu.is_capturing(device):
            return _untimed(task, info, options, is_required)._replace(cacheable=False)
        _measured(task, device, options)
        near = _near(task, device, options)
    decision = serving.untimed(task, near, reads_estimates=is_forced)
    if is_required and not (decision and decision.entry and decision.entry.key == task.key):
        for entry in near.measured + near.estimated:
            if entry.family is None and entry.key == task.key and entries.is_current(entry, task):
                raise KernelError(f"no kernel passed its check for {task} on {info.name}: {entry.note}")
    is_miss = is_required and on_miss == "error" and not (decision and _has_own_entry(decision))
    if is_miss and not serving.is_tuned_otherwise(task, near.measured + near.estimated):
        raise miss(task, info, store)
    if decision:
        return decision
    if entries.has_crashed(default := task.default(info), task, info, store) and is_forced:
        raise KernelError(
            f"{default} has crashed a {info.name} for {task}; `tconv tune` finds another config"
        )
    return Decision(default, "default config")


def _against_torch(task: Task, device: AnyDevice, options: Options) -> Decision:
    """A kernel serves only after it has beaten PyTorch."""
    near = _near(task, device, options)
    if decision := serving.settled(task, near):
        reason = (
            _outcomes.get(_case(task, device, options))
            if decision.entry and decision.entry.key == task.key
            else None
        )
        return decision._replace(reason=reason or decision.reason).under(options.objective)
    if on_miss_of(options) == "error":
        decision = serving.by_own_entries(task, near)
        if decision and (decision := decision.under(options.objective)).is_miss:
            raise miss(task, near.info, near.store, f"it has {decision.reason}")
        if decision:
            return decision
        if not serving.is_tuned_otherwise(task, near.measured):
            raise miss(task, near.info, near.store)
    if not task.contenders(near.info):
        arch = near.info.arch
        return Decision(None, f"its kernels need the tensor cores of sm_80 or later, and this is {arch}")
    is_due = may_race(options)
    if is_due and isinstance(device, torch.device) and not gpu.is_capturing(device):
        return _measured(task, device, options).under(options.objective)
    decision = serving.by_any_entry(task, near).under(options.objective)
    if is_due and isinstance(device, torch.device):
        return decision._replace(reason=CAPTURING, cacheable=False)
    if is_due:
        if decision.is_miss:
            decision = serving.untimed(task, near, True) or Decision(
                task.default(near.info), "default config"
            )
        return decision._replace(to_race=entries.first_candidates(task, near.info, near.store))
    if decision.is_miss and on_miss_of(options) in ("race", "tune"):
        reason = f"{decision.reason}. tconv races nothing while {why_not_timed()} is set"
        return decision._replace(reason=reason, miss_reason=reason)
    return decision


def _measured(task: Task, device: torch.device, options: Options) -> Decision:
    """Races or searches, unless another thread has done so meanwhile."""
    if (case := _case(task, device, options)) not in _outcomes:
        # Threads that miss together would otherwise time each other. One whose layer is cached never waits.
        with memos.lock_for("races"):
            near = _near(task, device, options, afresh=True)
            if case not in _outcomes and not serving.settled(task, near):
                searches = on_miss_of(options) == "tune" and not serving.has_near_entry(task, near)
                outcome = measuring.measure(task, device, near.store, searches)
                _near(task, device, options, afresh=True)  # Before another thread can see the outcome.
                memos.remember(_outcomes, case, outcome)
    reason, decision = _outcomes.get(case), serving.settled(task, _near(task, device, options))
    if decision is None:
        return Decision(None, reason or "its entry has just been removed", has_failed=True)
    return decision._replace(reason=reason or decision.reason)


def _case(task: Task, device: AnyDevice, options: Options) -> tuple[object, ...]:
    """A key rounds sizes and names layouts loosely, so its problems may differ in the kernels that suit."""
    families = tuple(family.name for family in task.families)
    return task.key, families, device, options._replace(objective="device"), Switches.current()


def _against(unfused: Unfused, task: Task, device: AnyDevice, options: Options) -> Decision:
    """A fused pass must also beat the passes that it replaces, which only set the mark here."""
    options = lenient(options) if unfused.is_optional else options
    decision = _refusal(unfused, device, options) or _against_parts(unfused, task, device, options)
    if decision.candidate is None and unfused.is_optional:
        return decision._replace(miss_reason=None, has_failed=False)
    return decision


def _refusal(unfused: Unfused, device: AnyDevice, options: Options) -> Decision | None:
    """That of the first problem that a fused pass requires, and that no kernel serves."""
    for name, op, problem in unfused.requires:
        if (other := select(op, problem, device, options)).candidate is None:
            return other._replace(reason=f"{name}: {other.reason}")
    return None


def _against_parts(unfused: Unfused, task: Task, device: AnyDevice, options: Options) -> Decision:
    parts = (op.task(part) for op, part in unfused.parts)
    if unfused.is_raced_in_a_step and all(
        serving.settled(part, _near(part, device, options)) for part in parts
    ):
        options = options._replace(on_miss="torch")
    decision = _against_torch(task, device, options)
    if decision.candidate and (times := decision.times_us):
        found = [select(*part, device, lenient(options)) for part in unfused.parts]
        time_us = unfused.time_us(decision, found, _near(task, device, options).info)
        if time_us is not None and time_us < times[0]:
            reason = f"{decision.reason}: the unfused route is faster"
            return decision._replace(candidate=None, reason=reason, miss_reason=None)
    return decision
