"""One pass of one convolution: the unit that is tuned, cached and launched."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from tconv.conv.activation import Activation
from tconv.conv.geometry import Geometry
from tconv.conv.layout import is_channels_last, torch_sees_channels_last
from tconv.hardware.device import Device, rates
from tconv.launch.layout import Layout, dense_strides
from tconv.launch.sizes import Shape

Pass = Literal["fprop", "dgrad", "wgrad"]
Role = Literal["x", "w", "y"]

DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}

ROLES: dict[Pass, tuple[Role, Role, Role]] = {
    "fprop": ("x", "w", "y"),
    "dgrad": ("y", "w", "x"),
    "wgrad": ("x", "y", "w"),
}
"""Each pass's first operand, second operand and result. A gradient has the role of its tensor."""

PASS_FOR: dict[Role, Pass] = {roles[2]: kind for kind, roles in ROLES.items()}
"""The pass that computes each role from the other two."""

GRADIENTS: dict[Pass, list[tuple[Pass, int, int]]] = {
    kind: [(PASS_FOR[role], *map(roles.index, ROLES[PASS_FOR[role]][:2])) for role in roles[:2]]  # type: ignore[misc]
    for kind, roles in ROLES.items()
}
"""For each operand of a pass, the pass that gives its gradient, and where that finds its own operands among
the first's two operands and its result's gradient."""


def shape_of(geometry: Geometry, role: Role) -> Shape:
    return getattr(geometry, f"{role}_shape")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def allows_tf32(dtype: torch.dtype) -> bool:
    """Whether torch's own setting for convolutions lets this dtype use TF32 just now."""
    # What `torch.backends.cudnn.conv.fp32_precision` reads, in a seventh of its time.
    return dtype is torch.float32 and torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def is_deterministic() -> bool:
    """Whether the caller has asked for runs that repeat, which a race's noise would spoil."""
    # What `are_deterministic_algorithms_enabled` and `cudnn.deterministic` read, for less of the host's time.
    return torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()


@contextlib.contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    """Sets that switch, for the whole process, while a block runs."""
    cudnn: Any = torch.backends.cudnn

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


class Problem(NamedTuple):
    """Everything that a kernel may depend on, short of the data."""

    kind: Pass
    geometry: Geometry
    dtype: torch.dtype
    x: Layout
    w: Layout
    y: Layout
    bias: bool = False
    """fprop and dgrad add one. wgrad also writes y's sum for each channel, to a tensor in its place."""
    tf32: bool = False
    activation: Activation | None = None
    """Only in a layer's forward pass."""
    copied: tuple[Role, ...] = ()
    """Within a plan: the operands that it has copied, and whose layouts are now those of the copies."""

    @property
    def roles(self) -> tuple[Role, Role, Role]:
        return ROLES[self.kind]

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

    def shape(self, role: Role) -> Shape:
        return shape_of(self.geometry, role)

    def layout(self, role: Role) -> Layout:
        return getattr(self, role)

    def is_pixel_major(self, role: Role) -> bool:
        """Whether an activation has several channels, and they are adjacent."""
        return self.layout(role).strides[1] == 1 < self.shape(role)[1]


class Operation(NamedTuple):
    """A call and all its gradients: the pass that was asked for, and each role's layout as a result."""

    kind: Pass
    geometry: Geometry
    channels_last: tuple[Role, ...]
    activation: Activation | None = None

    @classmethod
    def of(
        cls,
        kind: Pass,
        geometry: Geometry,
        first_strides: Sequence[int],
        second_strides: Sequence[int],
        keep_layout: bool = False,
        activation: Activation | None = None,
    ) -> "Operation":
        """The result lies as torch's does on CUDA, and each gradient as the tensor it belongs to."""
        first, second, result = ROLES[kind]
        operands = {first: first_strides, second: second_strides}
        last = [role for role in operands if is_channels_last(shape_of(geometry, role), operands[role])]
        like_torch = any(
            torch_sees_channels_last(shape_of(geometry, role), operands[role]) for role in operands
        )
        if (first in last) if keep_layout else like_torch:
            last.append(result)
        return cls(kind, geometry, tuple(last), activation)

    @property
    def fuses_bias_gradient(self) -> bool:
        """Whether wgrad sums the bias's gradient on its way, since it reads the same tensor.

        PReLU's own backward pass has a sum to make for the slope, and makes this one with it.
        """
        return self.kind == "fprop" and not (self.activation and self.activation.name == "prelu")

    def result_layout(self, role: Role) -> Layout:
        return Layout(dense_strides(shape_of(self.geometry, role), role in self.channels_last))

    def problem(
        self, kind: Pass, dtype: torch.dtype, first: Layout, second: Layout, bias: bool, fused: bool = False
    ) -> Problem:
        """One of the three passes, given its operands. If `fused`, it ends in the activation."""
        layouts = dict(zip(ROLES[kind], (first, second, self.result_layout(ROLES[kind][2])), strict=True))
        x, w, y = layouts["x"], layouts["w"], layouts["y"]
        activation = self.activation if fused else None
        return Problem(kind, self.geometry, dtype, x, w, y, bias, allows_tf32(dtype), activation)


def floor_us(problem: Problem, device: Device) -> float:
    """The time to move x, w and y once, or to do the layer's multiply-adds, whichever is longer."""
    geometry, peak = problem.geometry, rates(device)
    rate = peak.float32_multiply_adds if geometry.is_depthwise else peak.tensor_multiply_adds
    return max(problem.least_bytes / peak.memory_bytes, geometry.multiply_adds / rate)
