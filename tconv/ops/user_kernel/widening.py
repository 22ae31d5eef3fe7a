"""Searches launch options beyond a kernel's list. Its block sizes stay: host code may depend on them.

Authors leave out options that miscompile, race or hang. So the search runs only in another process, and its
winner has an entry of its own, which serves only the binary and the model of GPU in which it has passed.
"""

import copy
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence

import torch
import triton

from tconv.cache.entry import Entry
from tconv.cache.store import Store, digest, open_store
from tconv.errors import KernelError
from tconv.hardware import gpu
from tconv.launch.family import Candidate, FamilyId
from tconv.ops.user_kernel import pickling, reference, source
from tconv.ops.user_kernel.agreement import KernelTuner, journal_of
from tconv.ops.user_kernel.choosing import KernelDecision
from tconv.ops.user_kernel.keys import KernelKey, label_of
from tconv.ops.user_kernel.space import stored_form
from tconv.ops.user_kernel.task import KernelCall, KernelTask
from tconv.settings import Options
from tconv.tuning.race import BUSY, isolated
from tconv.version import is_installed

AXES = {"num_warps": (1, 2, 4, 8, 16), "num_stages": (1, 2, 3, 4, 5), "maxnreg": (None, 64, 128)}

_REPEATS = 32
_LEAST_SAVED_SHARE = 0.05
_HAS_WON = "wider launch options"

BinaryOf = Callable[[triton.Config], str]


def key_for(key: KernelKey, specialization: str) -> KernelKey:
    return key._replace(
        bucket=key.bucket._replace(search=digest([key.bucket.search, "wider", specialization]))
    )


def has_winners(name: str, options: Options) -> bool:
    """Whether wider options have won for any call of a kernel of this name."""
    return any(entry.note == _HAS_WON for entry in open_store(options.cache).labelled(label_of(name)))


def entry_at(key: KernelKey, device: torch.device, store: Store) -> Entry | None:
    near = store.neighbours(gpu.describe(device).name, key)
    return next((entry for entry in near if entry.key == key and is_installed(entry.versions)), None)


def stored(
    key: KernelKey, configs: Sequence[triton.Config], binary_of: BinaryOf, options: Options
) -> tuple[triton.Config, KernelDecision] | None:
    """The whole config of a wider search's winner, which need not be among the `configs`."""
    entry = (device := gpu.current()) and entry_at(key, device, open_store(options.cache))
    if not (entry and entry.config and entry.note == _HAS_WON):
        return None
    for config in (_with_options(config, entry.config) for config in configs):
        if stored_form(config) == entry.config and binary_of(config) in (entry.binaries or ()):
            candidate = Candidate(FamilyId(key.identity.name, 1), entry.config)
            return config, KernelDecision(candidate, _HAS_WON, entry=entry)
    return None


def configs_round(winner: triton.Config, function: source.Jitted, binary_of: BinaryOf) -> list[triton.Config]:
    """The winner comes first. An option that the kernel or a heuristic reads is as good as a block size."""
    fixed = {*function.arg_names, *winner.kwargs, *dict(source.heuristics_of(function))}
    fixed |= {"maxnreg"} if torch.version.hip else set()
    axes = {name: (getattr(winner, name),) if name in fixed else values for name, values in AXES.items()}
    rows = (dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values()))
    others = (_with_options(winner, row) for row in rows)
    return [winner, *(own for own in others if own != winner and binary_of(own) == binary_of(winner))]


def search(
    kernel_call: KernelCall, binary: str, device: torch.device, store: Store, deadline: float
) -> KernelDecision:
    """Stores the best of a call's configs if it clearly beats the first, and otherwise the first."""
    key, first, sample = kernel_call.key, kernel_call.candidates[0], kernel_call.sample
    if sample.spec.reference:
        kernel_call = dataclasses.replace(kernel_call, reference=reference.answer_of(sample))
    with isolated(device), pickling.by_file(kernel_call) as sent, (tuner := KernelTuner(sent, device, store)):
        if failure := tuner.check(tuner.task, first):
            raise KernelError(f"its own {first} fails: {failure.reason}")
        if (findings := tuner.ask(KernelTask.findings)).gap or findings.is_vacuous:
            gap = findings.gap or "its recorded values are zeros or NaN"
            return KernelDecision(first, f"not widened, since no check could fail: {gap}")
        journal = journal_of(key, tuner.info, store)
        entry = tuner.search(store.entries(), journal, lambda done: time.monotonic() < deadline)
        if entry.family is None or not tuner.ask(KernelTask.is_steady):
            raise KernelError(entry.note or BUSY)
        best = next(own for own in sent.candidates if own.config == entry.config)
        number, mismatches = sent.candidates.index(best), len(tuner.mismatches)
        fault = _why_not(entry) or tuner.ask(
            functools.partial(KernelTask.why_unsteady, number=number, rounds=_REPEATS)
        )
    if fault:
        best, entry = first, entry._replace(config=first.config, triton_us=entry.default_us)
    entry = entry._replace(note=f"not widened: {fault}" if fault else _HAS_WON, binaries=(binary,))
    store.write(entry, entry.covers)
    return KernelDecision(best, str(entry.note), times=tuner.times, entry=entry, mismatches=mismatches)


def _why_not(entry: Entry) -> str | None:
    """Among many configs that compile alike, noise alone makes one the fastest."""
    before, after = entry.default_us or 0, entry.triton_us or 0
    is_clear = before - after > max(_LEAST_SAVED_SHARE * before, entry.noise_us or 0)
    return None if is_clear else "no other launch options are clearly faster"


def _with_options(config: triton.Config, values: Mapping[str, object]) -> triton.Config:
    changed = copy.copy(config)
    vars(changed).update({name: values.get(name) for name in AXES})
    return changed
