"""Counts the bytes that a step moves under Inductor and under backend="tconv". A count is not a timing.

It runs on the simulator, where Inductor makes the schedule that it would on an H100. Every kernel is taken to
win its race, with its default config. Needs torchvision and timm.

With `--block` it counts the passes of one inverted residual, beside what their PTX loads and stores.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
import torchvision

import tconv
from tconv.graphs import backend, choosing
from tconv.graphs.rewriting import FusedCall
from tconv.graphs.tailoring import RECOMPUTING
from tconv.hardware.device import target
from tconv.launch.plan import fitted_launches
from tconv.ops import task_of
from tconv.runtime.layer import Layer
from tconv.workloads import workload
from tools import cudasim
from tools.cudasim import command
from tools.inductor_schedule import Schedule, schedule
from tools.ptxrun import traffic
from tools.ptxrun.executor import SECTOR_BYTES

ONE_DEPTHWISE = "resnet50_with_one_depthwise_layer"
MODELS = ["mobilenet_v2", "timm/efficientnet_b0", "timm/mobilenetv4_conv_medium", "convnext_tiny"]
MODELS += ["resnext50_32x4d", ONE_DEPTHWISE]
FUSED_LAYERS = Path(__file__).parents[1] / "kernels" / "mobilenet_v2_fused.json"
BLOCK = ("expanding_c24_144_i56", "depthwise_c144_s1_i56", "projecting_c144_24_i56")
CARD = target("sm_90")


def create(name: str) -> Any:
    if name == ONE_DEPTHWISE:
        model = torchvision.models.resnet50()
        model.layer3[1].conv2 = torch.nn.Conv2d(256, 256, 3, padding=1, groups=256, bias=False)
        return model
    is_timms = name.startswith("timm/")
    return timm.create_model(name.removeprefix("timm/")) if is_timms else torchvision.models.get_model(name)


def running_passes(layer: Layer) -> list[str]:
    """If kernels win them all."""
    return [
        name for name in layer.passes if not any(name in layer.replaced_by(other) for other in layer.passes)
    ]


def launched_bytes(problem: Any) -> tuple[int, int]:
    """What the kernels of a pass read and write: each of their tensors once, partial sums and copies too."""
    launches = fitted_launches(problem, task_of(problem).default(CARD), CARD)
    specs = [spec for launch in launches for spec in launch.tensors]
    reads, writes = (
        [spec for spec in specs if (spec.access == "read") == is_read] for is_read in (True, False)
    )
    return _bytes(reads), _bytes(writes)


def _bytes(specs: Any) -> int:
    return sum(spec.elements * spec.dtype.itemsize for spec in specs if spec.is_present)


def with_tconv(model: Any, images: torch.Tensor, training: bool) -> tuple[Schedule, int]:
    """The schedule, and the bytes that tconv's kernels move beyond their operators' tensors."""
    chosen: list[choosing.Replacement] = []

    def noted(*arguments: Any) -> choosing.Replacement:
        chosen.append(choosing.replacement(*arguments))
        return chosen[-1]

    with tconv.options(backend="triton"), mock.patch.object(backend, "replacement", noted):
        found = schedule(model, images, training, backend="tconv")
    problems = []
    for call, (plain, fused, *_) in chosen:
        layers = [fused, plain] if fused and isinstance(call, FusedCall) else [plain] if call else []
        replaced: set[str] = set()
        for layer in (layer.moved() if found.is_channels_last else layer for layer in layers):
            names = [] if layer.why_torch("auto") else running_passes(layer)
            problems += [layer.problem(name) for name in names if name not in replaced]
            replaced.update(*map(layer.replaced_by, names))
    return found, sum(sum(launched_bytes(problem)) - _bytes(problem.tensors) for problem in problems)


def executed_bytes(problem: Any) -> tuple[float, float]:
    """What a pass's PTX pulls from L2 and what it stores."""
    counts = [
        each.run.counts
        for each in traffic.profile(problem, task_of(problem).default(CARD), CARD, sys.maxsize)
    ]
    return sum(each.block_sectors for each in counts) * SECTOR_BYTES, sum(each.store_bytes for each in counts)


def block_rows() -> Iterator[str]:
    yield "| Layer | Pass | Counted reads | Executed loads | Counted writes | Executed stores |"
    yield "|---|---|--:|--:|--:|--:|"
    for layer in (layer for layer in workload.read(FUSED_LAYERS) if layer.name in BLOCK):
        for name in running_passes(layer):
            pairs = zip(launched_bytes(layer.problem(name)), executed_bytes(layer.problem(name)), strict=True)
            sizes = (f"{size / 1e6:.1f}" for pair in pairs for size in pair)
            yield f"| {layer.name} | {name} | {' | '.join(sizes)} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--layout", choices=["channels_last", "contiguous"], default="channels_last")
    parser.add_argument("--block", action="store_true", help="count one block, and execute its PTX")
    given = parser.parse_args(arguments)
    if given.block:
        print(*block_rows(), sep="\n")
        return
    layout = torch.channels_last if given.layout == "channels_last" else torch.contiguous_format
    images = torch.empty(given.batch, 3, 224, 224, dtype=torch.bfloat16, device="cuda", memory_format=layout)
    print(f"Counted GB a step. torch {torch.__version__}, bfloat16, batch {given.batch}, {given.layout}.\n")
    print("| Model | Step | Inductor | Thresholds raised | `freezing` | tconv | Within | Ratio | Fused |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in given.models:
        model = create(name).to("cuda", torch.bfloat16, memory_format=layout)
        for step, training in (("training", True), ("inference", False)):
            settings = [{}, RECOMPUTING, *([] if training else [{"freezing": True}])]
            theirs = [schedule(model, images, training, options=options).bytes for options in settings]
            ours, within = with_tconv(model, images, training)
            total = ours.bytes + within
            sizes = [*(f"{size / 1e9:.1f}" for size in theirs), *[""] * training]
            sizes += [f"{size / 1e9:.1f}" for size in (total, within)]
            cells = [name, step, *sizes, f"{min(theirs) / total:.2f}", *ours.count("tconv.fused")]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    if not cudasim.is_active():
        command.restart()
    main()
