"""The tensors of a pass, by name. One spec describes a tensor to the compiler, the plan and the check."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch

from tconv.launch.layout import Layout, dense_strides
from tconv.launch.sizes import Shape

AccessMode = Literal["read", "update", "write", "scratch"]
"""The caller gives a tensor that is read, or updated in place. The plan allocates and returns one that is
written. Scratch is allocated too, and lives for one call."""


DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
"""Those that kernels compute in."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class TensorSpec(NamedTuple):
    name: str
    access: AccessMode
    dtype: torch.dtype
    shape: Shape
    layout: Layout | None = None
    """None is contiguous at any address. A plan makes a contiguous copy of a tensor that it reads so."""
    is_present: bool = True
    """An absent tensor keeps its place among a plan's arguments or results, as None."""
    stand_in: str | None = None
    """For a result that a caller may do without: the result that the kernels then get in its place."""

    @classmethod
    def scratch(cls, name: str, dtype: torch.dtype, elements: int) -> "TensorSpec":
        return cls(name, "scratch", dtype, (elements,), Layout((1,)))

    @property
    def is_given(self) -> bool:
        return self.access in ("read", "update")

    @property
    def aligned(self) -> bool:
        return self.layout is not None and self.layout.aligned

    @property
    def strides(self) -> Shape:
        return self.layout.strides if self.layout else dense_strides(self.shape, channels_last=False)

    @property
    def elements(self) -> int:
        """What it holds, not the span of its strides."""
        return math.prod(self.shape)

    def read_only(self) -> "TensorSpec":
        """For a launch that only reads what an earlier one has written."""
        return self._replace(access="read")


def if_present(spec: TensorSpec) -> TensorSpec | None:
    """As a kernel's argument."""
    return spec if spec.is_present else None


class Problem(Protocol):
    """What a family of kernels computes: one pass, on tensors of known shapes and layouts."""

    @property
    def kind(self) -> str:
        """The name of the pass."""

    @property
    def features(self) -> frozenset[str]:
        """What it asks for beyond the plain pass, such as a bias."""

    @property
    def tensors(self) -> Sequence[TensorSpec]:
        """All but scratch. A plan takes the given ones in this order, and returns the others in it."""
