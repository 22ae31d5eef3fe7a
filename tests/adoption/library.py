"""Kernels that know nothing of tconv. Their timer reads the launch, so it also works in a worker."""

import math

import cudasim
import torch
import triton
import triton.language as tl

TIMINGS, WARPS = [], [4]


def timer(call, quantiles):
    """Fewer programs are faster, and so are 8 warps."""
    call()
    TIMINGS.append(launch := cudasim.launches[-1])
    return [math.prod(launch.grid) / (2 if WARPS[-1] == 8 else 1)] * 3


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def over(n):
    return lambda config: (triton.cdiv(n, config["BLOCK"]),)


@triton.jit
def plain(x, out, n, BLOCK: tl.constexpr):
    """It is wrong from a BLOCK of 64 on."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * (2 + BLOCK // 64), at < n)


plain.add_pre_run_hook(lambda *arguments, num_warps=4, **keywords: WARPS.append(num_warps))


def tuned(sizes=(16, 32, 64), **options):
    return triton.autotune(blocks(*sizes), ["n"], **{"do_bench": timer} | options)(plain)


twice = tuned()


@triton.jit
def partial_sums(x, parts, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(parts + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0)))


def randn(*shape):
    return torch.randn(shape).cuda()


def doubled(kernel, x, **keywords):
    kernel[over(len(x))](x, out := torch.empty_like(x), len(x), **keywords)
    return out


def served(kernel, n=100, **keywords):
    """Checks a launch. Gives its number of programs and its warps."""
    x = randn(n)
    assert doubled(kernel, x, **keywords).equal(2 * x)
    launch = next(launch for launch in reversed(cudasim.launches) if launch.kernel == "plain")
    return launch.grid[0], WARPS[-1]
