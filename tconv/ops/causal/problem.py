"""The passes of a short depthwise filter, each described by its tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from tconv.launch.layout import Layout, dense_strides
from tconv.launch.sizes import Shape
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv.activation import Activation
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.problem import ConvProblem, ConvSpec
from tconv.ops.conv.schedule import NeedsGrad, schedule, sums_bias

BACKWARD, CAUSAL, UPDATE, STATES = "backward", "causal", "update", "states"

OPERANDS = ("x", "weight", "bias", "seq_idx", "cu_seqlens", "initial")
TENSORS = {
    CAUSAL: (*OPERANDS, "y", "final"),
    BACKWARD: (*OPERANDS, "dy", "dfinal", "dx", "dw", "dbias", "dinitial"),
    UPDATE: ("x", "state", "weight", "bias", "cache_seqlens", "state_indices", "y"),
    STATES: ("x", "cu_seqlens", "final"),
}
"""In the order of a plan's arguments, and then of its results. The axes are [sequence, channel, token]."""

# With more taps a layer's passes are no longer bound by memory, and so have little to gain from sharing it.
MOST_TAPS = 8
# A thread's registers hold four values for each tap. Beyond this they spill.
_MOST_TAPS_IN_REGISTERS = 32
_STATES = ("initial", "final", "dinitial", "dfinal")
# At a kink, a sum that is computed again might fall on the other side.
_SMOOTH = ("silu", "gelu", "gelu_tanh")


class CausalProblem(NamedTuple):
    kind: str
    tensors: tuple[TensorSpec, ...]
    activation: str | None = None
    shift: int = 0
    """Output t ends at token t + shift, so this is 0 if the filter is causal."""
    spec: ConvSpec | None = None
    """For the one-pass backward of a plain layer: that layer. Only such a pass has a rival in PyTorch."""

    @classmethod
    def of(
        cls, kind: str, specs: Mapping[str, TensorSpec | None], activation: str | None, shift: int = 0
    ) -> "CausalProblem":
        """Fills in the absent tensors. Those before the first result count as given."""
        tensors, access = [], "read"
        for name in TENSORS[kind]:
            access = "write" if name in ("y", "final", "dw") else access
            absent = TensorSpec(name, access, torch.float32, (), is_present=False)  # type: ignore[arg-type]
            tensors.append(specs.get(name) or absent)
        return cls(kind, tuple(tensors), activation, shift)

    def get(self, name: str) -> TensorSpec | None:
        return next((spec for spec in self.tensors if spec.name == name and spec.is_present), None)

    def tensor(self, name: str) -> TensorSpec:
        return self.tensors[TENSORS[self.kind].index(name)]

    @property
    def features(self) -> frozenset[str]:
        return frozenset()

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].dtype

    @property
    def taps(self) -> int:
        return weight.shape[1] if (weight := self.get("weight")) else 1

    @property
    def geometry(self) -> Geometry:
        batch, channels, length = self.tensors[0].shape
        outputs = (self.get("dy") or self.tensors[0]).shape[2]
        axes = (length, outputs, self.taps, 1, 1, self.taps - 1 - self.shift)
        return Geometry._make([batch, channels, channels, channels, *((size,) for size in axes)])

    @property
    def layer(self) -> ConvProblem:
        """The forward pass of the plain layer that is most like it, in which y lies as its gradient does."""
        x, output = self.tensors[0], self.get("dy") or self.get("y") or self.tensors[0]
        weight = self.get("weight")
        strides = (weight.strides[0], self.taps, weight.strides[1]) if weight else (1, 1, 1)
        layouts = [Layout(layout.strides, layout.aligned) for layout in (x, output)]
        w = Layout(strides, weight is None or weight.aligned)
        activation = Activation(self.activation) if self.activation else None
        bias = bool(self.get("bias") or self.get("dbias"))
        return ConvProblem(
            "fprop", self.geometry, x.dtype, layouts[0], w, layouts[1], bias, False, activation
        )

    @property
    def least_bytes(self) -> int:
        return sum(spec.elements * spec.dtype.itemsize for spec in self.tensors if spec.is_present)

    @property
    def multiply_adds(self) -> int:
        return self.geometry.multiply_adds * (2 if self.kind == BACKWARD else 1)

    @property
    def dot_type(self) -> None:
        return None

    @property
    def pair(self) -> list[ConvProblem]:
        """The passes that a one-pass backward replaces."""
        spec, layer = self.spec, self.layer
        assert spec
        dy = spec.result_layout("y") if layer.activation else layer.y
        return [
            spec.problem("dgrad", layer.dtype, dy, layer.w, False),
            spec.problem("wgrad", layer.dtype, layer.x, dy, layer.bias),
        ]


