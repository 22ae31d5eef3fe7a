"""What the main job does with a model, whoever computes its layers: classify a batch, and train on it."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tconv

STEPS = 4
PLAIN, CONVERTED, COMPILED = "plain", "converted", "compiled"


class Task(NamedTuple):
    model: nn.Module
    batch: Tensor
    dtype: torch.dtype
    learning_rate: float
    boost: float = 1
    """How much faster tconv's layers learn, where they would otherwise hardly move the loss."""
    classifies: bool = False
    """Whether it learns which image is which, or else to give each one back."""
    weights: str = "random"

    @property
    def routes(self) -> tuple[str, ...]:
        """The classifiers have depthwise layers between batch norms, which `backend="tconv"` fuses."""
        return (CONVERTED, COMPILED) if self.classifies else (CONVERTED,)


class Record(NamedTuple):
    logits: list[list[float]]
    """A classifier's for each image, before the training."""
    losses: list[float]


def run(
    task: Task, route: str, steps: int = STEPS, plant: Callable[[nn.Module], object] = lambda layer: None
) -> Record:
    """On a copy of the model, on the GPU. `plant` may change each layer that tconv would take."""
    # PyTorch and Triton round to TF32 in different ways.
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    model = copy.deepcopy(task.model).cuda().to(memory_format=torch.channels_last)
    batch = task.batch.to("cuda", memory_format=torch.channels_last)
    for layer in filter(is_for_tconv, model.modules()):
        plant(layer)
    if route == CONVERTED:
        tconv.convert(model)
    forward = torch.compile(model, backend="tconv", fullgraph=True) if route == COMPILED else model

    def output() -> Tensor:
        with torch.autocast("cuda", task.dtype, enabled=task.dtype != torch.float32):
            return forward(batch).float()

    model.eval()
    with torch.no_grad():
        logits = output().tolist() if task.classifies else []
    model.train()
    optimizer, labels, losses = _optimizer(task, model), torch.arange(len(batch), device="cuda"), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(output(), labels) if task.classifies else F.mse_loss(output(), batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return Record(logits, losses)


def _optimizer(task: Task, model: nn.Module) -> torch.optim.SGD:
    """Adam would hide a gradient of the wrong scale."""
    groups = [
        {"params": parameters, "lr": task.learning_rate * (task.boost if is_for_tconv(layer) else 1)}
        for layer in model.modules()
        if (parameters := list(layer.parameters(recurse=False)))
    ]
    return torch.optim.SGD(groups)


def is_for_tconv(layer: nn.Module) -> bool:
    return isinstance(layer, nn.ConvTranspose2d) or (isinstance(layer, nn.Conv2d) and layer.groups > 1)
