"""Counts the bytes that a step moves under Inductor and under backend="tconv". A count is not a timing.

It runs on the simulator, where Inductor makes the schedule that it would on an H100. Every kernel is taken to
win its race. Needs torchvision and timm.
"""

import argparse
from typing import Any

import timm
import torch
import torchvision

import tconv
from tconv.graphs.tailoring import RECOMPUTING
from tools import cudasim
from tools.cudasim import command
from tools.inductor_schedule import schedule

ONE_DEPTHWISE = "resnet50_with_one_depthwise_layer"
MODELS = ["mobilenet_v2", "timm/efficientnet_b0", "timm/mobilenetv4_conv_medium", "convnext_tiny"]
MODELS += ["resnext50_32x4d", ONE_DEPTHWISE]


def create(name: str) -> Any:
    if name == ONE_DEPTHWISE:
        model = torchvision.models.resnet50()
        model.layer3[1].conv2 = torch.nn.Conv2d(256, 256, 3, padding=1, groups=256, bias=False)
        return model
    is_timms = name.startswith("timm/")
    return timm.create_model(name.removeprefix("timm/")) if is_timms else torchvision.models.get_model(name)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--layout", choices=["channels_last", "contiguous"], default="channels_last")
    given = parser.parse_args(arguments)
    layout = torch.channels_last if given.layout == "channels_last" else torch.contiguous_format
    images = torch.empty(given.batch, 3, 224, 224, dtype=torch.bfloat16, device="cuda", memory_format=layout)
    print(f"Counted GB a step. torch {torch.__version__}, bfloat16, batch {given.batch}, {given.layout}.\n")
    print("| Model | Step | Inductor | Thresholds raised | `freezing` | tconv | Ratio | Fused layers |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in given.models:
        model = create(name).to("cuda", torch.bfloat16, memory_format=layout)
        for step, training in (("training", True), ("inference", False)):
            settings = [{}, RECOMPUTING, *([] if training else [{"freezing": True}])]
            theirs = [schedule(model, images, training, options=options).bytes for options in settings]
            with tconv.options(backend="triton"):
                ours = schedule(model, images, training, backend="tconv")
            sizes = [*(f"{size / 1e9:.1f}" for size in theirs), *[""] * training, f"{ours.bytes / 1e9:.1f}"]
            cells = [name, step, *sizes, f"{min(theirs) / ours.bytes:.2f}", *ours.count("tconv.fused")]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    if not cudasim.is_active():
        command.restart()
    main()
