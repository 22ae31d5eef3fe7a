"""What a process remembers between calls, and the keys that it remembers by."""

import marshal
import numbers
import os
import threading
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

_MOST_KEYS = 4096
SCALARS = frozenset([int, float, bool, str, type(None)])

EXACT = 2
"""The version of `marshal.dumps` that writes equal values of equal types alike, and no others.

A tuple is no key for a caller's arguments: 2.0 equals 2 and True equals 1, yet only one of each is accepted.
"""

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_Memo = TypeVar("_Memo", bound="_Clearable")
_all: list["_Clearable"] = []
_locks: dict[tuple[int, object], AbstractContextManager[object]] = {}


class _Clearable(Protocol):
    def clear(self) -> None: ...


def new() -> dict[_Key, _Value]:
    """An empty memo, for a module to keep."""
    return owned({})


def owned(memo: _Memo) -> _Memo:
    """Has `forget` empty a module's memo."""
    _all.append(memo)
    return memo


def remember(memo: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
    """Adds to a memo. A full one starts again, which unlike picking a key to drop is safe among threads."""
    if len(memo) >= _MOST_KEYS:
        memo.clear()
    memo[key] = value
    return value


def forget() -> None:
    """Empties every memo. The next call of each layer asks the cache again."""
    for memo in _all:
        memo.clear()


def lock_for(subject: object) -> AbstractContextManager[object]:
    """This process's own. A forked child would wait for ever for one that a parent's thread held."""
    return _locks.setdefault((os.getpid(), subject), threading.RLock())


def key_of(value: object) -> bytes | None:
    """For Python's own numbers and text, in lists and tuples. Anything else may change, and has no key."""
    return marshal.dumps(value, EXACT) if _is_plain(value) else None  # type: ignore[arg-type]


def plain(value: Any) -> Any:
    """An argument with Python's own types in place of NumPy's numbers, enums and `torch.Size`."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, (list, tuple)):
        return tuple([plain(item) for item in value])
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return str.__str__(value) if isinstance(value, str) else value


def _is_plain(value: object) -> bool:
    if type(value) is tuple or type(value) is list:
        return all(map(_is_plain, value))
    return type(value) in SCALARS
