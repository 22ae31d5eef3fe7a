"""Faults that resemble what the check allows. The largest block has the fault, and is the fastest."""

import pytest
import triton
import triton.language as tl

from tests.user_kernel.kernels import row_sums
from tests.user_kernel.spy import blocks, randn, served, zeros

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:tconv rejects")]


def whole_tiles(n):
    return lambda config: (n // config["BLOCK"],)


def test_sums_that_add_up_to_zero_are_no_partial_sums(spy):
    """As the rows of a gradient behind a softmax do, whichever of them are dropped."""
    x = randn(32, 112)
    (kernel := spy.tuned(row_sums, blocks(16, 64)))[32,](x - x.mean(0), zeros(32), 112)
    assert served(kernel) == 0


@triton.jit
def group_sums(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + tl.program_id(0) * BLOCK // 16, tl.sum(tl.load(x + at)))


@pytest.mark.parametrize("sizes", [(16, 8, 64), (16, 64, 8)])
def test_nor_are_those_that_another_block_leaves_as_they_are(sizes, spy):
    kernel = spy.tuned(group_sums, blocks(*sizes))
    kernel.do_bench = lambda call, quantiles: [call() or 1 / spy.launches[-1]["BLOCK"]] * 3
    kernel[whole_tiles(128)](randn(128), zeros(8))
    assert served(kernel) == 0


@triton.jit
def partial_maxima(x, parts, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(parts + tl.program_id(0), tl.max(tl.load(x + at)))


def test_a_dropped_tile_that_does_not_hold_the_maximum(spy):
    (x := randn(208))[0] = 9
    (kernel := spy.tuned(partial_maxima, blocks(16, 64)))[whole_tiles(208)](x, zeros(13))
    assert served(kernel) == 0


@triton.jit
def normalize_through_out(x, out, norm, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, 128), tl.load(x + tl.arange(0, 128)))
    tl.debug_barrier()
    size = tl.sum(tl.abs(tl.load(out + tl.arange(0, 128))))
    tl.store(norm, size)
    tl.debug_barrier()
    for step in range(80 // BLOCK):
        at = step * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(out + at) / size)


def test_an_output_that_is_loaded_again_is_no_workspace(spy):
    (kernel := spy.tuned(normalize_through_out, blocks(16, 64)))[1,](randn(128), zeros(128), zeros(1))
    assert (served(kernel), len(kernel.study.trials)) == (0, 2)


@triton.jit
def round_in_place(x, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.floor(tl.load(x + at) * 4 + 0.5) / 4)


def test_a_tile_that_is_left_unquantized_has_not_rounded_the_other_way(spy):
    (kernel := spy.tuned(round_in_place, blocks(16, 64)))[whole_tiles(4112)](randn(4112))
    assert served(kernel) == 0


@triton.jit
def double_by_bytes(x, BLOCK: tl.constexpr):
    start = (x.to(tl.int64) + tl.program_id(0) * BLOCK * 4).to(tl.pointer_type(tl.float32))
    tl.store(start + tl.arange(0, BLOCK), 2 * tl.load(start + tl.arange(0, BLOCK)))


@triton.heuristics({"out": lambda given: given["x"]})
@triton.jit
def double_by_alias(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at))


@pytest.mark.parametrize("function", [double_by_bytes, double_by_alias])
def test_a_pointer_that_comes_from_an_argument_is_no_foreign_address(function, spy):
    (kernel := spy.tuned(function, blocks(16, 64)))[whole_tiles(80)](x := zeros(80) + 1)
    assert (served(kernel), x.tolist()) == (0, [2] * 80)
