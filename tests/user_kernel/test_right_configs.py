"""Right configs whose values differ are accepted, and a fault of the same kind is still rejected.

The last config is the fastest. Each kernel takes FAULT, with which it drops or spoils a part of its work.
"""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from tests.user_kernel.kernels import count_by_table, grid_for, row_sums
from tests.user_kernel.spy import blocks, randn, rejected, said, served, zeros
from tools import cudasim

pytestmark = [pytest.mark.cuda, pytest.mark.kernel, pytest.mark.oldest]

TURNS = itertools.count()
in_any_order = triton.heuristics({"turn": lambda given: next(TURNS) % 1000})


@triton.jit
def shuffled_id(turn):
    """Each launch runs its programs in another order, as a GPU does. Their number is a power of two."""
    return (tl.program_id(0) * (2 * turn + 1) + 5 * turn) % tl.num_programs(0)


def and_a_fault(*sizes, **options):
    """The right configs, then the last of them with a fault."""
    rows = [*((size, False) for size in sizes), (sizes[-1], True)]
    return [triton.Config({"BLOCK": size, "FAULT": fault}, **options) for size, fault in rows]


def require_only_the_fault_rejected(kernel):
    assert (served(kernel), len(rejected(kernel))) == (len(kernel.configs) - 2, 1), rejected(kernel)


