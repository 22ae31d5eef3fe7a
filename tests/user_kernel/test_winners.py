"""A wrong config does not win behind a wrong first one, on zeros, or in a binary that was never checked."""

import json
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import tconv
from tconv import memos
from tconv.cache.store import Store
from tests.user_kernel.kernels import grid_for, row_sums, sums_rightly
from tests.user_kernel.spy import blocks, randn, said, served, zeros

pytestmark = [pytest.mark.cuda, pytest.mark.oldest, pytest.mark.filterwarnings("ignore:tconv rejects")]


@pytest.mark.parametrize("on_miss", ["race", "torch"])
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_largest_group_overrules_a_wrong_first_config(sign, on_miss, spy):
    kernel = spy.tuned(row_sums, blocks(64, 128, 16, 8), sign=sign)
    with tconv.options(on_miss=on_miss), pytest.warns(UserWarning, match="first config .* larger group"):
        assert sums_rightly(kernel, randn(2, 80))
    assert on_miss == "torch" or served(kernel) == (3 if sign < 0 else 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_configs_that_drop_the_same_tile_overrule_nothing(dtype, spy):
    assert sums_rightly(spy.tuned(row_sums, blocks(16, 32, 64, 128)), (randn(2, 144) * 9).to(dtype))


def test_nor_if_the_input_is_longer_than_what_is_used(spy):
    spy.tuned(row_sums, blocks(16, 32, 64))[1,](x := randn(128), out := zeros(1), 80)
    assert torch.allclose(out, x[:80].sum(), atol=1e-4)


@triton.jit
def centre(x, bias, BLOCK: tl.constexpr):
    """In place. Its mean drops the last tile unless BLOCK divides 80."""
    sums, at = tl.zeros((BLOCK,), tl.float32), tl.arange(0, 128)
    for step in range(80 // BLOCK):
        sums += tl.load(x + step * BLOCK + tl.arange(0, BLOCK))
    centred = tl.load(x + at, at < 80) - tl.sum(sums) / 80 + tl.load(bias)
    tl.debug_barrier()
    tl.store(x + at, centred, at < 80)


def centres_rightly(kernel, x, bias):
    wanted = x - x.mean() + bias
    kernel[1,](x, bias)
    return torch.allclose(x, wanted, atol=1e-4)


def test_nor_if_it_is_updated_in_place(spy):
    assert centres_rightly(spy.tuned(centre, blocks(16, 32, 64)), randn(80) + 3, randn(1))


@pytest.mark.parametrize("bias", [0, 1])
def test_zeros_that_are_updated_in_place_are_dummies_too(bias, spy):
    kernel = spy.tuned(centre, blocks(16, 64))
    for x in (*zeros(8, 80), randn(80) + 3):
        assert centres_rightly(kernel, x.clone(), zeros(1) + bias)


@triton.jit
def unmasked_sums(x, out, width, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        sums += tl.load(x + tl.program_id(0) * width + start + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.sum(sums))


def test_nor_do_those_that_read_past_the_end_alike(spy):
    assert sums_rightly(spy.tuned(unmasked_sums, blocks(16, 32, 64, 128)), randn(2, 112))


@triton.jit
def count_up(out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, at)


def test_nor_do_those_that_leave_the_same_cells_unset(spy):
    spy.tuned(count_up, blocks(16, 32, 64))[lambda config: (80 // config["BLOCK"],)](out := zeros(80))
    assert out.tolist() == list(range(80))


@pytest.mark.parametrize("dummy", [0.0, torch.nan])
def test_a_check_on_dummies_stores_nothing_and_is_made_up_for(dummy, spy, cache):
    kernel = spy.tuned(row_sums, blocks(16, 64), ["width"])
    assert sums_rightly(kernel, zeros(2, 80) + dummy)
    spy.launches.clear()
    for _ in range(20):
        sums_rightly(kernel, zeros(2, 80) + dummy)
    assert (served(kernel), len(spy.launches), Store(cache).entries()) == (1, 20, [])
    assert sums_rightly(kernel, randn(2, 80))
    assert [entry.config["BLOCK"] for entry in Store(cache).entries()] == [16]


def test_so_is_one_on_no_rows(spy, cache):
    kernel = spy.tuned(row_sums, blocks(16, 64), ["width"])
    assert sums_rightly(kernel, randn(0, 80)) and not Store(cache).entries()
    assert sums_rightly(kernel, randn(2, 80))


@triton.jit
def biased_sum(x, bias, out, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for step in range(80 // BLOCK):
        sums += tl.load(x + step * BLOCK + tl.arange(0, BLOCK))
    tl.store(out, tl.sum(sums) + tl.load(bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("is_later", [False, True])
def test_a_winner_on_one_input_of_zeros_is_checked_again(is_later, dtype, spy):
    kernel = spy.tuned(biased_sum, blocks(16, 64))
    kernel[1,](zeros(80, dtype=dtype), bias := randn(1), out := zeros(1))
    assert served(kernel) == 1
    if is_later:
        memos.forget()
    kernel[1,](x := (randn(80) * 9).to(dtype), bias, out)
    assert torch.allclose(out, x.sum() + bias, atol=1e-4)


@triton.jit
def clear(out, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 0)


def test_zeros_that_depend_on_no_input_are_a_result(spy, cache):
    spy.tuned(clear, blocks(16, 64))[grid_for(64)](zeros(64))
    assert [entry.config["BLOCK"] for entry in Store(cache).entries()] == [64]


@triton.jit
def total(x, out, n, skipped, PART: tl.constexpr, BLOCK: tl.constexpr, FITS: tl.constexpr = True):
    tl.static_assert(FITS or BLOCK < 64)
    sums = tl.zeros((BLOCK,), tl.float32)
    for step in range((n + PART) // BLOCK):
        sums += tl.load(x + step * BLOCK + tl.arange(0, BLOCK))
    tl.store(out, tl.sum(sums) if skipped is None or BLOCK < 64 else 1.0)


def totals_rightly(kernel, n=64, part=0, has_flag=False, **keywords):
    x, out = randn(n + part), zeros(1)
    kernel[1,](x, out, n, out if has_flag else None, PART=part, **keywords)
    return torch.allclose(out, x.sum(), atol=1e-4)


@pytest.mark.parametrize("other", [{"part": 4}, {"n": 68}, {"has_flag": True}, {"FITS": False}])
def test_a_winner_that_is_wrong_in_another_binary_gives_way_there_alone(other, spy):
    kernel = spy.tuned(total, blocks(2, 4, 64))
    for _ in range(2):
        spy.launches.clear()
        assert (totals_rightly(kernel), served(kernel)) == (True, 2)
        assert (totals_rightly(kernel, **other), served(kernel)) == (True, 1)
        assert (totals_rightly(kernel), served(kernel)) == (True, 2)
        memos.forget()
    assert len(spy.launches) == 3


def test_so_does_one_for_which_a_heuristic_gives_another_value(spy):
    kernel = spy.tuned(triton.heuristics({"FITS": lambda given: given["n"] < 100})(total), blocks(2, 4, 64))
    for n, position in [(64, 2), (128, 1)] * 2:
        spy.launches.clear()
        assert (totals_rightly(kernel, n), served(kernel)) == (True, position)
    assert len(spy.launches) == 1


def test_its_witness_is_the_config_that_is_least_like_it(spy):
    kernel = spy.tuned(total, blocks(64, 32, 16, 8, 4), sign=1)
    assert [(totals_rightly(kernel, part=part), served(kernel)) for part in (64, 16)] == [
        (True, 0),
        (True, 2),
    ]


def test_a_capture_in_another_binary_gets_the_keys_winner(spy):
    kernel, x, out = spy.tuned(row_sums, blocks(16, 64), ["width"]), zeros(65), zeros(1)
    kernel[1,](x, out, 64)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        kernel[1,](x[1:], out, 64)
    assert served(kernel) == 1


def test_a_winner_that_is_right_in_another_binary_is_not_timed_again(spy):
    assert totals_rightly(kernel := spy.tuned(total, blocks(2, 4, 64)))
    for launches in (5, 1):
        spy.timings, spy.launches = 0, []
        assert totals_rightly(kernel, part=64)
        assert (served(kernel), spy.timings, len(spy.launches)) == (2, 0, launches)
        memos.forget()


def test_configs_are_pruned_again_for_another_binary(spy):
    def prune(configs, given, PART, **keywords):
        return [own for own in configs if PART == 0 or own.kwargs["BLOCK"] < PART]

    kernel = spy.tuned(total, blocks(2, 4, 64), prune_configs_by={"early_config_prune": prune})
    for part, position in [(0, 2), (64, 1), (0, 2)]:
        assert (totals_rightly(kernel, part=part), served(kernel)) == (True, position)


@pytest.mark.parametrize("width", [64, 80])
def test_a_released_entry_serves_if_it_is_right(width, spy, simulator):
    """Both have BLOCK=64. The one for a width of 80 was tuned on zeros."""
    released = Path(__file__).parents[1] / "data" / "kernel_export_783ffc7.json"
    assert [own["config"]["BLOCK"] for own in json.loads(released.read_text())["entries"]] == [64, 64]
    kernel = spy.tuned(row_sums, blocks(16, 64), ["width"])
    with tconv.options(cache=released), said() as messages:
        assert sums_rightly(kernel, randn(2, width))
    assert (served(kernel), spy.timings, len(messages)) == ((1, 0, 0) if width == 64 else (0, 0, 1))
