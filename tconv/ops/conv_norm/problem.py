"""The passes of a layer that is fused with its batch norms, each described by its tensors."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from tconv.launch.layout import Layout
from tconv.launch.sizes import Shape
from tconv.launch.tensors import AccessMode, TensorSpec
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.problem import ROLES, ConvProblem, ConvSpec

FUSED_FORWARD, FUSED_BACKWARD = "fused_forward", "fused_backward"
POOLING_FORWARD = "pooling_forward"
"""`fused_forward` that also gives the mean of each plane of y, as squeeze-excite needs."""
STATISTICS_BACKWARD = "statistics_backward"
"""`fused_backward` that also adds the gradient of y's statistics to dy as it loads."""
FORWARD_PASSES, BACKWARD_PASSES = (FUSED_FORWARD, POOLING_FORWARD), (FUSED_BACKWARD, STATISTICS_BACKWARD)
FUSED_PASSES = (*FORWARD_PASSES, *BACKWARD_PASSES)
"""Each of a layer's passes serves only if the one before it has won."""
BATCH, RUNNING = "batch", "running"
FUSED_ACTIVATIONS = ("linear", "relu", "relu6", "silu", "hardswish")
"""Each keeps 0, on which the kernels' padding depends."""
NORM_VECTORS = ("mean", "variance", "weight", "bias")

_Problem = TypeVar("_Problem", bound="ConvNormProblem")


class Fusion(NamedTuple):
    """What joins a layer."""

    before: str | None = None
    """If a norm comes first: the activation between it and the layer."""
    after: str | None = None
    """If a norm follows: BATCH, and the pass gives the statistics that it needs. Or RUNNING, and the pass
    applies it, before the layer's own activation."""
    gate: bool = False
    """Whether the layer's input is multiplied by a factor for each sample and channel, after any norm."""

    def __str__(self) -> str:
        before = {None: [], "linear": ["norm"]}.get(self.before, ["norm", str(self.before)])
        after = {None: [], BATCH: ["statistics"], RUNNING: ["norm"]}[self.after]
        return "+".join([*before, *["gate"] * self.gate, "conv", *after])

    @property
    def has_sums(self) -> bool:
        """Whether a backward pass gives the sums for the first norm's gradients."""
        return self.before is not None and not self.gate

    def backward_passes(self) -> tuple[str, ...]:
        """Those that have anything to fuse."""
        has_prologue = bool(self.before or self.gate)
        return (FUSED_BACKWARD,) * has_prologue + (STATISTICS_BACKWARD,) * (self.after == BATCH)


class Requirement(NamedTuple):
    """Another pass that must serve, for one of a layer's to be of any use."""

    own: str
    """That one's name."""
    lack: str
    """What a reason says if it does not."""
    op: Any
    problem: "ConvNormProblem"


