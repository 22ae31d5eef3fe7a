"""A 1x1 layer's forward pass or its dx: a matrix product between a prologue and a reducing epilogue.

                 prologue                                 epilogue
    forward      the norm, its activation, the gate       the bias; y's moments
    dx           the gradient of y's moments              back through the activation and the norm; its sums

If one step covers the sum, as in an expanding layer, a program keeps its weights and loops over tiles of
pixels, so that its threads add up their moments only once. Otherwise it loops over one tile's sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, Scope
from tconv.launch.launch import Launch
from tconv.launch.tensors import TensorSpec, if_present
from tconv.ops.conv.kernels.common.epilogue import Epilogue, epilogue_of, load_terms, store_result
from tconv.ops.conv.kernels.common.indexing import Indexer, program_index, zero_sums
from tconv.ops.conv.kernels.common.moments import (
    Moments,
    add_moments,
    finish_moments,
    join_rows,
    store_moments,
)
from tconv.ops.conv.kernels.common.norms import MomentsGradient, Norm
from tconv.ops.conv.kernels.common.reduce import column_sums
from tconv.ops.conv.kernels.gemm.tiles import multiply_add, precision
from tconv.ops.conv_norm.kernels.norms import moments_gradient_of, moments_of, norm_of
from tconv.ops.conv_norm.problem import FUSED_FORWARD
from tconv.ops.pointwise.kernels import costs, tiling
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


class ProductTile(NamedTuple):
    m: int
    n: int
    k: int
    columns: int
    depth: int
    stages: int
    precision: str


@triton.jit
def _source_terms(
    dy: tl.tensor, before: Norm, after: MomentsGradient, depth: tl.tensor, DEPTH: tl.constexpr
) -> tl.tuple:
    if dy is None:
        return input_terms(before, depth, DEPTH)
    else:
        return output_terms(after, depth, DEPTH)


@triton.jit
def _load_source(
    x: tl.tensor,
    dy: tl.tensor,
    before: Norm,
    after: MomentsGradient,
    gate: tl.tensor,
    terms: tl.tuple,
    row: tl.tensor,
    depth: tl.tensor,
    pixels: Pixels,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    at, mask = cells_at(row, depth, pixels, DEPTH)
    if dy is None:
        return as_input(tl.load(x + at, mask, 0.0), before, terms, gate, row, depth, pixels, DEPTH)
    else:
        return load_gradient(dy, after, terms, at, mask)


@triton.jit
def pointwise_product(
    result: tl.tensor,
    x: tl.tensor,
    dy: tl.tensor,
    weight: Weight,
    before: Norm,
    after: MomentsGradient,
    gate: tl.tensor,
    epilogue: Epilogue,
    moments: Moments,
    norm_partials: tl.tensor,
    pixels: Pixels,
    tile: ProductTile,
    WIDE: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (tile.columns + tile.n - 1) // tile.n
    KEEPS_WEIGHTS: tl.constexpr = tile.depth <= tile.k

    program = program_index(WIDE)
    split, column = program // BLOCKS, program % BLOCKS * tile.n + tl.arange(0, tile.n)
    depth, is_column = tl.arange(0, tile.k), (column < tile.columns)[None, :]
    if KEEPS_WEIGHTS:
        weights = load_weight(weight, depth, column, tile.depth, tile.columns)
    source_terms = _source_terms(dy, before, after, depth, tile.depth)
    if norm_partials is not None:
        before_terms = input_terms(before, column, tile.columns)
    terms = load_terms(epilogue, column[None, :], is_column)
    zeros = zero_sums((tile.m, tile.n), result)
    running, counts = (zeros, zeros, zeros), zero_sums((tile.m, 1), result)
    norm_sums = (zero_sums((tile.n,), result), zero_sums((tile.n,), result))
    trips = tiles_of(split, pixels, tile.m) if KEEPS_WEIGHTS else 1
    for trip in tl.range(trips, num_stages=tile.stages if KEEPS_WEIGHTS else 1):
        row = rows_of(split, trip, pixels, tile.m)
        if KEEPS_WEIGHTS:
            source = _load_source(x, dy, before, after, gate, source_terms, row, depth, pixels, tile.depth)
            sums = multiply_add(source, weights, zeros, tile.precision)
        else:
            sums, ahead = zeros, source_terms
            for start in range(0, tile.depth, tile.k):
                # A step ahead, so that Triton does not pass them through shared memory.
                step_terms, ahead = (
                    ahead,
                    _source_terms(dy, before, after, start + tile.k + depth, tile.depth),
                )
                source = _load_source(
                    x, dy, before, after, gate, step_terms, row, start + depth, pixels, tile.depth
                )
                step_weights = load_weight(weight, start + depth, column, tile.depth, tile.columns)
                sums = multiply_add(source, step_weights, sums, tile.precision)
        at, mask = cells_at(row, column, pixels, tile.columns)
        if norm_partials is not None:
            sums, norm_sums = through_input(
                sums, tl.load(x + at, mask, 0.0), mask, before, before_terms, norm_sums
            )
        store_result(result + at, sums, mask, epilogue, terms)
        if moments is not None:
            is_row = row < pixels.count
            running = add_moments(running, (sums,), epilogue, terms[0], (is_row,), trip == 0, result)
            counts += is_row.to(counts.dtype)
    if moments is not None:
        store_moments(
            moments, join_rows(finish_moments(running, counts)), split, column[None, :], 0, is_column
        )
    if norm_partials is not None:
        store_norm_sums(norm_partials + split * (2 * tile.columns), norm_sums, column, tile.columns)


def launches(problem: PointwiseProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    """Those that give y and its moments, or in a backward pass dx and the norm's sums."""
    is_forward, sums = problem.is_forward, None if problem.is_forward else if_present(problem.tensor("sums"))
    depth, columns = costs.product_sizes(problem)
    m, n, k = config["block_m"], config["block_n"], config["block_k"]
    splits = (cost := costs.product_cost(problem, config, info)).splits
    moments, second_stage = moments_of(problem, splits) if is_forward else (None, [])
    partials = sums and TensorSpec.scratch("norm_partials", sums.dtype, splits * sums.elements)
    if sums and partials:
        second_stage = [
            column_sums(Indexer(problem.layer), partials, sums, None, splits, [(sums.elements, 1)])
        ]
    arguments = dict(
        result=problem.tensor("y" if is_forward else "dx"),
        x=problem.tensor("x") if is_forward or sums else None,
        dy=None if is_forward else problem.tensor("dy"),
        before=norm_of(problem, 0),
        after=None if is_forward else moments_gradient_of(problem),
        epilogue=epilogue_of(problem.layer),
        moments=moments,
        norm_partials=partials,
        tile=ProductTile(m, n, k, columns, depth, config["stages"], precision(problem.layer, info)),
        **shared_arguments(problem, splits),
    )
    launch = Launch(
        pointwise_product,
        cost.programs,
        arguments,
        config["warps"],
        config["stages"],
        trips=cost.trips,
        dot_multiply_adds=costs.product_needs(problem, config, info).multiply_adds,
        traffic=lambda: cost.traffic,
    )
    return [launch, *second_stage]


FAMILY = Family(
    "pointwise_product",
    1,
    Scope((FUSED_FORWARD,)),
    lambda problem: True,
    tiling.product_space,
    tiling.product_default,
    launches,
)
