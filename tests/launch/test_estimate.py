"""The counts and bounds, against kernels and layers whose figures are known."""

import re

import pytest
import torch
import triton
import triton.language as tl

from tconv.hardware.device import target
from tconv.launch import disassembly, triton_api
from tconv.launch.estimate import Estimate, estimate, estimate_launch
from tconv.launch.floor import floor_us
from tconv.launch.latency import LATENCY_CLOCKS
from tconv.launch.launch import Dynamic, Launch
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv.kernels.common.epilogue import has_nan
from tconv.ops.conv.kernels.gemm.gather_family import FAMILY
from tests.kernels.contract import problems
from tests.oracle import Case
from tests.tasks import default_candidate

SM_90 = target("sm_90")


@triton.jit
def chain(source, result, trips, LINKS: tl.constexpr, THREADS: tl.constexpr):
    """Each thread and trip: one load of 16 bytes, and 4 * LINKS multiply-adds."""
    lanes = tl.arange(0, 4 * THREADS)
    total = tl.zeros((4 * THREADS,), tl.float32)
    for trip in range(trips):
        values = tl.load(source + trip * 4 * THREADS + lanes)
        for _ in tl.static_range(LINKS):
            total = tl.fma(total, values, values)
    tl.store(result + lanes, total)


def chain_launch(trips, links, programs=1, threads=128, dynamic=True):
    source, result = (TensorSpec.scratch(name, torch.float32, 512) for name in ("source", "result"))
    arguments = {"source": source, "result": result, "trips": Dynamic(trips) if dynamic else trips}
    return Launch(chain, programs, arguments | {"LINKS": links, "THREADS": threads}, 4, trips=trips)


def counts(launch, device=SM_90):
    binary = triton_api.compile_launch(launch, device)
    return disassembly.count(triton_api.disassemble(binary), binary.asm.get("ptx"), launch.trips)


@pytest.mark.parametrize(
    ("arch", "trips", "links", "dynamic"),
    [
        *((arch, 1000, 2, True) for arch in ("sm_80", "sm_90", "sm_100")),  # ptxas unrolls these.
        *((arch, 1000, 100, True) for arch in ("sm_80", "sm_90", "sm_100", "gfx942")),
        *((arch, 3, 100, False) for arch in ("sm_90", "gfx942")),  # LLVM unrolls these in full.
    ],
)
def test_a_loop_counts_by_its_trips(arch, trips, links, dynamic):
    device = target(arch)
    found = counts(chain_launch(trips, links, threads=4 * device.warp_size, dynamic=dynamic), device)
    assert found.l1_bytes == 16 * trips + 16
    # These two can pack two multiply-adds into one instruction.
    fewest = 4 * links * trips / (2 if arch in ("sm_100", "gfx942") else 1)
    assert fewest < found.instructions < 4 * links * trips + 20 * trips + 60
    assert (found.spill_bytes, found.uses_tensor_cores) == (0, False)


def test_a_kernel_without_a_loop_counts_its_listing():
    launch = chain_launch(1, 10, dynamic=False)
    listing = triton_api.disassemble(triton_api.compile_launch(launch, SM_90))
    assert counts(launch).instructions == len(
        re.findall(r"/\*[0-9a-f]{4}\*/", listing[: listing.rindex("EXIT")])
    )


@pytest.mark.parametrize(("programs", "busy_sms"), [(1320, 132), (33, 33)])
def test_a_small_grid_gets_its_share_of_the_issue_rate(programs, busy_sms):
    launch = chain_launch(1000, 100, programs)
    expected = counts(launch).instructions * 128 * programs / (busy_sms * 128 * 1755)
    assert estimate_launch(launch, SM_90).bound_us == pytest.approx(expected)


