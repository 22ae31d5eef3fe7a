"""One result of tuning, and its form in a file."""

import functools
import json
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from tconv.cache.key import CONFIG_TYPES, FIRST_SUBJECT, KEY_TYPES, Key, subject_of
from tconv.files import Bulk, read_bounded, unreadable, whole_if_it_is, write_whole
from tconv.hardware.device import DeviceInfo, is_simulated

FORMAT_VERSION = 2
READABLE_VERSIONS = (1, 2)
ENTRY_FORMAT = "tconv-cache-entry"
EXPORT_FORMAT = "tconv-cache"
# An entry takes about 1 KiB.
_MOST_BYTES = {ENTRY_FORMAT: 2**20, EXPORT_FORMAT: 256 * 2**20}
# A note may quote a compiler.
_MOST_NOTE_CHARACTERS = 10_000

# A kernel must save more of the device's time than this, or the two count as tied.
_LEAST_SAVED_US, _LEAST_SAVED_SHARE = 2.0, 0.05
# Measured on a CPU: what the autograd.Function and the launch cost the host beyond torch's own operator.
_HOST_US = 20.0

Value = bool | int | float | str
"""One of a config's."""

_Record = TypeVar("_Record")


class FormatError(Exception):
    """The reason why a file is not an entry or an export."""


class TornError(FormatError):
    """A file that is not whole JSON, so that no release can read it."""


class Entry(NamedTuple):
    """The winner for one device and key, and the best Triton config even where torch won."""

    device: str
    """A GPU's model for a measured entry, and a compile target for an estimated one."""
    key: Key
    kind: str
    """"measured" or "estimated"."""
    winner: str
    """"triton" or "torch". Where there are device times, `kernel_wins` decides by those instead."""
    family: str | None
    """None if no config passed its check."""
    revision: int | None
    config: dict[str, Value] | None
    trials: int
    versions: dict[str, str]
    triton_us: float | None = None
    torch_us: float | None = None
    bound_us: float | None = None
    """An estimate from compiled code, never a timing."""
    note: str | None = None
    """Why no config passed."""
    clock: str = "device"
    """What the times are of. Format 1 has "slower": the longer of the device's time and the host's."""
    noise_us: float | None = None
    """The kernel's upper quartile less its median, plus torch's median less its lower quartile."""
    cudnn_benchmark: bool | None = None
    """Whether cuDNN tried its algorithms for `torch_us`."""
    arch: str | None = None
    sms: int | None = None
    """The device's architecture and its number of SMs, which tell how like another it is."""
    cells: int | None = None
    """The size of the problem that was timed, which the key only rounds."""
    default_us: float | None = None
    """The default config's time."""
    bandwidth: float | None = None
    """The device's, in GB/s, so that a machine without it decides as it will."""
    binaries: tuple[str, ...] | None = None
    """For a user's kernel, a hash of each specialization in which the config needs no further check."""

    def may_guide(self, device: DeviceInfo) -> bool:
        """A simulated GPU's times are a model, so its entries have no say on any other."""
        return self.device == device.name or not is_simulated(self.device)

    def kernel_wins(self, objective: str) -> bool:
        """Under "device", whether it is clearly faster. Under "auto" it must also repay the host's time."""
        if self.family is None or self.clock != "device" or self.triton_us is None or self.torch_us is None:
            return self.winner == "triton"
        least = max(_LEAST_SAVED_US, _LEAST_SAVED_SHARE * self.torch_us, self.noise_us or 0)
        return self.torch_us - self.triton_us >= max(least, _HOST_US if objective == "auto" else 0)

    @property
    def winner_us(self) -> float | None:
        """The winner's timing, or the bound of an estimate."""
        if self.kind == "estimated":
            return self.bound_us
        return self.triton_us if self.winner == "triton" else self.torch_us

    @property
    def ratio(self) -> float | None:
        """torch's time over the kernel's. An estimate has none."""
        return (
            self.torch_us / self.triton_us
            if self.kind == "measured" and self.torch_us and self.triton_us
            else None
        )

    def to_json(self) -> dict[str, object]:
        key, fields = self.key, self._asdict()
        del fields["key"]
        for name in ("bandwidth", "binaries"):
            if fields[name] is None:  # An entry that lacks it is written as it was read.
                del fields[name]
        place = {"device": self.device, "subject": subject_of(key)}
        return place | {"problem": key.identity._asdict(), "bucket": key.bucket._asdict()} | fields

    @classmethod
    def from_json(cls, fields: object, version: object) -> "Entry":
        if not isinstance(fields, dict):
            raise FormatError("an entry is not an object")
        subject = fields.get("subject", FIRST_SUBJECT)
        if not (isinstance(subject, str) and (key_type := KEY_TYPES.get(subject))):
            raise FormatError(f"its subject {subject!r:.40} is unknown to this tconv")
        parts = zip(key_type.__annotations__.values(), ("problem", "bucket"), strict=True)
        key = key_type(*(_record(part, fields.get(name)) for part, name in parts))
        entry = _record(cls, {**fields, "key": key, **({"clock": "slower"} if version == 1 else {})})
        if entry.kind not in ("measured", "estimated") or entry.winner not in ("triton", "torch"):
            raise FormatError("its kind or winner is unknown")
        if entry.config is not None and not _test_for(CONFIG_TYPES[subject])(entry.config):
            raise FormatError("its config is of the wrong type")
        if min(key.sizes) < 1:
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
    lines = ",\n".join(sorted(json.dumps(entry.to_json()) for entry in entries))
    return f'{{"format": "{EXPORT_FORMAT}", "version": {FORMAT_VERSION}, "entries": [\n{lines}\n]}}\n'


