"""Sizes: arithmetic on them, and the check of those that a caller has written."""

import operator
from typing import Any

import numpy
import torch

from tconv.errors import ArgumentError

Shape = tuple[int, ...]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def whole_shape(name: str, shape: Any) -> Shape:
    """A shape that the caller wrote out, as opposed to one read from a tensor."""
    if not isinstance(shape, (tuple, list)):
        raise ArgumentError(f"{name} must be a list of sizes, not {shape!r}")
    return tuple([whole(name, size, 0) for size in shape])


def whole(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise ArgumentError(f"{name} must hold whole numbers, not {value!r}")
    if (
        torch.compiler.is_dynamo_compiling()
        and isinstance(value, numpy.ndarray)
        and torch.as_tensor(value).dtype is torch.int64
    ):
        value = int(value)  # The tracer has made an array of it, of which torch 2.11 takes no index.
    number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if number < least:
        raise ArgumentError(f"{name} must be at least {least}, not {number}")
    return number
