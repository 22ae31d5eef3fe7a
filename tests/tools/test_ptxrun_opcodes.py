"""The opcodes that tconv's kernels do without, and that Inductor's and users' kernels have."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tools.ptxrun import Pointer, PtxError, parse, run
from tools.ptxrun.selftest import by_hand

pytestmark = [pytest.mark.ptx, pytest.mark.oldest]

FLOATS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
TYPES = FLOATS | {torch.int8: "i8", torch.uint8: "u8", torch.int32: "i32", torch.int64: "i64"}


def launch(kernel, programs, *tensors, arch=90, debug=False, **constants):
    """Returns the opcodes."""
    types = ["*" + TYPES[own.dtype] for own in tensors] + ["constexpr"] * len(constants)
    hints = {(position,): [["tt.divisibility", 16]] for position in range(len(tensors))}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, hints)
    binary = triton.compile(source, GPUTarget("cuda", arch, 32), {"enable_fp_fusion": True, "debug": debug})
    parsed = parse(binary.asm["ptx"])
    run(parsed, programs, list(map(Pointer, tensors)), binary.metadata.shared)
    return set(parsed.opcodes)


@triton.jit
def update(totals, x, before, HOW: tl.constexpr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    row = tl.program_id(0) * SIZE + at
    tl.store(before + row, HOW(totals + at, tl.load(x + row)))


@triton.jit
def add(at, value):
    return tl.atomic_add(at, value)


@triton.jit
def largest(at, value):
    return tl.atomic_max(at, value)


@triton.jit
def flip(at, value):
    return tl.atomic_xor(at, value)


@triton.jit
def exchange(at, value):
    return tl.atomic_xchg(at, value)


@triton.jit
def fill_if_zero(at, value):
    return tl.atomic_cas(at, tl.zeros_like(value), value)


def check_update(how, join, dtype, size=128, arch=90):
    x = torch.randint(-9, 10, (3, size)).to(dtype)
    expected, before = [torch.randint(-1, 2, (size,)).to(dtype)], torch.empty_like(x)
    totals = expected[0].clone()
    for row in x:
        expected.append(join(expected[-1], row))
    opcodes = launch(update, 3, totals, x, before, HOW=how, SIZE=size, arch=arch)
    assert torch.equal(torch.cat([before, totals[None]]), torch.stack(expected))
    return [own for own in opcodes if own.startswith("atom.")]


@pytest.mark.parametrize(("size", "arch"), [(128, 90), (256, 90), (1024, 90), (1024, 80)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_atomic_sums_of_floats(dtype, size, arch):
    opcodes = check_update(add, torch.add, dtype, size, arch)
    is_vector = size > 128 and arch == 90 and dtype != torch.float64
    assert any(".v" in own for own in opcodes) == is_vector


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("how", "join"),
    [
        (add, torch.add),
        (largest, torch.maximum),
        (flip, torch.bitwise_xor),
        (exchange, lambda old, new: new),
        (fill_if_zero, lambda old, new: torch.where(old == 0, new, old)),
    ],
    ids=["add", "max", "xor", "xchg", "cas"],
)
def test_atomics_on_integers(how, join, dtype):
    assert check_update(how, join, dtype)


def test_the_atomic_maximum_of_floats():
    assert check_update(largest, torch.maximum, torch.float32)


@triton.jit
def convert(x, out):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


@pytest.mark.parametrize("whole", [torch.int8, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_become_integers_and_back(dtype, whole):
    x = torch.linspace(-127.4 * whole.is_signed, 127.4, 256).to(dtype)
    integers, again = torch.empty(256, dtype=whole), torch.empty_like(x)
    launch(convert, 1, x, integers)
    launch(convert, 1, integers, again)
    assert torch.equal(integers, x.to(whole))
    assert torch.equal(again, x.trunc())


@pytest.mark.parametrize(
    ("statement", "value"),
    [
        ("cvt.rzi.s8.f32 %r1, 0f43960000;", 127),  # 300
        ("cvt.rzi.s8.f32 %r1, 0fC3960000;", -128),
        ("cvt.rzi.u8.f32 %r1, 0fC3960000;", 0),
        ("cvt.rzi.s32.f32 %r1, 0f7FC00000;", 0),  # NaN
        ("cvt.rni.s8.f32 %r1, 0f40200000;", 2),  # 2.5
        ("cvt.rpi.f32.f32 %r1, 0f40200000;", 0x40400000),
        ("cvt.sat.f32.f32 %r1, 0f40200000;", 0x3F800000),
        ("popc.b32 %r1, 0x70001;", 4),
        ("clz.b32 %r1, 0x70001;", 13),
    ],
)
def test_roundings_limits_and_bit_counts(statement, value):
    assert by_hand(statement)[0] == [value] * 32


@triton.jit
def roots(x, out):
    at = tl.arange(0, 256)
    first = tl.load(x + at, eviction_policy="evict_last")
    second = tl.load(x + at, cache_modifier=".cg") + tl.load(x + at, volatile=True)
    tl.device_assert(first >= 0, "a negative value")
    tl.store(out + at, tl.sqrt_rn(first + second), cache_modifier=".cs")


def test_hints_change_no_value_and_an_assertion_stops_the_kernel():
    x, out = torch.arange(256.0), torch.full((256,), math.nan)
    launch(roots, 1, x, out, debug=True)
    torch.testing.assert_close(out, (3 * x).sqrt())
    with pytest.raises(PtxError, match="an assertion has failed"):
        launch(roots, 1, -x, out, debug=True)
