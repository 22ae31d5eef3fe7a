"""Trains a layer on a GPU at random sizes, and prints what the steps have waited for.

`python -m tests.cli.varying_steps KIND [FILE]`. With a file, it records one step there instead.
"""

import json
import random
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import nn

import tconv
from tconv.graphs.backend import compile_graph
from tconv.runtime import measuring
from tests.fused.support import block, without_inductor
from tools import cudasim


class Kind(NamedTuple):
    model: Callable[[], nn.Module]
    rank: int
    least: int
    most: int
    lay_out: Callable[[torch.Tensor], torch.Tensor] = lambda x: x

    @property
    def options(self):
        return "--length" if self.rank == 1 else "--size", f"{self.least}:{self.most}"


class Causal(nn.Conv1d):
    def forward(self, x):
        return tconv.causal.causal_conv1d_fn(x, self.weight[:, 0], self.bias, activation="silu")


def depthwise(**changes):
    return tconv.nn.Conv2d(8, 8, 3, padding=1, groups=8, **changes)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def chunk(x):
    return torch.cat([x, x], 1).chunk(2, 1)[1]


KINDS = {
    "2d": Kind(depthwise, 2, 12, 24),
    "1d": Kind(lambda: tconv.nn.Conv1d(8, 8, 4, padding=3, groups=8), 1, 40, 200),
    "two stages": Kind(lambda: nn.Sequential(depthwise(stride=2), depthwise()), 2, 17, 32, channels_last),
    "stride 2": Kind(lambda: depthwise(stride=2, activation="silu"), 2, 17, 32),
    "grouped": Kind(lambda: tconv.nn.Conv2d(8, 8, 3, padding=1, groups=2), 2, 12, 24, channels_last),
    "transposed": Kind(
        lambda: tconv.nn.ConvTranspose2d(8, 8, 4, stride=2, padding=1, activation="relu"), 2, 9, 16
    ),
    "causal": Kind(lambda: Causal(8, 8, 4, groups=8), 1, 1, 100, chunk),
    "token-major": Kind(
        lambda: tconv.nn.Conv1d(8, 8, 4, padding="causal", groups=8, activation="silu"),
        *(1, 40, 200, channels_last),
    ),
    "view": Kind(depthwise, 2, 17, 32, chunk),
    "fused": Kind(lambda: block(8).to(memory_format=torch.channels_last), 2, 12, 24, channels_last),
}


def main(name, path=None):
    kind, draw = KINDS[name], random.Random(0)
    model = kind.model().to("cuda", torch.bfloat16)
    if name == "fused":
        without_inductor().start()
        model = torch.compile(model, backend=compile_graph, dynamic=True)

    def step(size):
        x = torch.randn(2, 8, *size, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        model(kind.lay_out(x)).square().sum().backward()

    if path:
        with tconv.record(path), tconv.options(on_miss="torch"):
            step([(kind.least + kind.most) // 2] * kind.rank)
        return
    counts, measure = dict.fromkeys(("races", "compiles", "stalled", "served"), 0), measuring.measure

    def race(*arguments):
        counts["races"] += 1
        return measure(*arguments)

    def on_compile(cache_hit, **_):
        counts["compiles"] += not cache_hit

    measuring.measure, triton.knobs.compilation.listener = race, on_compile
    for _ in range(40):
        waits = counts["races"] + counts["compiles"]
        cudasim.launches.clear()
        with tconv.options(strict=True):
            step([draw.randint(kind.least, kind.most) for _ in range(kind.rank)])
        counts["stalled"] += counts["races"] + counts["compiles"] > waits
        counts["served"] += len(cudasim.launches) >= 2
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
