"""Runs a program so that each of its Python processes adopts, and stands in for it meanwhile."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from tconv.adoption.run_settings import VARIABLE, RunSettings

_STARTUP = Path(__file__).with_name("startup")
_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_ECHO_SECONDS = 0.1

# It notes when each signal comes, and ends with its standard input.
_WITNESS = """
import os, signal, sys, threading, time
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0))).start()
while True:
    os.write(1, b"%d %f\\n" % (signal.sigwait(map(int, sys.argv[1:])), time.monotonic()))
"""


def run(command: Sequence[str], settings: RunSettings, cache: str) -> int:
    """Gives the exit status, or the negated number of the signal that has ended it."""
    search_path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    variables = {
        "PYTHONPATH": search_path,
        VARIABLE: msgspec.json.encode(settings).decode(),
        "TCONV_CACHE": cache,
    }
    numbers = [number for number in signal.Signals if number.name in _PASSED_ON]
    with _witness_of(numbers) as has_reached_all, contextlib.ExitStack() as after:
        process = subprocess.Popen(command, env=os.environ | variables, close_fds=False)

        def pass_on(number: int, frame: object) -> None:
            if not has_reached_all(number):
                process.send_signal(number)

        for number in numbers:
            after.callback(signal.signal, number, signal.signal(number, pass_on))
        return process.wait()


@contextlib.contextmanager
def _witness_of(numbers: Sequence[int]) -> Iterator[Callable[[int], bool]]:
    """A terminal or a scheduler signals every process of a job, and the program must not hear it twice.

    Nothing in a signal says so. But an idle process beside the program then gets it too.
    """
    latest: dict[int, float] = {}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # The witness inherits that.
    command = [sys.executable, "-I", "-S", "-c", _WITNESS, *(str(int(number)) for number in numbers)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as witness:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        notes = witness.stdout
        assert notes
        os.set_blocking(notes.fileno(), False)

        def has_reached_all(number: int) -> bool:
            arrival = time.monotonic()
            time.sleep(_ECHO_SECONDS)
            latest.update(
                (int(own), float(when)) for own, when in map(bytes.split, (notes.read() or b"").splitlines())
            )
            return latest.get(number, -math.inf) > arrival - _ECHO_SECONDS

        yield has_reached_all
