"""A 1x1 layer's backward pass: dw, and from the same loads dx and the norm's sums.

A program owns a block of dw, and loops over its split of the pixels. If that block spans all of y's channels,
each tile of dy also gives a finished tile of dx, and every tensor is read once. Where dw is too large for
that, `pointwise_product` gives dx.

               x's channels
             +------+------+      a program's block is one or two pieces of y's channels, each a power of
    y's      | dw   |      |      two, so that 96 or 144 of them are not padded to 128 or 256
    channels +------+      |
             +------+------+
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, Scope
from tconv.launch.launch import Launch
from tconv.launch.tensors import TensorSpec, if_present
from tconv.ops.conv.kernels.common.indexing import Indexer, program_index, zero_sums
from tconv.ops.conv.kernels.common.norms import MomentsGradient, Norm
from tconv.ops.conv.kernels.common.reduce import column_sums
from tconv.ops.conv.kernels.gemm.tiles import multiply_add, precision
from tconv.ops.conv_norm.kernels.norms import moments_gradient_of, norm_of
from tconv.ops.conv_norm.problem import BACKWARD_PASSES
from tconv.ops.pointwise.kernels import costs, product, tiling
from tconv.ops.pointwise.kernels.operands import (
    Pixels,
    Weight,
    as_input,
    cells_at,
    input_terms,
    load_gradient,
    load_weight,
    output_terms,
    rows_of,
    shared_arguments,
    store_norm_sums,
    through_input,
    tiles_of,
)
from tconv.ops.pointwise.problem import PointwiseProblem


class BackwardTile(NamedTuple):
    m: int
    x: int
    y: int
    pieces: tuple[int, ...]
    x_channels: int
    y_channels: int
    turned: bool
    stages: int
    precision: str


@triton.jit
def _turned(values: tl.tensor, TURNED: tl.constexpr) -> tl.tensor:
    if TURNED:
        values = tl.trans(values)
    return values


@triton.jit
def _multiply_add(left: tl.tensor, right: tl.tensor, sums: tl.tensor, tile: BackwardTile) -> tl.tensor:
    if tile.turned:
        return multiply_add(tl.trans(right), tl.trans(left), sums, tile.precision)
    else:
        return multiply_add(left, right, sums, tile.precision)


@triton.jit
def pointwise_backward(
    x: tl.tensor,
    dy: tl.tensor,
    weight: Weight,
    before: Norm,
    after: MomentsGradient,
    gate: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    pixels: Pixels,
    tile: BackwardTile,
    HAS_SUMS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    X_BLOCKS: tl.constexpr = (tile.x_channels + tile.x - 1) // tile.x
    Y_BLOCKS: tl.constexpr = (tile.y_channels + tile.y - 1) // tile.y
    WEIGHTS: tl.constexpr = tile.x_channels * tile.y_channels

    program = program_index(WIDE)
    split, first_output = program // (X_BLOCKS * Y_BLOCKS), program // X_BLOCKS % Y_BLOCKS * tile.y
    channel = program % X_BLOCKS * tile.x + tl.arange(0, tile.x)
    before_terms = input_terms(before, channel, tile.x_channels)
    outputs: tl.tuple = ()
    after_terms: tl.tuple = ()
    weights: tl.tuple = ()
    dw: tl.tuple = ()
    for i in tl.static_range(len(tile.pieces)):
        outputs += (first_output + i * tile.pieces[0] + tl.arange(0, tile.pieces[i]),)
        after_terms += (output_terms(after, outputs[i], tile.y_channels),)
        dw += (_turned(zero_sums((tile.pieces[i], tile.x), x), tile.turned),)
        if dx is not None:
            weights += (load_weight(weight, outputs[i], channel, tile.y_channels, tile.x_channels),)
    zeros = zero_sums((tile.m, tile.x), x)
    norm_sums = (zero_sums((tile.x,), x), zero_sums((tile.x,), x))
    if HAS_SUMS:  # Triton would not load it ahead.
        at, mask = cells_at(rows_of(split, 0, pixels, tile.m), channel, pixels, tile.x_channels)
        ahead = tl.load(x + at, mask, 0.0)
    for trip in tl.range(tiles_of(split, pixels, tile.m), num_stages=tile.stages):
        row = rows_of(split, trip, pixels, tile.m)
        at, mask = cells_at(row, channel, pixels, tile.x_channels)
        if HAS_SUMS:
            next_at, next_mask = cells_at(
                rows_of(split, trip + 1, pixels, tile.m), channel, pixels, tile.x_channels
            )
            cells, ahead = ahead, tl.load(x + next_at, next_mask, 0.0)
        else:
            cells = tl.load(x + at, mask, 0.0)
        gradients: tl.tuple = ()
        sums = _turned(zeros, tile.turned)
        for i in tl.static_range(len(tile.pieces)):
            y_at, y_mask = cells_at(row, outputs[i], pixels, tile.y_channels)
            gradients += (load_gradient(dy, after, after_terms[i], y_at, y_mask),)
            if dx is not None:
                sums = _multiply_add(gradients[i], weights[i], sums, tile)
        sums = _turned(sums, tile.turned)
        if HAS_SUMS:
            # This always picks x. Triton then lays x out as the sums lie, and not each value made of it.
            cells = tl.where(pixels.count > 0, cells, sums.to(cells.dtype))
        source = as_input(cells, before, before_terms, gate, row, channel, pixels, tile.x_channels)
        added: tl.tuple = ()
        for i in tl.static_range(len(tile.pieces)):
            total = _multiply_add(tl.trans(gradients[i]), source, dw[i], tile)
            # A tile that feeds two dots gets no spare buffer, so no dot may run on into the next trip.
            added += (total if dx is None else total + 0.0,)
        dw = added
        if HAS_SUMS:
            sums, norm_sums = through_input(sums, cells, mask, before, before_terms, norm_sums)
        if dx is not None:
            tl.store(dx + at, sums.to(cells.dtype), mask)

    # A split holds the weights, and then a row for each of the norm's two sums.
    slab = partials + split * (WEIGHTS + 2 * tile.x_channels * HAS_SUMS)
    for i in tl.static_range(len(tile.pieces)):
        is_weight = (outputs[i] < tile.y_channels)[:, None] & (channel < tile.x_channels)[None, :]
        tl.store(
            slab + outputs[i][:, None] * tile.x_channels + channel[None, :],
            _turned(dw[i], tile.turned),
            is_weight,
        )
    if HAS_SUMS:
        store_norm_sums(slab + WEIGHTS, norm_sums, channel, tile.x_channels)


def _launches(problem: PointwiseProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    dw, pieces = problem.tensor("dw"), costs.pieces_of(problem, config)
    gives_dx, cost = costs.gives_dx(problem, config), costs.backward_cost(problem, config, info)
    sums = if_present(problem.tensor("sums")) if gives_dx else None
    splits = cost.splits
    partials = TensorSpec.scratch(
        "partials", problem.layer.accumulator, splits * (dw.elements + (sums.elements if sums else 0))
    )
    sizes = (config["block_m"], config["block_x"], config["block_y"], pieces, *dw.shape[1::-1])
    arguments = dict(
        x=problem.tensor("x"),
        dy=problem.tensor("dy"),
        before=norm_of(problem, 0),
        after=moments_gradient_of(problem),
        dx=problem.tensor("dx") if gives_dx else None,
        partials=partials,
        tile=BackwardTile._make(
            [*sizes, costs.is_turned(problem, config), config["stages"], precision(problem.layer, info)]
        ),
        HAS_SUMS=int(sums is not None),
        **shared_arguments(problem, splits),
    )
    launch = Launch(
        pointwise_backward,
        cost.programs,
        arguments,
        config["warps"],
        config["stages"],
        trips=cost.trips,
        dot_multiply_adds=costs.backward_needs(problem, config, info).multiply_adds,
        traffic=lambda: cost.traffic,
    )
    axes = list(zip(dw.shape, dw.strides, strict=True))
    launches = [launch, column_sums(Indexer(problem.layer), partials, dw, sums, splits, axes)]
    return (
        launches
        if gives_dx
        else launches + product.launches(problem, tiling.product_default(problem, info), info)
    )


FAMILY = Family(
    "pointwise_backward",
    1,
    Scope(BACKWARD_PASSES),
    lambda problem: True,
    tiling.backward_space,
    tiling.backward_default,
    _launches,
)
