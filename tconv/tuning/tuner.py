"""The full search for one problem: by timings on a GPU, or by estimates for a target."""

import logging
import math
import os
from collections.abc import Callable, Sequence

import torch

from tconv.cache.entry import Entry
from tconv.cache.store import Store
from tconv.device import Device
from tconv.errors import KernelError
from tconv.kernels import all_choices
from tconv.kernels.family import Choice
from tconv.problem import Operation, Problem
from tconv.tuning.entries import entry_for, first_choices
from tconv.tuning.estimate import Estimate, estimate, prepare
from tconv.tuning.race import Track, isolated
from tconv.tuning.search import search_batches

log = logging.getLogger("tconv")

MEASURED_TRIALS = 48
ESTIMATED_TRIALS = 8
"""Few, since a bound cannot tell the good configs apart: it only weeds out the bad ones."""

_FINALISTS = 3

Progress = Callable[[int], object]
"""Told how many more trials have ended."""


def tune_measured(
    operation: Operation,
    problem: Problem,
    where: torch.device,
    store: Store,
    trials: int = MEASURED_TRIALS,
    progress: Progress = lambda _: None,
) -> Entry:
    """Times checked configs, then races the best few against torch."""
    with isolated(where):
        track = Track(operation, problem, where)
        ranked, count = _search(problem, track.device, store, track.measure, trials, progress)
        return track.final(ranked[:_FINALISTS], count)


def tune_estimated(
    problem: Problem,
    device: Device,
    store: Store,
    check: Callable[[Choice], None],
    trials: int,
    progress: Progress,
) -> Entry:
    """Scores compiled configs by their bounds. The best one that passes `check` wins."""
    estimates: dict[str, Estimate] = {}
    failures = []

    def score(choice: Choice) -> float:
        try:
            estimates[str(choice)] = estimate(problem, choice, device)
        except KernelError as error:
            failures.append(f"{choice}: {error}")
            log.info("rejected %s", failures[-1])
            return math.inf
        return estimates[str(choice)].score

    def measure(choices: Sequence[Choice]) -> list[float]:
        prepare([(problem, choice) for choice in choices], device)
        return [score(choice) for choice in choices]

    ranked, count = _search(problem, device, store, measure, trials, progress)
    for choice in ranked:
        try:
            check(choice)
        except KernelError as error:
            failures.append(f"{choice}: {error}")
            log.warning("rejected in the interpreter: %s", failures[-1])
            continue
        entry = entry_for(problem, device, "estimated", choice, count)
        return entry._replace(bound_us=estimates[str(choice)].bound_us)
    raise KernelError(f"none of {count} configs works for {device.arch}; {failures[0]}")


def _search(
    problem: Problem,
    device: Device,
    store: Store,
    measure: Callable[[Sequence[Choice]], list[float]],
    trials: int,
    progress: Progress,
) -> tuple[list[Choice], int]:
    """The choices that did not fail, best first and the earlier of two equals first, and the trials run."""
    choices = all_choices(problem, device)

    def measure_batch(indexes: list[int]) -> list[float]:
        times = measure([choices[index] for index in indexes])
        progress(len(times))
        return times

    times = search_batches(
        [{"family": choice.family.name, **choice.config} for choice in choices],
        measure_batch,
        trials=trials,
        start=[choices.index(choice) for choice in first_choices(problem, device, store)],
        # Enough to keep the cores compiling. The sampler loses little by asking for 8 at once.
        batch=min(len(os.sched_getaffinity(0)), 8),
    )
    ranked = sorted((index for index in times if times[index] < math.inf), key=times.__getitem__)
    return [choices[index] for index in ranked], len(times)
