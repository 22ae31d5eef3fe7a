"""What a kernel family provides."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tconv.device import Device
from tconv.kernels.launch import Launch
from tconv.problem import Problem

Config = dict[str, int]
"""Named tile sizes, warps, stages and splits."""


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


class Choice(NamedTuple):
    family: Family
    config: Config

    def __str__(self) -> str:
        return " ".join([self.family.name, *(f"{name}={value}" for name, value in self.config.items())])


def combinations(**values: Iterable[int]) -> Iterator[Config]:
    for row in itertools.product(*values.values()):
        yield dict(zip(values, row, strict=True))
