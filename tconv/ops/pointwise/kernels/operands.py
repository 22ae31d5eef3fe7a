"""Tiles of a 1x1 layer's operands, each through its prologue and ready for a dot."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.launch.tensors import if_present
from tconv.ops.conv.kernels.common.indexing import Divisor, Indexer, divide, widen
from tconv.ops.conv.kernels.common.norms import (
    MomentsGradient,
    Norm,
    activate_cells,
    gradient_terms,
    norm_terms,
    normalize,
    through_norm,
    with_moments_gradient,
)
from tconv.ops.pointwise.problem import PointwiseProblem


class Pixels(NamedTuple):
    """The rows of x and y. The splits take turns at their tiles."""

    count: Any
    splits: Any
    plane: Divisor
    """Those of one sample."""


class Weight(NamedTuple):
    """As the right operand of a dot: its strides along the sum, and along the result's channels."""

    tensor: Any
    depth_stride: Any
    column_stride: Any


def shared_arguments(problem: PointwiseProblem, splits: int) -> dict[str, object]:
    """A forward pass sums over x's channels, and a backward pass over y's."""
    indexer, w = Indexer(problem.layer), problem.tensor("w")
    strides = [indexer.constant(stride) for stride in w.strides[:2]]
    (plane,) = indexer.divisors([problem.pixels // problem.geometry.batch])
    return dict(
        weight=Weight(w, *strides[:: -1 if problem.is_forward else 1]),
        gate=if_present(problem.tensor("gate")),
        pixels=Pixels(indexer.number(problem.pixels), indexer.number(splits), plane),
        WIDE=indexer.wide,
    )


@triton.jit
def tiles_of(split: tl.tensor, pixels: Pixels, BLOCK: tl.constexpr) -> tl.tensor:
    """How many a split takes."""
    return ((pixels.count - 1) // BLOCK - split) // pixels.splits + 1


@triton.jit
def rows_of(split: tl.tensor, trip: tl.tensor, pixels: Pixels, BLOCK: tl.constexpr) -> tl.tensor:
    return (split + trip * pixels.splits) * BLOCK + tl.arange(0, BLOCK)[:, None]


@triton.jit
def load_weight(
    weight: Weight, depth: tl.tensor, column: tl.tensor, DEPTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    at = depth[:, None] * weight.depth_stride + column[None, :] * weight.column_stride
    return tl.load(weight.tensor + at, (depth < DEPTH)[:, None] & (column < COLUMNS)[None, :], 0.0)


@triton.jit
def input_terms(before: Norm, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    terms: tl.tuple = ()
    if before.mean is not None:
        terms = norm_terms(before, channel[None, :], channel[None, :] < CHANNELS)
    return terms


@triton.jit
def output_terms(after: MomentsGradient, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    terms: tl.tuple = ()
    if after is not None:
        terms = gradient_terms(after, channel[None, :], channel[None, :] < CHANNELS)
    return terms


@triton.jit
def cells_at(row: tl.tensor, channel: tl.tensor, pixels: Pixels, CHANNELS: tl.constexpr) -> tl.tuple:
    """A tile's offsets, and its mask."""
    return row * CHANNELS + channel[None, :], (row < pixels.count) & (channel < CHANNELS)[None, :]


@triton.jit
def as_input(
    cells: tl.tensor,
    before: Norm,
    terms: tl.tuple,
    gate: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    pixels: Pixels,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """The layer's own input, from a tile of x."""
    _, mask = cells_at(row, channel, pixels, CHANNELS)
    values = cells
    if before.mean is not None:
        values = activate_cells(normalize((widen(cells),), (mask,), terms), before.activation)[0]
    if gate is not None:
        factors = tl.load(gate + divide(row, pixels.plane) * CHANNELS + channel[None, :], mask, 0.0)
        values = widen(values) * widen(factors)
    return values.to(cells.dtype)


@triton.jit
def load_gradient(
    dy: tl.tensor, after: MomentsGradient, terms: tl.tuple, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """All of y's gradient."""
    gradient = tl.load(dy + at, mask, 0.0)
    if after is not None:
        y = widen(tl.load(after.y + at, mask, 0.0))
        gradient = with_moments_gradient((widen(gradient),), (y,), (mask,), terms)[0].to(gradient.dtype)
    return gradient


@triton.jit
def through_input(
    gradient: tl.tensor, cells: tl.tensor, mask: tl.tensor, before: Norm, terms: tl.tuple, sums: tl.tuple
) -> tl.tuple:
    """dx from the gradient of the layer's own input, and the norm's two sums with this tile added."""
    x, zeros = (widen(cells),), tl.zeros_like(gradient)
    dx, added = through_norm(
        (gradient,), x, normalize(x, (mask,), terms), (mask,), terms, (zeros, zeros), before.activation
    )
    return dx[0], (sums[0] + tl.sum(added[0], 0), sums[1] + tl.sum(added[1], 0))


@triton.jit
def store_norm_sums(slab: tl.tensor, sums: tl.tuple, channel: tl.tensor, CHANNELS: tl.constexpr) -> None:
    for i in tl.static_range(2):
        tl.store(slab + i * CHANNELS + channel, sums[i], channel < CHANNELS)
