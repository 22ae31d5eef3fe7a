"""What a kernel family provides."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tconv.conv.problem import Problem
from tconv.hardware.device import Device
from tconv.launch.launch import Launch

Config = dict[str, int]
"""Named tile sizes, warps, stages and splits."""

COPY_KEYS = ("convert", "convert_x", "convert_y", "repack")
"""The keys that choose copies of operands. Each is 0 or absent where its operand needs none."""

WARPS_PER_SM = (4, 8, 12, 16, 32)
"""How far a looping kernel may split its work."""


class Family(NamedTuple):
    """A kernel, with the rules for choosing its tile sizes."""

    name: str
    revision: int
    """Raised when stored configs stop meaning what they did; their entries then count as misses."""
    supports: Callable[[Problem], bool]
    space: Callable[[Problem, Device], list[Config]]
    """The legal configs. Batch and spatial sizes must not change it: one entry serves many."""
    default: Callable[[Problem, Device], Config]
    """A member of the space that is good untuned."""
    launches: Callable[[Problem, Config, Device], Sequence[Launch]]
    """The kernels that write every element of the result, in order. The problem is not empty."""
    suits: Callable[[Problem], bool] = lambda problem: True
    """Whether a problem that it supports should take its default, before the families listed later."""


class Choice(NamedTuple):
    family: Family
    config: Config

    def __str__(self) -> str:
        return " ".join([self.family.name, *(f"{name}={value}" for name, value in self.config.items())])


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
