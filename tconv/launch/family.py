"""What a kernel family provides."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tconv.hardware.device import DeviceInfo
from tconv.launch.launch import Launch
from tconv.launch.tensors import Problem
from tconv.terminal import config_text

_Problem = TypeVar("_Problem", bound=Problem)

Config = dict[str, int]
"""Named tile sizes, warps, stages and splits."""

COPY_KEYS = ("convert", "convert_x", "convert_y", "repack")
"""The keys that choose copies of operands. Each is 0 or absent where its operand needs none."""

WARPS_PER_SM = (4, 8, 12, 16, 32)
"""How far a looping kernel may split its work."""


@dataclasses.dataclass(frozen=True)
class FamilyId:
    """What a cache entry names."""

    name: str
    revision: int
    """Raised when stored configs stop meaning what they did, or their times no longer hold."""

    def carried(self, config: dict[str, Any], revision: int) -> dict[str, Any] | None:
        """A config that was stored at some revision, as it is written at this one."""
        return config if revision == self.revision else None


class Scope(NamedTuple):
    """The passes that a family computes, and the features that it knows. It is never asked about others."""

    passes: tuple[str, ...]
    features: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Family(FamilyId, Generic[_Problem]):
    """A kernel, with the rules for choosing its tile sizes."""

    scope: Scope
    fits: Callable[[_Problem], bool]
    """Whether it can compute a problem within its scope."""
    space: Callable[[_Problem, DeviceInfo], list[Config]]
    """The legal configs. Batch and spatial sizes must not change it: one entry serves many."""
    default: Callable[[_Problem, DeviceInfo], Config]
    """A member of the space that is good untuned."""
    launches: Callable[[_Problem, Config, DeviceInfo], Sequence[Launch]]
    """The kernels that write every element of the results, in order. The problem is not empty."""
    suits: Callable[[_Problem], bool] = lambda problem: True
    """Whether a problem that it supports should take its default, before the families listed later."""
    upgrade: Callable[[Config, int], Config | None] = lambda config, revision: None
    """Takes a config and the earlier revision that stored it, and gives the nearest config of this one."""

    def carried(self, config: dict[str, Any], revision: int) -> dict[str, Any] | None:
        if revision >= self.revision:
            return super().carried(config, revision)
        try:
            return self.upgrade(dict(config), revision)
        except KeyError:  # A file may hold any keys.
            return None

    def supports(self, problem: _Problem) -> bool:
        passes, features = self.scope
        return problem.kind in passes and problem.features <= features and self.fits(problem)


class Candidate(NamedTuple):
    family: FamilyId
    config: dict[str, Any]
    """A family's is a `Config`. That of a user's kernel may hold any value that an entry can."""

    def __str__(self) -> str:
        return config_text(self.config, self.family.name)


def family_of(kernel: FamilyId) -> Family[Problem]:
    if not isinstance(kernel, Family):
        raise TypeError(f"{kernel.name} does not describe its launches")
    return kernel


def combinations(**values: Iterable[int]) -> Iterator[Config]:
    for row in itertools.product(*values.values()):
        yield dict(zip(values, row, strict=True))


def optional(space: Iterable[Config], name: str, values: Sequence[int]) -> list[Config]:
    """Each config without the key, which stands for its default, and with each other value.

    So a key can be added to a family while the configs that users have stored stay in its space.
    """
    return [config | more for config in space for more in ({}, *({name: value} for value in values))]


def nearest_config(space: list[Config], **wanted: int) -> Config:
    """The member of the space with the wanted values, or with the fewest halvings from them."""

    def distance(config: Config) -> float:
        ratios = [config[name] / value for name, value in wanted.items()]
        return sum(1 / ratio if ratio <= 1 else 2 * ratio for ratio in ratios)

    return min(space, key=distance)
