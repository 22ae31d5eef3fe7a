"""How a config's results answer to changes of its inputs. No input that steers the kernel is changed."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from tconv.autotuning import cells
from tconv.autotuning.arguments import tensors_in
from tconv.autotuning.effects import Output
from tconv.autotuning.sample import Sample
from tconv.autotuning.trial import TrialResult, outcome_of
from tconv.tuning.check import TOLERANCES, widened

_DRAWS = 3
_LEAST_SHAKE = 2**-10


def alterable(sample: Sample, number: int) -> dict[str, Tensor]:
    effects, tensors = sample.effects(number), tensors_in(sample.arguments.within({}))
    names = effects.reads - sample.arguments.sharing({*effects.steering, *effects.outputs})
    return {name: own for name in sorted(names) if (own := tensors[name]).numel() and _is_dense_enough(own)}


def noise_of(
    sample: Sample, number: int, outputs: Mapping[str, Output], outcome: TrialResult, name: str
) -> Tensor | None:
    """What float32's roundings may do to each cell of an output. A sum that cancels is no guide to that.

    Shaking the inputs by a share moves a sum by that share of what it would be if nothing cancelled.
    """
    inputs = {key: own for key, own in alterable(sample, number).items() if own.dtype in TOLERANCES}
    if not inputs:
        return None
    shake = max(_LEAST_SHAKE, *(2 * torch.finfo(own.dtype).eps for own in inputs.values()))
    values = outcome.tensors[name].values
    noise = torch.zeros_like(values, dtype=torch.float64 if values.itemsize == 8 else torch.float32)
    for draw in range(_DRAWS):
        alterations = {
            key: functools.partial(_shake, shake, draw * len(inputs) + at) for at, key in enumerate(inputs)
        }
        shaken = outcome_of(sample, number, outputs, outcome.blanked, alterations).tensors[name].values
        for part in cells.parts_of(values):
            moved = (widened(shaken[part]) - widened(values[part])).abs().nan_to_num(0, 0, 0)
            noise[part] = torch.maximum(noise[part], moved)
    return noise.mul_(TOLERANCES[noise.dtype] / shake)


def spoil_last(tensor: Tensor) -> None:
    last = tensor[(-1,) * tensor.dim()]
    if tensor.dtype in TOLERANCES:
        last.fill_(torch.inf)
    else:
        cells.bits_of(last).bitwise_xor_(0x55)


def _shake(share: float, seed: int, tensor: Tensor) -> None:
    generator = torch.Generator(tensor.device).manual_seed(seed)
    for part in cells.parts_of(tensor):
        wide = widened(tensor[part])
        tensor[part] = wide * torch.empty_like(wide).uniform_(1 - share, 1 + share, generator=generator)


def _is_dense_enough(tensor: Tensor) -> bool:
    """torch does not write to an expanded tensor."""
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
