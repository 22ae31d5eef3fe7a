"""Which kernels are adopted, and which of their keys are rounded."""

import fnmatch
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import NamedTuple

from tconv.errors import ArgumentError


class Scope(NamedTuple):
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    bucket: dict[str, tuple[str, ...]]

    @classmethod
    def of(cls, include: object, exclude: object, bucket: object) -> "Scope":
        if not isinstance(bucket := {} if bucket is None else bucket, Mapping):
            raise ArgumentError(
                f'bucket must map patterns to keys, as {{"fla.*": ["NB"]}} does, not {bucket!r}'
            )
        return cls(
            ("*",) if include is None else _texts("include", include),
            _texts("exclude", exclude or ()),
            {
                pattern: _texts(f"bucket[{pattern!r}]", bucket[pattern])
                for pattern in _texts("bucket", bucket)
            },
        )

    def why_not(self, function: FunctionType) -> str | None:
        if not _matches(function, self.include):
            return "it is not included"
        return "it is excluded" if _matches(function, self.exclude) else None

    def bucket_of(self, function: FunctionType) -> set[str]:
        return {key for pattern, keys in self.bucket.items() if _matches(function, [pattern]) for key in keys}


def _matches(function: FunctionType, patterns: Iterable[str]) -> bool:
    """The name of a package stands for all within it."""
    module, name = function.__module__, function.__name__
    return any(
        fnmatch.fnmatchcase(f"{module}.{name}", form) or fnmatch.fnmatchcase(name, pattern)
        for pattern in patterns
        for form in (pattern, f"{pattern}.*")
    )


def _texts(argument: str, given: object) -> tuple[str, ...]:
    texts = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(text, str) and text for text in texts):
        raise ArgumentError(f"{argument} must be a list of names or patterns, not {given!r}")
    return tuple(map(str, texts))
