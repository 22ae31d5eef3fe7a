"""A training step of other people's kernels, which knows nothing of tconv. Prints its figures as JSON."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

Step = Callable[[], list[Tensor]]


@triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 2048)], ["n"])
@triton.jit
def scaled(x, out, n, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def one_kernel(tokens: int, heads: int) -> Step:
    x = torch.randn(tokens * heads * 128).cuda()

    def step() -> list[Tensor]:
        scaled[lambda config: (triton.cdiv(len(x), config["BLOCK"]),)](x, out := torch.empty_like(x), len(x))
        return [out]

    return step


def gated_delta_rule(tokens: int, heads: int) -> Step:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    shape = (1, tokens, heads, 128)
    q, k = (F.normalize(torch.randn(shape), dim=-1).bfloat16() for _ in range(2))
    v, gradient = (torch.randn(shape).bfloat16().cuda() for _ in range(2))
    g, beta = F.logsigmoid(torch.randn(shape[:3]) + 4), torch.rand(shape[:3]).bfloat16()
    leaves = [tensor.cuda().requires_grad_() for tensor in (q, k, v, g, beta)]

    def step() -> list[Tensor]:
        output, _ = chunk_gated_delta_rule(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, gradient)]

    return step


LAYERS = {"one_kernel": one_kernel, "gated_delta_rule": gated_delta_rule}


def once(launch: Callable[[], object], quantiles: object) -> list[float]:
    launch()
    return [1.0] * 3


def seconds_of(step: Step, count: int) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layer", choices=LAYERS)
    for name in ("tokens", "heads", "steps"):
        parser.add_argument(name, type=int)
    parser.add_argument("results", help="the file for the step's tensors")
    given = parser.parse_args()
    torch.manual_seed(0)
    if given.steps == 1:  # A rehearsal. Triton's timer would launch each config thousands of times.
        scaled.do_bench = once
    step = LAYERS[given.layer](given.tokens, given.heads)
    first = seconds_of(step, 1)
    peak = torch.cuda.max_memory_allocated()
    later = statistics.median(seconds_of(step, given.steps) for _ in range(given.steps))
    torch.save([tensor.cpu() for tensor in step()], given.results)
    print(json.dumps({"first": first, "later": later, "peak": peak, "has_optuna": "optuna" in sys.modules}))


if __name__ == "__main__":
    # No other process could import a kernel of `__main__`.
    from tools.gpu_check import adopted_layers

    adopted_layers.main()
