"""Times a training step of torchvision's networks before and after `tconv.convert`. Needs torchvision.

On a GPU the first steps race each pass against torch, unless the cache holds it; they are not timed. On a
CPU torch serves both sides, so the figures show tconv's own overhead and say nothing about its kernels.
`--compile` adds `torch.compile`, with Inductor and with tconv's backend. Inductor's time is the better of
two: with its defaults, and with the thresholds that the backend may raise. A model compiles for minutes.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

import tconv
from tconv.graphs.tailoring import RECOMPUTING

MODELS = ["mobilenet_v2", "convnext_tiny", "resnext50_32x4d"]
WARM_STEPS = 3


def timed_step(model: nn.Module, images: Tensor, **compiling: Any) -> Callable[[], float]:
    """A function that takes one step, and returns its wall time in milliseconds."""
    optimizer, on_gpu = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9), images.is_cuda
    labels = torch.zeros(len(images), dtype=torch.long, device=images.device)
    run = torch.compile(model, **compiling) if compiling else model

    def step() -> float:
        began = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=on_gpu):
            output = run(images)
            loss = F.cross_entropy(output, labels) if output.dim() == 2 else None
        # A part of a model has no loss, so its output stands in for its gradient.
        if loss is None:
            output.backward(output.detach())
        else:
            loss.backward()
        optimizer.step()
        if on_gpu:
            torch.cuda.synchronize(images.device)
        return 1e3 * (time.perf_counter() - began)

    return step


def compare(model: nn.Module, images: Tensor, steps: int, compiles: bool) -> list[tuple[float, ...]]:
    """The times before, after and compiled. They take turns, so that a drifting clock slows all."""
    tconv.convert(converted := copy.deepcopy(model))
    sides = [timed_step(model, images), timed_step(converted, images)]
    if compiles:
        ways: list[dict[str, Any]] = [
            {"backend": "inductor"},
            {"backend": "inductor", "options": RECOMPUTING},
            {"backend": "tconv"},
        ]
        sides += [timed_step(copy.deepcopy(model), images, **way) for way in ways]
        with tconv.warm_up():  # It compiles the kernels on all cores.
            sides[-1]()
    rounds = [[side() for side in sides] for _ in range(WARM_STEPS + steps)][WARM_STEPS:]
    times = list(zip(*rounds, strict=True))
    return [*times[:2], min(times[2:4], key=statistics.median), times[4]] if compiles else times


def part_of(model: nn.Module, path: str, images: Tensor) -> tuple[nn.Module, Tensor]:
    """A submodule, and the input that it gets."""
    part, inputs = model.get_submodule(path), []
    autocast = torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda)
    with part.register_forward_pre_hook(lambda _, given: inputs.append(given[0])), torch.no_grad(), autocast:
        model(images)
    return part, inputs[0]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, help="default: 128 on a GPU, 2 on a CPU")
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--layout", choices=["channels_last", "contiguous"], default="channels_last")
    parser.add_argument("--compile", action="store_true", help="also time Inductor, and tconv's backend")
    parser.add_argument("--part", metavar="PATH", help="time only this submodule, such as features.3")
    given = parser.parse_args(arguments)
    on_gpu = given.device.type == "cuda"
    batch = given.batch if given.batch is not None else 128 if on_gpu else 2
    if min(batch, given.size, given.steps) < 1:
        parser.error("--batch, --size and --steps must be at least 1")
    if given.device.type != "cpu" and not (on_gpu and torch.cuda.is_available()):
        parser.error(f"--device {given.device} is neither the CPU nor a GPU of this machine")
    if unknown := set(given.models) - set(torchvision.models.list_models(torchvision.models)):
        parser.error(f"torchvision has no classifier named {', '.join(sorted(unknown))}")

    torch.backends.cudnn.benchmark = True
    if on_gpu and (card := torch.cuda.get_device_name(given.device)).startswith("Simulated"):
        print(f"A rehearsal on the {card}: these figures are not timings of a GPU")
    elif on_gpu:
        print(f"GPU timing on {card}, bfloat16 autocast")
    else:
        print("CPU timing, float32: torch serves both sides, so this says nothing about tconv's kernels")
    print(f"torch {torch.__version__}, batch {batch}, {given.size} pixels, {given.layout}")
    print(f"Milliseconds a step: the median of {given.steps}, then the least and the most")
    headings = [("before", "after"), ("inductor", "backend")][: 1 + given.compile]
    print(f"{'model':20}", *(f"{a:>28}{b:>28}{f'{a} / {b}':>20}" for a, b in headings), sep="")
    layout = torch.channels_last if given.layout == "channels_last" else torch.contiguous_format
    images = torch.randn(batch, 3, given.size, given.size, device=given.device).to(memory_format=layout)
    for name in given.models:
        model = torchvision.models.get_model(name).to(given.device, memory_format=layout)
        if given.part and given.part not in dict(model.named_modules()):
            parser.error(f"{name} has no submodule {given.part}")
        model, input = part_of(model, given.part, images) if given.part else (model, images)
        times, row = compare(model, input, given.steps, given.compile), f"{name:20}"
        for pair in zip(times[::2], times[1::2], strict=True):
            cells = [
                f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})" for times in pair
            ]
            row += (
                f"{cells[0]:>28}{cells[1]:>28}{statistics.median(pair[0]) / statistics.median(pair[1]):20.2f}"
            )
        print(row, flush=True)


if __name__ == "__main__":
    main()
