"""Checks and times a task's configs on a GPU, with its baseline as the one to beat."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import torch

from tconv import dynamo_api
from tconv.cache.entry import Entry
from tconv.errors import CrashError, KernelError, TransientError
from tconv.hardware import gpu
from tconv.hardware.cudnn import Switches
from tconv.launch.family import Candidate
from tconv.tuning import check
from tconv.tuning.entries import entry_for
from tconv.tuning.task import Run, Task

log = logging.getLogger("tconv")

BUSY = "its times vary too much to be kept, as they do while other work shares the GPU"

_TRIAL_ROUNDS = 7
_FINAL_ROUNDS = 25


class Race:
    """One task's trial tensors on one GPU. Use it inside `isolated()`."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device, self.info = task, device, gpu.info_of(device)
        self.failures: list[str] = []
        self.doubt: str | None = None
        """Why the last final's entry must not be stored: something went wrong that may pass."""
        self._inputs = task.make_inputs(device)

    def require_right(self, candidate: Candidate) -> Run:
        """The candidate bound, if it compiles, fits and is right. Else raises KernelError or CrashError."""
        run = self.task.bind(candidate, self.info, self.device)
        with _blamed(self.device, [candidate]):
            results = run.trial(self._inputs)
        check.require_right(self.task, run, self._inputs, results)
        return run

    def checked(self, candidate: Candidate) -> Run | None:
        """The same, but a KernelError's reason joins `failures`."""
        try:
            return self.require_right(candidate)
        except KernelError as error:
            self.failures.append(f"{candidate}: {error}")
            if isinstance(error, TransientError):
                self.doubt = self.failures[-1]
            log.info("rejected %s", self.failures[-1])
            return None

    def quick_time(self, candidate: Candidate) -> float:
        """The device's time in microseconds. Raises KernelError, untimed, for a candidate that fails."""
        call = self.require_right(candidate).repeatable(self._inputs)
        with _blamed(self.device, [candidate]):
            (time,) = self.task.time([call], self.device, _TRIAL_ROUNDS)
        if not time.is_steady:
            raise TransientError(BUSY)
        return time.median

    def baseline_time(self) -> float | None:
        baseline = self.task.baseline(self._inputs)
        return self.task.time([baseline], self.device, _TRIAL_ROUNDS)[0].median if baseline else None

    def final(self, candidates: Sequence[Candidate], trials: int) -> Entry:
        """Times the candidates that pass their check in turns with the baseline. The fastest wins."""
        self.doubt = None
        runs = [(candidate, run) for candidate in candidates if (run := self.checked(candidate))]
        passed, calls = (
            [candidate for candidate, _ in runs],
            [run.repeatable(self._inputs) for _, run in runs],
        )
        if baseline := self.task.baseline(self._inputs):
            baseline()  # A crash of torch's own is not to be laid on a kernel.
            calls.insert(0, baseline)
        with _blamed(self.device, passed):
            times = self.task.time(calls, self.device, _FINAL_ROUNDS) if calls else []
        if not all(time.is_steady for time in times):
            self.doubt = self.doubt or BUSY
        rival = times.pop(0) if baseline else None
        best, candidate = min(
            zip(times, passed, strict=True), key=lambda pair: pair[0].median, default=(None, None)
        )
        entry = entry_for(self.task, self.info, "measured", candidate, trials)
        if rival:
            switches = {f"cudnn_{name}": value for name, value in Switches.current()._asdict().items()}
            entry = entry._replace(torch_us=rival.median, **switches)
        if best is None:
            return entry._replace(note=self.failures[-1] if candidates else None)
        noise_us = (best.high - best.median) + (rival.median - rival.low if rival else 0)
        default = self.task.default(self.info)
        default_us = times[passed.index(default)].median if default in passed else None
        entry = entry._replace(triton_us=best.median, noise_us=noise_us, default_us=default_us)
        return entry._replace(winner="triton" if entry.kernel_wins("auto") else "torch")


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Keeps tuning out of the caller's autograd graph, CUDA graphs and autocast."""
    with (
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        dynamo_api.outside_the_graphs_pool(device),
    ):
        yield


@contextlib.contextmanager
def _blamed(device: torch.device, candidates: Sequence[Candidate]) -> Iterator[None]:
    """Names these kernels if the GPU crashes in the block. A GPU reports a crash at some later call."""
    gpu.synchronize(device)
    try:
        yield
        gpu.synchronize(device)
    except RuntimeError as error:
        if (kernels := list(map(str, candidates))) and gpu.is_crash(error):
            cause = str(error).strip().splitlines()[0]
            raise CrashError(f"tconv's kernel {' or '.join(kernels)} crashed: {cause}", kernels) from error
        raise
