"""The cells of tensors of any dtype: their bits, their blanks, and parts that are small enough to widen."""

import torch
from torch import Tensor

from tconv.ops.user_kernel.effects import Output
from tconv.tuning.check import widened

FLOATS = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E4M3FNUZ": torch.float8_e4m3fnuz,
    "f8E5M2": torch.float8_e5m2,
    "f8E5M2FNUZ": torch.float8_e5m2fnuz,
}
"""By their names in Triton's IR."""

_PART_ELEMENTS = 2**22
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_stored(tensor: Tensor, output: Output) -> Tensor:
    """In the float type that the kernel stores there, if it does, and in a type that torch can compare."""
    tensor = tensor.detach()
    if tensor.dtype in FLOATS.values():
        return tensor
    if len(output.stored) == 1 and (dtype := FLOATS.get(next(iter(output.stored)))):
        try:
            return tensor.view(dtype)
        except RuntimeError:  # Its bytes do not lie in whole numbers of that type.
            pass
    return tensor if tensor.dtype == torch.int8 else bits_of(tensor)


def bits_of(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_BITS[tensor.itemsize])


def have_equal_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(bits_of(first), bits_of(second))


def blank(tensor: Tensor) -> None:
    """Fills it with bits that show afterwards which cells a launch has set. A float's are a rare NaN."""
    bits_of(tensor).fill_(_blank_bits(tensor))


def is_blank(tensor: Tensor) -> Tensor:
    return bits_of(tensor) == _blank_bits(tensor)


def is_void(tensor: Tensor) -> bool:
    """Whether it holds only zeros and NaN, or nothing."""
    tensor = as_stored(tensor, Output())
    return not any((widened(tensor[part]).abs() > 0).any() for part in parts_of(tensor))


def largest_gap(first: Tensor, second: Tensor) -> float:
    """Among the cells in which both are finite."""
    gaps = (widened(first[part]) - widened(second[part]) for part in parts_of(first))
    return max(float(gap.nan_to_num(0, 0, 0).abs().max()) for gap in gaps)


def parts_of(tensor: Tensor) -> list[tuple[slice, ...]]:
    """Cuts along the longest axis, so that a comparison in a wider type needs little memory."""
    if tensor.numel() <= _PART_ELEMENTS:
        return [()]
    length = max(tensor.shape)
    whole, step = (
        (slice(None),) * tensor.shape.index(length),
        max(length * _PART_ELEMENTS // tensor.numel(), 1),
    )
    return [(*whole, slice(start, start + step)) for start in range(0, length, step)]


def _blank_bits(tensor: Tensor) -> int:
    """All ones would be a common integer."""
    pattern = b"\xff" if tensor.is_floating_point() else b"\xa5"
    return int.from_bytes(pattern * tensor.itemsize, "little", signed=tensor.itemsize > 1)
