"""Processes that can be replaced, so that a call which hangs or crashes costs only itself.

They are plain subprocesses. multiprocessing's would import the caller's main script again, and a
fork cannot use CUDA once its parent has.
"""

import collections
import contextlib
import math
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from tconv.errors import KernelError, MismatchError, TconvError, TransientError
from tconv.hardware import gpu

FOR_COMPILERS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
"""The environment of workers that only compile: one core each, and no memory on a GPU."""

_PROGRAM = "from tconv.tuning import worker_calls, workers; workers.serve(int(sys.argv[1]))"
_START_SECONDS = 600
# A process keeps every binary that it compiles or loads, which adds up over a night.
_MOST_CALLS = 500
# A lack of memory, a scheduler and a full disk end a process with these.
_FROM_OUTSIDE = {
    number
    for number in signal.Signals
    if number.name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGBUS", "SIGXFSZ")
}

_Result = TypeVar("_Result")


class Failure(NamedTuple):
    """Stands in for the result of a call that gave none."""

    reason: str
    cause: Literal["call", "mismatch", "crash", "time", "machine"] = "call"
    """Whether the call failed, wrote wrongly, ruined its process, took too long, or met what may pass."""


class Pool:
    """Up to `size` processes, started as they are needed. Close it to end them."""

    def __init__(self, size: int, environment: Mapping[str, str] | None = None) -> None:
        self.size, self._environment = size, {**os.environ, **(environment or {})}
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, int] = {}

    def call(self, function: Callable[..., _Result], *arguments: object, seconds: float) -> _Result | Failure:
        """`function(*arguments)` from another process, or a `Failure`."""
        ((_, result),) = self.map(function, [arguments], seconds)
        return result

    def map(
        self, function: Callable[..., _Result], calls: Sequence[tuple[object, ...]], seconds: float
    ) -> Iterator[tuple[int, _Result | Failure]]:
        """Each call's position with its result or `Failure`, as they end. Each has `seconds` to do so."""
        self._stop_busy()  # Left by a map whose caller gave up on it.
        waiting, busy = collections.deque(enumerate(calls)), self._busy
        while waiting or busy:
            while len(self._idle) < min(len(waiting), self.size - len(busy)):
                self._idle.append(_Worker(self._environment))
            while waiting and self._idle:
                position, arguments = waiting.popleft()
                busy[worker := self._idle.pop()] = position
                worker.begin(function, arguments, seconds)
            patience = max(min(worker.deadline for worker in busy) - time.monotonic(), 0)
            multiprocessing.connection.wait([worker.pipe for worker in busy], patience)
            for worker in [worker for worker in busy if worker.has_ended()]:
                result, position = worker.result(), busy.pop(worker)
                if not worker.pipe.closed:
                    self._idle.append(worker)
                yield position, result

    def close(self) -> None:
        self._stop_busy()
        while self._idle:
            self._idle.pop().stop()

    def _stop_busy(self) -> None:
        while self._busy:
            self._busy.popitem()[0].stop()


class Inline:
    """Runs calls in this process, in a pool's place. There is no time limit, and a crash is raised."""

    def call(self, function: Callable[..., _Result], *arguments: object, seconds: float) -> _Result | Failure:
        try:
            return function(*arguments)
        except (KernelError, torch.OutOfMemoryError, OSError) as error:
            return _failure_of(error)

    def close(self) -> None:
        pass


class _Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.pipe, theirs = multiprocessing.connection.Pipe()
        self.deadline, self._seconds, self._calls = math.inf, 0.0, 0
        # A compiler's chatter must not reach the caller's output, but it may explain a crash.
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed by `stop`)
        program = f"import sys; sys.path[:] = sys.argv[2:]; {_PROGRAM}"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=environment,
                # Out of Ctrl-C's reach, and in one group with the compilers that it runs.
                start_new_session=True,
            )

    def begin(self, function: Callable[..., object], arguments: tuple[object, ...], seconds: float) -> None:
        """Sends a call, once the process is up: its imports do not count against the time limit."""
        if self._calls == 0 and not (self.pipe.poll(_START_SECONDS) and self._receive()):
            raise TconvError(f"a tuning process did not start: it {self.stop()}")
        self._output.truncate(0)
        self.deadline, self._seconds, self._calls = time.monotonic() + seconds, seconds, self._calls + 1
        with contextlib.suppress(OSError):  # It has died, which `result` reports.
            self.pipe.send((function, arguments, seconds))

    def has_ended(self) -> bool:
        return self.pipe.poll() or time.monotonic() >= self.deadline

    def result(self) -> Any:
        """What the call gave. Stops the process unless it is fit for another."""
        if not self.pipe.poll():
            self.stop()
            return Failure(f"it ran past the time limit of {self._seconds:g} s", "time")
        if (answer := self._receive()) is None:
            reason = f"its process {self.stop()}"
            return Failure(reason, "machine" if -self._process.returncode in _FROM_OUTSIDE else "crash")
        result, is_sound = answer
        if not is_sound or self._calls >= _MOST_CALLS:
            self.stop()
        return result

    def stop(self) -> str:
        """Ends the process and its children, and says how it ended."""
        if self.pipe.closed:
            return "was stopped"
        if self._process.stdin:
            self._process.stdin.close()
        self.pipe.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.wait()
        with self._output as output:
            output.seek(max(output.seek(0, os.SEEK_END) - 300, 0))
            last_words = output.read().decode(errors="replace").strip().splitlines()[-1:]
        how = f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
        return ": ".join([how, *last_words])

    def _receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            # A process closes its files just before it ends. Wait, to learn its own status and not ours.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            return None


def attempt(
    function: Callable[..., _Result], arguments: tuple[object, ...]
) -> tuple[_Result | Failure, bool]:
    """A call's result or `Failure`, and whether the process is still sound."""
    try:
        return function(*arguments), True
    except Exception as error:
        # An illegal access comes as an exception, and spoils the CUDA context for good.
        return _failure_of(error), isinstance(error, KernelError)


def _failure_of(error: Exception) -> Failure:
    if isinstance(error, MismatchError):
        return Failure(str(error), "mismatch")
    if isinstance(error, KernelError):
        return Failure(str(error), "machine" if isinstance(error, TransientError) else "call")
    return Failure(f"{type(error).__name__}: {error}", "crash" if gpu.is_crash(error) else "machine")


def serve(descriptor: int) -> None:
    """A worker's main loop."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    pipe = multiprocessing.connection.Connection(descriptor)
    with contextlib.suppress(EOFError):
        pipe.send(True)
        while True:
            function, arguments, seconds = pipe.recv()
            # Ends an orphan whose call hangs while it holds the GIL, which keeps that thread from running.
            signal.alarm(math.ceil(seconds) + 60)
            answer = attempt(function, arguments)
            signal.alarm(0)
            pipe.send(answer)


def _end_with_parent() -> None:
    """Standard input closes when the parent ends, even by kill -9."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
