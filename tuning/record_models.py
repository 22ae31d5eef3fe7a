"""Records the training workloads of torchvision's and timm's classifiers, one file for each.

The weights are random and nothing is downloaded. A name that starts with "timm/" is timm's.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision

import tconv

MODELS = ["mobilenet_v2", "convnext_tiny", "resnext50_32x4d", "timm/tf_efficientnet_b0", "timm/regnety_032"]


def recorded(name: str, batch: int, size: int, layout: str) -> list[dict[str, Any]]:
    """The layers of a step under bfloat16 autocast."""
    library, own_name = (
        (timm, name.removeprefix("timm/")) if name.startswith("timm/") else (torchvision, name)
    )
    model = timm.create_model(own_name) if library is timm else torchvision.models.get_model(own_name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    memory_format = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    model.to(device, memory_format=memory_format)
    # Two real images give the layouts of any batch, which meta tensors would not.
    images = torch.randn(2, 3, size, size, device=device).to(memory_format=memory_format)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layers.json")
        with tconv.record(path), torch.autocast(device, torch.bfloat16):
            model(images)
        layers = json.loads(path.read_text())["layers"] if path.exists() else []
    for layer in layers:
        layer["name"] = f"{own_name}_{layer['name']}"
        layer["input"][0] = layer["input"][0] * batch // 2
        layer["source"] = f"{library.__name__} {library.__version__.split('+')[0]}, recorded on {device}"
    return layers


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    parser.add_argument("--layout", choices=["channels_last", "contiguous"], default="channels_last")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("workloads"), help="a folder")
    given = parser.parse_args(arguments)
    if min(given.batch, given.size) < 1:
        parser.error("--batch and --size must be at least 1")
    known = {
        *torchvision.models.list_models(torchvision.models),
        *(f"timm/{name}" for name in timm.list_models()),
    }
    if unknown := set(given.models) - known:
        parser.error(f"no classifier is named {', '.join(sorted(unknown))}")
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.models:
        if layers := recorded(name, given.batch, given.size, given.layout):
            path = given.out / f"{name.replace('/', '_')}.json"
            lines = ",\n".join(f"  {json.dumps(layer)}" for layer in layers)
            path.write_text(f'{{"version": 1, "layers": [\n{lines}\n]}}\n')
            print(f"{path}: {len(layers)} layers")
        else:
            print(f"{name} has no depthwise, grouped or transposed layer")


if __name__ == "__main__":
    main()
