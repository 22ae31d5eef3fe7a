"""Checks and times a task's configs on a GPU, with its baseline as the one to beat."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import torch

from tconv.cache.entry import Entry
from tconv.errors import CrashError, KernelError, PassingError
from tconv.hardware import gpu
from tconv.launch import on_cpu
from tconv.launch.family import Choice
from tconv.tuning import check
from tconv.tuning.entries import entry_for
from tconv.tuning.task import Run, Task

log = logging.getLogger("tconv")

BUSY = "its times vary too much to be kept, as they do while other work shares the GPU"

_TRIAL_ROUNDS = 7
_FINAL_ROUNDS = 25


class Race:
    """One task's trial tensors on one GPU. Use it inside `isolated()`."""

    def __init__(self, task: Task, where: torch.device) -> None:
        self.task, self.where, self.device = task, where, on_cpu.device_at(where)
        self.failures: list[str] = []
        self.doubt: str | None = None
        """Why the last final's entry must not be stored: something went wrong that may pass."""
        self._inputs = task.make_inputs(where)

    def require_right(self, choice: Choice) -> Run:
        """The choice bound, if it compiles, fits and is right. Otherwise raises KernelError or CrashError."""
        run = self.task.bind(choice, self.device, self.where)
        with _blamed(self.where, [choice]):
            results = run.trial(self._inputs)
        check.require_right(self.task, run, self._inputs, results)
        return run

    def checked(self, choice: Choice) -> Run | None:
        """The same, but a KernelError's reason joins `failures`."""
        try:
            return self.require_right(choice)
        except KernelError as error:
            self.failures.append(f"{choice}: {error}")
            if isinstance(error, PassingError):
                self.doubt = self.failures[-1]
            log.info("rejected %s", self.failures[-1])
            return None

    def quick_time(self, choice: Choice) -> float:
        """The device's time in microseconds. Raises KernelError, untimed, for a choice that fails."""
        call = self.require_right(choice).repeatable(self._inputs)
        with _blamed(self.where, [choice]):
            (time,) = self.task.time([call], self.where, _TRIAL_ROUNDS)
        if not time.is_steady:
            raise PassingError(BUSY)
        return time.median

    def baseline_time(self) -> float | None:
        baseline = self.task.baseline(self._inputs)
        return self.task.time([baseline], self.where, _TRIAL_ROUNDS)[0].median if baseline else None

    def final(self, choices: Sequence[Choice], trials: int) -> Entry:
        """Times the choices that pass their check in turns with the baseline. The entry has the fastest."""
        self.doubt = None
        runs = [(choice, run) for choice in choices if (run := self.checked(choice))]
        passed, calls = [choice for choice, _ in runs], [run.repeatable(self._inputs) for _, run in runs]
        if baseline := self.task.baseline(self._inputs):
            baseline()  # A crash of torch's own is not to be laid on a kernel.
            calls.insert(0, baseline)
        with _blamed(self.where, passed):
            times = self.task.time(calls, self.where, _FINAL_ROUNDS) if calls else []
        if not all(time.is_steady for time in times):
            self.doubt = self.doubt or BUSY
        rival = times.pop(0) if baseline else None
        best, choice = min(
            zip(times, passed, strict=True), key=lambda own: own[0].median, default=(None, None)
        )
        entry = entry_for(self.task, self.device, "measured", choice, trials)
        if rival:
            entry = entry._replace(
                torch_us=rival.median, cudnn_benchmark=bool(torch.backends.cudnn.benchmark)
            )
        if best is None:
            return entry._replace(note=self.failures[-1] if choices else None)
        noise_us = (best.high - best.median) + (rival.median - rival.low if rival else 0)
        default = self.task.default(self.device)
        default_us = times[passed.index(default)].median if default in passed else None
        entry = entry._replace(triton_us=best.median, noise_us=noise_us, default_us=default_us)
        return entry._replace(winner="triton" if entry.kernel_wins("auto") else "torch")


@contextlib.contextmanager
def isolated(where: torch.device) -> Iterator[None]:
    """Keeps tuning out of the caller's autograd graph, and the caller's autocast out of tuning."""
    with torch.no_grad(), torch.autocast(where.type, enabled=False):
        yield


@contextlib.contextmanager
def _blamed(where: torch.device, choices: Sequence[Choice]) -> Iterator[None]:
    """Names these kernels if the GPU crashes in the block. A GPU reports a crash at some later call."""
    gpu.synchronize(where)
    try:
        yield
        gpu.synchronize(where)
    except RuntimeError as error:
        if (kernels := list(map(str, choices))) and gpu.is_crash(error):
            cause = str(error).strip().splitlines()[0]
            raise CrashError(f"tconv's kernel {' or '.join(kernels)} crashed: {cause}", kernels) from error
        raise
