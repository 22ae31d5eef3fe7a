"""Has the tuning runs that share a GPU take turns on it, so that they do not time each other."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock

from tconv.hardware import gpu


@contextlib.contextmanager
def sole_use(device: torch.device) -> Iterator[None]:
    """Waits until no other run of this user's holds the card. The lock ends with its process."""
    with contextlib.ExitStack() as held:
        # Without a lock the run goes on, and unsteady times are still not stored.
        with contextlib.suppress(OSError):
            if card := gpu.uuid(device):
                path = Path(tempfile.gettempdir(), f"tconv-{os.getuid()}-{card}.lock")
                held.enter_context(FileLock(path))
        yield
