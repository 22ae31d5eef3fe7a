"""One result of tuning, and its form in a file."""

import json
import math
import types
import typing
from typing import Any, NamedTuple

from tconv.cache.key import Bucket, Identity, Key

FORMAT_VERSION = 1
ENTRY_FORMAT = "tconv-cache-entry"
EXPORT_FORMAT = "tconv-cache"


class FormatError(Exception):
    """The reason why a file is not an entry or an export."""


class Entry(NamedTuple):
    """The winner for one device and key, and the best Triton config even where torch won."""

    device: str
    """A GPU's model for a measured entry, and a compile target for an estimated one."""
    key: Key
    kind: str
    """"measured" or "estimated"."""
    winner: str
    """"triton" or "torch"."""
    family: str | None
    """None if no config passed its check."""
    revision: int | None
    config: dict[str, int] | None
    trials: int
    versions: dict[str, str]
    triton_us: float | None = None
    torch_us: float | None = None
    bound_us: float | None = None
    """An estimate from compiled code, never a timing."""
    note: str | None = None
    """Why no config passed."""

    def to_json(self) -> dict[str, Any]:
        fields = self._asdict()
        identity, bucket = fields.pop("key")
        return {**fields, "problem": identity._asdict(), "bucket": bucket._asdict()}

    @classmethod
    def from_json(cls, fields: Any) -> "Entry":
        if not isinstance(fields, dict):
            raise FormatError("an entry is not an object")
        key = Key(_record(Identity, fields.get("problem")), _record(Bucket, fields.get("bucket")))
        entry = _record(cls, {**fields, "key": key})
        if entry.kind not in ("measured", "estimated") or entry.winner not in ("triton", "torch"):
            raise FormatError("its kind or winner is unknown")
        if min(key.bucket.batch, key.bucket.length) < 1 or max(key.bucket.batch, key.bucket.length) > 2**63:
            raise FormatError("its batch or length is out of range")
        if (entry.family is None) != (entry.config is None) or (
            entry.winner == "triton" and not entry.family
        ):
            raise FormatError("its family or config is missing")
        return entry


def dump_entry(entry: Entry) -> str:
    return json.dumps({"format": ENTRY_FORMAT, "version": FORMAT_VERSION, **entry.to_json()}, indent=1) + "\n"


def dump_export(entries: list[Entry]) -> str:
    """One entry a line, sorted, so that equal caches give equal files and changes diff well."""
    lines = ",\n".join(sorted(json.dumps(_key_first(entry.to_json())) for entry in entries))
    return f'{{"format": "{EXPORT_FORMAT}", "version": {FORMAT_VERSION}, "entries": [\n{lines}\n]}}\n'


def load_document(data: bytes, format_name: str) -> dict[str, Any]:
    """The JSON object in a file, if it is of this format and of a version that this release reads."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not whole JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != format_name:
        raise FormatError(f'it has no "format": "{format_name}"')
    if document.get("version") != FORMAT_VERSION:
        raise FormatError(
            f"its format version is {document.get('version')!r}; this tconv reads {FORMAT_VERSION}"
        )
    return document


def _key_first(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in ("device", "problem", "bucket")} | fields


def _record(record_type: Any, fields: Any) -> Any:
    """A named tuple from a JSON object, with each field held to its annotation."""
    if not isinstance(fields, dict):
        raise FormatError("its problem or bucket is missing")
    values = []
    for name, annotation in record_type.__annotations__.items():
        value = fields.get(name)
        value = tuple(value) if isinstance(value, list) else value
        if not _is_instance(value, annotation):
            raise FormatError(f"its {name} is missing or of the wrong type")
        values.append(value)
    return record_type(*values)


def _is_instance(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_is_instance(value, option) for option in arguments)
    if origin is tuple:
        return type(value) is tuple and all(type(item) is arguments[0] for item in value)
    if origin is dict:
        return type(value) is dict and all(type(item) is arguments[1] for item in value.values())
    if annotation is float:
        return type(value) in (int, float) and 0 <= value < math.inf
    return type(value) is annotation
