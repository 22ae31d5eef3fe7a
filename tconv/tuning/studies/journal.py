"""An Optuna journal file that one process owns, and that survives that process's sudden death."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from tconv.errors import ArgumentError, BusyError
from tconv.files import Bulk, append_whole, plain_file, unreadable

_RECORD_START = b'{"op_code"'
# A record holds the values of one parameter at most.
_MOST_RECORD_BYTES = 256 * 2**20


class Journal(JournalFileBackend):
    """Optuna's format under another lock.

    Optuna's lock is a file, which outlives a killed process and stalls the next. This one is the
    kernel's, and is held until `close`.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self._file = path, plain_file(path).open("a+b")
        self._settled: int | None = None
        try:
            # Some network file systems have no locks. Ranks keep apart without them.
            with contextlib.suppress(OSError):
                try:
                    fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise BusyError(f"another search is running the study in {path}") from None
            self._drop_torn_tail()
            super().__init__(str(path))
            try:
                self.storage = JournalStorage(self)
            except (ValueError, LookupError, TypeError, AssertionError, RecursionError) as error:
                raise ArgumentError(f"the journal {path} is damaged ({error!r}); move it away") from None
        except BaseException:
            self.close()
            raise

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        records = [json.dumps(log, separators=(",", ":")).encode() + b"\n" for log in logs]
        if excess := next(filter(None, map(_excess, records)), None):
            raise unreadable(self.path, f"a record is {excess}")
        # No fsync for each of a trial's dozen records: what the kernel has been handed survives a kill.
        try:
            append_whole(self._file, b"".join(records))
        except OSError:
            if self._settled is not None:
                self._file.truncate(self._settled)
            raise

    def begin(self) -> None:
        """Until `settle`, a write that fails takes the records from here on with it."""
        self._settled = os.fstat(self._file.fileno()).st_size

    def settle(self) -> None:
        self._settled = None

    def close(self) -> None:
        self._file.close()

    def _drop_torn_tail(self) -> None:
        """Cuts off a half-written record, which would run into the next one."""
        self._file.seek(0)
        end = 0
        for record in iter(lambda: self._file.readline(_MOST_RECORD_BYTES + 1), b""):
            if excess := _excess(record):
                raise ArgumentError(f"{self.path} is left alone, since it has a line that is {excess}")
            # After a crash of the host, the end of a file may be zeros.
            if not end and not _RECORD_START.startswith(record.rstrip(b"\0")[: len(_RECORD_START)]):
                raise ArgumentError(f"{self.path} is not an Optuna journal, so it is left alone")
            if record.endswith(b"\n"):
                end += len(record)
        self._file.truncate(end)


def _excess(record: bytes) -> str | None:
    return Bulk().plus(record).excess(_MOST_RECORD_BYTES)
