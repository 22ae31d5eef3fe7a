"""What tconv's readers and writers of files share."""

import contextlib
import fnmatch
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path


def plain_file(path: Path) -> Path:
    """The file that a path stands for, behind its links. Raises OSError if something else is there."""
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a folder, a pipe or a device, so it is left alone; name a plain file")
    return Path(os.path.realpath(path))


def write_whole(path: Path, content: str | bytes) -> None:
    """Writes by rename, so that a reader sees the old file or the new one, and never a part."""
    path = plain_file(path)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, temporary)
            file.write(content.encode() if isinstance(content, str) else content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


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
