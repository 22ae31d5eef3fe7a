"""The second stage of a weight gradient: adds the partial sums of its splits, in a fixed order.

A program owns a few elements of the gradient. Its threads each add every so-many splits, and one
tree joins them, so the order depends on the launch alone and no atomics are needed.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from tconv.device import Device
from tconv.kernels.indexing import Indexer, program_index, zero_sums
from tconv.kernels.launch import WORKSPACE, Buffer, Launch, ceil_div
from tconv.problem import Problem

_WORKSPACE_BYTES = 32 * 2**20
_WARPS = 4
_TILE = 512


@triton.jit
def reduce_splits(
    partials: tl.tensor,
    result: tl.tensor,
    splits: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    ELEMENTS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    element = program_index(WIDE) * BLOCK + tl.arange(0, BLOCK)
    is_element = element < ELEMENTS
    sums = zero_sums((BLOCK_SPLITS, BLOCK), partials)
    for start in range(0, splits, BLOCK_SPLITS):
        split = (start + tl.arange(0, BLOCK_SPLITS)).to(element.dtype)[:, None]
        sums += tl.load(
            partials + split * ELEMENTS + element[None, :], (split < splits) & is_element[None, :], 0.0
        )
    offset = element * 0
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        offset += element % shape[axis] * strides[axis]
        element = element // shape[axis]
    tl.store(result + offset, tl.sum(sums, 0).to(result.dtype.element_ty), is_element)


def split_steps(problem: Problem, device: Device, steps: int, programs: int, per_sm: int) -> tuple[int, int]:
    """Splits a sum of `steps` so that `programs` for each split come to `per_sm` on every SM.

    Returns the splits and the steps in each. The workspace stays within the larger of the operands'
    size and 32 MiB, and its offsets within 32 bits.
    """
    operand_bytes = sum(math.prod(problem.shape(role)) for role in ("x", "y")) * problem.dtype.itemsize
    room = min(max(operand_bytes, _WORKSPACE_BYTES) // problem.accumulator.itemsize, 2**30)
    wanted = min(device.sms * per_sm // programs, room // math.prod(problem.shape("w")))
    each = ceil_div(steps, max(wanted, 1))
    return ceil_div(steps, each), each


def partial_sums(problem: Problem, splits: int) -> Buffer:
    return Buffer(WORKSPACE, problem.accumulator, True, splits * math.prod(problem.shape("w")))


def reduction(problem: Problem, splits: int, order: Sequence[int]) -> Launch:
    """The launch that sums `partial_sums`, whose splits hold the weight's axes densely in `order`."""
    indexer = Indexer(problem)
    elements = math.prod(problem.shape("w"))
    # Few elements mean many splits: the threads then spread over those.
    block = 16 if elements < 2**14 else 128
    shape = tuple(problem.shape("w")[axis] for axis in order)
    strides = tuple(problem.w.strides[axis] for axis in order)
    return Launch(
        reduce_splits,
        ceil_div(elements, block),
        (partial_sums(problem, splits), Buffer.of(problem, "w")),
        (indexer.number(splits), shape, strides, elements, _TILE // block, block, indexer.wide),
        _WARPS,
        trips=ceil_div(splits, _TILE // block),
    )
