"""How near to the truth a config's results must be."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tconv.autotuning import source
from tconv.autotuning.sample import Sample
from tconv.autotuning.truth import Truth, before_launch, parts_of
from tconv.tuning import check
from tconv.tuning.task import Expected

_SAMPLES_A_PART = 2**14
# A mask's fill, such as -1e9, is at least this many times the largest real value.
_FILL_RATIO = 256
# Room for an update that is added in several steps, in units of its last place.
_UPDATE_ROUNDINGS = 8


def expected_of(sample: Sample, truth: Truth) -> Iterator[Expected]:
    before = before_launch(sample)
    wanted = truth.outputs | {name: before[name] for name in truth.unwritten}
    for name, values in wanted.items():
        is_rounded = name in truth.outputs and before[name].is_floating_point()
        share, margin = _limits(sample, truth, name) if is_rounded else (0.0, 0.0)
        yield from (Expected(name, values[part], part, margin, share) for part in parts_of(values))


def _limits(sample: Sample, truth: Truth, name: str) -> tuple[float, float]:
    """The share of its own size, and the margin, that an element of a float output may be off by."""
    recipe, values, before = sample.recipe, truth.outputs[name], before_launch(sample)[name]
    share = _default_share(sample, before.dtype)
    if name in truth.nudged and recipe.rtol is None and recipe.atol is None:
        # Held to a share of the values, a config could skip a small update unseen.
        changes = ((check.widened(values[part]) - check.widened(before[part])) for part in parts_of(values))
        largest = max(float(own.nan_to_num(0, 0, 0).abs().max()) for own in changes)
        return min(share, _UPDATE_ROUNDINGS * torch.finfo(before.dtype).eps), 2 * share * largest
    margin = (
        share * _typical(values, None if name in truth.blanked else before)
        if recipe.atol is None
        else recipe.atol
    )
    return share if recipe.rtol is None else recipe.rtol, margin


def _default_share(sample: Sample, output: torch.dtype) -> float:
    """That of the least precise tensor, since a kernel may round its intermediate values so."""
    dtypes = {tensor.dtype for tensor in before_launch(sample).values() if tensor.is_floating_point()}
    # `tl.dot` multiplies float32 in TF32 unless it is told otherwise.
    if dtypes == {torch.float32} and any("dot(" in text for text in source.code_of(sample.recipe.function)):
        return check.TF32_TOLERANCE
    if output not in check.TOLERANCES:
        return torch.finfo(output).eps
    # An 8-bit input is exact, and its products are summed with about TF32's precision.
    return max(check.TOLERANCES.get(dtype, check.TF32_TOLERANCE) for dtype in dtypes)


def _typical(values: Tensor, before: Tensor | None) -> float:
    """The root mean square of the cells that the kernel sets. The others may hold anything."""
    samples = []
    for part in parts_of(values):
        wide = check.widened(values[part])
        is_set = (
            wide.isfinite() if before is None else wide.isfinite() & (wide != check.widened(before[part]))
        )
        own = wide[is_set]
        samples.append(own[:: len(own) // _SAMPLES_A_PART | 1].double().abs())
    sizes = torch.cat(samples)
    while (
        len(sizes)
        and (rest := sizes[sizes < 0.99 * sizes.max()]).any()
        and rest.max() < sizes.max() / _FILL_RATIO
    ):
        sizes = rest
    return float(torch.linalg.vector_norm(sizes)) / math.sqrt(max(len(sizes), 1))