@pytest.mark.parametrize(
    ("weight", "groups", "expected"),
    [
        ((96, 1, 3, 3), 96, (2 * 64 * 96 * 56 * 56 + 96 * 9) * 2 / 3.0e6),
        ((96, 1, 13, 13), 96, 64 * 96 * 56 * 56 * 169 / 29.7e6),
        ((96, 96, 7, 7), 1, 2 * 64 * 96 * 56 * 56 * 96 * 49 / 989e6),
    ],
)
def test_floors(weight, groups, expected):
    for problem in problems(Case((64, 96, 56, 56), weight, padding="same", groups=groups, dtype="bfloat16")):
        assert floor_us(problem, SM_90) == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_padded_tiles_count_in_full_and_a_reduction_adds_its_time():
    # 96 output channels a group fill three quarters of a tile of 128.
    case = Case((64, 512, 32, 32), (192, 256, 3, 3), bias=False, padding=1, groups=2, dtype="bfloat16")
    forward, _, wgrad = problems(case)
    candidate = default_candidate(forward, SM_90)
    padded = candidate._replace(config=candidate.config | {"block_n": 128})
    assert estimate(forward, padded, SM_90).bound_us == pytest.approx(floor_us(forward, SM_90) * 4 / 3)
    family, config = candidate = default_candidate(wgrad, SM_90)
    gemm, reduction = (
        estimate_launch(launch, SM_90).bound_us for launch in family.launches(wgrad, config, SM_90)
    )
    assert estimate(wgrad, candidate, SM_90).bound_us == gemm + reduction


@triton.jit
def guarded_chain(source, result, trips, LINKS: tl.constexpr, THREADS: tl.constexpr):
    lanes = tl.arange(0, 4 * THREADS)[None, :]
    total = tl.zeros((1, 4 * THREADS), tl.float32)
    for trip in range(trips):
        values = tl.load(source + trip * 4 * THREADS + lanes)
        for _ in tl.static_range(LINKS):
            total = tl.fma(total, values, values)
    tl.store(result + lanes, total)
    if has_nan(total):
        for trip in range(trips):
            values = tl.load(source + trip * 4 * THREADS + lanes) * tl.load(source + lanes + trip)
            for _ in tl.static_range(2 * LINKS):
                total = tl.fma(total, total, values)
        tl.store(result + lanes, total)


def test_a_branch_that_only_a_nan_takes_is_not_counted():
    plain = estimate_launch(chain_launch(1000, 100), SM_90).instructions / 128
    launch = chain_launch(1000, 100)._replace(kernel=guarded_chain, guarded=True)
    assert estimate_launch(launch, SM_90).instructions / 128 == pytest.approx(plain, rel=0.01)


def test_a_guard_that_is_unrolled_in_full_is_not_counted_either():
    problem = problems(Case((64, 512, 14, 14), (512, 16, 3, 3), bias=False, groups=32, dtype="bfloat16"))[0]
    tile = {"block_m": 64, "block_n": 16, "block_k": 16, "warps": 8, "stages": 2}
    (launch,) = FAMILY.launches(problem, tile | {"convert": 0, "repack": 0, "fold": 0, "pack": 2}, SM_90)
    listing = triton_api.disassemble(triton_api.compile_launch(launch, SM_90))
    code, _, _ = disassembly._read_sass(listing)
    kept = disassembly._without_guard(code)
    stores = [sum(step.name.startswith("STG") for step in steps) for steps in (kept, code)]
    assert 0 < stores[0] < stores[1]
    assert kept[-1].name in ("EXIT", "BRA")


def test_a_spill_is_seen_and_costs_score():
    assert counts(chain_launch(100, 1, threads=128 * 64)).spill_bytes > 0
    assert Estimate(255, 8, 0, 0, 10.0).score > Estimate(128, 0, 0, 0, 14.0).score == 14.0


def listing_of(*code):
    """Each instruction is its text, or that with the scoreboard that it sets and those that it awaits."""
    lines = ["REG:8 STACK:0"]
    for at, step in enumerate(code):
        text, sets, *awaits = (step, 7) if isinstance(step, str) else step
        control = sets << 46 | sum(1 << 52 + each for each in awaits)
        lines += [f"/*{16 * at:04x}*/ {text} ; /* 0x0 */", f"/* {control:#018x} */"]
    return "\n".join(lines)


