"""Trains one small network twice, through torch and through tconv's kernels, and prints both losses.

Without a GPU the kernels run in Triton's interpreter, which is slow: this shows that they are right.
"""

import copy
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tconv


class Denoiser(nn.Module):
    """A strided depthwise layer, a grouped one, and a transposed one back to the input's size."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=8)
        self.mix = nn.Conv2d(8, 16, 3, padding=1, groups=2)
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)

    def forward(self, x: Tensor, functions: ModuleType) -> Tensor:
        """`functions` is `torch.nn.functional` or `tconv`: nothing else changes."""
        x = F.silu(functions.conv2d(x, self.down.weight, self.down.bias, stride=2, padding=1, groups=8))
        x = F.silu(functions.conv2d(x, self.mix.weight, self.mix.bias, padding=1, groups=2))
        return functions.conv_transpose2d(x, self.up.weight, self.up.bias, stride=2)


def train(model: Denoiser, functions: ModuleType, noisy: Tensor, clean: Tensor, steps: int) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(model(noisy, functions), clean)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def loss_curves(device: torch.device, steps: int = 20) -> tuple[list[float], list[float]]:
    """Torch's losses and tconv's, from the same weights and data."""
    torch.manual_seed(0)
    model = Denoiser().to(device)
    clean = F.interpolate(torch.randn(4, 8, 2, 2, device=device), scale_factor=6, mode="bilinear")
    noisy = (clean + 0.3 * torch.randn_like(clean)).contiguous(memory_format=torch.channels_last)
    by_torch = train(copy.deepcopy(model), F, noisy, clean, steps)
    with tconv.options(backend="triton"):
        return by_torch, train(model, tconv, noisy, clean, steps)


if __name__ == "__main__":
    curves = loss_curves(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    print("step     torch     tconv")
    for step, (expected, got) in enumerate(zip(*curves, strict=True), 1):
        print(f"{step:4} {expected:9.6f} {got:9.6f}")
