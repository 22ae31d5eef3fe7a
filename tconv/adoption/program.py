"""Runs a program so that each of its Python processes adopts, and stands in for it meanwhile."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tconv.adoption.run_settings import VARIABLE, RunSettings

_STARTUP = Path(__file__).with_name("startup")
_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_KEYS = ("SIGINT", "SIGQUIT")


def run(command: Sequence[str], settings: RunSettings, cache: str) -> int:
    """Gives the exit status, or the negated number of the signal that has ended it."""
    search_path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    variables = {
        "PYTHONPATH": search_path,
        VARIABLE: msgspec.json.encode(settings).decode(),
        "TCONV_CACHE": cache,
    }
    process = subprocess.Popen(command, env=os.environ | variables, close_fds=False)

    def pass_on(number: int, frame: object) -> None:
        # The terminal has sent it to the program too, and a second Ctrl-C would cut its clean-up short.
        if not (signal.Signals(number).name in _FROM_KEYS and _is_in_foreground()):
            process.send_signal(number)

    with contextlib.ExitStack() as after:
        for number in (number for number in signal.Signals if number.name in _PASSED_ON):
            after.callback(signal.signal, number, signal.signal(number, pass_on))
        return process.wait()


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
