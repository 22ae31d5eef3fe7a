"""Times what a warm call costs the host: `python -m tools.launch_cost`. Needs g++, and no GPU.

Kernels go to cudasim's driver, which is told to run nothing. Prints Markdown
tables, and exits with status 1 if a goal is missed.
"""

import functools
import os
import sys
import tempfile
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch._inductor import test_operators

import tconv
from tconv.hardware import gpu
from tconv.launch import driver, triton_api
from tconv.launch.plan import Plan
from tconv.ops import task_of
from tconv.ops.conv.problem import ConvProblem
from tconv.ops.user_kernel import widening
from tconv.runtime import eligibility, plan_cache
from tconv.runtime.decision import Decision
from tconv.tuning import waiting
from tconv.version import library_versions
from tconv.workloads.workload import parse_layer
from tools import cudasim
from tools.cudasim import command

ROUNDS, CALLS = 150, 100
SHALLOW, DEEP = 2, 12
MOST_LAUNCH_US, MOST_PUBLIC_LAUNCH_US, MOST_COMPILED_US = 10, 30, 20
WITH_SILU = "`tconv.conv2d` with SiLU"
NUMBERS = (1, 8, 4, 4, 4, 4, 128, 1, 32, 8, 9, 3, 1, 128, 1, 32, 8, 3, 3)


