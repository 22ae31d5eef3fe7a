"""Which config serves a kernel's new call: a cached one, a search's, or the first that is right."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from tconv import memos
from tconv.autotuning import shipping, source, truth
from tconv.autotuning.task import Dossier, KernelTask
from tconv.cache.store import Store, open_store
from tconv.errors import CrashError, KernelError, PassingError
from tconv.hardware import gpu
from tconv.launch.family import Choice
from tconv.settings import Options
from tconv.tuning import borrowing, entries, policy, setbacks
from tconv.tuning.race import isolated
from tconv.tuning.tuner import MEASURED_TRIALS, Measuring
from tconv.tuning.waiting import waiting_for
from tconv.tuning.workers import Failure

if TYPE_CHECKING:
    import optuna

log = logging.getLogger("tconv")


class Verdict(NamedTuple):
    choice: Choice
    reason: str
    has_tried: bool = False
    """Whether any trial ran."""
    lasting: bool = True
    study: "optuna.Study | None" = None


def choose(dossier: Dossier, options: Options, rejected: set[str]) -> Verdict:
    """`rejected` has the configs that have failed on earlier calls, and gets those that fail now."""
    task, recipe, choices = KernelTask(dossier), dossier.sample.recipe, dossier.choices
    if len(choices) == 1 and not recipe.reference:
        return Verdict(choices[0], "the only config")
    if source.is_interpreted(recipe.function):
        with _trying(dossier, torch.device("cpu"), None, rejected) as (task, tuner):
            return _first_right(task, tuner, choices, "in the interpreter")
    if (where := gpu.current()) is None:
        return Verdict(choices[0], "there is no GPU to tune on", lasting=False)  # Triton says more.
    device, store, on_miss = gpu.describe(where), open_store(options.cache), policy.on_miss_of(options)
    entry, stored = entries.nearest_measured(task, device, store)
    if entry and entry.key == task.key and (own := entries.sound_choice_in(entry, task, device, store)):
        return Verdict(own, "measured entry")
    if on_miss == "error" and stored is None and len(choices) > 1:
        raise policy.miss(task, device, store, 'run the kernel once with on_miss="tune"')
    if stored is None and (loan := borrowing.loan_for(task, device, store)):
        stored = loan.choice
    if gpu.is_capturing(where):
        sound = (own for own in (stored, *choices) if own and str(own) not in rejected)
        choice = next((own for own in sound if not entries.has_crashed(own, task, device, store)), choices[0])
        if recipe.reference:
            warnings.warn(f"{choice} is captured unchecked for {task.key}; run one step first", stacklevel=2)
        return Verdict(choice, "nothing is checked or timed during graph capture", lasting=False)
    gpu.synchronize(where)  # An error of the caller's own earlier work comes out here, as it is.
    try:
        if on_miss in ("race", "tune") and policy.can_time() and len(choices) > 1:
            # Threads that miss together would otherwise time each other.
            with memos.lock_for("races"), waiting_for(f"searching the configs of {task.key}"):  # noqa: SIM117
                with _trying(dossier, where, store, rejected) as (tried, tuner):
                    return _searched(tried, tuner, store)
        with _trying(dossier, where, store, rejected) as (tried, tuner):
            verdict = _borrowed(tried, tuner, stored)
    except torch.OutOfMemoryError as error:  # In the reference.
        return _untuned(task, choices[0], str(error))
    if options.strict and verdict.choice != stored and len(choices) > 1:
        lack = f"its cached {stored} fails the check" if stored else borrowing.want_of(task, device, store)
        raise KernelError(f"strict is set, and no tuned config can serve {task.key}: {lack}")
    return verdict


@contextlib.contextmanager
def _trying(
    dossier: Dossier, where: torch.device, store: Store | None, rejected: set[str]
) -> Iterator[tuple[KernelTask, Measuring]]:
    recipe = dossier.sample.recipe
    with contextlib.ExitStack() as held:
        held.enter_context(isolated(where))
        if recipe.reference:
            dossier = dataclasses.replace(dossier, reference=truth.by_reference(dossier.sample))
        if recipe.isolate:
            dossier = held.enter_context(shipping.shipped(dossier))
        held.enter_context(tuner := Measuring(where, recipe.timeout, store, in_workers=recipe.isolate))
        try:
            yield KernelTask(dossier), tuner
        except CrashError as error:
            assert store
            raise setbacks.noted(error, dossier.key, where, store, "restart with isolate=True") from error
        finally:
            rejected.update(tuner.failures)


def _first_right(task: KernelTask, tuner: Measuring, choices: Sequence[Choice], occasion: str) -> Verdict:
    """Without a reference of the user's, each is its own: it need only run, and give the same twice."""
    for choice in choices:
        failure = tuner.check(KernelTask(task.dossier, task.dossier.choices.index(choice)), choice)
        if failure is None:
            return Verdict(choice, f"the first config that is right, {occasion}", has_tried=True)
        if failure.cause == "machine":
            return _untuned(task, choice, failure.reason)
    reasons = "".join(f"\n  {choice}: {failure.reason}" for choice, failure in tuner.failures.items())
    raise KernelError(f"none of {len(choices)} configs is right for {task.key}:{reasons}")


def _searched(task: KernelTask, tuner: Measuring, store: Store) -> Verdict:
    held = store.exact(tuner.device.name, task.key)  # Another thread may have been at it.
    if held and (choice := entries.sound_choice_in(held, task, tuner.device, store)):
        return Verdict(choice, "measured entry")
    first = _first_right(task, tuner, task.dossier.choices, "untuned")
    if not first.has_tried:
        return first
    task = KernelTask(task.dossier, task.dossier.choices.index(first.choice))

    def report(failure: Failure | None) -> None:
        log.info("%s: %s", task.key, tuner.standing)

    trials = max(task.dossier.sample.recipe.trials or MEASURED_TRIALS, len(tuner.failures) + 1)
    try:
        entry = tuner.tune(task, store.entries(), trials, report)
    except PassingError as error:
        return _untuned(task, first.choice, str(error))._replace(has_tried=True)
    if entry.family is None:
        raise KernelError(f"{task.key}: {entry.note}")
    winner = entries.choice_in(entries.kept(entry, task, tuner.device, store), task, tuner.device)
    return Verdict(
        winner or first.choice, f"just measured: {tuner.standing}", has_tried=True, study=tuner.study
    )


def _borrowed(task: KernelTask, tuner: Measuring, stored: Choice | None) -> Verdict:
    """The winner at another size, or of another search, may be wrong here. So it must pass a check."""
    choices, occasion = task.dossier.choices, "since nothing may be timed"
    first = None if stored and task.dossier.reference else _first_right(task, tuner, choices, occasion)
    if stored:
        anchor = choices.index(first.choice) if first else 0
        if (failure := tuner.check(KernelTask(task.dossier, anchor), stored)) is None:
            return Verdict(stored, "nearest measured entry", has_tried=True)
        warnings.warn(f"tconv passes over the cached {stored} for {task.key}: {failure.reason}", stacklevel=2)
    return first or _first_right(task, tuner, choices, occasion)


def _untuned(task: KernelTask, choice: Choice, reason: str) -> Verdict:
    warnings.warn(
        f"tconv cannot tune {task.key}, so {choice} serves and nothing is stored: {reason}", stacklevel=2
    )
    return Verdict(choice, reason)
