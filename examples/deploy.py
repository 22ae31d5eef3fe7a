"""From a model to a job that never waits for a tuner: record, tune, export, and train in a new process.

    python examples/deploy.py FOLDER

Without a GPU the entries are estimates, and the job runs their kernels in Triton's interpreter.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import tconv


def train(device: str, steps: int) -> list[float]:
    """An ordinary training loop, but for one line."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(16, 16, 3, stride=2, padding=1, groups=16),
        nn.SiLU(),
        nn.ConvTranspose2d(16, 16, 2, stride=2),
    ).to(device)
    tconv.convert(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    images = torch.rand(2, 16, 8, 8, device=device).contiguous(memory_format=torch.channels_last)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = F.mse_loss(model(images), images)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def deploy(folder: Path, device: str, trials: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    layers, cache, tuned = folder / "layers.json", folder / "cache", folder / "tuned.json"
    with tconv.record(layers), tconv.options(backend="torch"):  # Torch serves, so nothing is raced yet.
        train(device, steps=1)
    run("-m", "tconv", "tune", layers, "--cache", cache, "--trials", trials)
    run("-m", "tconv", "cache", "export", tuned, "--cache", cache)
    backend = "auto" if device == "cuda" else "triton"
    run(__file__, "--job", TCONV_CACHE=str(tuned), TCONV_ON_MISS="error", TCONV_BACKEND=backend)


def run(*arguments: object, **variables: str) -> None:
    command = [str(argument) for argument in arguments]
    print("$", *(f"{name}={value}" for name, value in variables.items()), "python", *command, flush=True)
    subprocess.run([sys.executable, *command], env={**os.environ, **variables}, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    stage = parser.add_mutually_exclusive_group(required=True)
    stage.add_argument("folder", type=Path, nargs="?", help="where the workload and the caches go")
    stage.add_argument("--job", action="store_true", help="only train, as the last stage does")
    parser.add_argument("--trials", type=int, default=4, help="configs to try for each pass")
    given, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if given.job:
        print("losses:", *(f"{loss:.4f}" for loss in train(device, steps=5)))
    else:
        deploy(given.folder, device, given.trials)
