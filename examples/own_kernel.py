"""A matmul and a softmax, each tuned by `tconv.autotune`.

    python examples/own_kernel.py

On a GPU the first run searches, and later ones take the winners from the cache. Without a GPU the kernels run
in Triton's interpreter, where the first config that is right serves and nothing is timed.
"""

import argparse
import os
from typing import Any

import torch
from torch import Tensor

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

import tconv  # noqa: E402


def fits_in_registers(config: dict[str, Any]) -> bool:
    return config["ROWS"] * config["COLUMNS"] <= 128 * 32 * config["num_warps"]


@tconv.autotune(
    {
        "ROWS": [64, 32, 128, 256],
        "COLUMNS": [64, 32, 128, 256],
        "DEPTH": [32, 64, 128],
        "num_warps": [4, 8],
        "num_stages": [3, 2, 4],
    },
    key=["m", "N", "K"],
    bucket=["m"],
    legal=fits_in_registers,
    reference=lambda given: {"c": given["a"].double() @ given["b"].double()},
)
@triton.jit
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * K + inner[None, :], (rows < m) & (inner[None, :] < K), 0)
        right = tl.load(b + inner[:, None] * N + columns, (inner[:, None] < K) & (columns < N), 0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * N + columns, sums.to(c.dtype.element_ty), (rows < m) & (columns < N))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)

    def grid(config: dict[str, Any]) -> tuple[int, int]:
        return triton.cdiv(m, config["ROWS"]), triton.cdiv(n, config["COLUMNS"])

    matmul_kernel[grid](a.contiguous(), b.contiguous(), c, m, n, k)
    return c


# With no `reference`, every config must agree with the first one that runs.
@tconv.autotune(
    {"ROWS": [1, 2, 4, 8], "num_warps": [4, 1, 2, 8, 16]}, key=["height", "width"], bucket=["height"]
)
@triton.heuristics({"COLUMNS": lambda given: triton.next_power_of_2(given["width"])})
@triton.jit
def softmax_kernel(
    x: tl.tensor, y: tl.tensor, height: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + tl.minimum(rows, height - 1) * width + columns, columns < width, -float("inf"))
    powers = tl.exp(values.to(tl.float32) - tl.max(values, 1, keep_dims=True))
    shares = powers / tl.sum(powers, 1, keep_dims=True)
    tl.store(y + rows * width + columns, shares.to(y.dtype.element_ty), (rows < height) & (columns < width))


def softmax(x: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    softmax_kernel[lambda config: (triton.cdiv(len(x), config["ROWS"]),)](x.contiguous(), y, *x.shape)
    return y


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=2000 if ON_GPU else 70, help="the side of the matrices")
    size, device = parser.parse_args().size, "cuda" if ON_GPU else "cpu"
    a, b = (torch.randn(size, size, dtype=torch.float16, device=device) / size**0.25 for _ in range(2))
    product = matmul(a, b)
    torch.testing.assert_close(product, (a.float() @ b.float()).half(), rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(softmax(product), product.float().softmax(1).half())
    print(f"matmul: {matmul_kernel.best_config}\nsoftmax: {softmax_kernel.best_config}")
