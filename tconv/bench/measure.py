"""Checks and times one case. On a GPU this runs in a worker process."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import tconv
from tconv import ops, settings
from tconv.bench import plans
from tconv.bench.cases import Case
from tconv.bench.results import Figures
from tconv.errors import KernelError
from tconv.hardware import cudnn, gpu
from tconv.runtime.contenders import Call, Contenders, Maker
from tconv.tuning.race import Race, isolated
from tconv.tuning.timing import Setting, device_times, time_calls

_ROUNDS, _TRIAL_ROUNDS = 25, 5
# Of the whole result's norm. It finds a call that computes something else, and lets pass the few
# cells that rounding puts on the other side of an activation's kink.
_AGREEMENT = 0.1


class Conditions(NamedTuple):
    device: torch.device
    cache: str
    compiles: bool
    """Whether torch.compile is among the rivals."""


class Contender(NamedTuple):
    name: str
    call: Call
    setting: Setting = contextlib.nullcontext


class Measurement(NamedTuple):
    figures: dict[str, Figures]
    failures: dict[str, str]
    """Why each contender that was not timed was left out."""


def measure(case: Case, conditions: Conditions) -> Measurement:
    """Times, in turns, the contenders that are right."""
    device = conditions.device
    if device.type == "cuda":
        gpu.adopt(device)
    failures = _wrong_kernels(case, device) if case.kernels else {}
    contenders = case.layer.contenders(case.passes, device, tconv) or plans.contenders(case.problems, device)
    with (
        torch.enable_grad(),
        cudnn.benchmark(True),
        contenders.setting(),
        # tconv's contenders run in a block of options, and so on this thread. So must their rivals.
        torch.autograd.set_multithreading_enabled(False),
    ):
        right = _right_contenders(case, contenders, conditions, failures)
        rivals = [each for each in right if each.name.startswith("torch") and each.name != "torch_compile"]
        right += [faster for rival in rivals for faster in _switched(rival, contenders.switches, device)]
        figures = dict(zip((contender.name for contender in right), _figures(right, device), strict=True))
    return Measurement(figures, failures)


def _wrong_kernels(case: Case, device: torch.device) -> dict[str, str]:
    """Holds each kernel to the check of a race: every element against float64, from an output full of NaN."""
    failures: dict[str, str] = {}
    for pass_name in dict.fromkeys(name for kernels in case.kernels.values() for name in kernels):
        task, race = ops.task_of(case.layer.problem(pass_name)), None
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


def _right_contenders(
    case: Case, contenders: Contenders, conditions: Conditions, failures: dict[str, str]
) -> list[Contender]:
    """Those whose whole call agrees with plain torch's. The others join `failures`."""

    def options(backend: str, cache: str) -> Setting:
        return functools.partial(settings.options, backend=backend, on_miss="torch", cache=cache)

    backend, makers = "triton" if case.kernels else "auto", dict[str, tuple[Maker, Setting]]()
    for entrant in case.kernels or ["fallback"]:
        # os.devnull is a cache with no entries.
        makers[entrant] = (
            contenders.tconv,
            options(backend, conditions.cache if entrant == "tuned" else os.devnull),
        )
    makers |= {name: (make, options(backend, conditions.cache)) for name, make in contenders.others.items()}
    if conditions.compiles and contenders.compiled:
        makers["torch_compile"] = contenders.compiled, contextlib.nullcontext

    right = [Contender("torch", contenders.torch())]
    expected = right[0].call()
    for name, (make, setting) in makers.items():
        if name not in failures:
            try:
                with setting():
                    results = (call := make())()
                if contenders.agree:
                    _require_agreement(results, expected)
                right.append(Contender(name, call, setting))
            # An error that has spoilt the GPU's context comes again at the next call, and ends the case.
            except RuntimeError as error:
                failures[name] = str(error).strip()[:500] or type(error).__name__
    return right


def _require_agreement(results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for got, wanted in zip(results, expected, strict=True):
        norm = functools.partial(
            torch.linalg.vector_norm, dtype=torch.promote_types(got.dtype, torch.float32)
        )
        error, size = float(norm(got - wanted)), float(norm(wanted))
        if not error <= _AGREEMENT * size:
            raise KernelError(f"its result is {error:.3g} from torch's, whose norm is {size:.3g}")


def _figures(contenders: Sequence[Contender], device: torch.device) -> Iterator[Figures]:
    samples = time_calls(
        [each.call for each in contenders], device, _ROUNDS, [each.setting for each in contenders]
    )
    for contender, laps in zip(contenders, samples, strict=True):
        with contender.setting():
            peak_bytes = gpu.peak_bytes(device, contender.call) if device.type == "cuda" else None
        yield Figures.of(laps, peak_bytes)


def _switched(rival: Contender, switches: Mapping[str, Setting], device: torch.device) -> Iterator[Contender]:
    """The rival under each switch that clearly beats torch's own pick.

    Most run the very kernel of that pick, and the best of several equal rivals would flatter torch.
    """
    for name, setting in switches.items():
        with contextlib.suppress(RuntimeError):  # The library has no kernel for this layer.
            plain, other = device_times([rival.call] * 2, device, _TRIAL_ROUNDS, [rival.setting, setting])
            if other.high < plain.low:
                yield Contender(f"{rival.name}_{name}", rival.call, setting)
