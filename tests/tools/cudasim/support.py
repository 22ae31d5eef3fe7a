"""A kernel with a grid of two axes, and a way to run a program that may ruin its process."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

ROOT = Path(__file__).parents[3]


@triton.jit
def double(x, out, width, offset, BLOCK: tl.constexpr):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(1) * width + columns
    tl.store(out + offset + at, 2 * tl.load(x + at, columns < width), columns < width)


def doubled(x, offset=0):
    out = torch.empty_like(x)
    double[triton.cdiv(x.shape[1], 128), len(x)](x, out, x.shape[1], offset, 128)
    return out


def in_new_process(program, **variables):
    command = [sys.executable, "-c", f"import torch; from {__name__} import doubled\n{program}"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
