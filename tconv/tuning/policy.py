"""Decides who serves a problem: from the cache, or else by the miss policy. Imports Triton."""

import functools
import logging
import math
from typing import Any, NamedTuple, cast

import torch

from tconv import memos
from tconv.cache import crashes
from tconv.cache.entry import Entry
from tconv.cache.key import Key
from tconv.cache.store import Store, open_store
from tconv.conv.problem import Operation, Problem, is_deterministic
from tconv.errors import CacheMissError, KernelError, PassingError
from tconv.hardware import gpu
from tconv.hardware.device import Device
from tconv.kernels import activation_gradient, default_choice, families_for
from tconv.kernels.activation_gradient import GradientPlan
from tconv.kernels.plan import Plan, launches_for
from tconv.launch import on_cpu
from tconv.launch.family import Choice
from tconv.launch.layout import Layout
from tconv.launch.triton_api import binaries
from tconv.settings import Options
from tconv.tracing import never_traced
from tconv.tuning import entries, setbacks
from tconv.tuning.entries import choice_in, is_current
from tconv.tuning.race import Track, isolated
from tconv.tuning.vetting import Vetted

log = logging.getLogger("tconv")

# Where a race is allowed, an entry serves its own bucket and the next. Further off, the winner
# changes: at batch 1 a kernel no longer saves what it costs the host.
_MOST_DOUBLINGS = 1
_CAPTURING = "nothing is checked or timed during graph capture"
_CRASHED = "its kernel has crashed this model of GPU before"


class Decision(NamedTuple):
    choice: Choice | None
    """None is torch."""
    reason: str
    lasting: bool = True
    """False if it holds for this call alone, because a race or a check is due but cannot be run now."""
    entry: Entry | None = None
    """What it rests on."""

    def under(self, options: Options) -> "Decision":
        """A kernel that wins on the device still yields if the objective counts its cost to the host."""
        if (
            self.choice
            and self.entry
            and options.backend != "triton"
            and not self.entry.kernel_wins(options.objective)
        ):
            return self._replace(
                choice=None, reason=f"{self.reason}: the kernel saves less than it costs the host"
            )
        return self


# Spares a new length or batch size the look at the disk. Keys are buckets, so these stay small.
_decisions: dict[tuple[object, ...], Decision] = memos.new()
# Why a config has failed on a layer in this process, whatever the batch. A lack of memory is held only
# against the binaries whose check met it.
_faults: dict[tuple[object, ...], str] = memos.new()
_legality: dict[tuple[object, ...], bool] = memos.new()
_vetted: dict[tuple[Store, torch.device], Vetted] = memos.new()


def decision_for(operation: Operation, problem: Problem, where: torch.device, options: Options) -> Decision:
    """Who serves a problem, and why. A miss is dealt with as the options say."""
    decision = by_entries(operation, problem, where, options)
    return (
        decision if options.backend == "triton" else _checked(decision, operation, problem, where, options)[0]
    )


def plan_for(
    operation: Operation, problem: Problem, where: torch.device, options: Options
) -> tuple[Plan | None, bool]:
    """The kernels to run, or None for torch, and whether the answer may be kept."""
    decision = by_entries(operation, problem, where, options)
    if options.backend == "triton":
        return decision.choice and Plan(problem, decision.choice, _device(where), where), decision.lasting
    decision, plan = _checked(decision, operation, problem, where, options)
    return plan, decision.lasting


def has_torch_won(problem: Problem, where: torch.device, options: Options) -> bool:
    """Whether a call outside graph capture would go to torch with no race. Only reads the cache."""
    device, on_miss = gpu.describe(where), on_miss_of(options)
    entry, choice = entries.nearest_measured(problem, device, open_store(options.cache))
    is_torchs = entry is None or choice is None or not entry.kernel_wins(options.objective)
    can_race = _can_time() and entries.contending_families(problem, device)
    if on_miss == "torch" or (on_miss != "error" and not can_race):
        return is_torchs
    return entry is not None and is_torchs and _is_near(entry, Key.of(problem)) and is_current(entry)


def has_entry(problem: Problem, where: torch.device, options: Options) -> bool:
    return entries.nearest_measured(problem, gpu.describe(where), open_store(options.cache))[0] is not None


