"""A kernel whose configs really hang and crash, in a module that a worker process can import."""

import pytest
import torch
import triton
import triton.language as tl

import tconv
from tests.user_kernel.kernels import doubled
from tests.user_kernel.rig import Rig

FAULTS = ("hang", "crash", "wrong", "", "")
CONFIGS = [
    triton.Config({"BLOCK": 256 >> at, "FAULT": fault}, pre_hook=lambda given: given["out"].fill_(1))
    for at, fault in enumerate(FAULTS)
]


@tconv.autotune(CONFIGS, ["n"], reference=doubled, isolate=True, timeout=5)
@triton.heuristics({"CELLS": lambda given: given["BLOCK"] // 2})
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr, CELLS: tl.constexpr):
    at = tl.program_id(0) * CELLS + tl.arange(0, CELLS)
    while (n > 0) & (FAULT == "hang"):
        tl.load(x, volatile=True)
    if FAULT == "crash":
        tl.store(out + 2**44, 0)
    values = tl.load(x + at, at < n) * tl.load(out + at, at < n)
    tl.store(out + at, values * 2 + (FAULT == "wrong"), at < n)


def launch(device):
    x, out = torch.randn(100, device=device), torch.zeros(100, device=device)
    double[lambda config: (triton.cdiv(100, config["CELLS"]),)](x, out, 100)
    assert torch.equal(out, x * 2)
    return double.best_config.kwargs["BLOCK"]


def install():
    return Rig(pytest.MonkeyPatch())
