"""The options: from a `with` block, else from `configure`, else from the environment."""

import contextlib
import contextvars
import functools
import os
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tconv.errors import ArgumentError
from tconv.torch_api import runs_when_traced

_VALUES = {
    "backend": ("auto", "triton", "torch"),
    "on_miss": ("race", "tune", "torch", "error"),
    "objective": ("auto", "device"),
}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class Options(NamedTuple):
    backend: str
    on_miss: str | None
    """None leaves it to the cache: `race` for a folder, `torch` for an exported file."""
    cache: str
    objective: str = "auto"
    strict: bool = False


_process: Options | None = None
_UNCHANGED = (None,) * len(Options._fields)
# The options that the open `with` blocks have set, in order. Each thread and asyncio task has its own.
_changes: contextvars.ContextVar[tuple[str | bool | None, ...]] = contextvars.ContextVar(
    "tconv.options", default=_UNCHANGED
)
_thread = threading.local()


class _Block(types.ModuleType):
    """torch 2.11 cannot trace a context variable. A module's attribute it reads as it stands, and guards."""

    changes = property(lambda _: _changes.get())


_block = _Block("tconv_options_block")


def configure(
    *,
    backend: str | None = None,
    on_miss: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    objective: str | None = None,
    strict: bool | None = None,
) -> None:
    """Sets options for the process. Those left out keep their values.

    `backend` is "auto", "triton" or "torch". `on_miss` is "race", "tune", "torch" or "error".
    `cache` is a folder, or an exported file. `objective` is "auto", where a kernel must also repay its cost
    to the host, or "device", where only the GPU's time counts. `strict` raises wherever a tuned kernel should
    serve and cannot.
    """
    global _process
    changes = _checked(dict(zip(Options._fields, (backend, on_miss, cache, objective, strict), strict=True)))
    _process = _load()._replace(**changes)


@contextlib.contextmanager
def options(
    *,
    backend: str | None = None,
    on_miss: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    objective: str | None = None,
    strict: bool | None = None,
) -> Iterator[None]:
    """Sets the options of `configure` for this thread's or task's calls in a block, and their gradients."""
    given = _checked(dict(zip(Options._fields, (backend, on_miss, cache, objective, strict), strict=True)))
    outer = _changes.get()
    _changes.set(tuple(map(given.get, Options._fields, outer)))
    try:
        with _backward_on_this_thread():
            yield
    finally:
        _changes.set(outer)


@contextlib.contextmanager
def _backward_on_this_thread() -> Iterator[None]:
    """So that a checkpoint's recomputation and a hook see the blocks round the call of `backward`.

    A GPU's backward pass otherwise runs on a thread of autograd's, which has context variables of its own.
    The blocks of asyncio's tasks end in any order, so the last to end puts the switch back.
    """
    thread = vars(_thread)
    thread["blocks"] = thread.get("blocks", 0) + 1
    if torch.autograd.is_multithreading_enabled():
        thread["has_switched"] = True
        torch.autograd.set_multithreading_enabled(False)
    try:
        yield
    finally:
        thread["blocks"] -= 1
        # A generator's block may end on another thread, whose switch is none of its business.
        if thread is vars(_thread) and not thread["blocks"] and thread.pop("has_switched", False):
            torch.autograd.set_multithreading_enabled(True)


def current() -> Options:
    if (changes := _changes.get()) is _UNCHANGED:
        return _process or _load()
    return _remembered(_process or _load(), changes)


def current_when_traced() -> Options:
    """`current()` in a form that torch.compile guards, and so compiles again if it changes."""
    _is_loaded()
    return _changed(_process, _block.changes)


def default_cache() -> str:
    user_folder = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return _checked({"cache": f"{user_folder}/tconv"})["cache"]


def _changed(process: Any, changes: Any) -> Options:
    return Options(*[process[at] if changes[at] is None else changes[at] for at in range(len(changes))])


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


def require_variable(name: str, text: str) -> None:
    """Raises ArgumentError unless an option's environment variable may hold this text."""
    _checked({name: text}, from_environment=True)


def _checked(given: dict[str, Any], from_environment: bool = False) -> dict[str, Any]:
    changes = {name: value for name, value in given.items() if value is not None}
    for name, allowed in _VALUES.items():
        if name in changes and changes[name] not in allowed:
            label = f"TCONV_{name.upper()}" if from_environment else name
            raise ArgumentError(f"{label} must be one of {', '.join(allowed)}, not {changes[name]!r}")
    if from_environment and "strict" in changes:
        changes["strict"] = _SWITCH.get(changes["strict"].strip().lower(), changes["strict"])
    if not isinstance(changes.get("strict", False), bool):
        allowed_text = "TCONV_STRICT must be 1 or 0" if from_environment else "strict must be True or False"
        raise ArgumentError(f"{allowed_text}, not {changes['strict']!r}")
    if "cache" in changes:
        if not isinstance(changes["cache"], (str, os.PathLike)) or changes["cache"] == "":
            raise ArgumentError(f"cache must be the path of a folder or file, not {changes['cache']!r}")
        # os.path leaves "~" alone for a user with no home folder, where pathlib raises.
        changes["cache"] = str(Path(os.path.expanduser(changes["cache"])).absolute())  # noqa: PTH111
    return changes
