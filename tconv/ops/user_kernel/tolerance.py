"""How near to the right values a config's must be."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tconv.ops.user_kernel import cells
from tconv.ops.user_kernel.effects import Output
from tconv.ops.user_kernel.spec import AutotuneSpec
from tconv.ops.user_kernel.trial import Written
from tconv.tuning import check
from tconv.tuning.check import widened

_SAMPLES_A_PART = 2**14
# A mask's fill, such as -1e9, is at least this many times the largest real value.
_FILL_RATIO = 256
# Room for an update that is added in several steps, in units of its last place.
_UPDATE_ROUNDINGS = 8
# A sum that is kept in 16 bits is rounded at each step. This is room for 64 steps, as in a split-K.
_RUNNING_SUM, _RUNNING_STEPS = 4, 64
# With one warp, a thread adds up this part of a reduction's terms one after another.
_WARP = 32
_NEAR = 2**-5
# The share of quantized values that may round the other way, and the coarsest levels, those of 4 bits.
_FEW, _MANY, _LEVELS = 0.01, 0.25, 7
_FLAT_ROW = 64


class Limits(NamedTuple):
    share: float = 0.0
    """Of an element's own size."""
    margin: float = 0.0
    row_share: float = 0.0
    """Of the typical size in an element's row. It stands for the margin where it is more."""
    ceiling: float = math.inf
    """What is larger is a mask's fill."""
    level: float = 0.0
    """One step of a quantization. A few elements may be off by that much."""
    few: int = 0

    def margins(self, right: Tensor) -> Tensor | float:
        if not (self.row_share and right.dim()):
            return self.margin
        sizes = right.abs().double()
        squares = sizes.where(sizes <= self.ceiling, 0).square()
        if right.dim() == 1:  # Its rows are unknown.
            rows = torch.nn.functional.pad(squares, (0, -len(right) % _FLAT_ROW)).view(-1, _FLAT_ROW)
            means = rows.mean(1).repeat_interleave(_FLAT_ROW)[: len(right)]
        else:
            means = squares.mean(-1, keepdim=True)
        return (self.row_share * means.sqrt()).clamp(min=self.margin).to(right.dtype)


def share_of(output: Output, dtypes: Iterable[torch.dtype]) -> float:
    """That of the least precise of these types and of the steps on the way to an output."""
    shares = [*map(_share, dtypes), *(_share(cells.FLOATS.get(element)) for element in output.roundings)]
    sums = [(element, _RUNNING_STEPS) for element in output.running_sums]
    for element, steps in sums + [(element, terms // _WARP) for element, terms in output.reductions]:
        if (dtype := cells.FLOATS.get(element)) and dtype.itemsize == 2:  # Its errors add up at random.
            shares.append(_RUNNING_SUM * math.sqrt(steps / _RUNNING_STEPS) * _share(dtype))
    return max(shares, default=0.0)


def limits_of(spec: AutotuneSpec, output: Output, share: float, right: Written, dtype: torch.dtype) -> Limits:
    """For an output of this dtype, whose precision is `share`."""
    count = right.values.numel()
    if not dtype.is_floating_point:
        if not output.is_quantized:
            return Limits()
        flips = min(max(share * typical_size(right)[0], _FEW), _FEW if output.is_packed else _MANY)
        return Limits(level=1, few=math.ceil(flips * count))
    if spec.rtol is None and spec.atol is None and is_nudged(right):
        # Held to a share of the values, a config could skip a small update unseen.
        largest = cells.largest_gap(right.values, right.before)
        roundings = _UPDATE_ROUNDINGS ** (1 + output.is_atomic)
        return Limits(min(share, roundings * torch.finfo(dtype).eps), 2 * share * largest)
    own_share = share if spec.rtol is None else spec.rtol
    if spec.atol is not None:
        return Limits(own_share, spec.atol)
    typical, largest = typical_size(right)
    limits = Limits(own_share, share * typical, share, 2 * largest * math.sqrt(_FILL_RATIO))
    return limits._replace(level=largest / _LEVELS, few=int(_FEW * count)) if output.is_quantized else limits


def is_nudged(right: Written) -> bool:
    """Whether it is updated in place, and by little."""
    return not right.is_blanked and is_near(right.before, right.values) and not cells.is_void(right.values)


def is_near(tensor: Tensor, right: Tensor) -> bool:
    """As a whole, and where the right values are finite."""
    if not tensor.is_floating_point():
        return torch.equal(tensor, right.to(tensor.dtype))
    gap = size = 0.0
    for part in cells.parts_of(right):
        is_finite = (wanted := widened(right[part])).isfinite()
        gap = math.hypot(gap, torch.linalg.vector_norm((widened(tensor[part]) - wanted).where(is_finite, 0)))
        size = math.hypot(size, torch.linalg.vector_norm(wanted.where(is_finite, 0)))
    return gap <= _NEAR * size < math.inf


def typical_size(tensor: Written) -> tuple[float, float]:
    """The root mean square and about the largest of the cells that are set, but for zeros and fills."""
    samples = []
    for part in map(tensor.part, cells.parts_of(tensor.values)):
        wide = widened(part.values)
        values = wide[part.is_set() & wide.isfinite() & (wide != 0)]
        samples.append(values[:: len(values) // _SAMPLES_A_PART | 1].double().abs())
    if not len(sizes := torch.cat(samples)):
        return 0.0, 0.0
    while (rest := sizes[sizes < 0.99 * sizes.max()]).any() and rest.max() < sizes.max() / _FILL_RATIO:
        sizes = rest
    return float(torch.linalg.vector_norm(sizes)) / math.sqrt(len(sizes)), float(sizes.max())


def _share(dtype: torch.dtype | None) -> float:
    """None is TF32, or a type that torch lacks."""
    if dtype is None:
        return check.TF32_TOLERANCE
    return check.TOLERANCES.get(dtype) or (torch.finfo(dtype).eps if dtype.is_floating_point else 0.0)
