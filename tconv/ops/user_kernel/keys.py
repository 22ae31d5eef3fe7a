"""What the entries of users' kernels are filed under."""

import math
from typing import NamedTuple

from tconv.cache.entry import Value
from tconv.cache.key import Key, register, title

# Less than a doubling: the winner of another search at this size is the nearest there can be.
_OTHER_SEARCH = 0.5
_OTHER_TRAIT = 4


class KernelIdentity(NamedTuple):
    name: str
    source: str
    """A hash of the code of the kernel and of all that it calls."""
    values: tuple[str, ...]
    """Of the keys outside the bucket, such as "n=1024"."""
    dtypes: tuple[str, ...]
    """Of the tensors, such as "x=float16"."""
    bucketed: tuple[str, ...]
    """The names of the other keys."""


class KernelBucket(NamedTuple):
    sizes: tuple[int, ...]
    """The values of those keys, rounded up to powers of two."""
    search: str
    """A hash of the configs, and of how they are checked and searched."""


class KernelKey(NamedTuple):
    """`cache.key.Key` says what its members mean."""

    identity: KernelIdentity
    bucket: KernelBucket

    @property
    def kind(self) -> str:
        return "kernel"

    @property
    def label(self) -> str:
        return label_of(self.identity.name)

    @property
    def layer_name(self) -> str:
        return self.identity.name

    @property
    def pass_name(self) -> str:
        return ""

    @property
    def details(self) -> str:
        identity = self.identity
        sizes = (f"{name}<={size}" for name, size in zip(identity.bucketed, self.sizes, strict=False))
        return " ".join([*identity.values, *sizes, *identity.dtypes])

    @property
    def brief(self) -> str:
        dtypes = dict.fromkeys(text.partition("=")[2] for text in self.identity.dtypes)
        return self._replace(identity=self.identity._replace(dtypes=tuple(dtypes))).details

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.bucket.sizes or (1,)

    @property
    def form(self) -> tuple[object, ...]:
        return ()

    @property
    def layouts(self) -> tuple[str, ...]:
        return ()

    def distance(self, other: Key) -> float:
        doublings = sum(map(_doublings, self.sizes, other.sizes))
        is_same_search = isinstance(other, KernelKey) and other.bucket.search == self.bucket.search
        return doublings + (0 if is_same_search else _OTHER_SEARCH)

    def unlikeness(self, other: Key) -> float:
        """An earlier version of the kernel is a guide too."""
        if not isinstance(other, KernelKey) or other.identity.name != self.identity.name:
            return math.inf
        ours, theirs = self.identity, other.identity
        traits = (ours.source != theirs.source) + (ours.dtypes != theirs.dtypes)
        return self.distance(other) + _OTHER_TRAIT * traits + sum(map(_apart, ours.values, theirs.values))

    def __str__(self) -> str:
        return title(self.layer_name, self.pass_name, self.details)


register("kernel", KernelKey, dict[str, Value])


def label_of(name: str) -> str:
    return f"kernel-{name}"


def _doublings(first: int, second: int) -> float:
    return abs(math.log2(max(first, 1) / max(second, 1)))


def _apart(first: str, second: str) -> float:
    values = [text.partition("=")[2] for text in (first, second)]
    if all(value.isdecimal() and len(value) < 20 for value in values):
        return _doublings(*map(int, values))
    return _OTHER_TRAIT * (first != second)
