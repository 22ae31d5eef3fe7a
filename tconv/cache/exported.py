"""Finds the records of an exported cache that a lookup needs, without parsing the thousands of others."""

import collections
import json
import re
from pathlib import Path
from typing import Any

from tconv.cache.entry import (
    EXPORT_FORMAT,
    READABLE_VERSIONS,
    Entry,
    FormatError,
    export_heading,
    parse_document,
    read_limited,
)
from tconv.cache.key import Identity

_SHELVED_BY = ("kind", "dtype", "groups", "x_channels", "y_channels")
_LINE_START = re.compile(
    rb'\{"device": "([ !#-\[\]-~]*)", "problem": \{"kind": "(\w+)", "dtype": "(\w+)", "precision": "\w+", '
    rb'"epilogue": "\w+", "groups": (\d{1,18}), "x_channels": (\d{1,18}), "y_channels": (\d{1,18}), '
)

Record = tuple[int, Any]
"""A number from 1, and an entry's JSON value or its line of the file."""


class Export:
    """An exported file's records, on shelves by device and by a part of their problems."""

    def __init__(self, path: Path) -> None:
        """Raises OSError or FormatError for a file that is no export."""
        self._shelves: dict[tuple[Any, ...], list[Record]] = collections.defaultdict(list)
        self.malformed: list[Record] = []
        """The records that name no device or problem."""
        data = read_limited(path, EXPORT_FORMAT)
        if not self._shelve_lines(data):
            document = parse_document(data, EXPORT_FORMAT)
            self._version = document["version"]
            self._shelve_values(document.get("entries"))

    def near(self, device: str, identity: Identity) -> list[Record]:
        """The records with this device and identity, and perhaps a few more."""
        return self._shelves.get((device, *(getattr(identity, name) for name in _SHELVED_BY)), [])

    def all(self) -> list[Record]:
        return [record for shelf in self._shelves.values() for record in shelf]

    def entry_in(self, content: Any) -> Entry:
        """The entry in a record. Raises FormatError if there is none."""
        try:
            value = json.loads(content.rstrip(b", ")) if isinstance(content, bytes) else content
        except (ValueError, RecursionError) as error:
            raise FormatError(f"it is not whole JSON ({error})") from None
        return Entry.from_json(value, self._version)

    def _shelve_lines(self, data: bytes) -> bool:
        """The quick way, for a file that is still laid out as `dump_export` left it."""
        versions, lines = {export_heading(own).encode(): own for own in READABLE_VERSIONS}, data.splitlines()
        if lines[-1:] != [b"]}"] or lines[0] not in versions:
            return False
        self._version = versions[lines[0]]
        for number, line in enumerate(lines[1:-1], 1):
            if not (start := _LINE_START.match(line)) or line.count(b'"problem"') > 1:
                self._shelves.clear()
                return False
            device, kind, dtype, *sizes = start.groups()
            shelf = (device.decode(), kind.decode(), dtype.decode(), *map(int, sizes))
            self._shelves[shelf].append((number, line))
        return True

    def _shelve_values(self, values: Any) -> None:
        if not isinstance(values, list):
            raise FormatError("it has no list of entries")
        for number, value in enumerate(values, 1):
            try:
                shelf = (value["device"], *[value["problem"][name] for name in _SHELVED_BY])
                self._shelves[shelf].append((number, value))
            except (KeyError, TypeError):
                self.malformed.append((number, value))
