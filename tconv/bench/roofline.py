"""The ceilings of a device, measured on it."""

import functools
from collections.abc import Callable, Iterable

import torch

from tconv.bench.results import Roofline
from tconv.hardware import gpu
from tconv.launch.floor import CostedProblem
from tconv.launch.tensors import DTYPES, dtype_name
from tconv.tuning.timing import sample_calls

# Whether it is a GPU: the bytes of the copy, and the side of the matrices. Both fill the chip, and
# the copy is far larger than any cache.
_SIZES = {True: (2**29, 8192), False: (2**28, 1024)}
_ROUNDS = 5
_HEAD_START_US = 200


def arithmetic(problem: CostedProblem, device: torch.device) -> str:
    """The matmul whose rate bounds a pass. Without dots, that is the one in the type of its sums."""
    if problem.dot_type is None:
        return dtype_name(torch.promote_types(problem.tensors[0].dtype, torch.float32))
    return "float32" if problem.dot_type == "tf32" and device.type != "cuda" else problem.dot_type


def measure(device: torch.device, arithmetics: Iterable[str]) -> Roofline:
    """Times a large copy, and a large matmul in each arithmetic. Zeros would run faster than real data."""
    if device.type == "cuda":
        gpu.adopt(device)
    copy_bytes, side = _SIZES[device.type == "cuda"]
    draw = functools.partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
    source = draw(copy_bytes // 4, dtype=torch.float32)
    copy_us = _least_us(functools.partial(torch.empty_like(source).copy_, source), device)
    del source
    rates, matmul = {}, torch.backends.cuda.matmul
    precision = matmul.fp32_precision
    try:
        for name in arithmetics:
            matmul.fp32_precision = "tf32" if name == "tf32" else "ieee"
            # Most GPUs take seconds for a float64 matmul of the full size.
            size = side // 2 if name == "float64" else side
            first, second = draw(2, size, size, dtype=DTYPES.get(name, torch.float32))
            rates[name] = size**3 / _least_us(functools.partial(torch.mm, first, second.T), device)
    finally:
        matmul.fp32_precision = precision
    return Roofline(2 * copy_bytes / copy_us, rates)


def _least_us(call: Callable[[], object], device: torch.device) -> float:
    (laps,) = sample_calls([call], device, _ROUNDS, _HEAD_START_US)
    return min(lap.device_us for lap in laps)
