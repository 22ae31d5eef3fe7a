"""A layer with its norms, as the tuner and the check see it. Importing this imports Triton."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Family
from tconv.launch.floor import floor_us
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv import blocks, names, reference
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.problem import ConvSpec
from tconv.ops.conv_norm import kernels
from tconv.ops.conv_norm import reference as fused_reference
from tconv.ops.conv_norm.problem import BATCH, NORM_VECTORS, POOLING_FORWARD, RUNNING, ConvNormProblem
from tconv.ops.conv_norm.reference import NormTerms, Prologue
from tconv.tuning.check import TOLERANCES
from tconv.tuning.family_task import ByName, FamilyTask
from tconv.tuning.task import Expected, Inputs

_KINKS = {"relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}
# A smaller copy keeps each size's remainder, and so every alignment.
_CHANNELS, _SIDE = 16, 16


@dataclasses.dataclass(frozen=True)
class ConvNormTask(FamilyTask[ConvNormProblem]):
    FAMILIES: ClassVar[Sequence[Family]] = kernels.FAMILIES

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
        of_statistics = dict.fromkeys(("of_mean", "of_variance"), self._y_cells * self.cells**-0.5 / 4)
        scales = {"w": math.prod(spec.shape[1:]) ** -0.5, "dy": self.cells**-0.25, **of_statistics}
        return scales.get(spec.name, 1.0)

    def draw(self, spec: TensorSpec, generator: torch.Generator) -> Tensor:
        """A norm's scale is near 2 in size, so that its results reach every kink."""
        values = super().draw(spec, generator)
        if spec.name in ("first_variance", "second_variance"):
            return values.tanh_().div_(2).add_(1)
        if spec.name.endswith("_weight"):
            return values.tanh_().add_(torch.full_like(values, 1.5).copysign(values))
        # Means of y that are all near 0 would be held to less than their rounding.
        return values.add_(0.5) if spec.name in ("x", "gate") and self.problem.is_forward else values

    def make_inputs(self, device: torch.device) -> Inputs:
        """No cell lies so near a kink that rounding would decide its gradient."""
        inputs = super().make_inputs(device)
        if not self.problem.is_forward and (kinks := _KINKS.get(str(self.problem.fusion.before))):
            given = self.by_name(inputs)
            for some in blocks.channel_slices(self.problem.geometry.x_channels, self.cells):
                vectors = [given[spec.name][some].double() for spec in self.problem.norm(0)]
                x, norm = given["x"][:, some], NormTerms._make([*vectors, self.problem.eps[0]])
                for kink in kinks:
                    x += (norm.apply(x) - kink).abs().lt(1e-3).to(x.dtype) / 4
        return inputs

    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        """In float64, a few channels at a time. A channel's sums are judged beside all the others'."""
        given, problem = self.by_name(inputs), self.problem
        parts: list[ByName] = []
        for some in blocks.channel_slices(problem.geometry.groups, self.cells):
            part = {name: _channels_of(name, tensor, some).double() for name, tensor in given.items()}
            parts.append(self.results_of(_with_channels(problem.spec, len(part["w"])), part))
            name = "y" if problem.is_forward else "dx"
            yield Expected(name, parts[-1].pop(name), (slice(None), some))
        for name in parts[0]:
            values = torch.cat([part[name] for part in parts], 1 if name in ("sums", "pooled") else 0)
            yield Expected(name, values, share=self.moments_share if name in NORM_VECTORS else None)

    @property
    def moments_share(self) -> float:
        """Their tolerance. They are of rounded values, of which a few may have been rounded the other way."""
        layer = self.problem.layer
        return TOLERANCES[layer.accumulator] + 8 * TOLERANCES[layer.dtype] / self._y_cells

    def results_of(self, spec: ConvSpec, given: ByName) -> ByName:
        """Those of a part of the problem, which has this spec, from its tensors in float64."""
        problem, x, w = self.problem, given["x"], given["w"]
        prologue = Prologue(self._norm(given, 0), problem.fusion.before, given.get("gate"))
        if problem.is_forward:
            source = self.as_operand(prologue.apply(x))
            y = fused_reference.forward(spec, source, w, given.get("bias"), self._norm(given, 1))
            rounded = y.to(problem.layer.dtype).double()
            moments = fused_reference.moments(rounded) if problem.fusion.after == BATCH else ()
            pooled = {"pooled": fused_reference.pooled(y)} if problem.kind == POOLING_FORWARD else {}
            return {"y": y, **dict(zip(NORM_VECTORS, moments, strict=False)), **pooled}
        dy, gradients = given["dy"], fused_reference.torchs_gradients(spec)
        if problem.fusion.after == BATCH:
            share = dy.numel() / problem.tensor("dy").elements * problem.geometry.y_channels / dy.shape[1]
            of_moments = (given[name] * share for name in ("of_mean", "of_variance"))
            dy = fused_reference.with_moments_gradient(dy, given["y"], given["mean"], *of_moments)
        results = fused_reference.backward(
            x,
            w,
            self.as_operand(dy),
            prologue,
            lambda source, *rest: gradients(self.as_operand(source), *rest),
        )
        named = zip(("dx", "dw", "sums"), results, strict=True)
        return {name: values for name, values in named if values is not None}

    def as_operand(self, values: Tensor) -> Tensor:
        """As the kernel multiplies them."""
        return values

    def baseline(self, inputs: Inputs) -> Callable[[], object]:
        """The unfused route at its best: torch's passes, and a bare copy for each elementwise one."""
        given, problem, fusion = self.by_name(inputs), self.problem, self.problem.fusion
        x, layer = given["x"], self.torchs_layer(given)
        if not problem.is_forward:
            # The norm's sums read two tensors, which is as much as a copy moves. A gate leaves them unfused.
            dy = given["dy"]
            return lambda: (
                layer(x, dy + given["y"] if fusion.after else dy),
                x.clone() if problem.has_sums else None,
            )

        def run() -> object:
            y = layer(x.clone() if fusion.before or fusion.gate else x, None)
            y = y.clone() if fusion.after == RUNNING else y
            if fusion.after == BATCH or problem.kind == POOLING_FORWARD:  # Those only read.
                return y.as_strided([y.numel() // 2], [1]).clone()
            return y

        return run

    def torchs_layer(self, given: ByName) -> Callable[[Tensor, Any], Any]:
        """It takes the layer's own input, and in a backward pass dy."""
        w, spec = given["w"], self.problem.plain[0].call
        layer, gradients = reference.layer(spec), fused_reference.torchs_gradients(spec)
        if self.problem.is_forward:
            return lambda x, _: layer(x, w, given.get("bias"), None)
        return lambda x, dy: gradients(x, w, dy)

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
        spec = self.problem.spec._replace(geometry=small)
        if geometry.groups > 2 * _CHANNELS:
            yield type(self)(
                self.problem.of_spec(_with_channels(spec, _CHANNELS + geometry.groups % _CHANNELS))
            )
        yield type(self)(self.problem.of_spec(spec))

    @property
    def _y_cells(self) -> int:
        return self.problem.geometry.batch * math.prod(self.problem.geometry.y_size)

    def _norm(self, given: ByName, position: int) -> NormTerms | None:
        vectors = [given.get(spec.name) for spec in self.problem.norm(position)]
        return NormTerms.of(vectors, self.problem.eps[position])


def _channels_of(name: str, tensor: Tensor, some: slice) -> Tensor:
    return tensor[:, some] if name in ("x", "y", "dy") else tensor[some]


def _with_channels(spec: ConvSpec, channels: int) -> ConvSpec:
    geometry = spec.geometry._replace(groups=channels, x_channels=channels, y_channels=channels)
    return spec._replace(geometry=geometry)
