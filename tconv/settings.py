"""The options: from a `with` block, else from `configure`, else from the environment."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tconv.dynamo import runs_when_traced
from tconv.errors import ArgumentError

_VALUES = {
    "backend": ("auto", "triton", "torch"),
    "on_miss": ("race", "tune", "torch", "error"),
    "objective": ("auto", "device"),
}


class Options(NamedTuple):
    backend: str
    on_miss: str | None
    """None leaves it to the cache: `race` for a folder, `torch` for an exported file."""
    cache: str
    objective: str = "auto"


_process: Options | None = None
# Within a `with` block, its `changes` are the options that the thread's blocks set, in order. Outside it has
# none, so that code compiled on one thread fits all the others.
_block = threading.local()
# An item for each block open on any thread: quicker to ask than `_block`.
_open_blocks: list[None] = []


def configure(
    *,
    backend: str | None = None,
    on_miss: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    objective: str | None = None,
) -> None:
    """Sets options for the process. Those left out keep their values.

    `backend` is "auto", "triton" or "torch". `on_miss` is "race", "tune", "torch" or "error".
    `cache` is a folder, or an exported file. `objective` is "auto", where a kernel must also repay its cost
    to the host, or "device", where only the GPU's time counts.
    """
    global _process
    changes = _checked({"backend": backend, "on_miss": on_miss, "cache": cache, "objective": objective})
    _process = _load()._replace(**changes)


@contextlib.contextmanager
def options(
    *,
    backend: str | None = None,
    on_miss: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    objective: str | None = None,
) -> Iterator[None]:
    """Sets the options of `configure` for this thread's calls in a block, and for their backward passes."""
    given = _checked({"backend": backend, "on_miss": on_miss, "cache": cache, "objective": objective})
    outer = getattr(_block, "changes", ())
    _block.changes = tuple(given.get(*pair) for pair in itertools.zip_longest(Options._fields, outer))
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()
        if outer:
            _block.changes = outer
        else:
            del _block.changes


def current() -> Options:
    if _open_blocks and (changes := getattr(_block, "changes", None)):
        return _remembered(_process or _load(), changes)
    return _process or _load()


def current_when_traced() -> Options:
    """`current()` in a form that torch.compile guards, and so compiles again if it changes."""
    _is_loaded()
    return _changed(_process, getattr(_block, "changes", (None, None, None, None)))


def default_cache() -> str:
    user_folder = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return _checked({"cache": f"{user_folder}/tconv"})["cache"]


def _changed(process: Any, changes: tuple[Any, ...]) -> Options:
    return Options(*[changes[at] or process[at] for at in range(len(changes))])


_remembered = functools.lru_cache(64)(_changed)


def _load() -> Options:
    global _process
    _process = _process or _from_environment()
    return _process


@runs_when_traced
def _is_loaded() -> bool:
    return bool(_load())


def _from_environment() -> Options:
    given = {name: os.environ.get(f"TCONV_{name.upper()}") or None for name in Options._fields}
    given["cache"] = given["cache"] or default_cache()
    return Options("auto", None, "")._replace(**_checked(given, from_environment=True))


def _checked(given: dict[str, Any], from_environment: bool = False) -> dict[str, Any]:
    changes = {name: value for name, value in given.items() if value is not None}
    for name, allowed in _VALUES.items():
        if name in changes and changes[name] not in allowed:
            label = f"TCONV_{name.upper()}" if from_environment else name
            raise ArgumentError(f"{label} must be one of {', '.join(allowed)}, not {changes[name]!r}")
    if "cache" in changes:
        if not isinstance(changes["cache"], (str, os.PathLike)) or changes["cache"] == "":
            raise ArgumentError(f"cache must be the path of a folder or file, not {changes['cache']!r}")
        # os.path leaves "~" alone for a user with no home folder, where pathlib raises.
        changes["cache"] = str(Path(os.path.expanduser(changes["cache"])).absolute())  # noqa: PTH111
    return changes