@never_traced
def gradient_plan_for(
    forward: Any, gradient: Layout, kept: Layout, options: Options
) -> tuple[GradientPlan | None, bool]:
    """`plan_for` the backward pass of a plan's activation."""
    problem, where, device = forward.problem, forward.where, _device(forward.where)
    if kept != problem.layout(problem.roles[2]):
        return None, True
    if options.backend == "triton":
        return GradientPlan(problem, gradient, device, where), True
    key, store = Key.of(problem), open_store(options.cache)
    case = _case(key, GradientPlan.NAME, where, store)
    if case in _faults or crashes.has_crashed(store, device.name, key, GradientPlan.NAME):
        return None, True
    vetted = _vetted.setdefault((store, where), Vetted(where))
    launches = activation_gradient.launches_for(problem, gradient, device)
    if (attempt := (case, binaries(launches))) in _faults:
        return None, True
    is_new = not vetted.has(launches)
    if is_new and gpu.is_capturing(where):
        return None, False
    try:
        plan = GradientPlan(problem, gradient, device, where)
        if is_new:
            vetted.check_gradient(plan)
    except Exception as error:
        _faults[attempt if isinstance(error, torch.OutOfMemoryError) else case] = setbacks.after_error(
            error, "the kernel for its activation's gradient fails", key, where, store
        )
        return None, True
    return plan, True


def by_entries(operation: Operation, problem: Problem, where: torch.device, options: Options) -> Decision:
    """The decision before any binary is compiled for it, or checked."""
    device = _device(where)
    # A key rounds sizes and names layouts loosely, so its problems may differ in the kernels that suit them.
    key, families = Key.of(problem), tuple(family.name for family in families_for(problem))
    memo_key = (key, families, where, options._replace(objective="device"), is_deterministic())

    def decide(may_race: bool) -> Decision | None:
        decision = _decisions.get(memo_key)
        if decision and _is_legal(decision.choice, key, problem, device):
            return decision.under(options)
        store, on_miss = open_store(options.cache), on_miss_of(options)
        if options.backend == "triton":
            decision = _best_kernel(problem, device, store, on_miss)
        elif (decision := _winner(operation, problem, where, store, on_miss, may_race)) is None:
            return None
        if decision.lasting:
            _decisions[memo_key] = decision
        decision = decision.under(options)
        log.info("%s: %s (%s)", key, decision.choice or "torch", decision.reason)
        return decision

    if decision := decide(may_race=False):
        return decision
    # Threads that miss together would otherwise time each other. One whose layer is cached never waits.
    with memos.lock_for("races"):
        return cast(Decision, decide(may_race=True))


def _checked(
    decision: Decision, operation: Operation, problem: Problem, where: torch.device, options: Options
) -> tuple[Decision, Plan | None]:
    """For `backend="auto"`: the decision with its plan if every binary is right, and else torch."""
    if (choice := decision.choice) is None:
        return decision, None
    key, device, store = Key.of(problem), _device(where), open_store(options.cache)
    case, vetted = _case(key, str(choice), where, store), _vetted.setdefault((store, where), Vetted(where))
    if case not in _faults and crashes.has_crashed(store, device.name, key, str(choice)):
        _faults[case] = setbacks.leave_to_torch(key, _CRASHED)
    attempt, doing = case, "its cached config does not compile"
    if case not in _faults:
        try:
            launches = launches_for(problem, choice, device)
            if (attempt := (case, binaries(launches))) in _faults:
                return decision._replace(choice=None, reason=_faults[attempt]), None
            if gpu.is_capturing(where) and not vetted.has(launches):
                return decision._replace(choice=None, reason=_CAPTURING, lasting=False), None
            plan = Plan(problem, choice, device, where)
            doing = "its cached config fails its check"
            if not vetted.has(launches):
                vetted.check(operation, plan)
            return decision, plan
        except Exception as error:
            attempt = attempt if isinstance(error, torch.OutOfMemoryError) else case
            _faults[attempt] = setbacks.after_error(error, doing, key, where, store)
    return decision._replace(choice=None, reason=_faults[attempt]), None


def on_miss_of(options: Options) -> str:
    return options.on_miss or ("torch" if open_store(options.cache).read_only else "race")


def _can_time() -> bool:
    return not (is_deterministic() or gpu.launches_block())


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


def _case(key: Key, kernel: str, where: torch.device, store: Store) -> tuple[object, ...]:
    return key.identity, key.bucket._replace(batch=1, length=1), kernel, where, store


