"""Holds the tool to kernels whose values, counts and faults are known: python -m tools.ptxrun.selftest"""

import functools
import inspect
import math
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tconv.launch.triton_api.compiler import TYPES
from tconv.runtime.eligibility import KERNEL_DTYPES
from tools.ptxrun import BuildError, Counts, Pointer, PtxError, parse, run


@triton.jit
def add(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, n: tl.tensor, STRIDE: tl.constexpr, MASKED: tl.constexpr
) -> None:
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    mask = at < n if MASKED else None
    tl.store(out + at, tl.load(x + at * STRIDE, mask) + tl.load(y + at, mask), mask)


@triton.jit
def softmax(x: tl.tensor, out: tl.tensor, n: tl.tensor) -> None:
    at, mask = tl.program_id(0) * n + tl.arange(0, 512), tl.arange(0, 512) < n
    row = tl.load(x + at, mask, -math.inf).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, powers / tl.sum(powers, 0), mask)


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    depth: tl.tensor,
    STEP: tl.constexpr,
    TURNED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """[rows, depth] @ [depth, 64]. If TURNED, both operands lie transposed."""
    row, column = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    sums = tl.zeros((64, 64), out.dtype.element_ty)
    for start in range(0, depth, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a + (row + k[None, :] * 128 if TURNED else row * depth + k[None, :]))
        right = tl.load(b + (k[:, None] + column * depth if TURNED else k[:, None] * 64 + column))
        sums = tl.dot(left, right, sums, PRECISION, out_dtype=sums.dtype)
    tl.store(out + row * 64 + column, sums)


