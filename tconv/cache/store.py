"""Finds and stores entries, in a folder or in an exported file."""

import collections
import functools
import hashlib
import itertools
import json
import math
import os
import re
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tconv.cache.entry import ENTRY_FORMAT, EXPORT_FORMAT, Entry, FormatError, dump_entry, load_document
from tconv.cache.key import Identity, Key
from tconv.errors import ArgumentError


class Store:
    """A cache. In a folder, the entries that may stand in for each other share a subfolder.

    A lookup so reads a few files however many there are, and sees what other processes have written.
    Whatever cannot be written is kept in memory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.read_only = os.path.isfile(path)  # noqa: PTH113 (pathlib raises under a folder that is locked)
        self._memory: dict[tuple[str, Identity], dict[Key, Entry]] = collections.defaultdict(dict)
        self._warned: set[object] = set()
        if self.read_only:
            self._load_export()

    def neighbours(self, device: str, key: Key) -> list[Entry]:
        """The entries that may serve `key`, nearest first."""
        entries = self._read_all(self._folder(device, key.identity), "*.json")
        found = {entry.key: entry for entry in entries if (entry.device, entry.key[0]) == (device, key[0])}
        found.update(self._memory.get((device, key.identity), {}))
        near = [entry for entry in found.values() if key.bucket.distance(entry.key.bucket) < math.inf]
        return sorted(near, key=lambda entry: (key.bucket.distance(entry.key.bucket), entry.key.bucket))

    def exact(self, device: str, key: Key) -> Entry | None:
        return next((entry for entry in self.neighbours(device, key) if entry.key == key), None)

    def entries(self) -> list[Entry]:
        in_memory = [entry for group in self._memory.values() for entry in group.values()]
        found = {
            (entry.device, entry.key): entry for entry in self._read_all(self.path, "*/*/*.json") + in_memory
        }
        return [found[key] for key in sorted(found)]

    def put(self, entry: Entry) -> None:
        """Stores an entry, in memory if the cache cannot be written."""
        if not self.read_only:
            try:
                self.write(entry)
                return
            except OSError as error:
                self._warn_once("write", f"cannot write to {self.path} ({error}); results stay in memory")
        self._memory[entry.device, entry.key.identity][entry.key] = entry

    def write(self, entry: Entry) -> None:
        """Stores an entry on disk, or raises OSError. A file that cannot be read is never replaced."""
        folder = self._folder(entry.device, entry.key.identity)
        folder.mkdir(parents=True, exist_ok=True)
        stem = f"n{entry.key.bucket.batch}-{_digest(entry.key.bucket)}"
        names = (folder / f"{stem}{f'-{number}' if number else ''}.json" for number in itertools.count())
        write_whole(next(path for path in names if not path.exists() or self._read(path)), dump_entry(entry))

    def _folder(self, device: str, identity: Identity) -> Path:
        kernel = "x".join(map(str, identity.kernel))
        label = f"{identity.kind}-{identity.dtype}-c{identity.x_channels}-g{identity.groups}-k{kernel}"
        return self.path / _file_name(device) / f"{_file_name(label)}-{_digest(identity)}"

    def _read_all(self, folder: Path, pattern: str) -> list[Entry]:
        try:
            paths = [] if self.read_only else sorted(folder.glob(pattern))
        except OSError as error:
            self._warn_once("list", f"cannot read {folder} ({error})")
            return []
        return [entry for path in paths if (entry := self._read(path))]

    def _read(self, path: Path) -> Entry | None:
        try:
            return Entry.from_json(load_document(path.read_bytes(), ENTRY_FORMAT))
        except (OSError, FormatError) as error:
            self._warn_once(path, f"ignoring {path}: {error}")
            return None

    def _load_export(self) -> None:
        try:
            records = load_document(self.path.read_bytes(), EXPORT_FORMAT).get("entries")
            if not isinstance(records, list):
                raise FormatError("it has no list of entries")
        except (OSError, FormatError) as error:
            raise ArgumentError(f"cache {self.path} is not a folder or an exported cache: {error}") from None
        for number, record in enumerate(records, 1):
            try:
                self.put(Entry.from_json(record))
            except FormatError as error:
                self._warn_once("entry", f"ignoring entry {number} of {self.path}: {error}")

    def _warn_once(self, subject: object, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(f"tconv cache: {message}", stacklevel=2)


@functools.cache
def open_store(path: str) -> Store:
    """The process's one store for a path."""
    if path.endswith(".json") and not os.path.exists(path):  # noqa: PTH110
        # Taken for a new folder, a misspelt deployment file would silently start races.
        raise ArgumentError(f"the exported cache {path} does not exist")
    return Store(Path(path))


def write_whole(path: Path, text: str) -> None:
    """Writes by rename, so that a reader sees the old file or the new one, and never a part."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text)[:100]


def _digest(values: Iterable[Any]) -> str:
    return hashlib.sha256(json.dumps(list(values)).encode()).hexdigest()[:12]
