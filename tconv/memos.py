"""What a process remembers between calls, so that one call can make it forget."""

from typing import Any, TypeVar

_MOST_KEYS = 4096

_Value = TypeVar("_Value")
_all: list[dict[Any, Any]] = []


def new() -> dict[Any, Any]:
    """An empty memo, for a module to keep."""
    _all.append({})
    return _all[-1]


def remember(memo: dict[Any, _Value], key: Any, value: _Value) -> _Value:
    """Adds to a memo, which forgets its oldest key when it is full."""
    if len(memo) >= _MOST_KEYS:
        memo.pop(next(iter(memo)), None)
    memo[key] = value
    return value


def forget() -> None:
    """Empties every memo. The next call of each layer asks the cache again."""
    for memo in _all:
        memo.clear()
