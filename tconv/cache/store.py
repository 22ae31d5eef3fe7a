"""Finds and stores entries, in a folder or in an exported file."""

import collections
import functools
import hashlib
import itertools
import json
import math
import os
import re
import tempfile
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tconv.cache.entry import ENTRY_FORMAT, Entry, FormatError, dump_entry, parse_document, read_limited
from tconv.cache.exported import Export, Record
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
        self._export = self._open_export() if self.read_only else None

    def neighbours(self, device: str, key: Key) -> list[Entry]:
        """The entries that may serve `key`, nearest first."""
        identity = key.identity
        if self._export:
            entries = self._checked(self._export, self._export.near(device, identity))
        else:
            entries = self._read_all(self._folder(device, identity), "*.json")
        found = {entry.key: entry for entry in entries if (entry.device, entry.key[0]) == (device, identity)}
        found.update(self._memory.get((device, identity), {}))
        near = [entry for entry in found.values() if key.bucket.distance(entry.key.bucket) < math.inf]
        return sorted(near, key=lambda entry: (key.bucket.distance(entry.key.bucket), entry.key.bucket))

    def exact(self, device: str, key: Key) -> Entry | None:
        return next((entry for entry in self.neighbours(device, key) if entry.key == key), None)

    def entries(self) -> list[Entry]:
        if self._export:
            stored = self._checked(self._export, self._export.all())
        else:
            stored = self._read_all(self.path, "*/*/*.json")
        in_memory = [entry for group in self._memory.values() for entry in group.values()]
        found = {(entry.device, entry.key): entry for entry in stored + in_memory}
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
        stem = self.stem(entry.device, entry.key)
        stem.parent.mkdir(parents=True, exist_ok=True)
        names = (Path(f"{stem}{f'-{number}' if number else ''}.json") for number in itertools.count())
        # Lookups take the last file of a key, so an earlier one that has been removed is not used again.
        ours = [path for path in _sorted(stem.parent.glob(f"{stem.name}*.json")) if self._read(path)]
        write_whole(
            ours[-1] if ours else next(path for path in names if self._is_free(path)), dump_entry(entry)
        )

    def require_writable(self) -> None:
        """For a command, which should fail before its work and not after."""
        if self.read_only:
            raise ArgumentError(f"the exported cache {self.path} is read-only; give --cache a folder")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise ArgumentError(f"cannot write to the cache {self.path}: {error.strerror}") from None

    def stem(self, device: str, key: Key) -> Path:
        """The path of a key's entry and studies, short of their endings."""
        return self._folder(device, key.identity) / f"n{key.bucket.batch}-{digest(key.bucket)}"

    def _folder(self, device: str, identity: Identity) -> Path:
        kernel = "x".join(map(str, identity.kernel))
        label = f"{identity.kind}-{identity.dtype}-c{identity.x_channels}-g{identity.groups}-k{kernel}"
        return self.path / _device_folder(device) / f"{_file_name(label)}-{digest(identity)}"

    def _is_free(self, path: Path) -> bool:
        """Whether a path holds nothing, or an entry that another process has just written."""
        return not os.path.lexists(path) or self._read(path) is not None

    def _read_all(self, folder: Path, pattern: str) -> list[Entry]:
        try:
            paths = _sorted(folder.glob(pattern))
        except OSError as error:
            self._warn_once("list", f"cannot read {folder} ({error})")
            return []
        return [entry for path in paths if (entry := self._read(path))]

    def _read(self, path: Path) -> Entry | None:
        try:
            return read_entry(path)
        except (OSError, FormatError) as error:
            if os.path.lexists(path):  # Or else it has just been pruned.
                self._warn_once(path, f"ignoring {path}: {error}")
            return None

    def _open_export(self) -> Export:
        try:
            export = Export(self.path)
        except (OSError, FormatError) as error:
            raise ArgumentError(f"cache {self.path} is not a folder or an exported cache: {error}") from None
        self._checked(export, export.malformed)  # Warns, with the reason.
        return export

    def _checked(self, export: Export, records: Iterable[Record]) -> list[Entry]:
        entries = []
        for number, content in records:
            try:
                entries.append(export.entry_in(content))
            except FormatError as error:
                self._warn_once("entry", f"ignoring entry {number} of {self.path}: {error}")
        return entries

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


def read_entry(path: Path) -> Entry:
    document = parse_document(read_limited(path, ENTRY_FORMAT), ENTRY_FORMAT)
    return Entry.from_json(document, document["version"])


def write_whole(path: Path, text: str) -> None:
    """Writes by rename, so that a reader sees the old file or the new one, and never a part."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(text.encode())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def digest(values: Iterable[Any]) -> str:
    return hashlib.sha256(json.dumps(list(values)).encode()).hexdigest()[:12]


def _sorted(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=str)


def _device_folder(device: str) -> str:
    """Readable, and different for each name: "A100 80GB" and "A100-80GB" must not share files."""
    name = _file_name(device)
    return name if name == device != "" else f"{name}-{digest([device])}"


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text)[:100]
