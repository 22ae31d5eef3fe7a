"""What a run measures: each layer's passes, and the kernels that enter for each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.ops.causal.problem import BACKWARD
from tconv.ops.conv.problem import ConvProblem
from tconv.workloads.workload import AnyPass, Layer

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
        passes = self.layer.with_backward().passes
        others = tuple(name for name in passes if name != BACKWARD)
        return [("forward", BACKWARD), *[others] * (len(others) == 3)] if BACKWARD in passes else [others]

    def wants(self, gradient: str) -> bool:
        """Whether it computes "input_grad", or "weight_grad"."""
        return gradient in self.passes or BACKWARD in self.passes

    @property
    def problems(self) -> list[AnyPass]:
        return [self.layer.work(pass_name) for pass_name in self.passes]

    @property
    def forward(self) -> ConvProblem:
        """Its arithmetic is that of every pass."""
        return self.layer.problem("forward")


def cases_for(layers: Sequence[Layer], device: torch.device, store: Store) -> list[Case]:
    cases = []
    for layer in layers:
        if layer.fusion:  # Only a compiled graph can run it. Its plain layer is recorded beside it.
            continue
        found = _kernels(layer.with_backward(), gpu.describe(device), store) if gpu.is_gpu(device) else {}
        trains = "forward" in layer.passes and len(layer.passes) > 1
        for pass_name in (*layer.passes, FORWARD_BACKWARD) if trains else layer.passes:
            case = Case(layer, pass_name, {})
            for entrant, kernels in found.items():
                if way := next((own for own in case.ways if kernels.keys() >= set(own)), None):
                    case.kernels[entrant] = {name: kernels[name] for name in way}
            cases.append(case)
    return cases


def _kernels(layer: Layer, device: DeviceInfo, store: Store) -> dict[str, dict[str, Entrant]]:
    """What `backend="triton"` runs with an empty cache, and with the layer's own measured entries."""
    from tconv.tuning.entries import candidate_in
    from tconv.workloads.tasks import task_of  # Imports Triton.

    default, tuned = {}, {}
    for pass_name in layer.passes:
        task = task_of(layer, pass_name)
        family, config = task.default(device)
        default[pass_name] = Entrant(family.name, config, 0)
        entry = store.exact(device.name, task.key)
        if entry and entry.kind == "measured" and (candidate := candidate_in(entry, task, device)):
            tuned[pass_name] = Entrant(candidate.family.name, candidate.config, entry.trials)
    return {"default": default, "tuned": tuned}
