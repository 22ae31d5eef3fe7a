"""Decides who serves a problem: from the cache, or else by the miss policy. Imports Triton."""

import logging
import math
import subprocess
import threading
import warnings
from typing import Any, NamedTuple

import torch

from tconv import gpu, memos
from tconv.cache.entry import Entry
from tconv.cache.key import Key
from tconv.cache.store import Store, open_store
from tconv.device import Device
from tconv.dynamo import never_traced
from tconv.errors import CacheMissError, KernelError
from tconv.kernels import default_choice, families_for, on_cpu
from tconv.kernels.activation_gradient import GradientPlan
from tconv.kernels.family import Choice
from tconv.kernels.plan import Plan
from tconv.layout import Layout
from tconv.problem import Operation, Problem
from tconv.settings import Options
from tconv.tuning.entries import choice_in, first_choices, is_current, is_retired
from tconv.tuning.race import Track, isolated

log = logging.getLogger("tconv")

# Where a race is allowed, an entry serves its own bucket and the next. Further off, the winner
# changes: at batch 1 the host's cost decides what the kernel's speed decides at batch 128.
_MOST_DOUBLINGS = 1


class Decision(NamedTuple):
    choice: Choice | None
    """None is torch."""
    reason: str
    lasting: bool = True
    """False if it holds for this call alone, because a race is due but cannot be run now."""
    entry: Entry | None = None
    """What it rests on."""


# Spares a new length or batch size the look at the disk. Keys are buckets, so these stay small.
_decisions: dict[tuple[object, ...], Decision] = memos.new()
# What is known of one config on a layer, whatever its batch: why it failed, or None if it passed its check.
_verdicts: dict[tuple[object, ...], str | None] = memos.new()
_legality: dict[tuple[object, ...], bool] = memos.new()
# Threads that miss together would otherwise time each other.
_lock = threading.RLock()

# Beside a KernelError: no C compiler for Triton's launcher, a full disk, a binary that the driver refuses.
_CANNOT_BUILD = (RuntimeError, OSError, subprocess.CalledProcessError)


def decision_for(operation: Operation, problem: Problem, where: torch.device, options: Options) -> Decision:
    """Who serves a problem, and why. A miss is dealt with as the options say."""
    device = _device(where)
    # A key rounds sizes and names layouts loosely, so its problems may differ in the kernels that suit them.
    key, families = Key.of(problem), tuple(family.name for family in families_for(problem))
    memo_key = (key, families, where, options, torch.are_deterministic_algorithms_enabled())
    with _lock:
        decision = _decisions.get(memo_key)
        if decision is None or not _is_legal(decision.choice, key, problem, device):
            store = open_store(options.cache)
            on_miss = _on_miss(options, store)
            if options.backend == "triton":
                decision = _best_kernel(problem, device, store, on_miss)
            else:
                decision = _winner(operation, problem, where, store, on_miss)
            log.info("%s: %s (%s)", key, decision.choice or "torch", decision.reason)
            if decision.lasting:
                _decisions[memo_key] = decision
        may_yield = decision.choice and options.backend != "triton"
        if may_yield and (
            fault := _verdicts.get(_case(key, decision.choice, where, open_store(options.cache)))
        ):
            return decision._replace(choice=None, reason=fault)
        return decision


def plan_for(
    operation: Operation, problem: Problem, where: torch.device, options: Options
) -> tuple[Plan | None, bool]:
    """The kernels to run, or None for torch, and whether the answer may be kept."""
    with _lock:
        choice, _, lasting, _ = decision_for(operation, problem, where, options)
        try:
            return choice and Plan(problem, choice, _device(where), where), lasting
        except _CANNOT_BUILD as error:
            if options.backend == "triton":
                raise
            key, fault = Key.of(problem), f"its cached config does not compile: {error}"
            _verdicts[_case(key, choice, where, open_store(options.cache))] = fault
            _torch_serves(key, fault)
            return None, lasting


def has_torch_won(problem: Problem, where: torch.device, options: Options) -> bool:
    """Whether a call would go to torch with no race. Only reads the cache."""
    store = open_store(options.cache)
    entry, choice = _nearest_measured(problem, gpu.describe(where), store)
    if _on_miss(options, store) == "torch":
        return choice is None
    return entry is not None and choice is None and _is_near(entry, Key.of(problem)) and is_current(entry)


@never_traced
def gradient_plan_for(forward: Any, gradient: Layout, kept: Layout, strict: bool) -> GradientPlan | None:
    """The backward pass of a plan's activation, which was checked with it. None leaves it to torch."""
    problem = forward.problem
    if kept != problem.layout(problem.roles[2]):
        return None
    try:
        return GradientPlan(problem, gradient, _device(forward.where), forward.where)
    except _CANNOT_BUILD as error:
        if strict:
            raise
        warnings.warn(
            f"tconv leaves the activation's gradient of {Key.of(problem)} to torch: {error}", stacklevel=2
        )
        return None


def _on_miss(options: Options, store: Store) -> str:
    return options.on_miss or ("torch" if store.read_only else "race")


def _is_near(entry: Entry, key: Key) -> bool:
    return key.bucket.distance(entry.key.bucket) <= _MOST_DOUBLINGS


def _device(where: torch.device) -> Device:
    return gpu.describe(where) if gpu.is_gpu(where) else on_cpu.executor.device


def _is_legal(choice: Choice | None, key: Key, problem: Problem, device: Device) -> bool:
    """Listing a space takes milliseconds, too long for every new length. Only alignments can change it."""
    if choice is None:
        return True
    strides = (*problem.x.strides, *problem.w.strides, *problem.y.strides)
    case = (key, str(choice), device, *((min(stride, 2), math.gcd(stride, 16)) for stride in strides))
    if case not in _legality:
        _legality[case] = choice.config in choice.family.space(problem, device)
    return _legality[case]


