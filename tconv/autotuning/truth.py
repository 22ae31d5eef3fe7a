"""What a launch must leave in its arguments: by the user's reference, or else by the first config."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv.autotuning import source
from tconv.autotuning.arguments import tensors_in
from tconv.autotuning.sample import Sample
from tconv.errors import ArgumentError
from tconv.launch.guards import Guards
from tconv.tuning import check
from tconv.tuning.task import Expected


class Truth(NamedTuple):
    outputs: dict[str, Tensor]
    unwritten: tuple[str, ...] = ()
    """The tensors that must stay as they are. A user's reference says nothing of those that it omits."""
    blanked: tuple[str, ...] = ()
    """Outputs that already held their values. A trial shows something only if it starts with NaN in them."""


def trial_of(sample: Sample, number: int, blanked: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """The tensors after one launch on copies. A store beyond their memories raises KernelError."""
    guards = Guards()
    arguments = _fresh(sample, blanked, guards.allocate)
    sample.recipe.zero(arguments)
    sample.launch(number, arguments)
    guards.require_intact()
    return tensors_in(arguments)


def by_reference(sample: Sample) -> Truth:
    outputs = _from_reference(sample, ())
    before = _before(sample)
    suspects = [name for name, values in outputs.items() if _is_near(before[name], values)]
    return Truth(outputs, (), _overwritten(suspects, outputs, functools.partial(_from_reference, sample)))


def by_config(sample: Sample, number: int) -> Truth:
    after, before = trial_of(sample, number), _before(sample)
    written = tuple(name for name in after if not torch.equal(_bits(after[name]), _bits(before[name])))
    blanked = () if written else _overwritten(list(after), after, functools.partial(trial_of, sample, number))
    outputs = {name: after[name] for name in (*written, *blanked)}
    return Truth(outputs, tuple(name for name in after if name not in outputs), blanked)


def expected_of(sample: Sample, truth: Truth) -> Iterator[Expected]:
    before, recipe = _before(sample), sample.recipe
    for name, values in truth.outputs.items():
        margin = recipe.atol
        if margin is None and before[name].is_floating_point():
            # Cells that the kernel leaves alone may hold anything, and must not set the typical size.
            wide = check.widened(values)
            is_set = wide.isfinite() & ((wide != check.widened(before[name])) | (name in truth.blanked))
            typical = torch.linalg.vector_norm(wide.where(is_set, 0)) / math.sqrt(max(int(is_set.sum()), 1))
            margin = default_share(sample) * float(typical)
        yield Expected(name, values, margin=margin or 0.0)
    yield from (Expected(name, before[name], margin=0.0) for name in truth.unwritten)


def default_share(sample: Sample) -> float:
    """That of the least precise tensor, since a kernel may round its intermediate values so."""
    dtypes = {tensor.dtype for tensor in _before(sample).values() if tensor.is_floating_point()}
    shares = [check.TOLERANCES.get(dtype) or torch.finfo(dtype).eps for dtype in dtypes]
    # `tl.dot` multiplies float32 in TF32 unless it is told otherwise.
    if dtypes == {torch.float32} and any("dot(" in text for text in source.code_of(sample.recipe.function)):
        return check.TF32_TOLERANCE
    return max(shares, default=0.0)


def _before(sample: Sample) -> dict[str, Tensor]:
    return tensors_in(sample.arguments.within(sample.arguments.memories))


def _fresh(
    sample: Sample, blanked: tuple[str, ...], allocate: Callable[..., Tensor] = Tensor.new_empty_strided
) -> dict[str, Any]:
    arguments = sample.arguments.within(sample.arguments.copies(allocate))
    for name in blanked:
        tensors_in(arguments)[name].fill_(math.nan)
    return arguments


def _from_reference(sample: Sample, blanked: tuple[str, ...]) -> dict[str, Tensor]:
    recipe, arguments = sample.recipe, _fresh(sample, blanked)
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


def _overwritten(
    suspects: list[str],
    right: Mapping[str, Tensor],
    compute: Callable[[tuple[str, ...]], Mapping[str, Tensor]],
) -> tuple[str, ...]:
    """Those that come out the same from a start of NaN. Zeros may be where a sum starts, and so stay."""
    plain = [
        name for name in suspects if right[name].is_floating_point() and check.widened(right[name]).any()
    ]
    return tuple(name for name in plain if _is_near(compute((name,))[name], right[name]))


def _is_near(first: Tensor, second: Tensor) -> bool:
    return first.is_floating_point() and torch.allclose(first.float(), second.float(), 2**-6, 1e-6)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