def launch(
    kernel: Any, programs: int, *values: Any, arch: int = 90, edit: Any = str, **constants: Any
) -> Counts:
    """Every argument is declared to be a multiple of 16. `edit` may spoil the PTX."""
    types = ["*" + TYPES[value.dtype] if isinstance(value, Tensor) else "i32" for value in values]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    hints = {(position,): [["tt.divisibility", 16]] for position in range(len(values))}
    binary = triton.compile(ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", arch, 32))
    arguments = [Pointer(value) if isinstance(value, Tensor) else value for value in values]
    return run(parse(edit(binary.asm["ptx"])), programs, arguments, binary.metadata.shared).counts


def by_hand(body: str) -> tuple[list[int], Counts]:
    """One warp, with its lane in %r0 and 4 KB of shared memory. Returns each lane's %r1."""
    out = torch.zeros(32, dtype=torch.int32)
    ptx = f""".entry by_hand(.param .u64 out, .param .u64 scratch, .param .u64 more) .reqntid 32 {{
        .reg .b32 %r<9>; .reg .b64 %rd<2>; .reg .pred %p<2>; mov.u32 %r0, %tid.x; {body}
        ld.param.b64 %rd0, [out]; mad.wide.u32 %rd1, %r0, 4, %rd0; st.global.b32 [%rd1], %r1;\n}}"""
    counts = run(parse(ptx), 1, [Pointer(out)], 4096).counts
    return out.tolist(), counts


def refuses(reason: str, action: Callable[[], object]) -> None:
    try:
        action()
    except PtxError as error:
        assert reason in str(error), error
    else:
        raise AssertionError(f"no fault for: {reason}")


def multiply(
    dtype: torch.dtype, step: int = 32, turned: bool = False, tf32: bool = False, **more: Any
) -> bool:
    """Whether the product is exact, as it must be for small whole numbers."""
    a, b = torch.randint(-8, 9, (128, 256)).to(dtype), torch.randint(-8, 9, (256, 64)).to(dtype)
    out = torch.full((128, 64), math.nan, dtype=torch.promote_types(dtype, torch.float32))
    operands = [side.T.contiguous() if turned else side for side in (a, b)]
    counts = launch(
        matmul, 2, *operands, out, 256, STEP=step, TURNED=turned, PRECISION="tf32" if tf32 else "ieee", **more
    )
    assert counts.multiply_adds == (0 if dtype == torch.float32 and not tf32 else 128 * 256 * 64)
    return torch.equal(out.double(), a.double() @ b.double())


def test_sums_are_torchs_to_the_bit() -> None:
    for dtype in KERNEL_DTYPES:
        x, y, out = torch.randn(3, 2000, dtype=dtype)
        launch(add, 2, x, y, out, 2000, STRIDE=1, MASKED=True)
        assert torch.equal(out, x + y), dtype


def test_softmax() -> None:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        x, out = torch.randn(2, 3, 400, dtype=dtype)
        launch(softmax, 3, x, out, 400)
        torch.testing.assert_close(out, x.double().softmax(1).to(dtype))


def test_products_in_each_dtype() -> None:
    for arch in (80, 90):
        assert all(multiply(dtype, arch=arch) for dtype in KERNEL_DTYPES)
        assert multiply(torch.float32, tf32=True, arch=arch)


def test_products_in_each_swizzle_and_order() -> None:
    assert multiply(torch.bfloat16, turned=True, arch=80)
    assert all(
        multiply(torch.bfloat16, step, turned) for step, turned in ((16, False), (64, False), (64, True))
    )


def test_a_missing_wait_or_barrier_shows() -> None:
    for arch in (80, 90):
        for missing in (r"cp\.async\.wait_group.*", r"bar(rier)?\.sync.*"):
            try:
                assert not multiply(torch.bfloat16, arch=arch, edit=functools.partial(re.sub, missing, ""))
            except PtxError as error:
                assert "race" in str(error)


def test_faults() -> None:
    x, y, out = (torch.randn(2001) for _ in range(3))
    refuses("misaligned", lambda: launch(add, 2, x[1:], y, out, 2000, STRIDE=1, MASKED=True))
    refuses("out of bounds", lambda: launch(add, 2, x, y, out, 2000, STRIDE=1, MASKED=False))
    refuses("of shared memory", lambda: by_hand("ld.shared.b32 %r1, [global_smem+4096];"))
    refuses("misaligned", lambda: by_hand("ld.shared.v2.b32 {%r1, %r2}, [global_smem+4];"))
    refuses("not supported", lambda: by_hand("add.sat.s32 %r1, %r0, 1;"))
    refuses("not supported", lambda: by_hand("mov.u32 %r1, %clock;"))
    refuses("part of the warp", lambda: by_hand("setp.lt.u32 %p0, %r0, 5; @%p0 bar.sync 0;"))


def test_a_fault_names_its_line_of_python() -> None:
    x, y, out = (torch.randn(2001) for _ in range(3))
    lines, first = inspect.getsourcelines(add.fn)
    line = f"selftest.py:{first + len(lines) - 1})"
    refuses(line, lambda: launch(add, 2, x[1:], y, out, 2000, STRIDE=1, MASKED=True))


def test_coalescing() -> None:
    x, y, out = torch.randn(2048 * 32), torch.randn(2048), torch.empty(2048)
    dense = launch(add, 2, x, y, out, 2048, STRIDE=1, MASKED=True)
    assert (dense.load_requests, dense.load_sectors, dense.load_lines, dense.block_sectors) == (
        32,
        512,
        128,
        512,
    )
    assert (dense.store_requests, dense.store_sectors, dense.wavefronts) == (16, 256, 192)
    strided = launch(add, 2, x, y, out, 2048, STRIDE=32, MASKED=True)
    assert (strided.load_sectors, strided.load_lines) == (2048 + 256, 2048 + 64)
    assert torch.equal(out, x[::32] + y)


def test_bank_conflicts() -> None:
    word, vector = "b32 %r1", "v4.b32 {%r1, %r2, %r3, %r4}"
    cases = [
        (word, 0, 1),
        (word, 4, 1),
        (word, 8, 2),
        (word, 128, 32),
        (word, 124, 1),
        (vector, 16, 4),
        (vector, 32, 8),
    ]
    for load, step, wavefronts in cases:
        _, counts = by_hand(f"mad.lo.s32 %r5, %r0, {step}, global_smem; ld.shared.{load}, [%r5];")
        assert counts.shared_wavefronts == wavefronts, (load, step)


def test_lanes_that_diverge_meet_again() -> None:
    loop = "mov.b32 %r2, 0; $again: add.s32 %r2, %r2, 3; setp.lt.u32 %p0, %r2, %r0; @%p0 bra $again;"
    values, _ = by_hand(loop + "shfl.sync.bfly.b32 %r1, %r2, 1, 31, -1;")
    assert values == [max(math.ceil((lane ^ 1) / 3), 1) * 3 for lane in range(32)]


def test_bit_fields() -> None:
    for statement, value in {
        "bfe.s32 %r1, 0x60, 5, 2;": -1,
        "bfe.u32 %r1, -1, 28, 8;": 15,
        "bfi.b32 %r1, 0x1f, 0x1001, 4, 4;": 0x10F1,
        "prmt.b32 %r1, 0x33228100, 0x77665544, 0x4927U;": 0x44FF2277,
        "shr.s32 %r1, -8, 40;": -1,
        "mul.hi.u32 %r1, -1, 6;": 5,
        "add.s16x2 %r1, 0x0001ffff, 0x0002ffff;": 0x3FFFE,
        "setp.gt.f16x2 %p0|%p1, 0x3c00bc00, 0; selp.b32 %r2, 1, 0, %p0; selp.b32 %r1, 2, %r2, %p1;": 2,
    }.items():
        assert by_hand(statement)[0] == [value] * 32, statement


TESTS = {name: test for name, test in globals().items() if name.startswith("test_")}


def main() -> None:
    torch.manual_seed(0)
    try:
        for name, test in TESTS.items():
            test()
            print("passed", name, flush=True)
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
