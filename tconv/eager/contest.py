"""Whether a layer's one-pass backward serves, or the pair of passes. Importing this imports Triton.

Each of the three is raced against torch and has an entry of its own. The one pass serves if it has won, and
if the pair's entries do not add up to less. A cache that has only the pair's lacks nothing.
"""

from collections.abc import Callable

import torch

from tconv.cache.store import open_store
from tconv.hardware.device import DeviceInfo, rates
from tconv.launch import on_cpu
from tconv.launch.plan import Plan
from tconv.ops.causal.task import BackwardTask
from tconv.settings import Options
from tconv.tuning import forecast, policy
from tconv.tuning.policy import Decision
from tconv.tuning.task import OfflineTask

# With an activation, the pair needs the sums stored, and then a pass that reads them and dy, and writes.
_TENSORS_OF_AN_ACTIVATION = 4


def run_for(task: BackwardTask, device: torch.device, options: Options) -> tuple[Plan | None, bool]:
    """The kernels to run, or None for the pair, and whether the answer may be kept."""
    decision, run = _bound(task, device, options)
    return run, decision.cacheable


def decision_for(task: BackwardTask, device: torch.device, options: Options) -> Decision:
    """Races what is due."""
    return _bound(task, device, options)[0]


def _bound(task: BackwardTask, device: torch.device, options: Options) -> tuple[Decision, Plan | None]:
    info = on_cpu.device_at(device)
    decision = _contest(task, info, options, lambda own, asked: policy.by_entries(own, device, asked))
    return policy.bound(decision, task, device, options) if decision.candidate else (decision, None)


def foreseen(task: BackwardTask, device: DeviceInfo, options: Options) -> Decision:
    """By the cache alone. If a race is due, the one pass is taken to win it."""
    return _contest(task, device, options, lambda own, asked: forecast.foreseen(own, device, asked))


def _contest(
    task: BackwardTask,
    device: DeviceInfo,
    options: Options,
    decide: Callable[[OfflineTask, Options], Decision],
) -> Decision:
    store, on_miss, pair = open_store(options.cache), policy.on_miss_of(options), task.pair
    if options.backend == "triton":
        own = policy.best_kernel(task, device, store, "torch")
        if own.entry is None and (
            on_miss == "error"
            or any(policy.best_kernel(other, device, store, "torch").entry for other in pair)
        ):
            return Decision(None, "it has no entry, so the pair of passes serves")
        return own
    is_due = policy.needs_race(task, device, store) and any(
        policy.needs_race(own, device, store) for own in pair
    )
    asked = (
        options if is_due and on_miss != "error" and policy.can_time() else options._replace(on_miss="torch")
    )
    own = decide(task, asked)
    if own.candidate is None or own.entry is None:
        return own
    times = [_time_us(other, decide(other, asked)) for other in pair]
    if None in times:
        return own
    moved = _TENSORS_OF_AN_ACTIVATION * task.problem.tensor("dy").elements * task.problem.dtype.itemsize
    pair_us = sum(filter(None, times)) + bool(task.problem.activation) * moved / rates(device).memory_bytes
    if pair_us < (_time_us(task, own) or 0):
        return own._replace(candidate=None, reason=f"{own.reason}: the pair of passes is faster")
    return own


def _time_us(task: OfflineTask, decision: Decision) -> float | None:
    """That of whoever serves, in proportion to the work."""
    if (entry := decision.entry) is None or decision.is_borrowed:
        return None
    time = entry.triton_us if decision.candidate else entry.torch_us
    return time and time * task.growth_from(entry)