class ConvNormProblem(NamedTuple):
    """Forward, it gives y. Backward, it gives dx, dw and the sums for the first norm's gradients.

    Behind a gate, dx is the gradient of the gated input, and there are no sums.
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
    """While it is open which passes serve: the layer's pass before this one, or its `fused_backward` if this
    is the first."""
    requirements: tuple[Requirement, ...] = ()
    """On the layer's neighbours in a graph."""

    @classmethod
    def of(
        cls: type[_Problem],
        kind: str,
        spec: ConvSpec,
        fusion: Fusion,
        dtype: torch.dtype,
        w: Layout,
        bias: bool,
    ) -> _Problem:
        """With the vectors and the eps that a norm usually has."""
        if kind in BACKWARD_PASSES:
            spec, bias = spec._replace(activation=None), False
            fusion = fusion._replace(after=BATCH if kind == STATISTICS_BACKWARD else None)
        layer = spec.problem("fprop", dtype, spec.result_layout("x"), w, bias, fused=True)
        return cls(kind, spec, fusion, layer, (layer.accumulator,) * 8, (1e-5, 1e-5)).with_tf32(layer.tf32)

    def of_spec(self: _Problem, spec: ConvSpec) -> _Problem:
        """The same for other sizes or another layout."""
        layer, w = self.layer, spec.result_layout("w")._replace(aligned=self.layer.w.aligned)
        other = self.of(self.kind, spec, self.fusion, layer.dtype, w, layer.bias)
        partner = self.partner and self.partner.of_spec(spec)
        return self._replace(spec=other.spec, layer=other.layer, partner=partner).with_tf32(layer.tf32)

    def with_tf32(self: _Problem, is_allowed: bool) -> _Problem:
        """A depthwise layer has no use for it."""
        return self._replace(layer=self.layer._replace(tf32=False))

    def with_dtypes(self: _Problem, dtypes: Sequence[torch.dtype | None]) -> _Problem:
        """Those of the norms' eight vectors. One that this pass lacks keeps the usual."""
        rows = zip(dtypes, (*self.norm(0), *self.norm(1)), strict=True)
        usual = self.layer.accumulator
        return self._replace(
            vector_dtypes=tuple(dtype if dtype and spec.is_present else usual for dtype, spec in rows)
        )

    @property
    def extends_partner(self) -> bool:
        """Whether it does its partner's work and more, and so runs in its place."""
        return self.partner is not None and self.partner.is_forward == self.is_forward

    @property
    def is_forward(self) -> bool:
        return self.kind in FORWARD_PASSES

    @property
    def has_sums(self) -> bool:
        return not self.is_forward and self.fusion.has_sums

    @property
    def key(self) -> ConvKey:
        identity, bucket = ConvKey.of(self.layer)
        steps = [str(self.fusion), *[identity.epilogue] * (identity.epilogue != "none")]
        return ConvKey(identity._replace(kind=self.kind, epilogue="+".join(steps)), bucket)

    @property
    def plain(self) -> list[ConvProblem]:
        """The convolution's passes that run if this one does not."""
        layer, spec = self.layer, self.spec
        if not self.is_forward:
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
        layer, fusion, (x, w, y) = self.layer, self.fusion, map(self.layer.tensor, ROLES["fprop"])
        gate = _dense("gate", "read", x.dtype, x.shape[:2], fusion.gate)

        def of_y(access: AccessMode, *names: str) -> list[TensorSpec]:
            return [
                _dense(name, access, layer.accumulator, y.shape[1:2], fusion.after == BATCH) for name in names
            ]

        if self.is_forward:
            mean, variance = of_y("write", "mean", "variance")
            if self.kind == POOLING_FORWARD:
                mean = _dense("pooled", "write", y.dtype, y.shape[:2], True)
            return x, w, layer.bias_tensor, *self.norm(0), *self.norm(1), gate, y, mean, variance
        dx, dw = (
            layout._replace(name=f"d{layout.name}", access="write", layout=self.spec.result_layout(role))
            for layout, role in zip((x, w), ROLES["fprop"], strict=False)
        )
        dy, y = (
            y._replace(name="dy", access="read"),
            y._replace(access="read", is_present=fusion.after == BATCH),
        )
        statistics = (spec._replace(layout=None) for spec in of_y("read", "mean", "of_mean", "of_variance"))
        sums = _dense("sums", "write", layer.accumulator, (2, x.shape[1]), self.has_sums)
        return x, w, dy, *self.norm(0), gate, y, *statistics, dx, dw, sums

    def tensor(self, name: str) -> TensorSpec:
        return next(spec for spec in self.tensors if spec.name == name)

    def norm(self, position: int) -> list[TensorSpec]:
        """The vectors of the first norm, or of the second."""
        is_present = self.fusion.after == RUNNING if position else self.fusion.before is not None
        place, shape = (
            ("first", "second")[position],
            ((self.geometry.x_channels, self.geometry.y_channels)[position],),
        )
        return [
            TensorSpec(f"{place}_{name}", "read", dtype, shape, is_present=is_present)
            for name, dtype in zip(NORM_VECTORS, self.vector_dtypes[4 * position :], strict=False)
        ]

    @property
    def least_bytes(self) -> int:
        return sum(spec.elements * spec.dtype.itemsize for spec in self.tensors if spec.is_present)

    @property
    def multiply_adds(self) -> int:
        return self.geometry.multiply_adds * (1 if self.is_forward else 2)

    @property
    def dot_type(self) -> str | None:
        return None

    @property
    def x_bytes(self) -> int:
        return math.prod(self.geometry.x_shape) * self.layer.dtype.itemsize


def _dense(name: str, access: AccessMode, dtype: torch.dtype, shape: Shape, is_present: bool) -> TensorSpec:
    return TensorSpec(name, access, dtype, shape, Layout((*shape[1:], 1)), is_present)


def passes_of(forward: _Problem, names: Collection[str]) -> dict[str, _Problem]:
    """Those of a layer, in the order of FUSED_PASSES and each with its partner."""
    layer, problems = forward.layer, {FUSED_FORWARD: forward}
    for name in (name for name in FUSED_PASSES[1:] if name in names):
        problem = forward.of(name, forward.spec, forward.fusion, layer.dtype, layer.w, layer.bias)
        problem = problem.with_dtypes(forward.vector_dtypes).with_tf32(layer.tf32)
        problem = problem._replace(requirements=forward.requirements)
        if name == FUSED_BACKWARD:
            problems[FUSED_FORWARD] = forward._replace(partner=problem)
        problems[name] = problem._replace(partner=[*problems.values()][-1])
    return problems
