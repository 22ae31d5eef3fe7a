"""An offline run: a workload's distinct problems, each rank's share of them, and their order."""

import dataclasses
import functools
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tconv import ops
from tconv.cache.entry import Entry
from tconv.cache.key import Key
from tconv.cache.store import Store, digest
from tconv.errors import ArgumentError, BusyError, KernelError
from tconv.hardware.device import DEFAULT_TARGET, DeviceInfo, target
from tconv.launch.floor import floor_us
from tconv.runtime.layer import Layer
from tconv.tuning.entries import tuned_entry
from tconv.tuning.progress import Progress
from tconv.tuning.task import OfflineTask
from tconv.tuning.tuner import Tuner
from tconv.tuning.workers import Failure
from tconv.version import library_versions

# The fewest trials of a batch under a budget. Each batch ends in a final, which costs a few trials' time.
_BATCH_TRIALS = 8
_MOST_NAME_CHARACTERS = 200


class Rank(NamedTuple):
    """This process's place among those that torchrun started."""

    number: int = 0
    world: int = 1
    local: int | None = None

    @property
    def label(self) -> str:
        """What its lines start with."""
        return f"rank {self.number} of {self.world}: " if self.world > 1 else ""

    @classmethod
    def from_environment(cls) -> "Rank":
        number, count, local = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        if not (number and count):
            return cls()
        if not all(text.isdecimal() for text in (number, count, local or "0")) or int(number) >= int(count):
            raise ArgumentError(f"RANK={number} WORLD_SIZE={count} LOCAL_RANK={local} name no rank")
        return cls(int(number), int(count), int(local) if local else None)


@dataclasses.dataclass(eq=False)
class Job:
    """One cache key, which is tuned once however many passes of the workload have it."""

    task: OfflineTask
    layer: Layer
    pass_name: str
    """The first of them."""
    label: str = ""
    """What output calls that layer, if its own label does not tell it from others."""
    uses: list[int] = dataclasses.field(default_factory=list)
    """The positions of those passes."""
    wanted: int = 0
    """The trials that its entry should have had."""
    entry: Entry | None = None
    was_tuned: bool = False
    trials: int = 0
    """Those of this run."""
    failures: list[str] = dataclasses.field(default_factory=list)
    transient: int = 0
    """The failures among them that may pass. They count in this run, and the next tries them again."""
    error: str | None = None
    """Why no kernel could be tuned."""
    progress: Progress | None = None
    """That of its search, if this run has had a part in it."""

    def __str__(self) -> str:
        return f"{self.label or self.layer.label} {self.pass_name}"

    @property
    def done(self) -> int:
        return (self.entry.trials if self.entry else 0) + self.transient

    @property
    def is_open(self) -> bool:
        return self.done < self.wanted and self.error is None

    @functools.cached_property
    def floor_us(self) -> float:
        """For one target whatever the GPU, so that ranks on different cards agree on it."""
        return floor_us(self.layer.problem(self.pass_name), target(DEFAULT_TARGET))

    @property
    def time_us(self) -> float | None:
        return self.entry.winner_us if self.entry else None


def share_of(passes: Sequence[tuple[Layer, str]], rank: Rank, labels: Sequence[str] = ()) -> list[Job]:
    """A rank's jobs, heaviest first. They follow from the workload alone, so ranks need not talk."""
    jobs: dict[Key, Job] = {}
    for position, (layer, pass_name) in enumerate(passes):
        task = ops.task_of(layer.problem(pass_name))
        label = labels[position] if labels else ""
        jobs.setdefault(task.key, Job(task, layer, pass_name, label)).uses.append(position)
    return sorted(jobs.values(), key=lambda job: -len(job.uses) * job.floor_us)[rank.number :: rank.world]


