"""Times what a warm call costs the host: `python -m tools.launch_cost`. Needs no GPU.

Kernels go through Triton's real launcher to a stand-in driver that runs nothing. Prints a Markdown
table, and exits with status 1 if a goal is missed.
"""

import ctypes
import functools
import os
import sys
import tempfile
import timeit
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

import tconv
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.launch.plan import Plan
from tconv.settings import Options
from tconv.tuning import policy
from tconv.tuning.task import OfflineTask
from tconv.version import library_versions
from tools import stand_in_driver

ROUNDS, CALLS = 150, 100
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


def on_the_stand_in(
    backend_serves: str,
) -> tuple[AbstractContextManager[object], AbstractContextManager[object]]:
    """Has the calls that are first made in this block take the path of GPU tensors with a cached winner."""

    def run_for(task: OfflineTask[Plan], where: torch.device, options: Options) -> tuple[Plan | None, bool]:
        device = target("sm_90")
        if backend_serves == "torch":
            return None, True
        return task.bind(task.default(device), device, torch.device("cuda", 0)), True

    return mock.patch.object(policy, "run_for", run_for), mock.patch.object(gpu, "is_gpu", lambda where: True)


def least_us(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            best[name] = min(best[name], timeit.timeit(call, number=CALLS) / CALLS * 1e6)
    return best


def tuned_launches(library: ctypes.CDLL) -> dict[str, float]:
    """A warm launch of one kernel under each decorator. Both search, by a timer that reads no clock."""
    configs, x = [triton.Config({"B": own}) for own in (3, 4)], torch.zeros(8)
    launches, calls = stand_in_driver.launch_counter(library), {}
    decorators: dict[str, Any] = {"`triton.autotune`": triton.autotune, "`tconv.autotune`": tconv.autotune}
    for name, decorator in decorators.items():
        kernel = decorator(configs, ["n", "c", "h"], do_bench=lambda call, quantiles: [1.0] * 3)(plain)
        calls[name] = functools.partial(lambda own: own[1,](x, x, x, x, *NUMBERS[:-1]), kernel)
        with (
            mock.patch.object(gpu, "current", lambda: x.device),
            mock.patch.multiple(
                gpu, describe=lambda where: target("sm_90"), is_capturing=lambda where: False
            ),
        ):
            calls[name]()
        launches.value = 0
        calls[name]()
        assert launches.value == 1, name
    return least_us({"`kernel[grid]` alone": lambda: plain[1,](x, x, x, x, *NUMBERS), **calls})


def measure() -> None:
    library = stand_in_driver.activate()
    torch.set_num_threads(1)
    x = torch.randn(1, 8, 4, 4).bfloat16().contiguous(memory_format=torch.channels_last).requires_grad_()
    w, bias = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((8, 1, 3, 3), (8,)))
    # So small that torch's convolution does next to no arithmetic.
    tiny, one = (torch.randn(shape, requires_grad=True) for shape in ((1, 1, 4, 4), (1, 1, 3, 3)))
    compiled = plain[1,](x, w, bias, x, *NUMBERS)
    cached, binder = bare_function(compiled[1, 1, 1]), bare_function(plain[1,])
    calls: dict[str, Callable[[], Tensor]] = {
        "bare Function, cached launch": lambda: cached(x, w, bias),
        "bare Function, `kernel[grid]`": lambda: binder(x, w, bias),
        "`tconv.conv2d`": lambda: tconv.conv2d(x, w, bias, (1, 1), (1, 1), (1, 1), 8),
        "`tconv.conv2d` with SiLU": lambda: tconv.conv2d(
            x, w, bias, (1, 1), (1, 1), (1, 1), 8, activation="silu"
        ),
        "tiny `F.conv2d`": lambda: F.conv2d(tiny, one, None, 1, 1),
        "the same through the CPU fallback": lambda: tconv.conv2d(tiny, one, None, 1, 1),
        "the same where torch has won": lambda: tconv.conv2d(tiny, one, None, 1, (1, 1)),
    }
    for serves, names in (("triton", list(calls)[2:4]), ("torch", list(calls)[6:])):
        first, second = on_the_stand_in(serves)
        with first, second:
            for name in names:
                output = calls[name]()
                output.backward(torch.ones_like(output))
    launches = stand_in_driver.launch_counter(library)
    for name, call in calls.items():
        launches.value = 0
        assert call().requires_grad
        assert launches.value == (name in list(calls)[:4]), name

    def with_backward(call: Callable[[], Tensor], by_grad: bool) -> Callable[[], object]:
        output = call()
        leaves, gradient = (x, w, bias) if output.shape == x.shape else (tiny, one), torch.ones_like(output)

        def backward() -> None:
            call().backward(gradient)
            for leaf in leaves:
                leaf.grad = None

        return (lambda: torch.autograd.grad(call(), leaves, gradient)) if by_grad else backward

    best = least_us(calls)
    both, by_grad = (
        least_us({name: with_backward(call, way) for name, call in calls.items()}) for way in (False, True)
    )
    bare, jit, ours, _, alone, fallback, _ = best.values()
    print(f"With torch {library_versions()['torch']} and Triton {library_versions()['triton']}:\n")
    print(
        "| Warm call, with gradients | Forward µs | With `backward` µs | With `grad` µs |\n|---|--:|--:|--:|"
    )
    print(
        *(f"| {name} | {best[name]:.1f} | {both[name]:.1f} | {by_grad[name]:.1f} |" for name in calls),
        sep="\n",
    )
    tuned = tuned_launches(library)
    print("\n| Warm launch of that kernel | µs |\n|---|--:|")
    print(*(f"| {name} | {time:.1f} |" for name, time in tuned.items()), sep="\n")
    _, tritons, tconvs = tuned.values()
    goals = {
        f"`tconv.conv2d` costs {ours / bare:.2f} times the cached launch (goal: at most 1.5)": ours
        <= 1.5 * bare,
        f"It costs {ours / jit:.2f} times `kernel[grid]` (goal: under 1)": ours < jit,
        f"The fallback adds {fallback - alone:.1f} µs (goal: at most 5, or half of the tiny call)": fallback
        - alone
        <= max(5, alone / 2),
        f"`tconv.autotune` costs {tconvs / tritons:.2f} times `triton.autotune` (goal: at most 1)": tconvs
        <= tritons,
    }
    print("", *(f"- {goal}{'.' if is_met else ': MISSED.'}" for goal, is_met in goals.items()), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TCONV_CACHE"] = str(Path(folder, "cache"))
        report = stand_in_driver.run("from tools.launch_cost import measure; measure()", Path(folder))
    print(report, end="")
    sys.exit("MISSED" in report)
