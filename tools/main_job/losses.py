"""Whether a run's losses follow PyTorch's, by a measure that is shown to notice a wrong gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tools.main_job.models import Task, fresh_model, is_for_tconv, train

TOLERANCE = 3e-3
"""On `gap`. A random error of 0.2%, which is bfloat16's rounding, in every output of tconv's layers gives
up to 1.5e-3. A right kernel differs from PyTorch in far fewer cells. `least_wrong_gap` has the other side."""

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
    return max(abs(own - theirs) for own, theirs in zip(losses, by_torch, strict=True)) / fall


def least_wrong_gap(task: Task, where: torch.device, by_torch: Sequence[float]) -> float:
    """Plants each fault in the plain model, in the layers that tconv would take, and trains it."""
    gaps = []
    for plant in FAULTS.values():
        model = fresh_model(task, where)
        for layer in filter(is_for_tconv, model.modules()):
            plant(layer)
        gaps.append(gap(train(task, model), by_torch))
    return min(gaps)
