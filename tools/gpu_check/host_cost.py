"""Times what a layer costs the host of a GPU: `python -m tools.gpu_check.host_cost`.

The layers are so small that the GPU waits for the host. A layer's cost is the difference between a deep
stack and a shallow one, which leaves out the step's own. Prints a Markdown table.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

import tconv

SHALLOW, DEEP, CHANNELS = 2, 22, 32
WARM_STEPS = 3
SIDES = ("PyTorch", "tconv", "Inductor", "tconv's backend")


def stack(side: str, depth: int) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
    layers = (nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS, bias=False) for _ in range(depth))
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
    if side == "tconv":
        tconv.convert(model)
    backend = {"Inductor": "inductor", "tconv's backend": "tconv"}.get(side)
    return torch.compile(model, backend=backend, dynamic=False) if backend else model, list(
        model.parameters()
    )


def step(model: Callable[[Tensor], Tensor], weights: list[Tensor], x: Tensor, trains: bool) -> None:
    with torch.set_grad_enabled(trains):
        y = model(x)
    if trains:
        torch.autograd.grad(y, [x, *weights], x.detach())


def median_us(steps: Mapping[tuple[str, int, bool], Callable[[], None]], rounds: int) -> dict[object, float]:
    """The steps take turns, so that a drifting clock slows all."""
    times: dict[object, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, call in steps.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            call()
            times[name].append(1e6 * (time.perf_counter() - began))
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    tconv.configure(backend="triton")
    x = torch.randn(1, CHANNELS, 4, 4, device="cuda", dtype=torch.bfloat16)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    steps: dict[tuple[str, int, bool], Callable[[], None]] = {
        (side, depth, trains): functools.partial(step, *stack(side, depth), x, trains)
        for side in SIDES
        for depth in (SHALLOW, DEEP)
        for trains in (False, True)
    }
    for call in [*steps.values()] * WARM_STEPS:
        call()
    times = median_us(steps, rounds)
    print(f"The host's time for a depthwise layer on the {torch.cuda.get_device_name()}:\n")
    print("| Served by | Inference µs | Training µs |\n|---|--:|--:|")
    for side in SIDES:
        costs = (times[side, DEEP, trains] - times[side, SHALLOW, trains] for trains in (False, True))
        print(f"| {side} |", *(f"{cost / (DEEP - SHALLOW):.1f} |" for cost in costs))


if __name__ == "__main__":
    main()
