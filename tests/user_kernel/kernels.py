"""Kernels as users write them, and the calls that the tests share."""

import torch
import triton
import triton.language as tl

import tconv

BLOCKS = {"BLOCK": [16, 32, 64]}


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    tl.static_assert(FAULT != "assert", "a fault")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n)
    if FAULT == "spoil":
        tl.store(x + at, values + 1, at < n)
    if FAULT != "idle":
        tl.store(out + at, values * 2 + (FAULT == "wrong"), at < n + (FAULT == "stray"))


@triton.jit
def add_to(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, at < n) + tl.load(x + at, at < n), at < n)


def grid_for(n):
    return lambda config: (triton.cdiv(n, config["BLOCK"]),)


def doubled(given):
    return {"out": given["x"] * 2}


def tuned(configs=BLOCKS, function=double, key=("n",), **options):
    return tconv.autotune(configs, key, **options)(function)


def faulty(*faults):
    """A config for each fault. The later ones are the faster."""
    return [triton.Config({"BLOCK": 8 << at, "FAULT": fault}) for at, fault in enumerate(faults)]


def run(kernel, n=100, dtype=torch.float32, device="cuda"):
    """Launches a kernel that doubles, checks it, and gives the BLOCK that served."""
    x = torch.randn(n, device=device).to(dtype)
    kept, out = x.clone(), torch.zeros_like(x)
    kernel[grid_for(n)](x, out, n)
    assert torch.equal(x, kept)
    assert torch.equal(out, x * 2)
    return kernel.best_config.kwargs["BLOCK"]


@triton.jit
def row_sums(x, out, width, BLOCK: tl.constexpr):
    """Drops the last tile unless BLOCK divides the width."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for step in range(width // BLOCK):
        sums += tl.load(x + tl.program_id(0) * width + step * BLOCK + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.sum(sums))


def sums_rightly(kernel, x):
    kernel[len(x),](x, out := torch.zeros(len(x), device=x.device), x.shape[1])
    return torch.allclose(out, x.float().sum(1), rtol=1e-4, atol=1e-4, equal_nan=True)


@triton.jit
def count_by_table(table, pool, done, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cells = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(cells + at, tl.load(cells + at, at < n) + 1, at < n)
    tl.atomic_add(done, 1)
