"""An Optuna journal file that one process owns, and that survives that process's sudden death."""

import contextlib
import fcntl
import json
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from tconv.errors import ArgumentError, BusyError

_RECORD_START = b'{"op_code"'


class Journal(JournalFileBackend):
    """Optuna's format under another lock.

    Optuna's lock is a file, which outlives a killed process and stalls the next. This one is the
    kernel's, and is held until `close`.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self._file = path, path.open("a+b")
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
        # No fsync for each of a trial's dozen records: what the kernel has been handed survives a kill.
        self._file.write("".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs).encode())
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _drop_torn_tail(self) -> None:
        """Cuts off a half-written record, which would run into the next one."""
        self._file.seek(0)
        if not _RECORD_START.startswith(self._file.read(len(_RECORD_START)).rstrip(b"\0")):
            raise ArgumentError(f"{self.path} is not an Optuna journal, so it is left alone")
        self._file.seek(0)
        self._file.truncate(self._file.read().rfind(b"\n") + 1)