@triton.jit
def plain(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    n: tl.tensor,
    c: tl.tensor,
    h: tl.tensor,
    v: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    x0: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    x3: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    y0: tl.tensor,
    y1: tl.tensor,
    y2: tl.tensor,
    y3: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """Has the 23 arguments of a typical convolution kernel."""
    tl.store(y, tl.load(x))


def bare_function(launch: Callable[..., object]) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    class Bare(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
            ctx.save_for_backward(x, w)
            y = x.new_empty_strided((1, 8, 4, 4), (128, 1, 32, 8))
            launch(x, w, bias, y, *NUMBERS)
            return y

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            x, w = ctx.saved_tensors
            results = torch.empty_like(x), torch.empty_like(w), w.new_empty(8)
            for result in results[:2]:
                launch(x, w, gradient, result, *NUMBERS)
            return results

    return Bare.apply


def least_us(calls: Mapping[str, Callable[[], object]], number: int = CALLS) -> dict[str, float]:
    best = dict.fromkeys(calls, float("inf"))
    with cudasim.dry_run():
        for _ in range(ROUNDS):
            for name, call in calls.items():
                best[name] = min(best[name], timeit.timeit(call, number=number) / number * 1e6)
    return best


def require_launches(count: int, name: str, call: Callable[[], object]) -> None:
    """So that a row times what it says, and not a fallback."""
    cudasim.launches.clear()
    call()
    assert len(cudasim.launches) == count, f"{name} made {len(cudasim.launches)} launches, not {count}"


def tuned_launches() -> dict[str, float]:
    """A warm launch of one kernel under each decorator. Both search, by a timer that reads no clock."""
    configs = [triton.Config({"B": size}) for size in (3, 4)]
    x, y = torch.ones(8, device="cuda"), torch.empty(8, device="cuda")
    calls: dict[str, Callable[[], object]] = {"`kernel[grid]` alone": lambda: plain[1,](x, x, x, y, *NUMBERS)}
    decorators: dict[str, Any] = {"`triton.autotune`": triton.autotune, "`tconv.autotune`": tconv.autotune}
    for name, decorator in decorators.items():
        kernel = decorator(configs, ["n", "c", "h"], do_bench=lambda call, quantiles: [1.0] * 3)(plain)
        calls[name] = functools.partial(lambda tuned: tuned[1,](x, x, x, y, *NUMBERS[:-1]), kernel)
        calls[name]()
        require_launches(1, name, calls[name])
    return least_us(calls)


def adopted_launches() -> list[dict[str, float]]:
    """A warm launch before `tconv.adopt` and after. They take turns, as in `least_us`."""
    configs = [triton.Config({"B": size}) for size in (3, 4)]
    tuned = triton.autotune(configs, ["n", "c", "h"], do_bench=lambda call, quantiles: [1.0] * 3)(plain)
    x, y = torch.ones(8, device="cuda"), torch.empty(8, device="cuda")
    widened = triton.jit(plain.fn)
    calls: dict[str, Callable[[], object]] = {
        "under `triton.autotune`": lambda: tuned[1,](x, x, x, y, *NUMBERS[:-1]),
        "with no autotuner": lambda: plain[1,](x, x, x, y, *NUMBERS),
        "with no autotuner, but entries from `--wider`": lambda: widened[1,](x, x, x, y, *NUMBERS),
    }
    rounds = []
    for switch in (tconv.release, tconv.adopt) * 2:
        tuned.cache.clear()  # Or Triton's winner would count as the user's.
        switch()
        for name, call in calls.items():
            with mock.patch.object(widening, "has_winners", return_value="--wider" in name):
                call()
            require_launches(1, name, call)
        rounds.append(least_us(calls))
    tconv.release()
    return [{name: min(own[name] for own in rounds[side::2]) for name in calls} for side in (0, 1)]


def depthwise_launch(problem: ConvProblem) -> Callable[[], object]:
    """The default kernel's launch, without the allocation of its result."""
    info = gpu.describe(device := torch.device("cuda", 0))
    plan = Plan(problem, task_of(problem).default(info), info, device)
    present = [spec for spec in problem.tensors if spec.is_present]
    (launcher,) = plan._launchers
    room = torch.zeros(max(spec.elements for spec in present), dtype=problem.dtype, device=device)
    return functools.partial(launcher, [room] * len(problem.tensors))


def depthwise_launches() -> dict[str, float]:
    """As on NVIDIA's GPUs, and as on AMD's."""
    calls = {}
    for side in (3, 7):
        sizes = {"input": [1, 32, 28, 28], "weight": [32, 1, side, side], "groups": 32, "bias": True}
        problem = parse_layer(sizes | {"layout": "channels_last"}).problem("forward")
        calls[f"{side}x{side}"] = depthwise_launch(problem)
        with mock.patch.object(driver, "launcher", triton_api.launcher):
            calls[f"{side}x{side}, by Triton's launcher"] = depthwise_launch(problem)
    for name, call in calls.items():
        require_launches(1, name, call)
    return least_us(calls)


def warm_calls() -> list[dict[str, float]]:
    """Each call's time: alone, with `backward`, and with `autograd.grad`."""
    x, w, bias = (torch.randn(shape).to("cuda", torch.bfloat16) for shape in ((1, 8, 4, 4), (8, 1, 3, 3), 8))
    x = x.contiguous(memory_format=torch.channels_last)
    x, w, bias = (tensor.requires_grad_() for tensor in (x, w, bias))
    # On the CPU, and so small that torch's convolution does next to no arithmetic.
    tiny, one = (torch.randn(shape, requires_grad=True) for shape in ((1, 1, 4, 4), (1, 1, 3, 3)))
    leaves_by_channels = {8: (x, w, bias), 1: (tiny, one)}
    cached, binder = map(bare_function, (plain[1,](x, w, bias, x, *NUMBERS)[1, 1, 1], plain[1,]))
    on_kernels: dict[str, Callable[[], Tensor]] = {
        "bare Function, cached launch": lambda: cached(x, w, bias),
        "bare Function, `kernel[grid]`": lambda: binder(x, w, bias),
        "`tconv.conv2d`": lambda: tconv.conv2d(x, w, bias, (1, 1), (1, 1), (1, 1), 8),
        WITH_SILU: lambda: tconv.conv2d(x, w, bias, (1, 1), (1, 1), (1, 1), 8, activation="silu"),
    }
    calls = on_kernels | {
        "tiny `F.conv2d`": lambda: F.conv2d(tiny, one, None, 1, 1),
        "the same through the CPU fallback": lambda: tconv.conv2d(tiny, one, None, 1, 1),
        "tiny `F.conv_transpose2d`": lambda: F.conv_transpose2d(tiny, one, None, 1, 1),
        "the same where torch has won": lambda: tconv.conv_transpose2d(tiny, one, None, 1, 1),
    }

    def with_backward(call: Callable[[], Tensor], by_grad: bool) -> Callable[[], object]:
        output = call()
        leaves, gradient = leaves_by_channels[output.shape[1]], torch.ones_like(output)

        def backward() -> None:
            call().backward(gradient)
            for leaf in leaves:
                leaf.grad = None

        return (lambda: torch.autograd.grad(call(), leaves, gradient)) if by_grad else backward

    # The last call's first step takes the path of GPU tensors whose every pass torch has won.
    with (
        mock.patch.object(plan_cache, "select", return_value=Decision(None, "torch has won")),
        mock.patch.object(eligibility, "serves_at", return_value=True),
    ):
        with_backward(calls["the same where torch has won"], by_grad=False)()
    for name, call in calls.items():
        with_backward(call, by_grad=False)()
        require_launches(int(name in on_kernels), name, call)
    # SiLU's gradient is an operator of torch's, which here would time the simulator.
    trained = [name for name in calls if name != WITH_SILU]
    steps = ({name: with_backward(calls[name], way) for name in trained} for way in (False, True))
    return [least_us(calls), *map(least_us, steps)]


def compiled_steps() -> dict[str, float]:
    """A layer's share of a compiled step, and that of as many launches of Inductor's own kernels.

    Each is the difference between a deep stack and a shallow one, which leaves out the step's own cost.
    """
    x = torch.randn(1, 8, 4, 4, device="cuda", dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    weights = [torch.randn(8, 1, 3, 3).to("cuda", torch.bfloat16).requires_grad_() for _ in range(DEEP)]
    scales = [torch.randn_like(x).requires_grad_() for _ in range(DEEP)]

    def layers(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        for weight in weights:
            x = F.conv2d(x, weight, None, 1, 1, 1, 8)
        return x

    def products(x: Tensor, scales: Sequence[Tensor]) -> Tensor:
        for scale in scales:
            x = test_operators.realize(x * scale)
        return x

    def step(stack: Callable[..., Tensor], leaves: Sequence[Tensor]) -> None:
        torch.autograd.grad(stack(x, leaves), [x, *leaves], x.detach())

    calls: dict[str, Callable[[], object]] = {}
    launches = {}
    x.requires_grad_()
    for name, function, leaves in (("tconv", layers, weights), ("Inductor", products, scales)):
        stack = torch.compile(function, backend="tconv", dynamic=False, options={"max_fusion_size": 1})
        for depth in (SHALLOW, DEEP):
            calls[f"{name} {depth}"] = call = functools.partial(step, stack, leaves[:depth])
            call()
            cudasim.launches.clear()
            call()
            assert all(
                launch.kernel.startswith("triton_") == (name != "tconv") for launch in cudasim.launches
            )
            launches[f"{name} {depth}"] = len(cudasim.launches)
    times = least_us(calls, CALLS // 10)
    ours, theirs, our_launches, their_launches = (
        (figures[f"{name} {DEEP}"] - figures[f"{name} {SHALLOW}"]) / (DEEP - SHALLOW)
        for figures in (times, launches)
        for name in ("tconv", "Inductor")
    )
    assert our_launches >= 3 and their_launches >= 1, launches
    return {
        f"a depthwise layer, {our_launches:g} launches": ours,
        f"{our_launches:g} launches of Inductor's own kernels": theirs / their_launches * our_launches,
    }


def print_table(headings: Sequence[str], *columns: Mapping[str, float]) -> None:
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * len(columns)}")
    for name in columns[0]:
        print(f"| {name} |", *(f"{column[name]:.1f} |" if name in column else "|" for column in columns))
    print()


def measure() -> bool:
    """Whether every goal is met."""
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)  # Waking a device's thread would drown the differences.
    depthwise = depthwise_launches()
    # After those, so that it hides no warning of tconv's kernels. Triton 3.9 asks for it for `plain`.
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"
    print(f"With torch {library_versions()['torch']} and Triton {library_versions()['triton']}:\n")
    headings = ("Warm call, with gradients", "Forward µs", "With `backward` µs", "With `grad` µs")
    print_table(headings, *(calls := warm_calls()))
    print_table(("Warm launch of that kernel", "µs"), tuned := tuned_launches())
    before, after = adopted_launches()
    print_table(("Warm launch of that kernel", "Before `adopt` µs", "After µs"), before, after)
    adoption = max(after[name] / before[name] for name in before)
    print_table(("Warm launch of a depthwise kernel", "µs"), depthwise)
    print_table(("Compiled, forward and backward", "µs"), compiled := compiled_steps())
    layer, inductors = compiled.values()
    bare, jit, ours, _, alone, fallback, *_ = calls[0].values()
    (_, tritons, tconvs), added = tuned.values(), fallback - alone
    launch, public = max(depthwise["3x3"], depthwise["7x7"]), max(depthwise.values())
    goals = [
        (
            ours <= 1.5 * bare,
            f"`tconv.conv2d` costs {ours / bare:.2f} times the cached launch",
            "at most 1.5",
        ),
        (ours < jit, f"It costs {ours / jit:.2f} times `kernel[grid]`", "under 1"),
        (
            added <= max(5, alone / 2),
            f"The fallback adds {added:.1f} µs",
            "at most 5, or half of the tiny call",
        ),
        (
            tconvs <= tritons,
            f"`tconv.autotune` costs {tconvs / tritons:.2f} times `triton.autotune`",
            "at most 1",
        ),
        (adoption <= 1.1, f"An adopted kernel costs up to {adoption:.2f} times what it did", "at most 1.1"),
        (launch <= MOST_LAUNCH_US, f"A depthwise launch costs {launch:.1f} µs", f"at most {MOST_LAUNCH_US}"),
        (
            public <= MOST_PUBLIC_LAUNCH_US,
            f"By Triton's launcher, {public:.1f} µs",
            f"at most {MOST_PUBLIC_LAUNCH_US}",
        ),
        (
            layer <= max(MOST_COMPILED_US, 2 * inductors),
            f"A compiled layer's step costs {layer:.1f} µs, {layer / inductors:.2f} times Inductor's own",
            f"at most {MOST_COMPILED_US} µs, or 2 times",
        ),
    ]
    for is_met, figure, goal in goals:
        print(f"- {figure} (goal: {goal}){'.' if is_met else ': MISSED.'}")
    return all(is_met for is_met, _, _ in goals)


if __name__ == "__main__":
    if not cudasim.is_active():
        command.restart()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CUDASIM_TORCH_CONV_US"] = "500"  # So that the kernels win their races.
        tconv.configure(cache=folder)
        waiting._is_explained.set()  # That a first call compiles is no news here.
        sys.exit(not measure())
