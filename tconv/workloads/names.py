"""Picks layers by name."""

import fnmatch
from collections.abc import Iterable, Sequence

from tconv.errors import ArgumentError

_MOST_LISTED = 40


def matches(pattern: str, names: Iterable[str]) -> bool:
    """A module's path also stands for the layers below it."""
    return any(
        name == pattern or name.startswith(f"{pattern}.") or fnmatch.fnmatchcase(name, pattern)
        for name in names
    )


def require_matches(patterns: Sequence[str], names: Sequence[Sequence[str]], subject: str) -> None:
    """`names` has those of each layer, the one to list first."""
    for pattern in patterns:
        if not any(matches(pattern, name) for name in names):
            listed = list(dict.fromkeys(name[0][:80] for name in names))
            rest = f" and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
            known = ", ".join(listed[:_MOST_LISTED]) + rest
            raise ArgumentError(f"{subject}: no layer's name matches {pattern!r:.80}; the names are {known}")
