"""A small network, and the comparison of two models' steps."""

import torch
from torch import nn

PASSES = ["fprop", "dgrad", "wgrad"]
SHORT_PASSES = ["fprop", "backward"]
"""Those of `depthwise()`."""


def network():
    """A dense layer, then a depthwise, a grouped and a transposed one."""
    return nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.Conv2d(4, 4, 3, padding=1, groups=4),
        nn.Tanh(),
        nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=2, bias=False),
        nn.ConvTranspose2d(4, 2, 2, stride=2),
    )


def depthwise(kind=nn.Conv1d, **extras):
    return kind(4, 4, 3, padding=1, groups=4, **extras)


def step(model, x, **keywords):
    """The output, and the gradients of the input and of every parameter, for a fixed random gradient."""
    x = x.detach().requires_grad_()
    y = model(x, **keywords)
    gradient = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], gradient, allow_unused=True)]


def assert_same_step(ours, torchs, x, **keywords):
    torch.testing.assert_close(step(ours, x, **keywords), step(torchs, x, **keywords))
