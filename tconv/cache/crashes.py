"""Notes of the kernels that have crashed a GPU, so that a restarted process does not run them again."""

import logging
import os
from pathlib import Path

from tconv import settings
from tconv.cache.key import Key
from tconv.cache.store import Store, digest, open_store
from tconv.files import write_whole
from tconv.version import library_versions

log = logging.getLogger("tconv")


def has_crashed(store: Store, device: str, key: Key, kernel: str) -> bool:
    return any(map(os.path.exists, _paths(store, device, key, kernel)))


def note(store: Store, device: str, key: Key, kernel: str, message: str) -> Path | None:
    """The file that now holds the note, or None if none could be written."""
    for path in _paths(store, device, key, kernel):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, f"{key}\n{message}\n")
            return path
        except OSError as error:
            log.warning("cannot note the crash of %s: %s", kernel, error)
    return None


def _paths(store: Store, device: str, key: Key, kernel: str) -> list[Path]:
    """Beside the problem's entries, or in the default cache where those cannot be written.

    A note holds for every batch size, and until tconv, torch or Triton changes.
    """
    name = f"crash-{digest([sorted(kernel.split()), library_versions()])}.txt"
    stores = (store, open_store(settings.default_cache()))
    return [store.stem(device, key).with_name(name) for store in stores if not store.read_only]