def _best_kernel(problem: Problem, device: Device, store: Store, on_miss: str) -> Decision:
    """For `backend="triton"`, where nothing is raced."""
    key = Key.of(problem)
    has_crashed = functools.partial(crashes.has_crashed, store, device.name, key)
    for owner in dict.fromkeys((device.name, device.arch)):
        for entry in store.neighbours(owner, key):
            if (choice := choice_in(entry, problem, device)) and not has_crashed(str(choice)):
                return Decision(choice, f"{entry.kind} entry", entry=entry)
            if entry.family is None and entry.key == key and is_current(entry):
                raise KernelError(f"no kernel passed its check for {key} on {device.name}: {entry.note}")
    if on_miss == "error" and not entries.is_tuned_otherwise(key, store, device.name, device.arch):
        raise _miss(key, device, store)
    if has_crashed(str(choice := default_choice(problem, device))):
        raise KernelError(
            f"{choice} has crashed a {device.name} for {key}; `tconv tune` finds another config"
        )
    return Decision(choice, "default config")


def _winner(
    operation: Operation, problem: Problem, where: torch.device, store: Store, on_miss: str, may_race: bool
) -> Decision | None:
    """For `backend="auto"`, where a kernel serves only after it has beaten torch on this model of GPU.

    None if that takes a race, and it may not.
    """
    key, device = Key.of(problem), gpu.describe(where)
    entry, choice = entries.nearest_measured(problem, device, store)
    has_crashed = choice is not None and crashes.has_crashed(store, device.name, key, str(choice))
    is_near = entry is not None and _is_near(entry, key)
    wants_race = on_miss in ("race", "tune") and (
        has_crashed or not (entry and is_near and is_current(entry))
    )
    if wants_race and gpu.is_capturing(where):
        return Decision(choice, _CAPTURING, lasting=False, entry=entry)
    if wants_race and _can_time():
        return (
            _raced(operation, problem, where, store, search=on_miss == "tune" and not is_near)
            if may_race
            else None
        )
    if entry:
        return Decision(
            choice, "measured entry" if entry.key == key else "nearest measured entry", entry=entry
        )
    if on_miss == "error" and not entries.is_tuned_otherwise(key, store, device.name):
        raise _miss(key, device, store)
    return Decision(None, "no entry, and nothing may be timed")


def _raced(
    operation: Operation, problem: Problem, where: torch.device, store: Store, search: bool
) -> Decision:
    """Races or searches, and stores the entry unless a failure that may pass has had a part in it."""
    key, device, doubt = Key.of(problem), gpu.describe(where), None
    if not (worthy := entries.first_choices(problem, device, store)):
        return Decision(
            None, f"its kernels need the tensor cores of sm_80 or later, and this is {device.arch}"
        )
    choices = [choice for choice in worthy if not crashes.has_crashed(store, device.name, key, str(choice))]
    if not (choices or search):
        return Decision(None, setbacks.leave_to_torch(key, _CRASHED))
    gpu.synchronize(where)  # An error of the caller's own earlier work comes out here, as it is.
    try:
        if search:
            from tconv.tuning.tuner import Measuring, Subject

            # With no journal to own, ranks that miss together need not wait for each other.
            with Measuring(where) as tuner:
                entry = tuner.tune(
                    Subject(operation, problem, store=store), store.entries(), tuner.default_trials
                )
        else:
            with isolated(where):
                track = Track(operation, problem, where)
                entry, doubt = track.final(choices, len(choices)), track.doubt
            if doubt and entry.family is None:
                raise PassingError(doubt)
            if fastest := choice_in(entry, problem, device):
                _vetted.setdefault((store, where), Vetted(where)).add(launches_for(problem, fastest, device))
    except Exception as error:
        return Decision(None, setbacks.after_error(error, "no kernel could be tried", key, where, store))
    entry = entry if doubt else entries.kept(entry, problem, device, store)
    if entry.family is None:
        return Decision(None, setbacks.leave_to_torch(key, entry.note or "no kernel can serve"))
    choice = choice_in(entry, problem, device) if entry.kernel_wins("device") else None
    return Decision(
        choice, f"just measured, and not stored: {doubt}" if doubt else "just measured", entry=entry
    )


def _miss(key: Key, device: Device, store: Store) -> CacheMissError:
    return CacheMissError(
        f'on_miss="error": the cache {store.path} has no entry for {key} on {device.name}; '
        "add the layer to a workload and run `tconv tune`"
    )