def write_entry(path: Path, entry: Entry) -> None:
    """Raises OSError, and leaves the file as it is, if that fails or if the entry would not read back."""
    content = dump_entry(entry._replace(note=entry.note and entry.note[:_MOST_NOTE_CHARACTERS])).encode()
    try:
        Entry.from_json(_parse(content, ENTRY_FORMAT), FORMAT_VERSION)
    except FormatError as error:
        raise unreadable(path, str(error)) from None
    _write_document(path, content, ENTRY_FORMAT)


def write_export(path: Path, entries: list[Entry]) -> None:
    """The same for entries that have been read."""
    _write_document(path, dump_export(entries).encode(), EXPORT_FORMAT)


def read_entry(path: Path) -> Entry:
    document = _read_document(path, ENTRY_FORMAT)
    return Entry.from_json(document, document["version"])


def read_export(path: Path) -> tuple[list[Entry], tuple[int, str] | None]:
    """The entries of an exported file, and of its first other record the number from 1 and the fault."""
    document, entries, fault = _read_document(path, EXPORT_FORMAT), [], None
    if not isinstance(records := document.get("entries"), list):
        raise FormatError("it has no list of entries")
    for number, record in enumerate(records, 1):
        try:
            entries.append(Entry.from_json(record, document["version"]))
        except FormatError as error:
            fault = fault or (number, str(error))
    return entries, fault


def _write_document(path: Path, content: bytes, format_name: str) -> None:
    if excess := Bulk().plus(content).excess(_MOST_BYTES[format_name]):
        raise unreadable(path, f"it is {excess}")
    write_whole(path, content)


def _read_document(path: Path, format_name: str) -> dict[str, object]:
    try:
        content = read_bounded(path, _MOST_BYTES[format_name])
    except ValueError as error:
        raise FormatError(str(error)) from None
    return _parse(content, format_name)


def _parse(content: bytes, format_name: str) -> dict[str, object]:
    """The JSON object of a file, if it is of this format and of a version that this release reads."""
    try:
        document = json.loads(content, parse_float=whole_if_it_is)
    except (ValueError, RecursionError) as error:
        raise TornError(f"it is not whole JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != format_name:
        raise FormatError(f'it has no "format": "{format_name}"')
    if document.get("version") not in READABLE_VERSIONS:
        raise FormatError(
            f"its format version is {document.get('version')!r:.20}; this tconv reads 1 to {FORMAT_VERSION}"
        )
    return document


def _record(record_type: type[_Record], fields: object) -> _Record:
    """A named tuple from a JSON object, with each field held to its annotation."""
    if not isinstance(fields, dict):
        raise FormatError("its problem or bucket is missing")
    values = []
    for name, is_right, is_time in _members_of(record_type):  # type: ignore[arg-type]
        value = fields.get(name)
        value = tuple(value) if type(value) is list else value
        if not is_right(value):
            raise FormatError(f"its {name} is missing or of the wrong type")
        values.append(float(value) if is_time and value is not None else value)  # type: ignore[arg-type]
    return record_type(*values)


@functools.cache
def _members_of(record_type: type) -> list[tuple[str, Callable[[object], bool], bool]]:
    return [(name, _test_for(own), own == float | None) for name, own in record_type.__annotations__.items()]


@functools.cache
def _test_for(annotation: object) -> Callable[[object], bool]:
    if annotation == Value:
        return lambda value: (
            isinstance(value, str) or (isinstance(value, (int, float)) and abs(value) < 2**64)
        )
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    tests = [_test_for(argument) for argument in arguments]
    if origin in (types.UnionType, typing.Union):
        return lambda value: value is None or tests[0](value)  # Each is optional, and no more.
    if origin is tuple:
        return lambda value: type(value) is tuple and all(map(tests[0], value))
    if origin is dict:
        return lambda value: type(value) is dict and all(map(tests[1], value.values()))
    if annotation is float:
        return lambda value: (
            isinstance(value, (int, float)) and type(value) is not bool and 0 <= value < 2**64
        )
    if annotation is int:
        return lambda value: type(value) is int and abs(value) < 2**64
    return lambda value: annotation is Key or type(value) is annotation
