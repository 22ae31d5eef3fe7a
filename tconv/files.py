"""What tconv's readers and writers of files share."""

import contextlib
import fnmatch
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tconv.errors import ArgumentError

# A parsed value takes some 60 bytes of memory. In tconv's own files each takes 12 bytes or more.
_LEAST_BYTES_A_VALUE = 8
_FEW_VALUES = 2**20


class Bulk(NamedTuple):
    """What it would take to parse some JSON. A file's reader and its writer hold it to the same limits."""

    size: int = 0
    values: int = 0
    """At most, since the marks within strings count too."""

    def plus(self, content: bytes) -> "Bulk":
        return Bulk(self.size + len(content), self.values + sum(map(content.count, b",[{")))

    def excess(self, most_bytes: int) -> str | None:
        """Which limit it is past."""
        if self.size > most_bytes:
            return f"larger than the limit of {most_bytes >> 20} MiB"
        if self.values > (most := max(self.size // _LEAST_BYTES_A_VALUE, _FEW_VALUES)):
            return f"past the limit of {most} values for a file of its size"
        return None


def read_bounded(path: Path, most_bytes: int) -> bytes:
    """A file of JSON that is safe to parse. Raises ValueError, with the reason, for any other."""
    if not path.is_file():  # Reading a pipe would block.
        raise ValueError("it is not a plain file")
    if not (excess := Bulk(path.stat().st_size).excess(most_bytes)):
        excess = Bulk().plus(content := path.read_bytes()).excess(most_bytes)
    if excess:
        raise ValueError(f"it is {excess}")
    return content


def unreadable(path: Path, reason: str) -> OSError:
    """The error of a writer that finds that its reader would refuse the file."""
    return OSError(f"cannot write {path}, since tconv could not read it back: {reason}")


@contextlib.contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """Has an error of the system name this file. A full disk's names none, and others a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def require_writable(folder: Path, what: str, mode: int = 0o777) -> None:
    """Makes it if need be. A command should fail before its work, and not after."""
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ArgumentError(f"cannot write to the {what} {folder}: {error.strerror}") from None


def plain_file(path: Path) -> Path:
    """The file that a path stands for, behind its links. Raises OSError if something else is there."""
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a folder, a pipe or a device, so it is left alone; name a plain file")
    return Path(os.path.realpath(path))


def write_whole(path: Path, content: str | bytes) -> None:
    """Writes by rename, so that a reader sees the old file or the new one, and never a part."""
    path = plain_file(path)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with naming(path):
        try:
            with temporary.open("xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, temporary)
                file.write(content.encode() if isinstance(content, str) else content)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for the other writers of a folder, where its file system can lock one. No file is left behind."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, ImportError):
            import fcntl  # Windows has none.

            held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child keeps it open.
        yield


def append_whole(file: BinaryIO, content: bytes, over: bytes = b"") -> None:
    """Adds to an open file, in place of its last bytes `over`. After an error the file is as it was."""

    def write(rest: bytes) -> None:
        while rest:
            rest = rest[os.write(file.fileno(), rest) :]

    with naming(file.name):
        start = os.lseek(file.fileno(), -len(over), os.SEEK_END)
        try:
            write(content)
        except OSError:
            os.ftruncate(file.fileno(), start + len(over))
            os.lseek(file.fileno(), start, os.SEEK_SET)
            write(over)
            raise


def matching(folder: Path, pattern: str, on_error: Callable[[OSError], object]) -> Iterator[Path]:
    """`folder.glob(pattern)`, which would pass over a folder that it may not read without a word."""
    first, _, rest = pattern.partition("/")
    try:
        names = fnmatch.filter(os.listdir(folder), first)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        on_error(error)
        return
    for name in names:
        if name != "lost+found":  # A cache may be a whole volume.
            yield from matching(folder / name, rest, on_error) if rest else [folder / name]


def whole_if_it_is(text: str) -> float:
    """For `json.loads`: some tools write every number with a point, and 3.0 is a size all the same."""
    number = float(text)
    return int(number) if number.is_integer() else number
