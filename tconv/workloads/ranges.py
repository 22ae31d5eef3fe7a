"""Reads the ranges of sizes that `--length` and `--size` give."""

import re
from typing import NamedTuple

from tconv.errors import ArgumentError
from tconv.launch.sizes import Shape

LENGTH, SIZE = "--length", "--size"
MOST_SIZE = {LENGTH: 2**24, SIZE: 2**13}
"""Along one axis."""

_EXAMPLES = {LENGTH: "128:4096 or 512", SIZE: "160:320, 120x160:480x640 or 224"}
_TO = r"(?::|-|\u2013|\.\.\.?|\u2026|to)"
_BY = r"[x*\u00d7]"
_NUMBER = r"\s*[0-9]{1,30}\s*"
_CORNER = f"{_NUMBER}(?:{_BY}{_NUMBER}){{0,2}}"
_AXIS = f"{_NUMBER}{_TO}{_NUMBER}"


class Box(NamedTuple):
    """Every size from `least` to `most`, with each axis on its own."""

    least: Shape
    most: Shape

    def holds(self, size: Shape) -> bool:
        return all(low <= cells <= high for low, cells, high in zip(self.least, size, self.most, strict=True))


class SizeRange(NamedTuple):
    option: str
    box: Box

    def applies_to(self, rank: int) -> bool:
        return rank == 1 if self.option == LENGTH else rank >= max(len(self.box.least), 2)

    def around(self, size: Shape) -> Box:
        """For an input that was recorded at this size."""
        return Box(filled(self.box.least, size), filled(self.box.most, size))

    def __str__(self) -> str:
        return f"{self.option} {':'.join(dict.fromkeys(map(written, self.box)))}"


def filled(given: Shape, recorded: Shape) -> Shape:
    """One number stands for every axis. A height and a width leave a recorded depth as it is."""
    if len(given) == 1:
        return given * len(recorded)
    return recorded[: -len(given)] + given


def written(size: Shape) -> str:
    return "x".join(map(str, size))


def parse(option: str, text: str) -> SizeRange:
    words, subject = text.lower(), f"{option} {text!r:.80}"
    if re.fullmatch(f"{_CORNER}(?:{_TO}{_CORNER})?", words):
        ends = [_numbers(end) for end in re.split(_TO, words)]
        least, most = ends[0], ends[-1]
    elif re.fullmatch(f"{_AXIS}(?:{_BY}{_AXIS}){{1,2}}", words):  # A range for each axis.
        least, most = _numbers(words)[::2], _numbers(words)[1::2]
    else:
        advice = "; repeat the option for more than one" * ("," in text)
        raise ArgumentError(f"{subject} must be MIN:MAX or one size, such as {_EXAMPLES[option]}{advice}")
    rank = max(len(least), len(most))
    if option == LENGTH and rank > 1:
        raise ArgumentError(f"{subject} has {rank} axes, and a length has one; did you mean {SIZE}?")
    least, most = (end * rank if len(end) == 1 else end for end in (least, most))
    if len(least) != len(most):
        raise ArgumentError(f"{subject} has {len(least)} axes at one end and {len(most)} at the other")
    if min(*least, *most) < 1:
        raise ArgumentError(f"{subject} must start at 1 or more")
    if max(*least, *most) > MOST_SIZE[option]:
        raise ArgumentError(f"{subject} goes beyond the limit of {MOST_SIZE[option]} along an axis")
    if any(low > high for low, high in zip(least, most, strict=True)):
        ordered = (tuple(map(pick, least, most)) for pick in (min, max))
        raise ArgumentError(
            f"{subject} ends below its start; did you mean {':'.join(map(written, ordered))}?"
        )
    return SizeRange(option, Box(least, most))


def parse_size(option: str, text: str) -> Shape:
    is_size = re.fullmatch(_CORNER, text.lower())
    if not (is_size and all(1 <= cells <= MOST_SIZE[LENGTH] for cells in _numbers(text))):
        raise ArgumentError(f"{option} {text!r:.80} must be one size, such as 224 or 480x640")
    return _numbers(text)


def _numbers(text: str) -> Shape:
    return tuple(map(int, re.findall("[0-9]+", text)))
