"""What a run measures: each layer's passes, and the kernels that enter for each."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tconv import ops
from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.launch.floor import CostedProblem
from tconv.runtime.layer import Layer
from tconv.runtime.select import select
from tconv.settings import Options

FORWARD_BACKWARD = "forward_backward"


class Entrant(NamedTuple):
    """The config that serves one pass."""

    family: str
    config: dict[str, int]
    trials: int
    """Those of the search that found it, and 0 for a default."""


class Case(NamedTuple):
    """One row of the results, before it is measured."""

    layer: Layer
    pass_name: str
    kernels: dict[str, dict[str, Entrant]]
    """Under "default", and "tuned" if the cache has them all: a kernel for each pass. Empty on a CPU."""

    @property
    def passes(self) -> tuple[str, ...]:
        return self.ways[0]

    @property
    def ways(self) -> list[tuple[str, ...]]:
        """The sets of passes that may serve it, the preferred one first."""
        if self.pass_name != FORWARD_BACKWARD:
            return [(self.pass_name,)]
        layer = self.layer.with_alternatives()
        replaced = {name for pass_name in layer.passes for name in layer.replaced_by(pass_name)}
        plain = tuple(name for name in layer.passes if not layer.replaced_by(name))
        preferred = tuple(name for name in layer.passes if name not in replaced)
        return [preferred, plain] if replaced and replaced <= set(plain) else [preferred]

    @property
    def problems(self) -> list[CostedProblem]:
        return [self.layer.problem(pass_name) for pass_name in self.passes]


def cases_for(layers: Sequence[Layer], device: torch.device, store: Store) -> list[Case]:
    cases = []
    for layer in layers:
        found = (
            _kernels(layer.with_alternatives(), gpu.describe(device), store) if device.type == "cuda" else {}
        )
        trains = "forward" in layer.passes and len(layer.passes) > 1
        for pass_name in (*layer.passes, FORWARD_BACKWARD) if trains else layer.passes:
            case = Case(layer, pass_name, {})
            for entrant, kernels in found.items():
                if way := next((way for way in case.ways if kernels.keys() >= set(way)), None):
                    case.kernels[entrant] = {name: kernels[name] for name in way}
            cases.append(case)
    return cases


def _kernels(layer: Layer, info: DeviceInfo, store: Store) -> dict[str, dict[str, Entrant]]:
    """What `backend="triton"` runs with an empty cache, and with the layer's own measured entries."""
    found: dict[str, dict[str, Entrant]] = {"default": {}, "tuned": {}}
    for pass_name in layer.passes:
        op = ops.op_of(problem := layer.problem(pass_name))
        # os.devnull is a cache with no entries.
        for entrant, cache in (("default", os.devnull), ("tuned", str(store.path))):
            candidate, _, entry, *_ = select(
                op, problem, info, Options("triton", "torch", cache), compete=False
            )
            is_tuned = entry and (entry.kind, entry.device, entry.key) == (
                "measured",
                info.name,
                op.key(problem),
            )
            if candidate and (is_tuned or entrant == "default"):
                trials = entry.trials if entry else 0
                found[entrant][pass_name] = Entrant(candidate.family.name, candidate.config, trials)
    return found
