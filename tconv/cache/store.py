"""Finds and stores entries, in a folder or in an exported file."""

import hashlib
import itertools
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tconv import memos
from tconv.cache.entry import Entry, FormatError, read_entry, read_export, write_entry
from tconv.cache.key import Key, subject_of
from tconv.errors import ArgumentError
from tconv.files import locked, matching, require_writable
from tconv.version import is_installed

_ENTRIES = "*/*/*.json"


class Store:
    """A cache. In a folder, the entries that may stand in for each other share a subfolder.

    A lookup so reads a few files however many there are, and sees what other processes have written.
    One key has an entry for each environment that has timed it: see `Entry.covers`.
    An exported file is read once. Its entries, and whatever cannot be written, are kept in memory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.read_only = os.path.isfile(path)  # noqa: PTH113 (pathlib raises under a folder that is locked)
        self._memory: dict[tuple[str, NamedTuple], list[Entry]] = {}
        self._warned: set[object] = set()
        if self.read_only:
            self._load_export()

    def neighbours(self, device: str, key: Key) -> list[Entry]:
        """The entries that may serve `key`, nearest first. Of one key's, the best founded come first."""
        place = (device, key.identity)
        stored = [] if self.read_only else self._read_all(self._folder(device, key), "*.json")
        found = [entry for entry in stored if (entry.device, entry.key.identity) == place]
        near = _distinct(found + self._memory.get(place, []))
        near = [entry for entry in near if key.distance(entry.key) < math.inf]
        return sorted(near, key=lambda entry: (key.distance(entry.key), entry.key.bucket))

    def labelled(self, label: str) -> list[Entry]:
        """Every device's entries whose keys have this label."""
        stored = [] if self.read_only else self._read_all(self.path, f"*/{_file_name(label)}-*/*.json")
        groups = list(self._memory.values())
        held = [entry for group in groups if group and group[0].key.label == label for entry in group]
        return _distinct([entry for entry in stored if entry.key.label == label] + held)

    def of_kernels(self) -> list[Entry]:
        """Those of users' kernels."""
        stored = [] if self.read_only else self._read_all(self.path, "*/kernel-*/*.json")
        held = [entry for group in list(self._memory.values()) for entry in group]
        return _distinct(entry for entry in stored + held if entry.key.kind == "kernel")

    def exact(self, device: str, key: Key) -> Entry | None:
        """The best founded of the key's entries."""
        return next((entry for entry in self.neighbours(device, key) if entry.key == key), None)

    def entries(self) -> list[Entry]:
        stored = [] if self.read_only else self._read_all(self.path, _ENTRIES)
        in_memory = [entry for group in list(self._memory.values()) for entry in group]
        found = _distinct(stored + in_memory)
        return sorted(found, key=lambda entry: (entry.device, subject_of(entry.key), entry.key))

    def put(self, entry: Entry, replaces: Callable[[Entry], bool] | None = None) -> None:
        """`write`, but in memory if the cache cannot be written."""
        if not self.read_only:
            try:
                self.write(entry, replaces)
                return
            except OSError as error:
                self._warn_once("write", f"cannot write to {self.path} ({error}); results stay in memory")
        self.remember(entry, replaces)

    def write(self, entry: Entry, replaces: Callable[[Entry], bool] | None = None) -> None:
        """Stores an entry on disk, or raises OSError.

        It takes the place of those that it `replaces`, which by default are those that it supersedes. It
        lies beside any other, and beside a file that cannot be read.
        """
        stem, replaces = self.stem(entry.device, entry.key), replaces or entry.supersedes
        stem.parent.mkdir(parents=True, exist_ok=True)
        with locked(stem.parent):
            paths = _sorted(stem.parent.glob(f"{stem.name}*.json"))
            replaced = [path for path in paths if (held := self._read(path)) and replaces(held)]
            names = (Path(f"{stem}{f'-{number}' if number else ''}.json") for number in itertools.count())
            write_entry(
                replaced.pop() if replaced else next(itertools.filterfalse(os.path.lexists, names)), entry
            )
            for path in replaced:
                path.unlink(missing_ok=True)

    def remember(self, entry: Entry, replaces: Callable[[Entry], bool] | None = None) -> None:
        """Keeps an entry for this process alone."""
        place = (entry.device, entry.key.identity)
        others = itertools.filterfalse(replaces or entry.supersedes, self._memory.get(place, []))
        self._memory[place] = [*others, entry]

    def require_writable(self) -> None:
        """For a command, which should fail before its work and not after."""
        if self.read_only:
            raise ArgumentError(f"the exported cache {self.path} is read-only; give --cache a folder")
        require_writable(self.path, "cache")

    def require_readable(self) -> None:
        """For a command whose result would be wrong without some of the entries."""

        def refuse(error: OSError) -> None:
            raise ArgumentError(f"cannot read {error.filename}: {error.strerror}")

        for path in matching(self.path, _ENTRIES, refuse):
            try:
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            except PermissionError as error:
                refuse(error)
            except OSError:  # It has just been pruned, or is no entry.
                pass

    def stem(self, device: str, key: Key) -> Path:
        """The path of a key's entry and studies, short of their endings."""
        return self._folder(device, key) / f"n{key.sizes[0]}-{digest(key.bucket)}"

    def _folder(self, device: str, key: Key) -> Path:
        return self.path / _device_folder(device) / f"{_file_name(key.label)}-{digest(key.identity)}"

    def _read_all(self, folder: Path, pattern: str) -> list[Entry]:
        def warn(error: OSError) -> None:
            self._warn_once(error.filename, f"cannot read {error.filename}: {error.strerror}")

        return [entry for path in _sorted(matching(folder, pattern, warn)) if (entry := self._read(path))]

    def _read(self, path: Path) -> Entry | None:
        try:
            return read_entry(path)
        except (OSError, FormatError) as error:
            if os.path.lexists(path):  # Or else it has just been pruned.
                self._warn_once(path, f"ignoring {path}: {error}")
            return None

    def _load_export(self) -> None:
        try:
            entries, fault = read_export(self.path)
        except (OSError, FormatError) as error:
            raise ArgumentError(f"cache {self.path} is not a folder or an exported cache: {error}") from None
        if fault:
            self._warn_once("entry", f"ignoring entry {fault[0]} of {self.path}: {fault[1]}")
        for entry in entries:
            self._memory.setdefault((entry.device, entry.key.identity), []).append(entry)

    def _warn_once(self, subject: object, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(f"tconv cache: {message}", stacklevel=2)


_stores: dict[str, Store] = memos.new()


def open_store(path: str) -> Store:
    """The process's one store for a path."""
    if (store := _stores.get(path)) is None:
        if path.endswith(".json") and not os.path.exists(path):  # noqa: PTH110
            # Taken for a new folder, a misspelt deployment file would silently start races.
            raise ArgumentError(f"the exported cache {path} does not exist")
        store = _stores.setdefault(path, Store(Path(path)))
    return store


def digest(values: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(list(values)).encode()).hexdigest()[:12]


def _distinct(entries: Iterable[Entry]) -> list[Entry]:
    """The best founded first. Of two with the same grounds, the later one counts."""

    def grounds(entry: Entry) -> tuple[Any, ...]:
        merit = is_installed(entry.versions), entry.trials, entry.clock == "device", entry.rival
        return *merit, sorted(entry.versions.items()), entry.revision or 0, entry.family or ""

    found = {(entry.device, type(entry.key), entry.key, repr(grounds(entry))): entry for entry in entries}
    return sorted(found.values(), key=grounds, reverse=True)


def _sorted(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=str)


def _device_folder(device: str) -> str:
    """Readable, and different for each name: "A100 80GB" and "A100-80GB" must not share files."""
    name = _file_name(device)
    return name if name == device != "" else f"{name}-{digest([device])}"


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text)[:100]
