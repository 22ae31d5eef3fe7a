"""A convolution in a workload."""

import dataclasses
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from tconv import torch_api
from tconv.launch.layout import Layout, dense_strides
from tconv.launch.sizes import Shape
from tconv.launch.tensors import dtype_name
from tconv.ops.conv import benchmark, names, records
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.layout import is_channels_last
from tconv.ops.conv.problem import ROLES, ActivationGradient, ConvProblem, ConvSpec, Role, shape_of
from tconv.ops.conv.schedule import Name, NeedsGrad, schedule
from tconv.runtime import fields
from tconv.runtime.contenders import Contenders
from tconv.runtime.layer import Layer

PAIR = ("input_grad", "weight_grad")
PASSES = ("forward", *PAIR)

_Layer = TypeVar("_Layer", bound="ConvLayer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvLayer(Layer):
    spec: ConvSpec
    dtype: torch.dtype
    input: Layout
    weight: Layout
    bias: bool
    gradient: Layout | None = None
    """That of the output's gradient, where it does not lie as the output does."""
    tf32: bool | None = None
    """Whether float32 may use TF32. None follows torch's setting."""

    @classmethod
    def of(cls, problem: ConvProblem) -> "ConvLayer":
        """With that pass alone. `tconv.grad.conv2d_weight` is a pass of a forward layer."""
        spec = problem.call._replace(activation=problem.activation)
        spec = spec._replace(kind="fprop") if spec.kind == "wgrad" else spec
        input, weight, output = map(problem.layout, ROLES[spec.kind])
        name = {spec.kind: "forward", "wgrad": "weight_grad"}.get(problem.kind, "input_grad")
        tf32 = problem.tf32 if problem.dtype is torch.float32 else None
        layer = cls(
            spec=spec,
            dtype=problem.dtype,
            input=input,
            weight=weight,
            bias=problem.bias,
            tf32=tf32,
            passes=(name,),
        )
        return layer.with_gradient_in(output)

    def problem(self, pass_name: str) -> Any:
        return self.plain_problem(pass_name)

    def plain_problem(self, pass_name: str) -> ConvProblem:
        """That of one of the `PASSES`."""
        spec = self.spec
        if pass_name == "forward":
            problem = spec.problem(spec.kind, self.dtype, self.input, self.weight, self.bias, fused=True)
        else:
            layouts: dict[Name, Layout] = {"first": self.input, "second": self.weight, "gradient": self.dy}
            needs = NeedsGrad(pass_name == "input_grad", pass_name == "weight_grad", self.bias)
            (backward,) = schedule(spec.kind, spec.activation, needs)
            problem = backward.problem(spec, self.dtype, layouts)
        return (
            problem if self.tf32 is None else problem._replace(tf32=self.tf32 and self.dtype is torch.float32)
        )

    @property
    def dy(self) -> Layout:
        return self.gradient or self.spec.result_layout(ROLES[self.spec.kind][2])

    @property
    def shape_name(self) -> str:
        return names.layer_name(self.spec)

    @property
    def input_shape(self) -> Shape:
        return shape_of(self.spec.geometry, ROLES[self.spec.kind][0])

    @property
    def output_shape(self) -> Shape:
        return shape_of(self.spec.geometry, ROLES[self.spec.kind][2])

    @property
    def is_channels_last(self) -> bool:
        return ROLES[self.spec.kind][0] in self.spec.channels_last

    @property
    def filter(self) -> tuple[object, ...]:
        geometry = self.spec.geometry
        return (
            self.spec.kind == "dgrad",
            geometry.w_shape,
            geometry.stride,
            geometry.dilation,
            geometry.groups,
        )

    def fields(self) -> dict[str, object]:
        spec, geometry = self.spec, self.spec.geometry
        input_is_last = is_channels_last(self.input_shape, self.input.strides)
        found = {
            "op": "conv" if spec.kind == "fprop" else "conv_transpose",
            "input": self.input_shape,
            "weight": geometry.w_shape,
            "bias": self.bias,
            "stride": geometry.stride,
            **records.padding_fields(geometry, spec.kind == "dgrad"),
            "dilation": geometry.dilation,
            "groups": geometry.groups,
            "dtype": dtype_name(self.dtype),
            "layout": fields.layout_name(input_is_last),
            "weight_layout": fields.layout_name("w" in spec.channels_last),
            "output_layout": fields.layout_name(ROLES[spec.kind][2] in spec.channels_last),
            **fields.layout_fields("input", self.input, dense_strides(self.input_shape, input_is_last)),
            **fields.layout_fields("weight", self.weight, spec.result_layout("w").strides),
            **(fields.layout_fields("gradient", self.gradient, None) if self.gradient else {}),
        }
        if self.tf32 is not None:
            found["tf32"] = self.tf32
        if spec.activation:
            found["activation"] = spec.activation.name
            if spec.activation.name == "leaky_relu":
                found["slope"] = spec.activation.slope
        return found

    def why_torch(self, backend: str) -> str | None:
        return self.spec.why_torch(backend)

    def companions(self, pass_name: str) -> Sequence[Any]:
        """The kernel that differentiates a fused activation, if training may need it."""
        if pass_name != "forward" or not self.spec.activation or not (len(self.passes) > 1 or self.bias):
            return ()
        return [
            ActivationGradient(
                self.plain_problem(pass_name), self.spec.result_layout(ROLES[self.spec.kind][2])
            )
        ]

    def with_gradient(self, gradient: Tensor) -> "ConvLayer":
        """As `aten::convolution_backward` gets it. One of another shape has been padded or cut on its way."""
        if gradient.shape != self.output_shape or not torch_api.has_storage(gradient):
            return self
        return self.with_gradient_in(Layout.of(gradient))

    def with_gradient_in(self: _Layer, layout: Layout) -> _Layer:
        is_last = ROLES[self.spec.kind][2] in self.spec.channels_last
        is_usual = layout.aligned and layout.is_dense(self.output_shape, is_last)
        return self.replace(gradient=None if is_usual else layout)

    def with_gradient_of(self, other: Layer) -> "ConvLayer":
        return self.replace(gradient=other.gradient) if isinstance(other, ConvLayer) else self

    def second_order(self) -> "ConvLayer | None":
        return self.bare().replace(passes=tuple(name for name in self.passes if name in PASSES))

    def bare(self) -> "ConvLayer":
        """Without its bias and activation."""
        return self.replace(spec=self.spec._replace(activation=None), bias=False)

    def moved(self) -> "ConvLayer":
        """As Inductor may run it: channels-last, if it is a 2D one."""
        return self.laid_out(ROLES[self.spec.kind]) if self.spec.may_be_moved else self

    def laid_out(self, channels_last: tuple[Role, ...]) -> "ConvLayer":
        """With dense tensors."""
        spec = self.spec._replace(channels_last=channels_last)
        return self.replace(
            spec=spec, input=spec.result_layout(ROLES[spec.kind][0]), weight=spec.result_layout("w")
        )

    def resized(self, geometry: Geometry) -> "ConvLayer":
        """With a dense input."""
        spec = self.spec._replace(geometry=geometry)
        return self.replace(spec=spec, input=spec.result_layout(ROLES[spec.kind][0]))

    def elements(self, pass_name: str) -> int:
        return math.prod(self.output_shape if pass_name == "forward" else self.input_shape)

    def contenders(
        self, passes: Sequence[str], device: torch.device, package: ModuleType
    ) -> Contenders | None:
        return self.benchmark(passes, device).contenders(package)

    def benchmark(self, passes: Sequence[str], device: torch.device) -> "benchmark.Benchmark":
        computed = {*passes, *(name for pass_name in passes for name in self.replaced_by(pass_name))}
        return benchmark.Benchmark(
            self.plain_problem("forward"), self.dy, [name in computed for name in PASSES], device
        )
