"""A layer with its norms, as the tuner and the check see it. Importing this imports Triton."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
from torch import Tensor

from tconv.hardware.device import DeviceInfo
from tconv.launch.floor import floor_us
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv import blocks, names, reference
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.problem import ConvSpec
from tconv.ops.conv_norm import kernels
from tconv.ops.conv_norm import reference as fused_reference
from tconv.ops.conv_norm.problem import BATCH, FUSED_FORWARD, NORM_VECTORS, RUNNING, ConvNormProblem
from tconv.ops.conv_norm.reference import NormTerms
from tconv.tuning.check import TOLERANCES
from tconv.tuning.family_task import ByName, FamilyTask
from tconv.tuning.task import Expected, Inputs

_KINKS = {"relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}
# A smaller copy keeps each size's remainder, and so every alignment.
_CHANNELS, _SIDE = 16, 16


@dataclasses.dataclass(frozen=True)
class ConvNormTask(FamilyTask[ConvNormProblem]):
    FAMILIES = kernels.FAMILIES

    @functools.cached_property
    def key(self) -> ConvKey:
        return self.problem.key

    @property
    def layer_name(self) -> str:
        return names.layer_name(self.problem.spec, "fused")

    @property
    def has_rival(self) -> bool:
        return True

    def exact_shape(self) -> list[object]:
        return self.problem.layer.exact_shape

    @property
    def cells(self) -> int:
        return self.problem.geometry.batch * math.prod(self.problem.geometry.x_size)

    def floor_us(self, info: DeviceInfo) -> float:
        return floor_us(self.problem, info)

    def scale_of(self, spec: TensorSpec) -> float:
        """Keeps the sums near 1, and dw within float16."""
        return {"w": self.problem.geometry.taps**-0.5, "dy": self.cells**-0.25}.get(spec.name, 1.0)

    def draw(self, spec: TensorSpec, generator: torch.Generator) -> Tensor:
        """A norm's scale is near 2 in size, so that its results reach every kink."""
        values = super().draw(spec, generator)
        if spec.name.endswith("_variance"):
            return values.tanh_().div_(2).add_(1)
        if spec.name.endswith("_weight"):
            return values.tanh_().add_(torch.full_like(values, 1.5).copysign(values))
        return values

    def make_inputs(self, device: torch.device) -> Inputs:
        """No cell lies so near a kink that rounding would decide its gradient."""
        inputs = super().make_inputs(device)
        if self.problem.kind != FUSED_FORWARD:
            given = self.by_name(inputs)
            for some in blocks.channel_slices(self.problem.geometry.groups, self.cells):
                x, norm = given["x"][:, some], self._norm(_channels_of(given, some, vectors_only=True), 0)
                for kink in _KINKS.get(str(self.problem.fusion.before), ()):
                    x += (cast(NormTerms, norm).apply(x) - kink).abs().lt(1e-3).to(x.dtype) / 4
        return inputs

    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        """In float64, a few channels at a time. A channel's sums are judged beside all the others'."""
        given, problem = self.by_name(inputs), self.problem
        parts: list[ByName] = []
        for some in blocks.channel_slices(self.problem.geometry.groups, self.cells):
            parts.append(self._expected(_channels_of(given, some)))
            name = "y" if problem.kind == FUSED_FORWARD else "dx"
            yield Expected(name, parts[-1].pop(name), (slice(None), some))
        # The statistics are of rounded values, of which a few may have been rounded the other way.
        count = math.prod(problem.geometry.y_shape) / problem.geometry.groups
        share = TOLERANCES[problem.layer.accumulator] + 8 * TOLERANCES[problem.layer.dtype] / count
        for name in parts[0]:
            values = torch.cat([part[name] for part in parts], 1 if name == "sums" else 0)
            yield Expected(name, values, share=share if name in NORM_VECTORS else None)

    def baseline(self, inputs: Inputs) -> Callable[[], object]:
        """The unfused route at its best: torch's passes, and a bare copy for each elementwise one."""
        given, (before, after) = self.by_name(inputs), self.problem.fusion
        x, w, spec = given["x"], given["w"], self.problem.plain[0].call
        if self.problem.kind != FUSED_FORWARD:
            # The norm's sums read two tensors, which is as much as a copy moves.
            gradients = fused_reference.torchs_gradients(spec)
            return lambda: (gradients(x, w, given["dy"]), x.clone())
        layer = reference.layer(spec)

        def run() -> object:
            y = layer(x.clone() if before else x, w, given.get("bias"), None)
            if after == BATCH:  # Statistics only read.
                return y.as_strided([y.numel() // 2], [1]).clone()
            return y.clone() if after == RUNNING else y

        return run

    def smaller(self) -> Iterator["ConvNormTask"]:
        geometry = self.problem.geometry
        dropped = [max(size // _SIDE - 1, 0) * _SIDE for size in geometry.y_size]
        small = geometry._replace(
            batch=min(geometry.batch, 2),
            x_size=tuple(
                a - b * s for a, b, s in zip(geometry.x_size, dropped, geometry.stride, strict=True)
            ),
            y_size=tuple(a - b for a, b in zip(geometry.y_size, dropped, strict=True)),
        )
        for channels in (min(geometry.groups, _CHANNELS + geometry.groups % _CHANNELS), geometry.groups):
            spec = _with_channels(self.problem.spec._replace(geometry=small), channels)
            yield ConvNormTask(self.problem.of_spec(spec))

    def _norm(self, given: ByName, position: int) -> NormTerms | None:
        specs = self.problem.norm(position)
        if not specs[0].is_present:
            return None
        return NormTerms._make([*(given[spec.name] for spec in specs), self.problem.eps[position]])

    def _expected(self, given: ByName) -> ByName:
        problem, x, w, first = self.problem, given["x"], given["w"], self._norm(given, 0)
        spec, (between, after) = _with_channels(problem.spec, len(w)), problem.fusion
        if problem.kind != FUSED_FORWARD:
            assert first
            results = fused_reference.backward(
                x, w, given["dy"], first, between, fused_reference.torchs_gradients(spec)
            )
            return dict(zip(("dx", "dw", "sums"), results, strict=True))
        y = fused_reference.forward(spec, x, w, given.get("bias"), first, between, self._norm(given, 1))
        moments = fused_reference.moments(y.to(problem.layer.dtype).double()) if after == BATCH else ()
        return {"y": y, **dict(zip(NORM_VECTORS, moments, strict=False))}


def _channels_of(given: ByName, some: slice, vectors_only: bool = False) -> ByName:
    parts = {name: tensor[:, some] if name in ("x", "dy") else tensor[some] for name, tensor in given.items()}
    return {name: tensor.double() for name, tensor in parts.items() if tensor.dim() == 1 or not vectors_only}


def _with_channels(spec: ConvSpec, channels: int) -> ConvSpec:
    geometry = spec.geometry._replace(groups=channels, x_channels=channels, y_channels=channels)
    return spec._replace(geometry=geometry)
