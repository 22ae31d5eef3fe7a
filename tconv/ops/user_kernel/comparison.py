"""Compares one tensor of two launches: cell by cell, or in any order."""

import torch
from torch import Tensor

from tconv.ops.user_kernel import cells
from tconv.ops.user_kernel.effects import Output
from tconv.ops.user_kernel.tolerance import Limits
from tconv.ops.user_kernel.trial import Written
from tconv.tuning.check import widened


def count_wrong(
    right: Written, got: Written, output: Output, limits: Limits, noise: Tensor | None = None
) -> int:
    """`noise` is a further margin for each cell."""
    if right.values.shape != got.values.shape:
        return max(right.values.numel(), got.values.numel())
    if right.values.dtype == got.values.dtype and cells.have_equal_bits(right.values, got.values):
        return 0
    wrong = far = adjacent = wanted = found = 0
    for part in cells.parts_of(right.values):
        ours, theirs = right.part(part), got.part(part)
        is_wrong = ~are_close(ours.values, theirs.values, limits, 0.0 if noise is None else noise[part])
        if is_wrong.any():
            is_wrong &= ~_are_left_alone(ours, theirs)
            wrong += int(is_wrong.sum())
            far += int((is_wrong & ~_are_a_level_apart(ours.values, theirs.values, output, limits)).sum())
            rows = torch.atleast_1d(is_wrong)
            adjacent += int((rows[..., 1:] & rows[..., :-1]).sum())
        if right.is_blanked and got.is_blanked:
            wanted, found = wanted + int(ours.is_set().sum()), found + int(theirs.is_set().sum())
    if wanted and not found:
        return wanted
    # Values that round the other way lie scattered. Those of a faulty tile lie together.
    return wrong if far or wrong > limits.few or 2 * adjacent > wrong else 0


def in_order(tensor: Written) -> Written:
    """Its values, sorted, for a comparison that heeds no places."""
    wide = widened(tensor.values) if tensor.values.is_floating_point() else tensor.values
    values = wide.flatten().sort().values
    return Written(values, values.new_zeros(()).expand_as(values))


def are_close(right: Tensor, got: Tensor, limits: Limits, noise: Tensor | float = 0.0) -> Tensor:
    if not got.is_floating_point():
        return right == got
    got = got.to((right := widened(right)).dtype)
    is_near = (got - right).abs() <= limits.share * right.abs() + limits.margins(right) + noise
    return (is_near & right.isfinite()) | (got == right) | (got.isnan() & right.isnan())


def _are_left_alone(right: Written, got: Written) -> Tensor:
    """The cells that only one has set, where that makes no difference to the caller.

    A value other than zero that happens to be there already is no excuse: it may be the last call's.
    """
    is_excused = torch.zeros_like(right.values, dtype=torch.bool)
    for unset, other in ((right, got), (got, right)):
        if unset.is_blanked:
            is_equal = are_close(other.values, unset.before, Limits())
            is_excused |= ~unset.is_set() & is_equal & ((widened(other.values) == 0) | (not other.is_blanked))
    return is_excused


def _are_a_level_apart(right: Tensor, got: Tensor, output: Output, limits: Limits) -> Tensor:
    if got.is_floating_point() or not limits.level:
        return (widened(got) - widened(right)).abs() <= limits.level
    gap = (got.long() - right.long()).abs()
    return gap & (gap - 1) == 0 if output.is_packed else gap == 1
