"""How far a run is from PyTorch's. The measure of its losses is shown to notice a wrong gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tools.main_job.training import PLAIN, Task, run

TOLERANCE = 3e-3
"""On `gap`. A random error of 0.2%, which is bfloat16's rounding, in every output of tconv's layers gives
up to 1.5e-3. A right kernel differs from PyTorch in far fewer cells. `least_wrong_gap` has the other side."""

LOGIT_TOLERANCE = 1e-4
"""On `logit_gap`. MobileNetV2's logits in float32 are 7e-7 from those in float64."""

FAULTS: dict[str, Callable[[Any], object]] = {
    "weight gradients a tenth too small": lambda layer: layer.weight.register_hook(lambda grad: 0.9 * grad),
    "input gradients shifted by a cell": lambda layer: layer.register_full_backward_hook(
        lambda _layer, grads, _given: (grads[0].roll(1, -1),)
    ),
}


def gap(losses: Sequence[float], by_torch: Sequence[float]) -> float:
    """The largest difference at any step, as a share of how far PyTorch's loss falls.

    The fall is the gradients' work. A share of the loss itself would pass a run that learns nothing.
    """
    fall = by_torch[0] - by_torch[-1]
    if not (fall > 0 and all(map(math.isfinite, losses))):
        return math.inf
    return max(abs(ours - theirs) for ours, theirs in zip(losses, by_torch, strict=True)) / fall


def least_wrong_gap(task: Task, by_torch: Sequence[float]) -> float:
    """Plants each fault in the plain model, in the layers that tconv would take, and trains it."""
    return min(gap(run(task, PLAIN, plant=plant).losses, by_torch) for plant in FAULTS.values())


def logit_gap(logits: list[list[float]], by_torch: list[list[float]]) -> float:
    """The largest difference, as a share of PyTorch's largest logit."""
    ours, theirs = torch.tensor(logits), torch.tensor(by_torch)
    return float((ours - theirs).abs().max() / theirs.abs().max()) if by_torch else 0


def classes(logits: list[list[float]]) -> list[int]:
    return [row.index(max(row)) for row in logits]
