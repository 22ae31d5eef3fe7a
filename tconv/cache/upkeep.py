"""Merges caches, and finds the files that a cache no longer needs."""

import collections
import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tconv.cache.entry import Entry, FormatError, TornError, dump_entry, read_entry
from tconv.cache.key import Key
from tconv.cache.store import Store

_ENTRY_NAME = re.compile(r"(n\d+-[0-9a-f]{12})(-\d+)?\.json")
_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.tmp")
# A younger temporary file may be about to be renamed.
_ABANDONED_SECONDS = 3600


def merge(entries: Iterable[Entry], into: Store) -> int:
    """Writes each entry for which the cache has none as good from the same environment. Returns how many."""
    held, count = _by_key(into.entries()), 0
    for entry in sorted(entries, key=_merit, reverse=True):
        others = held[entry.device, entry.key]
        if not any(other.covers(entry) and _merit(other) >= _merit(entry) for other in others):
            into.write(entry)
            others.append(entry)
            count += 1
    return count


def updated(old: Iterable[Entry], new: Iterable[Entry]) -> list[Entry]:
    """Those of an exported file, after others have been exported to it."""
    held = _by_key(old)
    for place, entries in _by_key(new).items():
        stay = [other for other in held[place] if not any(entry.supersedes(other) for entry in entries)]
        held[place] = stay + [
            entry for entry in entries if not any(other.supersedes(entry) for other in stay)
        ]
    return [entry for entries in held.values() for entry in entries]


def _by_key(entries: Iterable[Entry]) -> dict[tuple[str, Key], list[Entry]]:
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[entry.device, entry.key].append(entry)
    return groups


def unneeded(store: Store, objection: Callable[[Entry], str | None]) -> Iterator[tuple[Path, str]]:
    """Files to remove, with the reasons: torn ones, and the entries objected to, with their studies.

    Never a file that is foreign, or that a later release may read.
    """
    gone: set[Path] = set()
    for path in sorted(store.path.glob("*/*/*")):
        with contextlib.suppress(OSError, FormatError):
            if _TEMPORARY_NAME.fullmatch(path.name):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    yield path, "left by a writer that was killed"
            elif name := _ENTRY_NAME.fullmatch(path.name):
                try:
                    reason = objection(read_entry(path))
                except TornError:
                    gone.add(path)
                    yield path, "torn"
                    continue
                if reason:
                    gone.add(path)
                    yield path, reason
                    if not gone.issuperset(entries := list(path.parent.glob(f"{name[1]}*.json"))):
                        continue  # A journal's name does not tell which of a key's entries it belongs to.
                    # A later one belongs to a search that has not written its entry yet.
                    for study in sorted(path.parent.glob(f"{name[1]}.*.log")):
                        if study.stat().st_mtime <= max(entry.stat().st_mtime for entry in entries):
                            yield study, "the study of that entry"


def _merit(entry: Entry) -> tuple[Any, ...]:
    """A total order, so that a merge does not depend on the order of its sources."""
    grounds = entry.family is not None, entry.trials, entry.clock == "device"
    return *grounds, entry.rival.benchmark, -(entry.winner_us or float("inf")), dump_entry(entry)