def of_call(
    kind: str, given: Sequence[TensorSpec], activation: str | None, cells: int | None
) -> CausalProblem:
    """A pass of `tconv.causal`, from the tensors that it is given. Its final states have `cells`, if any."""
    named = {spec.name: spec for spec in given}
    x, bounds = named["x"], named.get("cu_seqlens")
    results = [like("y", x)] if kind in (CAUSAL, UPDATE) else []
    if kind == BACKWARD:
        terms = (("dw", named["weight"]), ("dbias", named.get("bias")))
        results += [TensorSpec(name, "write", spec.dtype, spec.shape) for name, spec in terms if spec]
        if initial := named.get("initial"):
            results.append(states("dinitial", initial.dtype, initial.shape))
        results += [like("dx", x)] * ("dx" not in named)
    elif cells is not None:
        results.append(
            states("final", x.dtype, (bounds.shape[0] - 1 if bounds else x.shape[0], x.shape[1], cells))
        )
    if kind in (UPDATE, STATES):  # These gain nothing from an alignment, which a new batch size may change.
        given = [spec._replace(layout=Layout(spec.strides, aligned=False)) for spec in given]
    # An empty tensor has no address. The kernels do without the empty states of a filter of one tap.
    present = {spec.name: spec for spec in (*given, *results) if spec.elements or spec.name not in _STATES}
    return CausalProblem.of(kind, present, activation)


def given_spec(name: str, dtype: torch.dtype, shape: Shape, layout: Layout) -> TensorSpec:
    return TensorSpec(name, "update" if name in ("state", "dx") else "read", dtype, shape, layout)


def like(name: str, x: TensorSpec) -> TensorSpec:
    strides = torch.empty_like(torch.empty_strided(x.shape, x.strides, device="meta")).stride()
    return TensorSpec(name, "write", x.dtype, x.shape, Layout(strides))


def states(name: str, dtype: torch.dtype, shape: Shape) -> TensorSpec:
    return TensorSpec(name, "write", dtype, shape, Layout(dense_strides(shape, channels_last=True)))


def why_torch(taps: int, backend: str) -> str | None:
    if taps > _MOST_TAPS_IN_REGISTERS and backend != "triton":
        return f"a filter of over {_MOST_TAPS_IN_REGISTERS} taps does not fit in registers"
    return None


def has_one_pass_backward(spec: ConvSpec) -> bool:
    geometry = spec.geometry
    return (
        spec.kind == "fprop"
        and geometry.stride == geometry.dilation == (1,)
        and geometry.groups == geometry.x_channels == geometry.y_channels > 1
        and geometry.kernel[0] <= MOST_TAPS
    )


def can_recompute(spec: ConvSpec) -> bool:
    """Whether that pass can take the activation's gradient too, so that no pre-activation is saved."""
    activation = spec.activation
    return activation is not None and activation.name in _SMOOTH and has_one_pass_backward(spec)


def backward_of(
    spec: ConvSpec, dtype: torch.dtype, x: Layout, w: Layout, dy: Layout, bias: bool, recomputes: bool
) -> CausalProblem:
    """A layer's gradients. Unless it `recomputes` the pre-activation, dy is that one's gradient."""
    geometry, activation = spec.geometry, spec.activation if recomputes else None
    channels, taps = geometry.groups, geometry.taps
    specs = [
        TensorSpec("x", "read", dtype, geometry.x_shape, x),
        TensorSpec("weight", "read", dtype, (channels, taps), Layout(w.strides[::2], w.aligned)),
        TensorSpec("dy", "read", dtype, geometry.y_shape, dy),
        TensorSpec("dx", "write", dtype, geometry.x_shape, spec.result_layout("x")),
        TensorSpec("dw", "write", dtype, geometry.w_shape, spec.result_layout("w")),
        *[TensorSpec("bias", "read", dtype, (channels,))] * (bias and recomputes),
        *[TensorSpec("dbias", "write", dtype, (channels,))] * bias,
    ]
    shift = taps - 1 - geometry.padding[0]
    return CausalProblem.of(
        BACKWARD, {spec.name: spec for spec in specs}, activation and activation.name, shift
    )._replace(spec=spec)


def usual_backward(
    spec: ConvSpec, dtype: torch.dtype, x: Layout, w: Layout, dy: Layout, bias: bool
) -> CausalProblem:
    """That of a plain training step."""
    passes = schedule(spec.kind, spec.activation, NeedsGrad(True, True, bias))
    return backward_of(spec, dtype, x, w, dy, sums_bias(passes), can_recompute(spec))
