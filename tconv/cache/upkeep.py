"""Merges caches, and finds the files that a cache no longer needs."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tconv.cache.entry import Entry, FormatError, TornError, dump_entry, read_entry
from tconv.cache.store import Store
from tconv.version import is_installed

_ENTRY_NAME = re.compile(r"(n\d+-[0-9a-f]{12})(-\d+)?\.json")
_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.tmp")
# A younger temporary file may be about to be renamed.
_ABANDONED_SECONDS = 3600


def merge(entries: Iterable[Entry], into: Store) -> int:
    """Writes each entry that is better than the cache's own for its device and key. Returns how many."""
    held = {(entry.device, entry.key): entry for entry in into.entries()}
    better = {}
    for entry in entries:
        place = entry.device, entry.key
        if place not in held or _merit(entry) > _merit(held[place]):
            held[place] = better[place] = entry
    for entry in better.values():
        into.write(entry)
    return len(better)


def unneeded(store: Store, objection: Callable[[Entry], str | None]) -> Iterator[tuple[Path, str]]:
    """Files to remove, with the reasons: torn ones, and the entries objected to, with their studies.

    Never a file that is foreign, or that a later release may read.
    """
    for path in sorted(store.path.glob("*/*/*")):
        with contextlib.suppress(OSError, FormatError):
            if _TEMPORARY_NAME.fullmatch(path.name):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    yield path, "left by a writer that was killed"
            elif name := _ENTRY_NAME.fullmatch(path.name):
                try:
                    reason = objection(read_entry(path))
                except TornError:
                    yield path, "torn"
                    continue
                if reason:
                    yield path, reason
                    # A later study belongs to a search that has not written its entry yet.
                    for study in sorted(path.parent.glob(f"{name[1]}.*.log")):
                        if study.stat().st_mtime <= path.stat().st_mtime:
                            yield study, "the study of that entry"


def _merit(entry: Entry) -> tuple[bool, bool, int, bool, float, str]:
    """A total order, so that a merge does not depend on the order of its sources."""
    speed = -(entry.winner_us or float("inf"))
    grounds = entry.kind == "measured", is_installed(entry.versions), entry.trials, entry.clock == "device"
    return *grounds, speed, dump_entry(entry)
