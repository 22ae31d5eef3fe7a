"""Decides who serves a problem: from the cache, or else by the miss policy. Imports Triton."""

import logging
import threading
import warnings
from typing import NamedTuple

import torch

from tconv import gpu
from tconv.cache.entry import Entry
from tconv.cache.key import Key
from tconv.cache.store import Store, open_store
from tconv.device import DEFAULT_TARGET, Device, target
from tconv.errors import CacheMissError, KernelError
from tconv.kernels import default_choice
from tconv.kernels.family import Choice
from tconv.kernels.plan import Plan
from tconv.problem import Operation, Problem
from tconv.settings import Options
from tconv.tuning.entries import choice_in, first_choices, is_current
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


# Spares a new length or batch size the look at the disk. Keys are buckets, so this stays small.
_decisions: dict[tuple[Key, torch.device, Options, bool], Decision] = {}
# Threads that miss together would otherwise time each other.
_lock = threading.RLock()


def plan_for(
    operation: Operation, problem: Problem, where: torch.device, options: Options
) -> tuple[Plan | None, bool]:
    """The kernels to run, or None for torch, and whether the answer may be kept."""
    device = gpu.describe(where) if gpu.is_gpu(where) else target(DEFAULT_TARGET)
    key = Key.of(problem)
    memo_key = (key, where, options, torch.are_deterministic_algorithms_enabled())
    with _lock:
        if (decision := _decisions.get(memo_key)) is None:
            store = open_store(options.cache)
            on_miss = options.on_miss or ("torch" if store.read_only else "race")
            if options.backend == "triton":
                decision = _best_kernel(problem, device, store, on_miss)
            else:
                decision = _winner(operation, problem, where, store, on_miss)
            log.info("%s: %s (%s)", key, decision.choice or "torch", decision.reason)
            if decision.lasting:
                _decisions[memo_key] = decision
        try:
            plan = Plan(problem, decision.choice, device, where) if decision.choice else None
        except KernelError as error:
            if options.backend == "triton":
                raise
            _warn_torch_serves(key, str(error))
            _decisions[memo_key] = Decision(None, "the cached config does not compile")
            plan = None
    return plan, decision.lasting


def _best_kernel(problem: Problem, device: Device, store: Store, on_miss: str) -> Decision:
    """For `backend="triton"`, where nothing is raced."""
    key = Key.of(problem)
    for owner in dict.fromkeys((device.name, device.arch)):
        for entry in store.neighbours(owner, key):
            if choice := choice_in(entry, problem, device):
                return Decision(choice, f"{entry.kind} entry")
            if entry.family is None and entry.key == key and is_current(entry):
                raise KernelError(f"no kernel passed its check for {key} on {device.name}: {entry.note}")
    if on_miss == "error":
        raise _miss(key, device, store)
    return Decision(default_choice(problem, device), "default config")


def _winner(
    operation: Operation, problem: Problem, where: torch.device, store: Store, on_miss: str
) -> Decision:
    """For `backend="auto"`, where a kernel serves only after it has beaten torch on this model of GPU."""
    key, device = Key.of(problem), gpu.describe(where)
    entry, choice = _nearest_measured(problem, device, store)
    is_near = entry is not None and key.bucket.distance(entry.key.bucket) <= _MOST_DOUBLINGS
    wants_race = on_miss in ("race", "tune") and not (entry and is_near and is_current(entry))
    is_stale = entry is not None and choice is not None and not is_current(entry)
    if (wants_race or is_stale) and gpu.is_capturing(where):
        return Decision(
            None if is_stale else choice, "nothing is checked or timed during graph capture", False
        )
    try:
        if wants_race and not torch.are_deterministic_algorithms_enabled():
            entry = _measure(operation, problem, where, store, search=on_miss == "tune" and not is_near)
            store.put(entry)
            if entry.family is None:
                _warn_torch_serves(key, entry.note)
            return Decision(
                choice_in(entry, problem, device) if entry.winner == "triton" else None, "just measured"
            )
        if choice and is_stale:
            with isolated(where):
                track = Track(operation, problem, where)
                if not track.checked_plan(choice):
                    _warn_torch_serves(key, track.failures[0])
                    return Decision(None, "the cached config failed its check with these libraries")
    except torch.OutOfMemoryError:
        _warn_torch_serves(key, "there is not enough free GPU memory to try a kernel")
        return Decision(None, "out of memory")
    if entry:
        return Decision(choice, "measured entry" if entry.key == key else "nearest measured entry")
    if on_miss == "error":
        raise _miss(key, device, store)
    return Decision(None, "no entry, and nothing may be timed")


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
    if search:
        from tconv.tuning.tuner import tune_measured  # Imports Optuna.

        return tune_measured(operation, problem, where, store)
    choices = first_choices(problem, gpu.describe(where), store)
    with isolated(where):
        return Track(operation, problem, where).final(choices, len(choices))


def _miss(key: Key, device: Device, store: Store) -> CacheMissError:
    return CacheMissError(
        f'on_miss="error": the cache {store.path} has no entry for {key} on {device.name}; '
        "add the layer to a workload and run `tconv tune`"
    )


def _warn_torch_serves(key: Key, reason: str | None) -> None:
    warnings.warn(f"tconv leaves {key} to torch: {reason}", stacklevel=2)
