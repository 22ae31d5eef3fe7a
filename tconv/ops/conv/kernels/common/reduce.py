"""The second stage of a weight gradient: adds the partial sums of its splits, in a fixed order.

A program owns a few elements of the gradient. Its threads each add every so-many splits, and one
tree joins them, so the order depends on the launch alone and no atomics are needed.

With a single split, `depthwise_wgrad`, `depthwise_banded_wgrad` and a `gemm_wgrad` without a bias can write
the gradient themselves, and this stage is left out.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.launch import Launch
from tconv.launch.layout import dense_strides
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.tensors import TensorSpec, if_present
from tconv.ops.conv.kernels.common.indexing import Indexer, View, program_index, zero_sums
from tconv.ops.conv.problem import ConvProblem

WORKSPACE_BYTES = 32_000_000
_WARPS = 4
# A thread has four vectors in flight.
_TILE = 2048
# About the splits times the elements, when the first stage fills a GPU.
_SUMS = 2**21
_FEWEST_SPLITS, _MOST_SPLITS = 4, 128


@triton.jit
def reduce_splits(
    partials: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    splits: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    weights: tl.tensor,
    elements: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    element = program_index(WIDE) * BLOCK + tl.arange(0, BLOCK)
    is_element = element < elements
    sums = zero_sums((BLOCK_SPLITS, BLOCK), partials)
    for start in range(0, splits, BLOCK_SPLITS):
        split = (start + tl.arange(0, BLOCK_SPLITS)).to(element.dtype)[:, None]
        sums += tl.load(
            partials + split * elements + element[None, :], (split < splits) & is_element[None, :], 0.0
        )
    total = tl.sum(sums, 0)
    offset, rest = element * 0, element
    for axis in tl.static_range(len(shape) - 1, 0, -1):
        offset += rest % shape[axis] * strides[axis]
        rest = rest // shape[axis]
    offset += rest * strides[0]
    tl.store(result + offset, total.to(result.dtype.element_ty), element < weights)
    if bias is not None:
        tl.store(
            bias + (element - weights), total.to(bias.dtype.element_ty), is_element & (element >= weights)
        )


def _slab(problem: ConvProblem) -> int:
    """The sums of one split: the weight's, then the bias's."""
    return math.prod(problem.shape("w")) + (problem.bias_channels if problem.bias else 0)


def split_steps(
    problem: ConvProblem, info: DeviceInfo, steps: int, programs: int, per_sm: int
) -> tuple[int, int]:
    """Splits a sum of `steps` so that `programs` for each split come to `per_sm` on every SM.

    Returns the splits and the steps in each. With the plan's copies, the workspace stays within the
    larger of the operands' size and 32 MB, unless one split is more. Its offsets stay within 32 bits.
    """
    operand_bytes = sum(math.prod(problem.shape(role)) for role in ("x", "y")) * problem.dtype.itemsize
    copied_bytes = sum(math.prod(problem.shape(role)) for role in problem.copied) * problem.dtype.itemsize
    room = min((max(operand_bytes, WORKSPACE_BYTES) - copied_bytes) // problem.accumulator.itemsize, 2**30)
    wanted = min(info.sms * per_sm // programs, room // _slab(problem))
    each = ceil_div(steps, max(wanted, 1))
    return ceil_div(steps, each), each


def partial_sums(problem: ConvProblem, splits: int) -> TensorSpec:
    return TensorSpec.scratch("partials", problem.accumulator, splits * _slab(problem))


def reduction(problem: ConvProblem, splits: int, axes: Sequence[tuple[int, int]]) -> Launch:
    """The launch that sums `partial_sums`. `axes` has the size of each axis of a slab's weights,
    outermost first, and its stride in the gradient.
    """
    dw, dbias = problem.tensor("w"), if_present(problem.bias_tensor)
    return column_sums(Indexer(problem), partial_sums(problem, splits), dw, dbias, splits, axes)


class Totals(NamedTuple):
    """The tensors that a weight gradient's programs write their sums to."""

    weight: Any
    bias: Any


class Slab(NamedTuple):
    """Where in those tensors one split's sums lie."""

    view: View
    bias_offset: Any
    size: Any


def destination(problem: ConvProblem, splits: int) -> tuple[Totals, Slab, list[Launch]]:
    """The gradients themselves for a single split, and else the partial sums, with their reduction."""
    indexer, shape = Indexer(problem), problem.geometry.w_shape
    if splits == 1:
        return Totals(problem.tensor("w"), if_present(problem.bias_tensor)), Slab(indexer.view("w"), 0, 0), []
    partials, (outer, channel, *spatial) = partial_sums(problem, splits), dense_strides(shape, False)
    slab = Slab(View(shape[2:], outer, channel, tuple(spatial)), math.prod(shape), _slab(problem))
    totals = Totals(partials, partials if problem.bias else None)
    return totals, slab, [reduction(problem, splits, list(zip(shape, problem.w.strides, strict=True)))]


def column_sums(
    indexer: Indexer,
    partials: TensorSpec,
    result: TensorSpec,
    bias: TensorSpec | None,
    splits: int,
    axes: Sequence[tuple[int, int]],
    samples: int | None = None,
) -> Launch:
    """Adds up the `splits` rows of `partials`: into `result` along `axes`, and the rest into `bias`.

    If the result is flat and has a row for each of some `samples`, their number is not compiled in.
    """
    elements = partials.elements // splits
    # Few elements mean many splits. The threads spread over those, by a rule that no batch size changes.
    block_splits = min(max(_SUMS // next_power_of_2(elements), _FEWEST_SPLITS), _MOST_SPLITS)
    sizes: dict[str, object] = {"weights": math.prod(size for size, _ in axes), "elements": elements}
    if samples:
        block_splits, axes = _FEWEST_SPLITS, []
        sizes = dict.fromkeys(sizes, indexer.number(elements, math.gcd(elements // samples, 4)))
    block = _TILE // block_splits
    shape, strides = zip(*([(size, stride) for size, stride in axes if size > 1] or [(1, 1)]), strict=True)
    return Launch(
        reduce_splits,
        ceil_div(elements, block),
        dict(
            partials=partials.read_only(),
            result=result,
            bias=bias,
            splits=indexer.number(splits),
            shape=shape,
            strides=strides,
            **sizes,
            BLOCK_SPLITS=block_splits,
            BLOCK=block,
            WIDE=indexer.wide,
        ),
        _WARPS,
        trips=ceil_div(splits, block_splits),
    )
