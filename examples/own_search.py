"""Tunes a Triton kernel that is not tconv's, a row sum, with `tconv.tuning.search`.

    python examples/own_search.py [--trials 30] [--journal row_sum.log]

Without a GPU the kernel runs in Triton's interpreter. That shows the calls; its times are no GPU's.
"""

import argparse
import itertools
import math
import os
import time
from typing import Any

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

import tconv  # noqa: E402


@triton.jit
def row_sum(
    x_ptr: tl.tensor, sums_ptr: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """One program sums ROWS rows, COLUMNS cells at a time. Both divide the matrix."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        sums += tl.load(x_ptr + rows[:, None] * WIDTH + start + tl.arange(0, COLUMNS))
    tl.store(sums_ptr + rows, tl.sum(sums, 1))


def main(trials: int, journal: str | None, small: bool) -> None:
    x = torch.randn((8192, 4096) if ON_GPU and not small else (32, 512), device="cuda" if ON_GPU else "cpu")
    sums, expected = x.new_empty(len(x)), x.sum(1)

    def measure(config: dict[str, Any]) -> float:
        def launch() -> None:
            row_sum[(len(x) // config["ROWS"],)](x, sums, x.shape[1], **config)

        sums.fill_(math.nan)
        began = time.perf_counter()
        try:
            launch()
        except triton.OutOfResources:
            return math.inf
        first_ms = (time.perf_counter() - began) * 1e3
        if not torch.allclose(sums, expected, atol=1e-2):
            return math.inf
        return triton.testing.do_bench(launch, warmup=1, rep=5, return_mode="median") if ON_GPU else first_ms

    sizes = itertools.product((1, 2, 4, 8, 16, 32), (64, 128, 256, 512), (1, 2, 4, 8))
    candidates = [
        {"ROWS": rows, "COLUMNS": columns, "num_warps": warps}
        for rows, columns, warps in sizes
        if 1 <= rows * columns // (32 * warps) <= 128  # The sums of one thread.
    ]
    guess = {"ROWS": 4, "COLUMNS": 256, "num_warps": 4}
    best = tconv.tuning.search(candidates, measure, trials=trials, seed=0, start=[guess], storage=journal)
    device = f"on {torch.cuda.get_device_name()}" if ON_GPU else "in the interpreter"
    device += ", whose times are a model" * ("Simulated" in device)
    print(f"Best of {best.trials} trials among {len(candidates)}: {best.config}, {best.time:.3f} ms {device}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--journal", help="an Optuna journal file, to resume from")
    parser.add_argument("--small", action="store_true", help="on a GPU too, take a tiny matrix")
    main(**vars(parser.parse_args()))
