"""The options: from a `with` block, else from `configure`, else from the environment."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tconv.errors import ArgumentError

_VALUES = {"backend": ("auto", "triton", "torch"), "on_miss": ("race", "tune", "torch", "error")}


class Options(NamedTuple):
    backend: str
    on_miss: str | None
    """None leaves it to the cache: `race` for a folder, `torch` for an exported file."""
    cache: str


_process: Options | None = None
_thread = threading.local()


def configure(
    *, backend: str | None = None, on_miss: str | None = None, cache: str | os.PathLike[str] | None = None
) -> None:
    """Sets options for the process. Those left out keep their values.

    `backend` is "auto", "triton" or "torch". `on_miss` is "race", "tune", "torch" or "error".
    `cache` is a folder, or an exported file.
    """
    global _process
    changes = _checked({"backend": backend, "on_miss": on_miss, "cache": cache})
    _process = (_process or _from_environment())._replace(**changes)


@contextlib.contextmanager
def options(
    *, backend: str | None = None, on_miss: str | None = None, cache: str | os.PathLike[str] | None = None
) -> Iterator[None]:
    """Sets the options of `configure` for this thread's calls in a block, and for their backward passes."""
    outer = getattr(_thread, "changes", {})
    _thread.changes = {**outer, **_checked({"backend": backend, "on_miss": on_miss, "cache": cache})}
    try:
        yield
    finally:
        _thread.changes = outer


def current() -> Options:
    global _process
    if _process is None:
        _process = _from_environment()
    changes = getattr(_thread, "changes", None)
    return _process._replace(**changes) if changes else _process


def wants_triton() -> bool:
    """`current().backend == "triton"`, in a form that torch.compile can trace."""
    backend = os.environ.get("TCONV_BACKEND") if _process is None else _process.backend
    return getattr(_thread, "changes", {}).get("backend", backend) == "triton"


def _from_environment() -> Options:
    given = {name: os.environ.get(f"TCONV_{name.upper()}") or None for name in Options._fields}
    user_folder = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    given["cache"] = given["cache"] or f"{user_folder}/tconv"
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
