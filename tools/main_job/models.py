"""The models of the main job, each with a batch from a photograph and something to learn about it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib import cbook, image
from torch import Tensor, nn
from torchvision.models import mobilenet_v2
from torchvision.models.resnet import Bottleneck

BATCH = 4
STEPS = 4


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    pixels: int
    """The side of an image."""
    classifies: bool
    """Whether it learns which image is which, or else to give each one back."""
    dtype: torch.dtype
    learning_rate: float
    boost: float = 1
    """How much faster tconv's layers learn, where they would otherwise hardly move the loss."""


def mobilenet() -> nn.Module:
    """torchvision's MobileNetV2, with each batch norm's bias at 1.

    At 0, half of all cells lie beyond ReLU6's kink, and on so small a batch PyTorch's own loss moves by
    tenths of its fall with the last bit of a sum. No comparison could tell a wrong gradient from that.
    """
    model = mobilenet_v2(num_classes=BATCH, dropout=0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.bias)
    return model


def resnext_block() -> nn.Module:
    """The first stage's block of ResNeXt-50 32x4d, between a stem and a head."""
    stem, block = nn.Conv2d(3, 256, 4, stride=4), Bottleneck(256, 64, groups=32, base_width=4)
    return nn.Sequential(stem, block, nn.Conv2d(256, 48, 1), nn.PixelShuffle(4))


def decoder() -> nn.Module:
    """U-Net's upsampling layer and then DCGAN's, behind an encoder of one dense layer."""
    return nn.Sequential(
        nn.Conv2d(3, 64, 4, stride=4),
        nn.ConvTranspose2d(64, 32, 2, stride=2),
        nn.SiLU(),
        nn.ConvTranspose2d(32, 3, 4, stride=2, padding=1),
    )


TASKS = {
    "decoder": Task(decoder, 32, False, torch.bfloat16, 0.5),
    "resnext_block": Task(resnext_block, 32, False, torch.bfloat16, 0.02, boost=100),
    # In bfloat16, rounding alone moves the loss of so deep a model by a hundredth of its fall.
    "mobilenet_v2": Task(mobilenet, 64, True, torch.float32, 3e-4),
}


def crops(pixels: int) -> Tensor:
    """Four parts of the portrait of Grace Hopper that comes with matplotlib, scaled down and normalised."""
    path = str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    photograph = torch.tensor(image.imread(path)).permute(2, 0, 1).float()
    corners = [(30, 0), (60, 140), (300, 40), (340, 256)]
    batch = torch.stack([photograph[:, top : top + 256, left : left + 256] for top, left in corners])
    batch = F.adaptive_avg_pool2d(batch, pixels)
    return (batch - batch.mean()) / batch.std()


def fresh_model(task: Task, where: torch.device) -> nn.Module:
    """With the same weights in every process."""
    torch.manual_seed(0)
    return task.model().to(where).to(memory_format=torch.channels_last)


def train(task: Task, model: nn.Module, steps: int = STEPS) -> list[float]:
    """An ordinary training loop. Adam would hide a gradient of the wrong scale, so it takes SGD."""
    where = next(model.parameters()).device
    images = crops(task.pixels).to(where, memory_format=torch.channels_last)
    labels = torch.arange(BATCH, device=where)
    groups = [
        {"params": own, "lr": task.learning_rate * (task.boost if is_for_tconv(layer) else 1)}
        for layer in model.modules()
        if (own := list(layer.parameters(recurse=False)))
    ]
    optimizer, losses = torch.optim.SGD(groups), []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(where.type, task.dtype, enabled=task.dtype != torch.float32):
            output = model(images).float()
        loss = F.cross_entropy(output, labels) if task.classifies else F.mse_loss(output, images)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def is_for_tconv(layer: nn.Module) -> bool:
    return isinstance(layer, nn.ConvTranspose2d) or (isinstance(layer, nn.Conv2d) and layer.groups > 1)
