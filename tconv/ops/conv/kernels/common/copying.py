"""Lets any family copy its operands first, where they lie badly for its kernel."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family
from tconv.launch.launch import Launch
from tconv.ops.conv.kernels.common.relayout import copies_between, is_adjacent, with_adjacent
from tconv.ops.conv.problem import ConvProblem, Role

CHANNELS, ROWS = 1, -1
"""The axes that a copy of an activation may make adjacent."""

Offers = Mapping[str, tuple[Role, int]]
"""For each key of a config, the operand that it copies and the axis that is then adjacent."""


def with_copies(
    family: Family[ConvProblem],
    offers: Callable[[ConvProblem], Offers],
    wanted: Callable[[ConvProblem, DeviceInfo], Iterable[str]],
) -> Family[ConvProblem]:
    """The family with those keys added. A config has one only if it makes that copy.

    `wanted` names the default's copies. One whose operand already lies so is never made.
    """

    def useful(problem: ConvProblem) -> list[str]:
        return [key for key, (role, axis) in offers(problem).items() if not is_adjacent(problem, role, axis)]

    def after(problem: ConvProblem, keys: Iterable[str]) -> ConvProblem:
        for role, axis in [copy for key, copy in offers(problem).items() if key in keys]:
            problem = with_adjacent(problem, role, axis)
        return problem

    def forms(problem: ConvProblem) -> Iterator[Sequence[str]]:
        """The sets of copies after which the kernel takes the problem."""
        keys = useful(problem)
        sets = (form for count in range(len(keys) + 1) for form in itertools.combinations(keys, count))
        return (form for form in sets if family.fits(after(problem, form)))

    def fits(problem: ConvProblem) -> bool:
        return next(forms(problem), None) is not None

    def space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
        return [
            config | dict.fromkeys(form, 1)
            for form in forms(problem)
            for config in family.space(after(problem, form), info)
        ]

    def default(problem: ConvProblem, info: DeviceInfo) -> Config:
        keys = set(wanted(problem, info))
        form = min(forms(problem), key=lambda form: len(keys.symmetric_difference(form)))
        return family.default(after(problem, form), info) | dict.fromkeys(form, 1)

    def launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
        seen = after(problem, config)
        return [*copies_between(problem, seen), *family.launches(seen, config, info)]

    return dataclasses.replace(family, fits=fits, space=space, default=default, launches=launches)


def conversions(problem: ConvProblem, axis: int) -> dict[str, tuple[Role, int]]:
    """The offer to copy each activation that a pass reads."""
    if problem.kind == "wgrad":
        return {"convert_x": ("x", axis), "convert_y": ("y", axis)}
    return {"convert": (problem.roles[0], axis)}
