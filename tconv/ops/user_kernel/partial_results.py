"""Tells faults from partial sums, maxima and minima, which each config cuts its own way."""

import collections
import math

import torch
from torch import Tensor

from tconv.ops.user_kernel import cells
from tconv.ops.user_kernel.comparison import are_close, count_wrong, in_order
from tconv.ops.user_kernel.sensitivity import DRAWS, Probe
from tconv.ops.user_kernel.tolerance import Limits
from tconv.ops.user_kernel.trial import Written
from tconv.tuning.check import TOLERANCES

# Sums of other terms have little in common. One that has merely lost some terms is still alike.
_UNRELATED = 0.5
_SHAKE = 0.5
# A total has the rounding errors of all its cells.
_ROOM = 4
# At a lower precision, totals agree too often by chance.
_MOST_SHARE = 2**-5


def hold_the_same_terms(anchor: Probe, other: Probe, name: str, limits: Limits, share: float) -> bool:
    """Whether two configs have gathered the same terms into other cells of an output."""
    right, got, output = anchor.outcome.tensors[name], other.outcome.tensors[name], other.outputs[name]
    if not output.folds or share > _MOST_SHARE or _merely_lacks_cells(right, got, limits):
        return False
    ours, theirs, gap = _figures(right), _figures(got), _gap(right, got)
    if "sum" not in output.folds:
        is_same = any(math.isclose(ours[fold], theirs[fold], rel_tol=share) for fold in output.folds)
        # A dropped tile seldom holds the extreme.
        is_same = is_same and ours["count"] != theirs["count"]
        return is_same and other.extent_in_inputs().covers(anchor.extent_in_inputs())
    # A fault moves the total by about the gap between the cells.
    if not abs(ours["sum"] - theirs["sum"]) <= _ROOM * share * gap < math.inf:
        return False
    if ours["count"] == theirs["count"]:
        scatter = math.sqrt(max(ours["norm"] ** 2 - ours["sum"] ** 2 / max(ours["count"], 1), 0))
        if gap < _UNRELATED * scatter or not count_wrong(in_order(right), in_order(got), output, limits):
            return False
    return _totals_stay_equal(anchor, other, name, share)


def count_filled(tensor: Written) -> int:
    return int(_figures(tensor)["count"])


def _totals_stay_equal(anchor: Probe, other: Probe, name: str, share: float) -> bool:
    """For other inputs. These may have agreed by chance, or by adding up to zero, as many gradients do."""
    inputs = [key for key, tensor in anchor.inputs().items() if tensor.dtype in TOLERANCES]
    inputs = [key for key in inputs if key in other.inputs()]
    for draw in range(DRAWS if inputs else 0):
        right, got = (probe.shaken(inputs, _SHAKE, draw, name) for probe in (anchor, other))
        ours, theirs = _figures(right), _figures(got)
        # One term may have grown so large that its own rounding exceeds the gap.
        if abs(ours["sum"] - theirs["sum"]) > share * (_ROOM * _gap(right, got) + ours["norm"]):
            return False
    return True


def _terms(tensor: Written) -> Tensor:
    """What the launch has put into each cell."""
    values = tensor.values.double()
    return (values if tensor.is_blanked else values - tensor.before.double()).where(tensor.is_set(), 0)


def _figures(tensor: Written) -> dict[str, float]:
    """Of the terms that are not zero."""
    figures = collections.defaultdict(float, max=-math.inf, min=math.inf)
    for part in cells.parts_of(tensor.values):
        if len(terms := (values := _terms(tensor.part(part)))[values != 0]):
            figures["count"] += len(terms)
            figures["sum"] += float(terms.sum())
            figures["norm"] = math.hypot(figures["norm"], torch.linalg.vector_norm(terms))
            figures["max"] = max(float(terms.max()), figures["max"])
            figures["min"] = min(float(terms.min()), figures["min"])
    return figures


def _gap(right: Written, got: Written) -> float:
    """The norm of the difference."""
    if right.values.shape != got.values.shape:
        return math.hypot(_figures(right)["norm"], _figures(got)["norm"])
    gaps = (_terms(right.part(part)) - _terms(got.part(part)) for part in cells.parts_of(right.values))
    return math.hypot(*(float(torch.linalg.vector_norm(gap)) for gap in gaps))


def _merely_lacks_cells(right: Written, got: Written, limits: Limits) -> bool:
    """Whether some cells are filled by both, and all of those agree."""
    has_shared = False
    for part in cells.parts_of(right.values) if right.values.shape == got.values.shape else ():
        is_shared = (_terms(right.part(part)) != 0) & (_terms(got.part(part)) != 0)
        if (is_shared & ~are_close(right.values[part], got.values[part], limits)).any():
            return False
        has_shared |= bool(is_shared.any())
    return has_shared
