"""What a launch must leave in its arguments: by the user's reference, or else by the first config."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv.autotuning.arguments import tensors_in
from tconv.autotuning.sample import Sample
from tconv.errors import ArgumentError, KernelError
from tconv.launch.guards import Guards
from tconv.tuning import check

_PART_ELEMENTS = 2**22
_NEAR = 2**-5
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Truth(NamedTuple):
    outputs: dict[str, Tensor]
    unwritten: tuple[str, ...] = ()
    """The tensors that must stay as they are. A user's reference says nothing of those that it omits."""
    blanked: tuple[str, ...] = ()
    """Outputs that already held their values. A trial shows something only if it starts without them."""
    nudged: tuple[str, ...] = ()
    """Outputs that are updated in place, and by little."""
    stays_in_views: bool = True
    """Whether the memory that lies between and beside the tensors must stay as it is."""


def trial_of(sample: Sample, number: int, truth: Truth) -> dict[str, Tensor]:
    """The tensors after one launch on copies. A stray store raises KernelError."""
    after, stays_in_views = _launched(sample, number, truth.blanked)
    if truth.stays_in_views and not stays_in_views:
        raise KernelError("it writes outside its tensors, into the memory that they are views of")
    return after


def by_reference(sample: Sample) -> Truth:
    outputs, before = _from_reference(sample, ()), before_launch(sample)
    near = [name for name, values in outputs.items() if _is_near(before[name], values)]
    # A reference may leave out that the kernel adds to a tensor of zeros.
    suspects = [name for name in near if any(check.widened(own).any() for own in _pieces(outputs[name]))]
    blanked = tuple(
        name for name in suspects if _is_near(_from_reference(sample, (name,))[name], outputs[name])
    )
    return Truth(outputs, (), blanked, tuple(name for name in suspects if name not in blanked))


def by_config(sample: Sample, number: int) -> Truth:
    (after, stays_in_views), before = _launched(sample, number, ()), before_launch(sample)
    written = [name for name in after if not torch.equal(_bits(after[name]), _bits(before[name]))]
    # A blank changes nothing in an integer tensor of zeros.
    suspects = [
        name
        for name in written or after
        if _is_near(before[name], after[name])
        and (after[name].is_floating_point() or _bits(after[name]).any())
    ]
    blanked = tuple(
        name for name in suspects if _is_near(_launched(sample, number, (name,))[0][name], after[name])
    )
    outputs = {name: after[name] for name in (*written, *blanked)}
    nudged = tuple(name for name in suspects if name in written and name not in blanked)
    return Truth(
        outputs, tuple(name for name in after if name not in outputs), blanked, nudged, stays_in_views
    )


def before_launch(sample: Sample) -> dict[str, Tensor]:
    return tensors_in(sample.arguments.within(sample.arguments.memories))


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


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    return (tensor[part] for part in parts_of(tensor))


def _launched(sample: Sample, number: int, blanked: tuple[str, ...]) -> tuple[dict[str, Tensor], bool]:
    guards = Guards()
    copies = sample.arguments.copies(guards.allocate)
    arguments = _blank(sample.arguments.within(copies), blanked)
    sample.recipe.zero(arguments)
    sample.launch(number, arguments)
    guards.require_intact()
    return tensors_in(arguments), sample.arguments.differ_only_in_views(copies)


def _blank(arguments: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Integers get zeros, the likeliest to be harmless as an index, a count or a lock."""
    for tensor in map(tensors_in(arguments).__getitem__, names):
        tensor.fill_(math.nan if tensor.is_floating_point() else 0)
    return arguments


def _from_reference(sample: Sample, blanked: tuple[str, ...]) -> dict[str, Tensor]:
    recipe, arguments = sample.recipe, _blank(sample.arguments.within(sample.arguments.copies()), blanked)
    assert recipe.reference
    recipe.reset(arguments | sample.configs[0].all_kwargs())
    tensors, answer = tensors_in(arguments), recipe.reference(arguments)
    subject = f"the reference of {recipe.name}"
    if not isinstance(answer, Mapping):
        raise ArgumentError(f"{subject} must return a dict of tensors by name, not a {type(answer).__name__}")
    outputs = tensors_in(answer)
    for name in (*outputs, *(name for name, value in answer.items() if not tensors_in({name: value}))):
        if name not in tensors or name not in outputs:
            raise ArgumentError(
                f"{subject} must return tensors for some of {', '.join(tensors)}, not {name!r}"
            )
        own, values = tensors[name], outputs[name]
        if values.shape != own.shape and (values.numel() != own.numel() or min(values.dim(), own.dim()) > 1):
            raise ArgumentError(
                f"{subject} gives {list(values.shape)} for {name}, which is {list(own.shape)}"
            )
    return {
        name: own.detach().to(tensors[name].device).reshape(tensors[name].shape)
        for name, own in outputs.items()
    }


def _is_near(tensor: Tensor, right: Tensor) -> bool:
    """As a whole, and where the right values are finite."""
    if not tensor.is_floating_point():
        return torch.equal(tensor, right.to(tensor.dtype))
    gap = size = 0.0
    for own, wanted in zip(_pieces(tensor), map(check.widened, _pieces(right)), strict=True):
        is_finite = wanted.isfinite()
        gap = math.hypot(gap, torch.linalg.vector_norm((check.widened(own) - wanted).where(is_finite, 0)))
        size = math.hypot(size, torch.linalg.vector_norm(wanted.where(is_finite, 0)))
    return gap <= _NEAR * size < math.inf and tensor.numel() > 0


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.itemsize])
