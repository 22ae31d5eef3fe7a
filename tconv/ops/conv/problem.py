"""One pass of one convolution: the unit that is tuned, cached and launched."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from tconv import torch_api
from tconv.launch.layout import Layout, dense_strides
from tconv.launch.sizes import Shape
from tconv.launch.tensors import TensorSpec, dtype_name
from tconv.ops.conv.activation import Activation
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.layout import is_channels_last, torch_sees_channels_last

Pass = Literal["fprop", "dgrad", "wgrad"]
Role = Literal["x", "w", "y"]

ACTIVATION_GRADIENT = "activation_gradient"

ROLES: dict[Pass, tuple[Role, Role, Role]] = {
    "fprop": ("x", "w", "y"),
    "dgrad": ("y", "w", "x"),
    "wgrad": ("x", "y", "w"),
}
"""Each pass's first operand, second operand and result. A gradient has the role of its tensor."""

_NAMES = {"fprop": ("x", "w", "y"), "dgrad": ("dy", "w", "dx"), "wgrad": ("x", "dy", "dw")}

PASS_FOR: dict[Role, Pass] = {roles[2]: kind for kind, roles in ROLES.items()}
"""The pass that computes each role from the other two."""


def shape_of(geometry: Geometry, role: Role) -> Shape:
    return getattr(geometry, f"{role}_shape")


def allows_tf32(dtype: torch.dtype) -> bool:
    """Whether torch's own setting for convolutions lets this dtype use TF32 just now."""
    return dtype is torch.float32 and torch_api.convolutions_use_tf32()


@contextlib.contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    """Sets that switch, for the whole process, while a block runs."""
    cudnn: Any = torch.backends.cudnn  # Its stubs lack the newer switches.

    def set_precisions(convolutions: str, recurrences: str) -> None:
        # Inductor reads the older switch, which raises unless all three agree.
        cudnn.allow_tf32 = convolutions == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = convolutions, recurrences

    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    set_precisions(*["tf32" if allowed else "ieee"] * 2)
    try:
        yield
    finally:
        set_precisions(*before)


