"""How a config's results answer to changes of its inputs. No input that steers the kernel is changed."""

import bisect
import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tconv.launch.guards import Guards
from tconv.launch.layout import Layout
from tconv.ops.user_kernel import cells
from tconv.ops.user_kernel.effects import Output
from tconv.ops.user_kernel.sample import Sample
from tconv.ops.user_kernel.tolerance import is_near
from tconv.ops.user_kernel.trial import TrialResult, Written, outcome_of
from tconv.tuning.check import TOLERANCES, widened

DRAWS = 3

_LEAST_SHAKE = 2**-10
_NAN_BYTE, _SPOILT_BITS = 0xFF, 0x55


class Extent(dict[str, int]):
    """How far a config gets in each tensor. Most faulty ones drop the last tile, or overrun it."""

    def covers(self, other: "Extent") -> bool:
        return all(self.get(name, 0) >= far for name, far in other.items())


class Probe(NamedTuple):
    """A config, and what it has written for the caller's inputs."""

    sample: Sample
    number: int
    outputs: Mapping[str, Output]
    outcome: TrialResult

    def inputs(self) -> dict[str, Tensor]:
        """Those that may be changed, and that the config does not write."""
        written = self.sample.arguments.sharing(self.sample.effects(self.number).outputs)
        return {name: tensor for name, tensor in self._alterable().items() if name not in written}

    def shaken(self, inputs: list[str], share: float, draw: int, name: str) -> Written:
        """An output, once each value of these inputs has moved by up to this share."""
        seeds = enumerate(inputs, draw * len(inputs))
        alterations = {key: functools.partial(_shake, share, seed) for seed, key in seeds}
        outcome = outcome_of(self.sample, self.number, self.outputs, self.outcome.blanked, alterations)
        return outcome.tensors[name]

    def noise(self, name: str) -> Tensor | None:
        """What float32's roundings may do to each cell of an output. A sum that cancels is no guide to that.

        Shaking the inputs by a share moves a sum by that share of what it would be if nothing cancelled.
        """
        if not (
            inputs := {key: tensor for key, tensor in self.inputs().items() if tensor.dtype in TOLERANCES}
        ):
            return None
        share = max(_LEAST_SHAKE, *(2 * torch.finfo(tensor.dtype).eps for tensor in inputs.values()))
        values = self.outcome.tensors[name].values
        noise = torch.zeros_like(values, dtype=torch.float64 if values.itemsize == 8 else torch.float32)
        for draw in range(DRAWS):
            shaken = self.shaken(list(inputs), share, draw, name).values
            for part in cells.parts_of(values):
                moved = (widened(shaken[part]) - widened(values[part])).abs().nan_to_num(0, 0, 0)
                noise[part] = torch.maximum(noise[part], moved)
        return noise.mul_(TOLERANCES[noise.dtype] / share)

    def extent_in_inputs(self) -> Extent:
        extent = Extent()
        for name, tensor in self._alterable().items():
            starts = range(len(_span(tensor)) + 1)
            extent[f"uses {name}"] = bisect.bisect(starts, False, key=functools.partial(self._ignores, name))
            extent[f"stays within {name}"] = self._ignores(name, starts[-1], Guards(_NAN_BYTE))
        return extent

    def extent(self) -> Extent:
        extent = self.extent_in_inputs()
        extent["stays in its views"] = self.outcome.stays_in_views
        for name in self.outputs:
            tensor = self.outcome.tensors[name]
            extent[f"sets {name}"] = _last_set(tensor)
        return extent

    def _alterable(self) -> dict[str, Tensor]:
        sample, effects = self.sample, self.sample.effects(self.number)
        names = effects.reads - sample.arguments.sharing(effects.steering) - self.outcome.blanked
        tensors = sample.arguments.tensors()
        return {name: tensors[name] for name in sorted(names) if tensors[name].numel()}

    def _ignores(self, name: str, start: int, guards: Guards | None = None) -> bool:
        """Whether the results stay the same if an input is spoilt from this element on."""
        sample, spoil = self.sample, {name: lambda tensor: _spoil(_span(tensor)[start:])}
        other = outcome_of(sample, self.number, self.outputs, self.outcome.blanked, spoil, guards)
        for output in self.outputs:
            values, spoilt = self.outcome.tensors[output].values, other.tensors[output].values
            if output in sample.arguments.sharing([name]):  # What is still spoilt there shows nothing.
                bits = cells.bits_of(values).where(_is_spoilt(spoilt), cells.bits_of(spoilt))
                spoilt = bits.view(values.dtype)
            are_same = is_near if sample.effects(self.number).has_atomics else cells.have_equal_bits
            if not are_same(spoilt, values):
                return False
        return True


def _span(tensor: Tensor) -> Tensor:
    """Its memory from the first element to the last, gaps and all."""
    return tensor.as_strided((Layout.of(tensor).span(tensor.shape),), (1,))


def _shake(share: float, seed: int, tensor: Tensor) -> None:
    generator, span = torch.Generator(tensor.device).manual_seed(seed), _span(tensor)
    for part in cells.parts_of(span):
        wide = widened(span[part])
        span[part] = wide * torch.empty_like(wide).uniform_(1 - share, 1 + share, generator=generator)


def _spoil(values: Tensor) -> None:
    """A maximum passes over NaN, and over one of the infinities."""
    if values.dtype in TOLERANCES:
        values.fill_(torch.inf)[1::2] = -torch.inf
    else:
        cells.bits_of(values).fill_(_SPOILT_BITS)


def _is_spoilt(values: Tensor) -> Tensor:
    return values.isinf() if values.dtype in TOLERANCES else cells.bits_of(values) == _SPOILT_BITS


def _last_set(tensor: Written) -> int:
    """Counted from 1."""
    is_set = torch.empty_like(tensor.values, dtype=torch.bool, memory_format=torch.contiguous_format)
    for part in cells.parts_of(tensor.values):
        is_set[part] = tensor.part(part).is_set()
    backwards = is_set.flatten().flip(0)
    return len(backwards) - int(backwards.view(torch.uint8).argmax()) if backwards.any() else 0
