"""`bind`: from a decision to what a call runs. It looks nothing up."""

import contextlib
from typing import Any, NamedTuple, cast

import torch

from tconv import memos
from tconv.cache.store import open_store
from tconv.errors import CacheMissError, KernelError
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.runtime import fallback, serving, validation
from tconv.runtime.decision import Decision
from tconv.runtime.op import Op, Runner
from tconv.runtime.select import CAPTURING, AnyDevice, select
from tconv.settings import Options
from tconv.tuning.entries import has_crashed
from tconv.tuning.task import OfflineTask
from tconv.tuning.waiting import waiting_for

# Why a config has failed on a layer in this process, whatever the batch. A lack of memory is held only
# against the binaries whose check met it.
_faults: dict[tuple[object, ...], str] = memos.new()


class Step(NamedTuple):
    run: Runner | None
    """The decision's kernels, or else the operator's `reference`."""
    decision: Decision
    captured: "Step | None" = None
    """What serves in its place during graph capture: a kernel that is faster, but dearer for the host."""


def bind(op: Op, problem: Any, decision: Decision, device: torch.device, options: Options) -> Step:
    """Compiles, and checks each new binary. Under `strict`, PyTorch serves only where it has won."""
    if decision.candidate:
        task = cast(OfflineTask, op.task(problem))
        decision, plan = _plan(decision, task, device, options)
        if plan:
            return Step(plan.__call__, decision)  # Python calls a bound method sooner than an object.
    if options.strict and (decision.is_miss or decision.has_failed):
        error = KernelError if decision.has_failed else CacheMissError
        raise error(f"strict is set, and no kernel can serve {op.task(problem)}: {decision.reason}")
    return Step(op.reference(problem), decision)


def foresee(op: Op, problem: Any, device: AnyDevice, options: Options) -> Decision:
    """The decision that a call would come to. On a real GPU that races and checks what is due."""
    decision = select(op, problem, device, options)
    if isinstance(device, DeviceInfo) or options.backend == "triton":
        return decision
    return bind(op, problem, decision, device, options).decision


def _plan(
    decision: Decision, task: OfflineTask, device: torch.device, options: Options
) -> tuple[Decision, Any]:
    """Under `backend="auto"` the decision becomes PyTorch unless every binary is right."""
    candidate = decision.candidate
    assert candidate
    info = gpu.info_of(device)
    if options.backend == "triton":
        with (
            waiting_for(f"compiling {candidate} for {task}")
            if device.type == "cuda"
            else contextlib.nullcontext()
        ):
            return decision, task.bind(candidate, info, device)
    store, key = open_store(options.cache), task.key
    case = (key.identity, key.form, str(candidate), device, store)
    if case not in _faults and has_crashed(candidate, task, info, store):
        _faults[case] = fallback.leave_to_torch(task, serving.CRASHED)
    attempt: tuple[object, ...] = case
    subject = "its cached config" if decision.entry else f"its kernel {candidate.family.name}"
    doing = f"{subject} does not compile"
    failure = decision._replace(candidate=None, miss_reason=None, has_failed=True)
    if case not in _faults:
        try:
            binaries = task.binaries(candidate, info)
            if (attempt := (case, binaries)) in _faults:
                return failure._replace(reason=_faults[attempt]), None
            if validation.are_valid(binaries, device, store):
                return decision, task.bind(candidate, info, device)
            if gpu.is_capturing(device):
                return failure._replace(reason=CAPTURING, cacheable=False), None
            with waiting_for(f"compiling and checking {candidate} for {task}"):
                plan = task.bind(candidate, info, device)
                doing = f"{subject} fails its check"
                validation.validate(task, candidate, device, store)
            return decision, plan
        except Exception as error:
            attempt = attempt if isinstance(error, torch.OutOfMemoryError) else case
            _faults[attempt] = fallback.after_error(error, doing, task, device, store)
    return failure._replace(reason=_faults[attempt]), None
