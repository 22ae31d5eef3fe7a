"""A fused pass of a 1x1 layer. Its tensors are channels-last, so each has a row for each pixel."""

import math

from tconv.launch.tensors import dtype_name
from tconv.ops.conv.problem import ConvSpec
from tconv.ops.conv_norm.problem import ConvNormProblem


def is_pointwise(spec: ConvSpec) -> bool:
    geometry = spec.geometry
    is_plain = (geometry.groups, geometry.kernel, geometry.stride) == (1, (1, 1), (1, 1))
    return (
        spec.kind == "fprop" and is_plain and geometry.x_size == geometry.y_size and not any(geometry.padding)
    )


class PointwiseProblem(ConvNormProblem):
    __slots__ = ()

    def with_tf32(self, is_allowed: bool) -> "PointwiseProblem":
        return self._replace(layer=self.layer._replace(tf32=is_allowed and self.layer.dtype.itemsize == 4))

    @property
    def dot_type(self) -> str:
        return "tf32" if self.layer.tf32 else dtype_name(self.layer.dtype)

    @property
    def pixels(self) -> int:
        return self.geometry.batch * math.prod(self.geometry.x_size)
