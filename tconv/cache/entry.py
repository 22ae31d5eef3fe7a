"""One result of tuning, and its form in a file."""

import functools
import json
import typing
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from tconv.cache.key import CONFIG_TYPES, FIRST_SUBJECT, KEY_TYPES, Key, subject_of, title
from tconv.files import Bulk, read_bounded, unreadable, whole_if_it_is, write_whole
from tconv.hardware.cudnn import Switches
from tconv.hardware.device import DeviceInfo, is_simulated
from tconv.version import is_older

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
# For one pass. An H100's host pays 3 more than for torch's forward pass, and 30 more for all three.
_HOST_US = 20.0

Value = bool | int | float | str
"""One of a config's."""

Figure = Annotated[float, msgspec.Meta(ge=0)]

# An entry that lacks one of these is written as it was read.
_OPTIONAL = ("bandwidth", "binaries", "cudnn_enabled", "cudnn_depthwise_kernel", "layer_name", "pass_name")
_NOT_MEMBERS = ("format", "version", "subject", "problem", "bucket")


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
    triton_us: Figure | None = None
    torch_us: Figure | None = None
    bound_us: Figure | None = None
    """An estimate from compiled code, never a timing."""
    note: str | None = None
    """Why no config passed. For a user's kernel it may also be a remark on the winner."""
    clock: str = "device"
    """What the times are of. Format 1 has "slower": the longer of the device's time and the host's."""
    noise_us: Figure | None = None
    """The kernel's upper quartile less its median, plus torch's median less its lower quartile."""
    cudnn_benchmark: bool | None = None
    cudnn_enabled: bool | None = None
    cudnn_depthwise_kernel: str | None = None
    """The switches that PyTorch ran under for `torch_us`."""
    arch: str | None = None
    sms: int | None = None
    """The device's architecture and its number of SMs, which tell how like another it is."""
    cells: int | None = None
    """The size of the problem that was timed, which the key only rounds."""
    default_us: Figure | None = None
    """The default config's time."""
    bandwidth: Figure | None = None
    """The device's, in GB/s, so that a machine without it decides as it will."""
    binaries: tuple[str, ...] | None = None
    """For a user's kernel, a hash of each specialization in which the config needs no further check."""
    layer_name: str | None = None
    pass_name: str | None = None
    """Those of the pass that it was made for. Others may share its key."""
    unknown: dict[str, Any] | None = None
    """The fields of a later release, which a merge and an export pass on."""

    @property
    def rival(self) -> Switches:
        """One that the entry does not record is taken to have been at its best."""
        enabled, benchmark = self.cudnn_enabled is not False, self.cudnn_benchmark is not False
        return Switches(enabled, self.cudnn_depthwise_kernel or "auto", benchmark)

    def title(self, is_brief: bool = False) -> str:
        key = self.key
        details = key.brief if is_brief else key.details
        return title(self.layer_name or key.layer_name, self.pass_name or key.pass_name, details)

    def covers(self, other: "Entry") -> bool:
        """Whether it is for the same problem, and answers for every process that the other does."""
        ours, theirs = (
            (entry.device, entry.key, entry.versions | {"tconv": ""}, entry.revision or 1)
            for entry in (self, other)
        )
        is_later = is_older(self.versions.get("tconv", "0"), other.versions.get("tconv", "0"))
        return (
            ours == theirs
            and not is_later
            and (other.cudnn_benchmark is None or self.rival.covers(other.rival))
        )

    def supersedes(self, other: "Entry") -> bool:
        """Whether nothing is lost if it takes the other's place."""
        is_as_good = self.family is not None and self.trials >= other.trials
        return self.covers(other) and (other.family is None or is_as_good)

    def may_guide(self, info: DeviceInfo) -> bool:
        """A simulated GPU's times are a model, so its entries have no say on any other."""
        return self.device == info.name or not is_simulated(self.device)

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
        for name in ("key", "unknown", *(name for name in _OPTIONAL if fields[name] is None)):
            del fields[name]
        fields |= self.unknown or {}
        place = {"device": self.device, "subject": subject_of(key)}
        return place | {"problem": key.identity._asdict(), "bucket": key.bucket._asdict()} | fields

    @classmethod
    def from_json(cls, fields: object, version: object) -> "Entry":
        if not isinstance(fields, dict):
            raise FormatError("an entry is not an object")
        subject = fields.get("subject", FIRST_SUBJECT)
        if not (isinstance(subject, str) and (key_type := KEY_TYPES.get(subject))):
            raise FormatError(f"its subject {subject!r:.40} is unknown to this tconv")
        schema, identity, bucket = _schema_of(key_type, CONFIG_TYPES[subject])
        try:
            members = msgspec.structs.asdict(msgspec.convert(fields, schema))
        except msgspec.ValidationError as error:
            raise FormatError(f"{error!s:.200}") from None
        parts = [msgspec.structs.astuple(members.pop(name)) for name in ("problem", "bucket")]
        if not _is_in_range([parts, members]):
            raise FormatError("one of its numbers is out of range")
        unknown = {name: fields[name] for name in sorted(fields.keys() - members.keys() - {*_NOT_MEMBERS})}
        entry = cls(key=key_type(identity(*parts[0]), bucket(*parts[1])), unknown=unknown or None, **members)
        entry, key = entry._replace(clock="slower") if version == 1 else entry, entry.key
        if entry.kind not in ("measured", "estimated") or entry.winner not in ("triton", "torch"):
            raise FormatError("its kind or winner is unknown")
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


@functools.cache
def _schema_of(key_type: type, config_type: Any) -> tuple[Any, type, type]:
    """An entry's record as msgspec reads it, and the types of its key's two parts."""

    def struct(record: Any, **changes: Any) -> Any:
        hints = typing.get_type_hints(record, include_extras=True) | changes
        # What may be null may be left out.
        defaults: dict[str, Any] = {
            name: None for name, hint in hints.items() if type(None) in typing.get_args(hint)
        }
        defaults |= {"clock": "device"}
        fields = [(name, hint, defaults.get(name, msgspec.NODEFAULT)) for name, hint in hints.items() if hint]
        return msgspec.defstruct(record.__name__, fields, kw_only=True)

    identity, bucket = typing.get_type_hints(key_type).values()
    parts = {"problem": struct(identity), "bucket": struct(bucket)}
    return struct(Entry, key=None, unknown=None, config=config_type | None, **parts), identity, bucket


def _is_in_range(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_in_range, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, (int, float)) or abs(value) < 2**64