def _case(key: Key, choice: Choice | None, where: torch.device, store: Store) -> tuple[object, ...]:
    return key.identity, key.bucket._replace(batch=1, length=1), str(choice), where, store


def _best_kernel(problem: Problem, device: Device, store: Store, on_miss: str) -> Decision:
    """For `backend="triton"`, where nothing is raced."""
    key = Key.of(problem)
    for owner in dict.fromkeys((device.name, device.arch)):
        for entry in store.neighbours(owner, key):
            if choice := choice_in(entry, problem, device):
                return Decision(choice, f"{entry.kind} entry", entry=entry)
            if entry.family is None and entry.key == key and is_current(entry):
                raise KernelError(f"no kernel passed its check for {key} on {device.name}: {entry.note}")
    if on_miss == "error" and not _is_tuned_otherwise(key, store, device.name, device.arch):
        raise _miss(key, device, store)
    return Decision(default_choice(problem, device), "default config")


def _winner(
    operation: Operation, problem: Problem, where: torch.device, store: Store, on_miss: str
) -> Decision:
    """For `backend="auto"`, where a kernel serves only after it has beaten torch on this model of GPU."""
    key, device = Key.of(problem), gpu.describe(where)
    entry, choice = _nearest_measured(problem, device, store)
    is_near = entry is not None and _is_near(entry, key)
    wants_race = on_miss in ("race", "tune") and not (entry and is_near and is_current(entry))
    verdict_case = choice and _case(key, choice, where, store)
    wants_check = entry and verdict_case and not is_current(entry) and verdict_case not in _verdicts
    if (wants_race or wants_check) and gpu.is_capturing(where):
        reason = "nothing is checked or timed during graph capture"
        return Decision(None if wants_check else choice, reason, lasting=False)
    try:
        if wants_race and not torch.are_deterministic_algorithms_enabled():
            entry = _measure(operation, problem, where, store, search=on_miss == "tune" and not is_near)
            if entry.family is None:
                return _torch_serves(key, entry.note)
            choice = choice_in(entry, problem, device) if entry.winner == "triton" else None
            return Decision(choice, "just measured", entry=entry)
        if choice and verdict_case and wants_check:
            with isolated(where):
                track = Track(operation, problem, where)
                _verdicts[verdict_case] = None if track.checked_plan(choice) else track.failures[0]
            if track.failures:
                return _torch_serves(
                    key, f"its cached config fails with these libraries: {track.failures[0]}"
                )
    except torch.OutOfMemoryError:
        return _torch_serves(key, "there is not enough free GPU memory to try a kernel")
    except _CANNOT_BUILD as error:
        return _torch_serves(key, f"no kernel could be tried: {error}")
    if entry:
        return Decision(
            choice, "measured entry" if entry.key == key else "nearest measured entry", entry=entry
        )
    if on_miss == "error" and not _is_tuned_otherwise(key, store, device.name):
        raise _miss(key, device, store)
    return Decision(None, "no entry, and nothing may be timed")


def _is_tuned_otherwise(key: Key, store: Store, *owners: str) -> bool:
    """Whether the problem has an entry for another layout of one tensor, though its config cannot serve.

    A workload cannot foresee the layout of every gradient, so that is no miss.
    """
    entries = (entry for owner in owners for entry in store.neighbours(owner, key))
    return any(entry.key.bucket[-3:] != key.bucket[-3:] and not is_retired(entry) for entry in entries)


def _nearest_measured(problem: Problem, device: Device, store: Store) -> tuple[Entry | None, Choice | None]:
    """The nearest entry whose winner can still run, and that winner if it is a kernel."""
    for entry in store.neighbours(device.name, Key.of(problem)):
        if entry.kind == "measured":
            if entry.winner == "torch":
                return entry, None
            if choice := choice_in(entry, problem, device):
                return entry, choice
    return None, None


def _measure(
    operation: Operation, problem: Problem, where: torch.device, store: Store, search: bool
) -> Entry:
    """Races or searches, and stores the entry, unless another process has stored a better founded one."""
    device = gpu.describe(where)
    if search:
        from tconv.tuning.tuner import Measuring, Subject

        # With no journal to own, ranks that miss together need not wait for each other.
        with Measuring(where) as tuner:
            entry = tuner.tune(Subject(operation, problem), store.entries(), tuner.default_trials)
    else:
        choices = first_choices(problem, device, store)
        with isolated(where):
            entry = Track(operation, problem, where).final(choices, len(choices))
    held = store.exact(device.name, entry.key)
    if held and held.family and held.kind == "measured" and is_current(held) and held.trials >= entry.trials:
        if choice_in(held, problem, device):
            return held
        if held.trials > entry.trials and _suits_another(held, problem):
            return entry
    store.put(entry)
    return entry


def _suits_another(entry: Entry, problem: Problem) -> bool:
    """Whether the entry's family does not take this problem, and so was tuned on another of the same key."""
    return all(family.name != entry.family for family in families_for(problem))


def _miss(key: Key, device: Device, store: Store) -> CacheMissError:
    return CacheMissError(
        f'on_miss="error": the cache {store.path} has no entry for {key} on {device.name}; '
        "add the layer to a workload and run `tconv tune`"
    )


def _torch_serves(key: Key, reason: str | None) -> Decision:
    log.info("%s: torch (%s)", key, reason)
    warnings.warn(f"tconv leaves {key} to torch: {reason}", stacklevel=2)
    return Decision(None, reason or "no kernel can serve")
