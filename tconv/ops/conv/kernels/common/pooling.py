"""The mean of each plane of a layer's output, as an epilogue of its kernel and a second stage."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.launch.launch import Dynamic, Launch
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv.kernels.common.activations import activate
from tconv.ops.conv.kernels.common.epilogue import Epilogue
from tconv.ops.conv.kernels.common.indexing import Indexer
from tconv.ops.conv.kernels.common.reduce import column_sums


class Pool(NamedTuple):
    partials: Any
    """A row for each part that a plane is cut into, with that part's share of every plane's mean."""
    planes: Any
    share: Any
    """One cell's, of its plane."""


@triton.jit
def add_outputs(
    total: tl.tensor, sums: tl.tuple, epilogue: Epilogue, terms: tl.tuple, masks: tl.tuple
) -> tl.tensor:
    """Adds what `store_result` makes of the sums. The compiler computes that once for both."""
    for i in tl.static_range(len(sums)):
        cell = sums[i]
        if epilogue.bias is not None:
            cell += terms[0]
        if epilogue.activation is not None:
            cell = activate(cell, terms[1], epilogue.activation)
        total += tl.where(masks[i], cell, 0.0)
    return total


@triton.jit
def store_pooled(pool: Pool, total: tl.tensor, part: tl.tensor, plane: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pool.partials + (part * pool.planes + plane), total * pool.share, mask)


def pool_for(indexer: Indexer, pooled: TensorSpec, parts: int) -> tuple[Pool, Launch]:
    """The scratch for so many parts of each plane, and the launch that adds them up."""
    problem, (batch, channels) = indexer.problem, pooled.shape
    partials = TensorSpec.scratch("partials", problem.accumulator, parts * pooled.elements)
    share = Dynamic(pooled.elements / problem.tensor("y").elements, f"fp{8 * problem.accumulator.itemsize}")
    pool = Pool(partials, indexer.number(pooled.elements, min(channels & -channels, 4)), share)
    return pool, column_sums(indexer, partials, pooled, None, parts, [(pooled.elements, 1)], batch)
