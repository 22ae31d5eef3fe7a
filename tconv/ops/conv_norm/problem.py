"""The two passes of a depthwise layer that is fused with its batch norms, each described by its tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tconv.launch.layout import Layout
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.problem import ROLES, ConvProblem, ConvSpec

FUSED_FORWARD, FUSED_BACKWARD = FUSED_PASSES = "fused_forward", "fused_backward"
BATCH, RUNNING = "batch", "running"
FUSED_ACTIVATIONS = ("linear", "relu", "relu6", "silu", "hardswish")
"""Each keeps 0, on which the kernels' padding depends."""
NORM_VECTORS = ("mean", "variance", "weight", "bias")


class Fusion(NamedTuple):
    """What joins a layer."""

    before: str | None = None
    """If a norm comes first: the activation between it and the layer."""
    after: str | None = None
    """If a norm follows: BATCH, and the pass gives the statistics that it needs. Or RUNNING, and the pass
    applies it, before the layer's own activation."""

    def __str__(self) -> str:
        before = {None: [], "linear": ["norm"]}.get(self.before, ["norm", str(self.before)])
        after = {None: [], BATCH: ["statistics"], RUNNING: ["norm"]}[self.after]
        return "+".join([*before, "conv", *after])


def why_unfusable(spec: ConvSpec) -> str | None:
    geometry = spec.geometry
    if spec.kind != "fprop" or geometry.rank != 2 or geometry.x_width * geometry.y_width != 1:
        return "it is not a depthwise 2D layer with one filter for each channel"
    if geometry.kernel not in ((3, 3), (5, 5)) or geometry.dilation != (1, 1):
        return "its filter is not an undilated 3x3 or 5x5"
    return None if geometry.stride in ((1, 1), (2, 2)) else "its stride is not 1 or 2"


class ConvNormProblem(NamedTuple):
    """Forward, it gives y. Backward, it gives dx, dw and the sums for the first norm's gradients.

    x, y and their gradients are dense, and lie as the spec says.
    """

    kind: str
    spec: ConvSpec
    fusion: Fusion
    layer: ConvProblem
    """The plain layer's forward pass."""
    vector_dtypes: tuple[torch.dtype, ...]
    """For the NORM_VECTORS of the first norm, and then of the second."""
    eps: tuple[float, float]
    shared_bytes: int = 0
    """What the layer's place in a graph takes off the cost of its unfused norms."""
    partner: "ConvNormProblem | None" = None
    """The layer's other fused pass, while it is open which of them serve."""

    @classmethod
    def of(
        cls, kind: str, spec: ConvSpec, fusion: Fusion, dtype: torch.dtype, w: Layout, bias: bool
    ) -> "ConvNormProblem":
        """With the vectors and the eps that a norm usually has."""
        if kind == FUSED_BACKWARD:
            spec, fusion, bias = spec._replace(activation=None), Fusion(fusion.before), False
        layer = spec.problem("fprop", dtype, spec.result_layout("x"), w, bias, fused=True)
        return cls(kind, spec, fusion, layer._replace(tf32=False), (layer.accumulator,) * 8, (1e-5, 1e-5))

    def of_spec(self, spec: ConvSpec) -> "ConvNormProblem":
        """The same for other sizes or another layout."""
        layer, w = self.layer, spec.result_layout("w")._replace(aligned=self.layer.w.aligned)
        other = self.of(self.kind, spec, self.fusion, layer.dtype, w, layer.bias)
        return self._replace(spec=other.spec, layer=other.layer)

    def with_dtypes(self, dtypes: Sequence[torch.dtype | None]) -> "ConvNormProblem":
        """Those of the norms' eight vectors. One that this pass lacks keeps the usual."""
        rows = zip(dtypes, (*self.norm(0), *self.norm(1)), strict=True)
        usual = self.layer.accumulator
        return self._replace(
            vector_dtypes=tuple(dtype if dtype and spec.is_present else usual for dtype, spec in rows)
        )

    @property
    def key(self) -> ConvKey:
        identity, bucket = ConvKey.of(self.layer)
        steps = [str(self.fusion), *[identity.epilogue] * (identity.epilogue != "none")]
        return ConvKey(identity._replace(kind=self.kind, epilogue="+".join(steps)), bucket)

    @property
    def plain(self) -> list[ConvProblem]:
        """The convolution's passes that run if this one does not."""
        layer, spec = self.layer, self.spec
        if self.kind == FUSED_BACKWARD:
            dgrad = spec.problem("dgrad", layer.dtype, layer.y, layer.w, False)
            return [dgrad, spec.problem("wgrad", layer.dtype, layer.x, layer.y, False)]
        spec = spec._replace(activation=None) if self.fusion.after else spec
        return [spec.problem("fprop", layer.dtype, layer.x, layer.w, layer.bias, fused=True)]

    @property
    def features(self) -> frozenset[str]:
        return frozenset()

    @property
    def geometry(self) -> Geometry:
        return self.layer.geometry

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        layer, (x, w, y) = self.layer, map(self.layer.tensor, ROLES["fprop"])
        if self.kind == FUSED_FORWARD:
            has_statistics = self.fusion.after == BATCH
            moments = (self._sums(name)._replace(is_present=has_statistics) for name in NORM_VECTORS[:2])
            return x, w, layer.bias_tensor, *self.norm(0), *self.norm(1), y, *moments
        dx, dw = (
            layout._replace(name=f"d{layout.name}", access="write", layout=self.spec.result_layout(role))
            for layout, role in zip((x, w), ROLES["fprop"], strict=False)
        )
        return x, w, y._replace(name="dy", access="read"), *self.norm(0), dx, dw, self._sums("sums", 2)

    def tensor(self, name: str) -> TensorSpec:
        return next(spec for spec in self.tensors if spec.name == name)

    def norm(self, position: int) -> list[TensorSpec]:
        """The vectors of the first norm, or of the second."""
        is_present = self.fusion.after == RUNNING if position else self.fusion.before is not None
        place, shape = ("first", "second")[position], (self.geometry.groups,)
        return [
            TensorSpec(f"{place}_{name}", "read", dtype, shape, is_present=is_present)
            for name, dtype in zip(NORM_VECTORS, self.vector_dtypes[4 * position :], strict=False)
        ]

    def _sums(self, name: str, *rows: int) -> TensorSpec:
        shape = (*rows, self.geometry.groups)
        return TensorSpec(name, "write", self.layer.accumulator, shape, Layout((*shape[1:], 1)))

    @property
    def least_bytes(self) -> int:
        return sum(spec.elements * spec.dtype.itemsize for spec in self.tensors if spec.is_present)

    @property
    def multiply_adds(self) -> int:
        return self.geometry.multiply_adds * (2 if self.kind == FUSED_BACKWARD else 1)

    @property
    def dot_type(self) -> None:
        return None

    @property
    def x_bytes(self) -> int:
        return math.prod(self.geometry.x_shape) * self.layer.dtype.itemsize


def passes_of(forward: ConvNormProblem, trains: bool) -> list[ConvNormProblem]:
    """Without a first norm, or if the weight gets no gradient, the plain backward passes serve."""
    if not (trains and forward.fusion.before):
        return [forward]
    layer = forward.layer
    backward = ConvNormProblem.of(FUSED_BACKWARD, forward.spec, forward.fusion, layer.dtype, layer.w, False)
    forward = forward._replace(partner=(backward := backward.with_dtypes(forward.vector_dtypes)))
    return [forward, backward._replace(partner=forward)]