def journal_of(job: Job, info: DeviceInfo, store: Store) -> Path:
    """Beside the entry, and named after all that its times depend on but the families' revisions."""
    stem, shape = store.stem(info.name, job.task.key), job.task.exact_shape()
    libraries = [library_versions()[name] for name in ("torch", "triton")]
    # A stored journal may also be named after those of the families that took the problem then.
    families = [(family.name, 1) for family in job.task.families]
    subsets = (
        some for count in range(len(families), 0, -1) for some in itertools.combinations(families, count)
    )
    names = [digest([*shape, libraries]), *(digest([*shape, some, libraries]) for some in subsets)]
    paths = [Path(f"{stem}.{name}.log") for name in names]
    return next(filter(Path.exists, paths), paths[0])


class TuningRun:
    """Works through jobs until each has had its trials, or the deadline passes."""

    def __init__(
        self, jobs: Sequence[Job], tuner: Tuner, store: Store, trials: int | None, deadline: float = math.inf
    ) -> None:
        """`deadline` is by `time.monotonic`. With one, `trials` defaults to every config."""
        self.jobs, self._tuner, self._store, self._deadline = jobs, tuner, store, deadline
        for job in jobs:
            configs = len({str(candidate) for candidate in tuner.candidates(job.task)})
            job.wanted = min(trials or (tuner.default_trials if deadline == math.inf else configs), configs)
            self._look_up(job)

    def work(self, on_trial: Callable[[Job], object], on_batch: Callable[[Job], object]) -> None:
        """Runs one batch at least, so that the shortest budget still gets somewhere."""
        tuned = {(entry.device, entry.key): entry for entry in self._store.entries()}
        busy: set[Job] = set()
        while waiting := [job for job in self.jobs if job.is_open]:
            if busy.issuperset(waiting):
                busy.clear()
                time.sleep(1)
            job = self._most_promising([job for job in waiting if job not in busy])
            try:
                self._run_batch(job, list(tuned.values()), on_trial)
            except BusyError:
                busy.add(job)
            else:
                if job.entry:
                    tuned[job.entry.device, job.entry.key] = job.entry
                on_batch(job)
            if time.monotonic() >= self._deadline:
                return

    def _most_promising(self, jobs: Sequence[Job]) -> Job:
        """By the workload's time in each, and a distance from the best config that shrinks as 1 / trials."""
        # A job that has no time yet is taken to be as far above its floor as the others are.
        ratios = [job.time_us / job.floor_us for job in self.jobs if job.time_us]
        slowness = statistics.median(ratios or [1.0])

        def gain(job: Job) -> float:
            return len(job.uses) * (job.time_us or job.floor_us * slowness) / (job.done + _BATCH_TRIALS) ** 2

        return max(jobs, key=gain)

    def _run_batch(self, job: Job, tuned: list[Entry], on_trial: Callable[[Job], object]) -> None:
        self._look_up(job)  # Another process may have been at it.
        if not job.is_open:
            return
        pause_at = job.done + max(_BATCH_TRIALS, job.done // 2) if self._deadline < math.inf else math.inf

        def count(failure: Failure | None) -> None:
            job.trials, job.progress = job.trials + 1, self._tuner.progress
            if failure:
                job.failures.append(failure.reason)
                job.transient += failure.cause == "machine"
            on_trial(job)

        def goes_on(done: int) -> bool:
            return done < pause_at and time.monotonic() < self._deadline

        journal = journal_of(job, self._tuner.info, self._store)
        journal.parent.mkdir(parents=True, exist_ok=True)
        try:
            entry = self._tuner.tune(job.task, tuned, job.wanted, count, goes_on, journal)
        except KernelError as error:
            job.error = str(error)
            return
        job.error, job.progress = entry.note, self._tuner.progress
        # An entry that came by a merge has no study here, and stays until this one has caught up.
        if job.entry is None or (entry.family and entry.trials >= job.entry.trials):
            entry = entry._replace(
                layer_name=job.layer.label[:_MOST_NAME_CHARACTERS], pass_name=job.pass_name
            )
            self._store.write(entry)
            job.entry, job.was_tuned = entry, True

    def _look_up(self, job: Job) -> None:
        job.entry = tuned_entry(job.task, self._tuner.info, self._store) or job.entry