class ConvProblem(NamedTuple):
    """Everything that a kernel may depend on, short of the data."""

    kind: Pass
    geometry: Geometry
    dtype: torch.dtype
    x: Layout
    w: Layout
    y: Layout
    bias: bool = False
    """fprop and dgrad add one. wgrad also writes the bias's gradient, dy's sum for each channel."""
    tf32: bool = False
    activation: Activation | None = None
    """Only in a layer's forward pass."""
    copied: tuple[Role, ...] = ()
    """Within a plan: the operands that it has copied, and whose layouts are now those of the copies."""
    spec: "ConvSpec | None" = None
    """The call that it belongs to. PyTorch's way to compute it depends on that, and no kernel does."""

    @property
    def roles(self) -> tuple[Role, Role, Role]:
        return ROLES[self.kind]

    @property
    def features(self) -> frozenset[str]:
        asked = {"bias": self.bias, "activation": self.activation}
        return frozenset(name for name in asked if asked[name])

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """A plan takes the two operands, and for fprop and dgrad the bias and PReLU's slope.

        It returns the result with a second one: wgrad's dbias, or else the pre-activation.
        """
        first, second, result = map(self.tensor, self.roles)
        if self.kind == "wgrad":
            return first, second, result, self.bias_tensor
        return first, second, self.bias_tensor, self.slope_tensor, result, self.preact_tensor

    @property
    def bias_tensor(self) -> TensorSpec:
        bias = TensorSpec("bias", "read", self.dtype, (self.bias_channels,), is_present=self.bias)
        return bias._replace(name="dbias", access="write") if self.kind == "wgrad" else bias

    @property
    def slope_tensor(self) -> TensorSpec:
        name, _, is_shared = self.activation or Activation("linear")
        shape = (1 if is_shared else self.bias_channels,)
        return TensorSpec("slope", "read", self.dtype, shape, is_present=name == "prelu")

    @property
    def preact_tensor(self) -> TensorSpec:
        """There if the activation's gradient needs it. A call that wants no gradient does without."""
        result, is_needed = self.tensor(self.roles[2]), bool(self.activation and self.activation.needs_preact)
        return result._replace(name="preact", is_present=is_needed, stand_in=result.name)

    @property
    def may_round(self) -> bool:
        """Whether a dot may take TF32. Whatever the switch, torch has kernels of its own that never do."""
        geometry = self.geometry
        is_depthwise = geometry.groups > 1 and geometry.x_width == 1
        return self.tf32 and not (is_depthwise or geometry.has_wide_output_padding)

    @property
    def accumulator(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def bias_channels(self) -> int:
        return self.geometry.x_channels if self.kind == "dgrad" else self.geometry.y_channels

    @property
    def least_bytes(self) -> int:
        """Those of x, w and y, once each."""
        return sum(math.prod(self.shape(role)) for role in self.roles) * self.dtype.itemsize

    @property
    def multiply_adds(self) -> int:
        return self.geometry.multiply_adds

    @property
    def dot_type(self) -> str | None:
        return None if self.geometry.is_depthwise else "tf32" if self.tf32 else dtype_name(self.dtype)

    @property
    def exact_shape(self) -> list[object]:
        """As `OfflineTask.exact_shape`. Stored journals are named after it, so it must stay as it is."""
        return [self.geometry, self.x, self.y]

    @property
    def call(self) -> "ConvSpec":
        """`spec`, or else a call of this very pass."""
        return self.spec or ConvSpec(self.kind, self.geometry, (), self.activation)

    def tensor(self, role: Role) -> TensorSpec:
        """An operand, its copy if the plan has made one, or the result."""
        at = self.roles.index(role)
        name = _NAMES[self.kind][at] + ("_copy" if role in self.copied else "")
        return TensorSpec(
            name, "read" if at < 2 else "write", self.dtype, self.shape(role), self.layout(role)
        )

    def shape(self, role: Role) -> Shape:
        return shape_of(self.geometry, role)

    def layout(self, role: Role) -> Layout:
        return getattr(self, role)

    def with_layout(self, role: Role, layout: Layout) -> "ConvProblem":
        return self._replace(**{role: layout})  # type: ignore[arg-type]

    def with_batch(self, batch: int) -> "ConvProblem":
        return self._replace(geometry=self.geometry._replace(batch=batch))

    def is_pixel_major(self, role: Role) -> bool:
        """Whether an activation has several channels, and they are adjacent."""
        return self.layout(role).strides[1] == 1 < self.shape(role)[1]


class ConvSpec(NamedTuple):
    """A call and all its gradients: the pass that was asked for, and each role's layout as a result."""

    kind: Pass
    geometry: Geometry
    channels_last: tuple[Role, ...]
    activation: Activation | None = None
    is_gradient: bool = False
    """Whether a function of `tconv.grad` asks for it. Any other `dgrad` is a transposed layer."""

    @classmethod
    def of(
        cls,
        kind: Pass,
        geometry: Geometry,
        first_strides: Sequence[int],
        second_strides: Sequence[int],
        keep_layout: bool = False,
        activation: Activation | None = None,
        is_gradient: bool = False,
    ) -> "ConvSpec":
        """The result lies as cuDNN's does, and each gradient as the tensor it belongs to."""
        first, second, result = ROLES[kind]
        operands = {first: first_strides, second: second_strides}
        last = [role for role in operands if is_channels_last(shape_of(geometry, role), operands[role])]
        like_torch = any(
            torch_sees_channels_last(shape_of(geometry, role), operands[role]) for role in operands
        )
        if geometry.rank == 1 and second == "w":
            # torch runs a 1D layer as a 2D one of one row, on a contiguous input.
            (channels, width, taps), (outer, middle, inner) = geometry.w_shape, second_strides
            like_torch = torch_sees_channels_last(
                (channels, width, 1, taps), (outer, middle, taps * inner, inner)
            )
        if (first in last) if keep_layout else like_torch:
            last.append(result)
        return cls(kind, geometry, tuple(last), activation, is_gradient)

    @property
    def is_dense(self) -> bool:
        """Whether it is a layer of one group that is not transposed, or the gradient of such a layer."""
        return self.geometry.groups == 1 and not self.is_transposed

    @property
    def is_transposed(self) -> bool:
        return self.kind == "dgrad" and not self.is_gradient

    @property
    def may_be_moved(self) -> bool:
        """Whether Inductor may run it channels-last, however it was traced. It moves only 2D layers."""
        return self.geometry.rank == 2 and self.kind != "wgrad"

    def why_torch(self, backend: str) -> str | None:
        """Why no kernel is even tried under this backend."""
        if self.is_dense and backend != "triton":
            return "it is dense, and so left to torch"
        # torch then returns no output channels.
        return None if self.geometry.x_channels != 0 else "it has no input channels"

    def result_layout(self, role: Role) -> Layout:
        return Layout(dense_strides(shape_of(self.geometry, role), role in self.channels_last))

    def problem(
        self, kind: Pass, dtype: torch.dtype, first: Layout, second: Layout, bias: bool, fused: bool = False
    ) -> ConvProblem:
        """One of the three passes, given its operands. If `fused`, it ends in the activation."""
        layouts = dict(zip(ROLES[kind], (first, second, self.result_layout(ROLES[kind][2])), strict=True))
        x, w, y = layouts["x"], layouts["w"], layouts["y"]
        activation = self.activation if fused else None
        return ConvProblem(
            kind, self.geometry, dtype, x, w, y, bias, allows_tf32(dtype), activation, spec=self
        )


class ActivationGradient(NamedTuple):
    """The backward pass of a forward pass's activation."""

    forward: ConvProblem
    gradient: Layout
    """That of the output's gradient."""

    @property
    def kind(self) -> str:
        return ACTIVATION_GRADIENT

    @property
    def features(self) -> frozenset[str]:
        return frozenset()

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """`saved` is the pre-activation if the activation needs it, and else the output."""
        output, slope = self.forward.tensor(self.forward.roles[2]), self.forward.slope_tensor
        return (
            output._replace(name="gradient", access="read", layout=self.gradient),
            output._replace(name="saved", access="read"),
            slope,
            output._replace(name="dpreact"),
            self.forward.bias_tensor._replace(name="dbias", access="write"),
            slope._replace(name="dslope", access="write"),
        )
