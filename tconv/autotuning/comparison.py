"""Compares one tensor of two launches: cell by cell, in any order, or as partial results."""

import collections
import math

import torch
from torch import Tensor

from tconv.autotuning import cells
from tconv.autotuning.effects import Output
from tconv.autotuning.tolerance import Limits
from tconv.autotuning.trial import Written
from tconv.tuning.check import widened

# Sums of other terms have little in common. One that has merely lost some terms is still alike.
_UNRELATED = 0.5


def count_wrong(
    right: Written, got: Written, output: Output, limits: Limits, noise: Tensor | None = None
) -> int:
    """`noise` is a further margin for each cell."""
    if right.values.shape != got.values.shape:
        return max(right.values.numel(), got.values.numel())
    if right.values.dtype == got.values.dtype and cells.have_equal_bits(right.values, got.values):
        return 0
    wrong = far = wanted = found = 0
    for part in cells.parts_of(right.values):
        ours, theirs = right.part(part), got.part(part)
        is_wrong = ~_are_close(ours.values, theirs.values, limits, 0.0 if noise is None else noise[part])
        if is_wrong.any():
            is_wrong &= ~_are_left_alone(ours, theirs)
            wrong += int(is_wrong.sum())
            far += int((is_wrong & ~_are_a_level_apart(ours.values, theirs.values, output, limits)).sum())
        if right.is_blanked and got.is_blanked:
            wanted, found = wanted + int(ours.is_set().sum()), found + int(theirs.is_set().sum())
    if wanted and not found:
        return wanted
    return wrong if far or wrong > limits.few else 0


def in_order(tensor: Written) -> Written:
    """Its values, sorted, for a comparison that heeds no places."""
    wide = widened(tensor.values) if tensor.values.is_floating_point() else tensor.values
    values = wide.flatten().sort().values
    return Written(values, values.new_zeros(()).expand_as(values))


def are_partial_results(right: Written, got: Written, output: Output, limits: Limits, share: float) -> bool:
    """Whether both hold the same terms, gathered into other sums, maxima or minima for the host to join."""
    if not output.folds:
        return False
    ours, theirs = _figures(right), _figures(got)
    gap = math.hypot(ours["norm"], theirs["norm"])
    if right.values.shape == got.values.shape:
        gap, shared, unequal = _overlap(right, got, limits)
        if shared and not unequal:  # One has merely left cells out.
            return False
    if ours["count"] != theirs["count"]:
        folds = output.folds - {"sum"}
        if any(math.isclose(ours[fold], theirs[fold], rel_tol=share) for fold in folds):
            return True
    # A fault moves the total by about the gap between the cells, so it passes with a chance of `share`.
    if "sum" not in output.folds or not abs(ours["sum"] - theirs["sum"]) <= share * gap < math.inf:
        return False
    if ours["count"] != theirs["count"]:
        return True
    scatter = math.sqrt(max(ours["norm"] ** 2 - ours["sum"] ** 2 / max(ours["count"], 1), 0))
    is_misplaced = not count_wrong(in_order(right), in_order(got), output, limits)
    return gap >= _UNRELATED * scatter and not is_misplaced


def _are_close(right: Tensor, got: Tensor, limits: Limits, noise: Tensor | float = 0.0) -> Tensor:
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
            is_equal = _are_close(other.values, unset.before, Limits())
            is_excused |= ~unset.is_set() & is_equal & ((widened(other.values) == 0) | (not other.is_blanked))
    return is_excused


def _are_a_level_apart(right: Tensor, got: Tensor, output: Output, limits: Limits) -> Tensor:
    if got.is_floating_point() or not limits.level:
        return (widened(got) - widened(right)).abs() <= limits.level
    gap = (got.long() - right.long()).abs()
    return gap & (gap - 1) == 0 if output.is_packed else gap == 1


def _terms(tensor: Written) -> Tensor:
    """What the launch has put into each cell."""
    values = tensor.values.double()
    return (values if tensor.is_blanked else values - tensor.before.double()).where(tensor.is_set(), 0)


def _figures(tensor: Written) -> dict[str, float]:
    """Of the terms that are not zero."""
    figures = collections.defaultdict(float, max=-math.inf, min=math.inf)
    for part in cells.parts_of(tensor.values):
        if len(terms := (own := _terms(tensor.part(part)))[own != 0]):
            figures["count"] += len(terms)
            figures["sum"] += float(terms.sum())
            figures["norm"] = math.hypot(figures["norm"], torch.linalg.vector_norm(terms))
            figures["max"] = max(float(terms.max()), figures["max"])
            figures["min"] = min(float(terms.min()), figures["min"])
    return figures


def _overlap(right: Written, got: Written, limits: Limits) -> tuple[float, int, int]:
    """The norm of the difference, the number of cells that both fill, and of those that differ there."""
    gap, shared, unequal = 0.0, 0, 0
    for part in cells.parts_of(right.values):
        ours, theirs = _terms(right.part(part)), _terms(got.part(part))
        gap = math.hypot(gap, torch.linalg.vector_norm(ours - theirs))
        is_shared = (ours != 0) & (theirs != 0)
        shared += int(is_shared.sum())
        unequal += int((is_shared & ~_are_close(right.values[part], got.values[part], limits)).sum())
    return gap, shared, unequal
