"""Checks and times one case. On a GPU this runs in a worker process."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tconv.bench import causal, contenders
from tconv.bench.cases import Case
from tconv.bench.contenders import Contender, Operands
from tconv.bench.results import Figures
from tconv.errors import KernelError
from tconv.hardware import gpu
from tconv.ops.conv import reference
from tconv.ops.conv.problem import tf32_allowed
from tconv.tuning.timing import device_times, time_calls

_ROUNDS, _TRIAL_ROUNDS = 25, 5
# Of the whole result's norm. It finds a call that computes something else, and lets pass the few
# cells that rounding puts on the other side of an activation's kink.
_AGREEMENT = 0.1


class Conditions(NamedTuple):
    device: torch.device
    cache: str
    compiles: bool
    """Whether torch.compile is among the rivals."""


class Measurement(NamedTuple):
    figures: dict[str, Figures]
    failures: dict[str, str]
    """Why each contender that was not timed was left out."""


def measure(case: Case, conditions: Conditions) -> Measurement:
    """Times, in turns, the contenders that are right."""
    device = conditions.device
    if gpu.is_gpu(device):
        gpu.adopt(device)
    failures = _wrong_kernels(case, device) if case.kernels else {}
    with (
        torch.enable_grad(),
        reference.cudnn_benchmark(True),
        tf32_allowed(case.forward.tf32),
        # tconv's contenders run in a block of options, and so on this thread. So must their rivals.
        torch.autograd.set_multithreading_enabled(False),
    ):
        field = _field(case, conditions, failures)
        if gpu.is_gpu(device) and case.forward.geometry.is_depthwise:
            rivals = [own for own in field if own.name in ("torch", "torch_other_layout")]
            field += [faster for rival in rivals for faster in _faster_depthwise_kernels(rival, device)]
        figures = dict(zip((contender.name for contender in field), _figures(field, device), strict=True))
    return Measurement(figures, failures)


def _wrong_kernels(case: Case, device: torch.device) -> dict[str, str]:
    """Holds each kernel to the check of a race: every element against float64, from an output full of NaN."""
    from tconv.tuning.race import Race, isolated
    from tconv.workloads.tasks import task_of  # Imports Triton.

    failures: dict[str, str] = {}
    for pass_name in dict.fromkeys(name for kernels in case.kernels.values() for name in kernels):
        task, race = task_of(case.layer, pass_name), None
        for entrant, kernels in case.kernels.items():
            if pass_name not in kernels:
                continue
            with isolated(device):
                race = race or Race(task, device)
                if not race.checked(
                    task.candidate_named(kernels[pass_name].family, kernels[pass_name].config)
                ):
                    failures.setdefault(entrant, f"{pass_name} by {race.failures[-1]}")
                    race = None  # A wrong kernel may have written over the trial tensors.
    return failures


def _field(case: Case, conditions: Conditions, failures: dict[str, str]) -> list[Contender]:
    """The contenders whose whole call agrees with plain torch's. The others join `failures`."""
    makers: dict[str, Callable[[str, Case, Operands], Contender]] = {}
    for entrant in case.kernels:
        # os.devnull is a cache with no entries.
        cache = conditions.cache if entrant == "tuned" else os.devnull
        makers[entrant] = functools.partial(contenders.ours, backend="triton", cache=cache)
    if not case.kernels:
        makers["fallback"] = functools.partial(contenders.ours, backend="auto", cache=os.devnull)
    makers |= causal.makers_for(case, conditions.device, conditions.cache)
    makers["torch_other_layout"] = contenders.OtherLayout
    if conditions.compiles:
        makers["torch_compile"] = contenders.compiled_torch

    tensors = Operands.random(case.layer, conditions.device)
    field = [contenders.plain_torch("torch", case, tensors)]
    expected = field[0]()
    for name, make in makers.items():
        if name not in failures:
            try:
                contender = make(name, case, tensors)
                with contender.setting():
                    _require_agreement(contender(), expected)
                field.append(contender)
            # An error that has spoilt the GPU's context comes again at the next call, and ends the case.
            except RuntimeError as error:
                failures[name] = str(error).strip()[:500] or type(error).__name__
    return field


def _require_agreement(results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for got, wanted in zip(results, expected, strict=True):
        norm = functools.partial(
            torch.linalg.vector_norm, dtype=torch.promote_types(got.dtype, torch.float32)
        )
        error, size = float(norm(got - wanted)), float(norm(wanted))
        if not error <= _AGREEMENT * size:
            raise KernelError(f"its result is {error:.3g} from torch's, whose norm is {size:.3g}")


def _figures(field: Sequence[Contender], device: torch.device) -> Iterator[Figures]:
    samples = time_calls(field, device, _ROUNDS, [each.setting for each in field])
    for contender, laps in zip(field, samples, strict=True):
        with contender.setting():
            peak_bytes = gpu.peak_bytes(device, contender) if gpu.is_gpu(device) else None
        yield Figures.of(laps, peak_bytes)


def _faster_depthwise_kernels(rival: Contender, device: torch.device) -> Iterator[Contender]:
    """The rival under each value of `cudnn.depthwise_kernel` that clearly beats torch's own pick.

    Most values run the very kernel of that pick, and the best of several equal rivals would flatter torch.
    """
    for variant in contenders.with_depthwise_kernels(rival):
        calls = [rival.__call__, variant.__call__]
        with contextlib.suppress(RuntimeError):  # The library has no kernel for this layer.
            own, other = device_times(calls, device, _TRIAL_ROUNDS, [rival.setting, variant.setting])
            if other.high < own.low:
                yield variant
