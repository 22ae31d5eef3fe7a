"""The rows of the table that `tconv run` prints. Each is written at once, since a process may be killed."""

import contextlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tconv.adoption import run_settings
from tconv.cache.entry import Entry, Value

if TYPE_CHECKING:
    from tconv.ops.user_kernel.choosing import KernelDecision
    from tconv.ops.user_kernel.keys import KernelKey

log = logging.getLogger("tconv")


class Row(msgspec.Struct):
    kernel: str
    key: str = ""
    note: str | None = None
    tried: int | None = None
    disagreed: int | None = None
    config: dict[str, Value] | None = None
    gain: float | None = None
    """The first config's time over the winner's."""
    device: str | None = None
    wider_gain: float | None = None
    """The time of the best of the kernel's own configs, over that of a wider search's winner."""

    @classmethod
    def of(cls, key: "KernelKey", decision: "KernelDecision") -> "Row":
        entry, gap = decision.entry, decision.findings and decision.findings.gap
        is_search = decision.times is not None
        note = "searched" if decision.reason.startswith("just measured") else decision.reason
        return cls(
            key.identity.name,
            key.brief,
            f"{note}; unchecked: {gap}" if gap else note,
            len(decision.times or ()),
            decision.mismatches if is_search or decision.findings else None,
            dict(decision.candidate.config),
            entry and gain_of(entry),
            entry and entry.device,
        )


def gain_of(entry: Entry) -> float | None:
    return entry.default_us / entry.triton_us if entry.default_us and entry.triton_us else None


_written: set[bytes] = set()


def add(row: Row) -> None:
    if (line := msgspec.json.encode(row) + b"\n") not in _written and (run := run_settings.current()):
        _written.add(line)
        # A process may outlive `tconv run`.
        with contextlib.suppress(OSError), Path(run.rows).open("ab", buffering=0) as file:
            file.write(line)


def left(kernel: Any, reason: str) -> None:
    from tconv.ops.user_kernel import source  # Imports Triton.

    log.info("%s is left to Triton: %s", name := source.function_of(kernel).__name__, reason)
    add(Row(name, note=f"left to Triton: {reason}"))


def read(path: Path) -> list[Row]:
    """One row for a kernel, a key and a winner, however many processes and binaries have had it."""
    rows: dict[tuple[object, ...], Row] = {}
    for row in _rows_in(path.read_bytes().splitlines()):
        place = (row.kernel, row.key, str(row.config or row.note))
        is_news = place not in rows or str(row.note).startswith("recorded")  # It may replace one of zeros.
        if is_news or (row.tried or 0) > (rows[place].tried or 0):
            rows[place] = row
    return sorted(rows.values(), key=lambda row: row.kernel)


def _rows_in(lines: Iterable[bytes]) -> Iterable[Row]:
    for line in lines:
        with contextlib.suppress(msgspec.DecodeError):  # A full disk tears one.
            yield msgspec.json.decode(line, type=Row)