def test_a_loop_that_ends_behind_the_last_exit_counts_by_its_trips():
    code = ["MOV R0, RZ", "LDG.E R1, [R2]", "@P0 EXIT", "STG.E [R2], R1", "BRA 0x10", "BRA 0x50", "NOP"]
    assert disassembly.count(listing_of(*code), "", trips=10).instructions == 1 + 4 * 10


FIRST, SECOND, COPY = ("LDG.E.64 R0, [R8]", 0), ("LDG.E.U16 R2, [R8]", 1), "LDGSTS.E.BYPASS.128 [R1], [R8]"
USE_FIRST, USE_SECOND, COMMIT = ("FADD R4, R0, R4", 7, 0), ("FADD R4, R2, R4", 7, 1), ("LDGDEPBAR", 0)


@pytest.mark.parametrize(
    ("loop", "each_trip", "bytes_each"),
    [
        ([FIRST, SECOND, USE_FIRST, USE_SECOND], 1, 10),
        ([FIRST, USE_FIRST, SECOND, USE_SECOND], 2, 5),
        ([USE_FIRST, FIRST, USE_SECOND, SECOND], 1, 10),
        ([FIRST, USE_FIRST, ("LDS R2, [R1]", 1), USE_SECOND], 1, 8),
        (["DEPBAR.LE SB0, 0x0", COPY, COMMIT], 1, 16),
        (["DEPBAR.LE SB0, 0x2", COPY, COMMIT], 1 / 3, 48),
    ],
)
def test_only_a_wait_for_a_newer_load_starts_a_round_trip(loop, each_trip, bytes_each):
    found = disassembly.count(listing_of(*loop, "@P0 BRA 0x0", "EXIT"), "", trips=30).round_trips
    assert found == pytest.approx((each_trip, 30 * each_trip, bytes_each))


def test_a_pipeline_waits_once_however_short_it_is():
    listing = listing_of(COPY, COMMIT, "DEPBAR.LE SB0, 0x2", "@P0 BRA 0x0", "EXIT")
    assert disassembly.count(listing, "", trips=1).round_trips.total == 1


@triton.jit
def chase(source, result, trips, LINKS: tl.constexpr, THREADS: tl.constexpr):
    """Each load's address comes from the one before."""
    at = tl.arange(0, THREADS)
    for _trip in range(trips):
        for _ in tl.static_range(LINKS):
            at = tl.load(source + at).to(tl.int32)
    tl.store(result + tl.arange(0, THREADS), at)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_loads_that_depend_on_each_other_cost_their_latency(arch):
    device = target(arch)
    found = estimate_launch(chain_launch(100, 3, 2 * device.sms)._replace(kernel=chase), device)
    assert (found.round_trips, found.bytes_in_flight) == (3, 2 * 128 * 4)
    assert found.latency_us == pytest.approx(300 * LATENCY_CLOCKS / device.ghz / 1e3, rel=0.01)
    assert found.score > found.latency_us > 10 * found.bound_us


@pytest.mark.slow
def test_configs_that_memory_bounds_alike_go_by_their_traffic():
    case = Case((64, 96, 56, 56), (96, 1, 3, 3), bias=False, padding=1, groups=96, layout="contiguous")
    problem = problems(case)[0]
    candidate = default_candidate(problem, SM_90)
    # In float32 a row of 16 is four vectors, each of which leaves gaps between the threads.
    dense, gappy = (
        estimate(problem, candidate._replace(config=candidate.config | {"tile_h": 2, "tile_w": width}), SM_90)
        for width in (4, 16)
    )
    assert dense.bound_us == gappy.bound_us == pytest.approx(floor_us(problem, SM_90))
    assert dense.instructions > gappy.instructions
    assert dense.score < gappy.score
