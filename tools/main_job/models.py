"""The models of the main job, each with a batch from a photograph and something to learn about it."""

import sys
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from matplotlib import cbook
from PIL import Image
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck
from torchvision.transforms.functional import pil_to_tensor

from tools.main_job.training import Task

PRETRAINED = "mobilenetv2_100.ra_in1k"
_SIDE = 256
_CORNERS = [(0, 30), (140, 60), (40, 300), (256, 340)]


def mobilenet_v2() -> Task:
    model, weights, images = classifier()
    # A larger rate would let the last bit of a sum move so deep a model's loss by more than the tolerance.
    boost = 10 if weights == "pretrained" else 500
    return Task(model, images, torch.float32, 1e-5, boost=boost, classifies=True, weights=weights)


def mobilenet_v2_tail() -> Task:
    """The last inverted residual and the head, on what the blocks before them make of the images."""
    model, weights, images = classifier()
    with torch.no_grad():
        features = model.blocks[:-1](model.bn1(model.conv_stem(images)))
    tail = nn.Sequential(model.blocks[-1], model.conv_head, model.bn2, model.global_pool, model.classifier)
    rate, boost = (3e-3, 30) if weights == "pretrained" else (1e-4, 300)
    if weights == "random":  # Or the classifier alone makes the loss fall, whatever the block learns.
        model.classifier.weight.data *= 30
    return Task(tail, features, torch.float32, rate, boost=boost, classifies=True, weights=weights)


def resnext_block() -> Task:
    """The first stage's block of ResNeXt-50 32x4d, between a stem and a head."""
    stem, block = nn.Conv2d(3, 256, 4, stride=4), Bottleneck(256, 64, groups=32, base_width=4)
    model = nn.Sequential(stem, block, nn.Conv2d(256, 48, 1), nn.PixelShuffle(4))
    return Task(model, _crops(32), torch.bfloat16, 0.02, boost=100)


def decoder() -> Task:
    """U-Net's upsampling layer and then DCGAN's, behind an encoder of one dense layer."""
    model = nn.Sequential(
        nn.Conv2d(3, 64, 4, stride=4),
        nn.ConvTranspose2d(64, 32, 2, stride=2),
        nn.SiLU(),
        nn.ConvTranspose2d(32, 3, 4, stride=2, padding=1),
    )
    return Task(model, _crops(32), torch.bfloat16, 0.5)


TASKS: dict[str, Callable[[], Task]] = {
    build.__name__: build for build in (decoder, resnext_block, mobilenet_v2_tail, mobilenet_v2)
}


def task_named(name: str) -> Task:
    torch.manual_seed(0)
    return TASKS[name]()


def classifier() -> tuple[Any, str, Tensor]:
    """timm's MobileNetV2, what its weights are, and the photograph with a close-up of it, prepared for it."""
    try:
        model, weights = timm.create_model(PRETRAINED, pretrained=True), "pretrained"
    except Exception as error:  # The hub's client, its HTTP library and safetensors each have their own.
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        print(
            f"The weights of {PRETRAINED} cannot be loaded, so random ones serve. {reason}", file=sys.stderr
        )
        model, weights = timm.create_model(PRETRAINED), "random"
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    photograph = _photograph()
    images = torch.stack([prepare(photograph), prepare(photograph.crop((0, 0, _SIDE, _SIDE)))])
    if weights == "random":
        _settle_the_norms(model, images)
    return model.eval(), weights, images


def _settle_the_norms(model: nn.Module, images: Tensor) -> None:
    """Gives each batch norm the images' statistics, without which both look alike, and a bias of 1.

    At a bias of 0, half of all cells lie beyond ReLU6's kink, and on so small a batch PyTorch's own loss
    moves by tenths of its fall with the last bit of a sum. That would hide a wrong gradient.
    """
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.bias)
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(images)


def _photograph() -> Image.Image:
    """The portrait of Grace Hopper that comes with matplotlib."""
    return Image.open(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))


def _crops(pixels: int) -> Tensor:
    """Four parts of the photograph, scaled down and normalised."""
    parts = [_photograph().crop((left, top, left + _SIDE, top + _SIDE)) for left, top in _CORNERS]
    batch = F.adaptive_avg_pool2d(torch.stack(list(map(pil_to_tensor, parts))).float(), pixels)
    return (batch - batch.mean()) / batch.std()