@triton.jit
def attention(q, k, v, out, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    rows, width = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 16)
    queries = tl.load(q + rows[:, None] * 16 + width)
    top, mass = tl.full((64,), -1e30, tl.float32), tl.zeros((64,), tl.float32)
    sums, is_last = tl.zeros((64, 16), tl.float32), tl.program_id(0) == tl.num_programs(0) - 1
    for start in range(BLOCK * (is_last & FAULT), (tl.program_id(0) + 1) * 64, BLOCK):
        seen = start + tl.arange(0, BLOCK)
        scores = tl.dot(queries, tl.load(k + seen * 16 + width[:, None])) / 4
        scores = tl.where(seen <= rows[:, None], scores, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        values = tl.load(v + seen[:, None] * 16 + width)
        sums = tl.dot(shares.to(values.dtype), values, sums * decay[:, None])
        top, mass = higher, mass * decay + tl.sum(shares, 1)
    tl.store(out + rows[:, None] * 16 + width, sums / mass[:, None])


@pytest.mark.parametrize(
    ("dtype", "result", "shape"),
    [
        (torch.float16, torch.float16, (2048, 16)),
        (torch.bfloat16, torch.float32, (2048 * 16,)),
    ],
)
def test_causal_attention(dtype, result, shape, spy):
    kernel = spy.tuned(attention, and_a_fault(16, 64))
    with pytest.warns(UserWarning, match="rejects 1 of the configs"):
        kernel[32,](*(randn(2048, 16, dtype=dtype) for _ in range(3)), zeros(*shape, dtype=result))
    require_only_the_fault_rejected(kernel)


@in_any_order
@triton.jit(do_not_specialize=["turn"])
def split_matmul(a, b, c, is_real, turn, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    rows, sums = tl.arange(0, 32), tl.zeros((32, 32), tl.float32)
    first = shuffled_id(turn) * BLOCK
    for start in range(first, tl.minimum(first + BLOCK, 512 - 16 * FAULT), 16):
        inner = start + tl.arange(0, 16)
        sums = tl.dot(tl.load(a + rows[:, None] * 512 + inner), tl.load(b + inner[:, None] * 32 + rows), sums)
    cells, sums = c + rows[:, None] * 32 + rows, sums.to(c.dtype.element_ty)
    if BLOCK == 512:
        tl.store(cells, sums)
    elif is_real > 0:
        tl.atomic_add(cells, sums)
    else:  # The simulator has no 16-bit atomics, but its programs take turns.
        tl.store(cells, (tl.load(cells).to(tl.float32) + sums.to(tl.float32)).to(sums.dtype))


@pytest.mark.filterwarnings("ignore:tconv rejects")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_split_k_in_16_bits(dtype, spy):
    kernel = spy.tuned(split_matmul, and_a_fault(512, 64, 16))
    a, b = randn(32, 512, dtype=dtype), randn(512, 32, dtype=dtype)
    kernel[grid_for(512)](a, b, zeros(32, 32, dtype=dtype), 0 if cudasim.is_active() else 2)
    require_only_the_fault_rejected(kernel)


@in_any_order
@triton.jit(do_not_specialize=["turn"])
def compact(x, count, kept, turn, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = shuffled_id(turn) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at)
    is_kept = (values > 0).to(tl.int32)
    start = tl.atomic_add(count, tl.sum(is_kept))
    tl.store(kept + start + tl.cumsum(is_kept) - 1, values + (FAULT & (at < 8)), is_kept > 0)


@pytest.mark.filterwarnings("ignore:tconv rejects")
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_slots_that_a_counter_hands_out(dtype, spy):
    kernel, x = spy.tuned(compact, and_a_fault(16, 32), reset_to_zero=["count"]), (randn(256) * 50).to(dtype)
    kernel[grid_for(256)](x, count := zeros(1, dtype=torch.int32), kept := zeros(256, dtype=dtype))
    assert sorted(kept[:count].tolist()) == sorted(x[x > 0].tolist())
    require_only_the_fault_rejected(kernel)


@triton.jit
def take_tiles(x, out, counter, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    tile = tl.atomic_add(counter, 1)
    while tile < 256 // BLOCK - FAULT:
        at = tile * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(x + at))
        tile = tl.atomic_add(counter, 1)


@triton.jit
def through_workspace(x, out, room, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    for start in range(0, 256, BLOCK):
        tl.store(room + tl.arange(0, BLOCK), tl.load(x + start + tl.arange(0, BLOCK)))
        tl.debug_barrier()
        tl.store(out + start + tl.arange(0, BLOCK), tl.load(room + tl.arange(0, BLOCK)) * (2 + FAULT))
        tl.debug_barrier()


@pytest.mark.filterwarnings("ignore:tconv rejects")
@pytest.mark.parametrize(
    ("function", "dtype"), [(take_tiles, torch.int32), (through_workspace, torch.float32)]
)
def test_a_counter_or_a_workspace_may_end_as_it_will(function, dtype, spy):
    kernel, x = spy.tuned(function, and_a_fault(16, 32)), randn(256)
    kernel[1,](x, out := zeros(256), zeros(32, dtype=dtype))
    assert out.equal(2 * x)
    require_only_the_fault_rejected(kernel)


@pytest.mark.parametrize("reference", [None, lambda given: {"out": given["x"].double().sum(1)}])
def test_a_sum_that_cancels(reference, spy):
    kernel, x = spy.tuned(row_sums, blocks(16, 128, 256), reference=reference), randn(8, 384)
    with said():
        kernel[8,](x - x.mean(1, keepdim=True), zeros(8), 384)
    require_only_the_fault_rejected(kernel)


@triton.jit
def partial(x, parts, n, FOLD: tl.constexpr, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    """Each program takes every tile whose turn it is."""
    sums = tl.zeros((BLOCK,), parts.dtype.element_ty)
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(x + at, at < n - 16 * FAULT, 0)
    tl.store(parts + tl.program_id(0), tl.sum(sums) if FOLD == "sum" else tl.max(sums))


@pytest.mark.filterwarnings("ignore:tconv rejects")
@pytest.mark.parametrize(
    ("fold", "dtype", "grid", "options"),
    [
        ("sum", torch.float32, grid_for(256), {}),
        ("sum", torch.float32, grid_for(256), {"reset_to_zero": ["parts"]}),
        ("sum", torch.int32, grid_for(256), {}),
        ("sum", torch.float32, (4,), {}),
        ("max", torch.float32, grid_for(256), {}),
    ],
)
def test_partial_results(fold, dtype, grid, options, spy):
    kernel, x = spy.tuned(partial, and_a_fault(16, 64), **options), (randn(256) * 50).to(dtype)
    x[-1] = 300
    kernel[grid](x, parts := (randn(16) * 50).to(dtype), 256, fold)
    assert torch.allclose(getattr(parts[:4], fold)(), getattr(x, fold)(), atol=1e-2)
    require_only_the_fault_rejected(kernel)


@pytest.mark.filterwarnings("ignore:tconv rejects")
def test_a_hook_may_resize_a_buffer(spy):
    def resize(given):
        given["parts"].resize_(triton.cdiv(given["n"], given["BLOCK"]))

    kernel, x = spy.tuned(partial, and_a_fault(16, 64, pre_hook=resize)), randn(250)
    kernel[grid_for(250)](x, parts := zeros(0), 250, "sum")
    assert len(parts) == 4 and torch.allclose(parts.sum(), x.sum(), atol=1e-4)
    require_only_the_fault_rejected(kernel)


@triton.jit
def partial_by_warps(x, parts, BLOCK: tl.constexpr, num_warps: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(parts + (tl.program_id(0) ^ (num_warps == 2)), tl.sum(tl.load(x + at)))


def test_partial_results_of_equal_blocks_must_agree_cell_by_cell(spy):
    kernel = spy.tuned(partial_by_warps, blocks(16, 64) + blocks(64, num_warps=2))
    with pytest.warns(UserWarning, match="in parts, 4 of 16 values differ"):
        kernel[grid_for(256)](randn(256), zeros(16))
    require_only_the_fault_rejected(kernel)


@triton.jit
def conserving(x, out, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """Right only for a BLOCK of 64. With a smaller one its values are others, but their total is not."""
    row, at = tl.program_id(0) * 64, tl.arange(0, BLOCK)
    if KIND == "softmax":
        shares = tl.exp(tl.load(x + row + at))
        tl.store(out + row + at, shares / tl.sum(shares))
    elif KIND == "centred":
        tl.store(out + row + at, tl.load(x + row + at) - tl.sum(tl.load(x + row + at)) / BLOCK)
    else:
        tl.store(out + (tl.program_id(0) ^ (BLOCK < 64)), tl.sum(tl.load(x + row + tl.arange(0, 64))))


@pytest.mark.filterwarnings("ignore:tconv rejects")
@pytest.mark.parametrize("kind", ["softmax", "centred", "misplaced"])
def test_an_equal_total_excuses_nothing_else(kind, spy):
    kernel = spy.tuned(conserving, blocks(64, 32))
    kernel[4,](randn(4, 64), zeros(4, 64), kind)
    require_only_the_fault_rejected(kernel)


@triton.jit
def quantize(x, out, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row, squares = x + tl.program_id(0) * 1024, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, 1024, BLOCK):
        own = tl.load(row + start + tl.arange(0, BLOCK))
        squares += tl.where(start + tl.arange(0, BLOCK) < 1024 - 16 * FAULT, own * own, 0)
    scaled = tl.load(row + tl.arange(0, 1024)) * 25 / tl.sqrt(tl.sum(squares) / 1024)
    tl.store(out + tl.program_id(0) * 1024 + tl.arange(0, 1024), tl.floor(scaled + 0.5))


@pytest.mark.filterwarnings("ignore:tconv rejects")
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_a_few_quantized_values_may_round_the_other_way(dtype, spy):
    x = torch.randn(64, 1024).clamp(-4, 4).double()
    for _ in range(8):  # The first of each row lies halfway between two levels.
        x[:, 0] = 40.5 / 25 * x.square().mean(1).sqrt()
    results = [zeros(64, 1024, dtype=dtype) for _ in range(2)]
    for out, block in zip(results, (32, 1024), strict=True):
        quantize[64,](x := x.float().cuda(), out, block, False)
    assert not torch.equal(*results)
    (kernel := spy.tuned(quantize, and_a_fault(32, 1024)))[64,](x, zeros(64, 1024, dtype=dtype))
    require_only_the_fault_rejected(kernel)


@triton.jit
def lower_triangle(x, out, BLOCK: tl.constexpr):
    rows, columns = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, BLOCK)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        at = rows * 32 + start + columns
        tl.store(out + at, tl.where(start + columns <= rows, tl.load(x + at), 0))


@pytest.mark.parametrize("sizes", [(8, 32), (32, 8)])
def test_zeros_need_not_be_written_over_zeros(sizes, spy):
    (kernel := spy.tuned(lower_triangle, blocks(*sizes)))[grid_for(32)](
        x := randn(32, 32), out := zeros(32, 32)
    )
    assert (served(kernel), out.equal(x.tril())) == (1, True)


@pytest.mark.parametrize("reference", [None, lambda given: {"out": given["x"].double().sum(1)}])
def test_a_float32_sum_of_16_bit_inputs_has_float32s_precision(reference, spy):
    kernel = spy.tuned(row_sums, blocks(16, 512), reference=reference)
    with said():
        kernel[4,](torch.rand(4, 4112).bfloat16().cuda(), zeros(4), 4112)
    require_only_the_fault_rejected(kernel)


def test_a_reference_may_be_as_imprecise_as_its_inputs(spy):
    kernel = spy.tuned(row_sums, blocks(16, 512), reference=lambda given: {"out": given["x"].sum(1).float()})
    kernel[4,](torch.rand(4, 512).bfloat16().cuda(), zeros(4), 512)
    assert (served(kernel), rejected(kernel)) == (1, [])


@in_any_order
@triton.jit(do_not_specialize=["turn"])
def last_one_wins(x, out, turn, BLOCK: tl.constexpr, RACE: tl.constexpr):
    at = shuffled_id(turn) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at) + RACE * (turn % 2) * 1e-6)


def test_a_config_that_does_not_repeat_has_a_race(spy):
    kernel = spy.tuned(last_one_wins, [triton.Config({"BLOCK": 16, "RACE": race}) for race in (1, 0, 2)])
    with said():
        kernel[4,](randn(64), zeros(64))
    assert served(kernel) == 1 and "it has a race" in rejected(kernel)[0]


def test_if_none_repeats_the_user_is_told_once_and_the_fastest_serves(spy):
    kernel = spy.tuned(last_one_wins, blocks(16, 32), ["RACE"])
    with said() as messages:
        for race in (10**6, 2 * 10**6):
            kernel[grid_for(64)](randn(64), zeros(64), RACE=race)
    (message,) = messages
    assert served(kernel) == 1 and "each launch gives other values in out" in message


@pytest.mark.parametrize("timer", ["the user's", "tconv's"])
@pytest.mark.parametrize("option", ["restore_value", "reset_to_zero"])
def test_a_kernel_that_writes_by_address_is_timed_in_place_and_leaves_no_trace(option, timer, spy):
    kernel = spy.tuned(count_by_table, blocks(16, 128), ["n"], **{option: ["pool"]})
    if timer == "tconv's":
        kernel.do_bench = None
    pool, done = zeros(100) + 5, zeros(1, dtype=torch.int32)
    with said() as messages:
        for n in (100, 90):
            kernel[grid_for(n)](torch.tensor([pool.data_ptr()]).cuda(), pool, done.zero_(), n)
    (message,) = messages
    assert "cannot check" in message and "by its address" in message and len(kernel.study.trials) == 2
    assert (pool.tolist(), done.item()) == (
        [7] * 90 + [6] * 10,
        triton.cdiv(90, kernel.best_config.kwargs["BLOCK"]),
    )


@triton.jit
def read_by_table(table, out, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + at) + FAULT)


@pytest.mark.filterwarnings("ignore:tconv rejects")
def test_one_that_only_reads_by_address_is_checked(spy):
    kernel, x = spy.tuned(read_by_table, and_a_fault(16, 32)), randn(64)
    kernel[grid_for(64)](torch.tensor([x.data_ptr()]).cuda(), x.clone())
    require_only_the_fault_rejected(kernel)


@triton.jit
def remap(table, ids, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(ids + at, tl.gather(tl.load(table + tl.arange(0, 256)), tl.load(ids + at), 0))


def test_the_index_of_a_gather_is_never_blanked(spy):
    table, ids = torch.randperm(256).int().cuda(), torch.randint(256, (256,)).int().cuda()
    wanted = table[ids.long()]
    (kernel := spy.tuned(remap, blocks(64, 128)))[grid_for(256)](table, ids)
    assert (served(kernel), ids.equal(wanted)) == (1, True)


@triton.jit
def copy_by_offset(x, distance, IS_TABLE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + (tl.load(distance) if IS_TABLE else distance) + at, tl.load(x + at))


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("size", [128, 2**20])
def test_an_offset_from_one_tensor_to_another_is_an_address_too(size, is_table, spy):
    kernel, x, out = spy.tuned(copy_by_offset, blocks(16, 32)), randn(128), zeros(size)
    distance = (out.data_ptr() - x.data_ptr()) // 4
    with pytest.warns(UserWarning, match="by its address"):
        kernel[grid_for(128)](x, torch.tensor([distance]).cuda() if is_table else distance, is_table)
    assert (served(kernel), out[:128].equal(x)) == (1, True)


@triton.jit
def scatter(x, slots, out, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + at)
    tl.store(out + slot, tl.load(x + at) + FAULT, slot < 128)


@triton.jit
def by_bounds(x, bounds, out, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    start, at = tl.load(bounds), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + start + at, tl.load(x + start + at) + FAULT, at < tl.load(bounds + 1) - start)


@pytest.mark.filterwarnings("ignore:tconv rejects")
@pytest.mark.parametrize(("function", "numbers"), [(scatter, range(1, 129)), (by_bounds, (0, 128))])
def test_an_index_that_is_masked_out_or_a_bound_is_none(function, numbers, spy):
    kernel = spy.tuned(function, and_a_fault(16, 32))
    kernel[grid_for(128)](randn(128), torch.tensor(numbers).cuda(), zeros(128))
    require_only_the_fault_rejected(kernel)


@triton.jit
def inner_products(a, b, out, WIDTH: tl.constexpr, FAULT: tl.constexpr):
    """Triton adds bfloat16 in bfloat16."""
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    terms = tl.load(a + at, columns >= FAULT * WIDTH // 16, 0) * tl.load(b + at)
    tl.store(out + tl.program_id(0), tl.sum(terms).to(tl.float32))


def test_a_long_sum_in_16_bits_may_differ_with_the_warps(spy):
    rows = [(2, False), (4, False), (4, True)]
    kernel = spy.tuned(inner_products, [triton.Config({"FAULT": fault}, warps) for warps, fault in rows])
    a, b = (randn(32, 8192, dtype=torch.bfloat16) for _ in range(2))
    with said():
        kernel[32,](a, b, zeros(32), 8192)
    require_only_the_fault_rejected(kernel)
