"""Counts the bytes that a step moves under Inductor and under backend="tconv". A count is not a timing.

Every fused pass is taken to win its race. Needs torchvision and timm, but no GPU.
"""

import argparse

import timm
import torch
import torchvision

import tconv
from tconv.graphs.backend import RECOMPUTING
from tools.inductor_schedule import schedule

MODELS = ["mobilenet_v2", "timm/efficientnet_b0", "timm/mobilenetv4_conv_medium"]


def create(name: str) -> torch.nn.Module:
    is_timms = name.startswith("timm/")
    return timm.create_model(name.removeprefix("timm/")) if is_timms else torchvision.models.get_model(name)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--layout", choices=["channels_last", "contiguous"], default="channels_last")
    given = parser.parse_args(arguments)
    layout = torch.channels_last if given.layout == "channels_last" else torch.contiguous_format
    images = torch.empty(given.batch, 3, 224, 224, dtype=torch.bfloat16, memory_format=layout)
    print(f"Counted GB a step. torch {torch.__version__}, bfloat16, batch {given.batch}, {given.layout}.\n")
    print(
        '| Model | Step | Inductor | With the thresholds raised | `backend="tconv"` | Ratio | Fused layers |'
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in given.models:
        model = create(name).bfloat16().to(memory_format=layout)  # type: ignore[call-overload]
        for step, training in (("training", True), ("inference", False)):
            plain, raised = (
                schedule(model, images, training, options=options).bytes for options in ({}, RECOMPUTING)
            )
            with tconv.options(backend="triton"):
                ours = schedule(model, images, training, backend="tconv")
            sizes = [f"{size / 1e9:.1f}" for size in (plain, raised, ours.bytes)]
            cells = [
                name,
                step,
                *sizes,
                f"{min(plain, raised) / ours.bytes:.2f}",
                *ours.count("tconv.fused"),
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
