"""Checks on the tensors of a call, and the broadcasting of a bias or a slope."""

from collections.abc import Container
from typing import Any

from torch import Tensor

from tconv.eager.checks import autocast, autocast_dtype, require_tensors
from tconv.errors import ArgumentError
from tconv.launch.sizes import Shape


def checked_operands(**named: Any) -> list[Any]:
    """The tensors after autocast, all of one dtype and device. `bias` may be None, and `slope` a number."""
    require_tensors(**{name: value for name, value in named.items() if name != "slope"})
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    if (dtype := autocast_dtype(next(iter(tensors.values())))) is not None:
        tensors = {name: autocast(tensor, dtype) for name, tensor in tensors.items()}
    for quality in ("device", "dtype"):
        found = [getattr(tensor, quality) for tensor in tensors.values()]
        if found.count(found[0]) < len(found):
            each = ", ".join(f"{name} has {value}" for name, value in zip(tensors, found, strict=True))
            raise ArgumentError(f"the tensors must have one {quality}, but {each}")
    return [tensors.get(name, value) for name, value in named.items()]


def aligned(name: str, tensor: Tensor, shape: Shape) -> Tensor:
    """A tensor that must broadcast to an output of this shape, with as many axes as it."""
    sizes = (1,) * (len(shape) - tensor.dim()) + tuple(tensor.shape)
    if len(sizes) > len(shape) or any(
        length not in (1, size) for length, size in zip(sizes, shape, strict=True)
    ):
        raise ArgumentError(f"{name} {list(tensor.shape)} does not broadcast to the output {list(shape)}")
    return tensor.view(sizes)


def per_channel(tensor: Tensor, shape: Shape, channel_axes: Container[int]) -> Tensor | None:
    """An `aligned` tensor as the vector that a kernel can fuse, or None if it varies along another axis."""
    if any(size != 1 and axis not in channel_axes for axis, size in enumerate(tensor.shape)):
        return None
    return tensor.expand([size if axis in channel_axes else 1 for axis, size in enumerate(shape)]).flatten()
