"""The ways of running a convolution in the benchmark: through tconv's functions, and torch at its best."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tconv.errors import UnsupportedError
from tconv.launch.layout import Layout, dense_strides
from tconv.ops.conv import reference
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.layout import with_layout
from tconv.ops.conv.problem import ROLES, ConvProblem, ConvSpec, tf32_allowed
from tconv.runtime.contenders import Call, Contenders, Differentiated, compiled
from tconv.tuning.check import random_tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_as_written = functools.partial(reference.layer, as_written=True)


class Benchmark:
    """Some passes of one layer, on random tensors."""

    def __init__(
        self, forward: ConvProblem, dy: Layout, computes: Sequence[bool], device: torch.device
    ) -> None:
        """`computes` says whether the output, the input's gradient and the weight's are timed."""
        self._forward, self._spec, self._computes, self._device = forward, forward.call, computes, device
        input, weight, output = map(forward.tensor, forward.roles)
        generator = torch.Generator(device).manual_seed(0)
        draw = functools.partial(random_tensor, dtype=forward.dtype, generator=generator)
        self._input = draw(input.shape, forward.layout(forward.roles[0]))
        # Outputs of about unit size, as in a network.
        self._weight = draw(
            weight.shape, forward.w, scale=(math.prod(weight.shape) / output.shape[1]) ** -0.5
        )
        self._bias = draw(output.shape[1:2], Layout((1,))) if forward.bias else None
        self._slope = (
            draw(output.shape[1:2], Layout((1,)), scale=0.25) if forward.slope_tensor.is_present else None
        )
        self._gradient = draw(output.shape, dy)

    def contenders(self, package: ModuleType) -> Contenders:
        is_switched = self._device.type == "cuda" and self._spec.geometry.is_depthwise
        # torch 2.11 has no such switch.
        libraries = (
            ("cudnn", "native") if is_switched and hasattr(torch.backends.cudnn, "depthwise_kernel") else ()
        )
        return Contenders(
            tconv=lambda: self.call_of(public_call(self._forward, package)),
            torch=lambda: self.call_of(_as_written(self._spec)),
            others={"torch_other_layout": self._in_other_layout},
            compiled=lambda: self.call_of(compiled(_as_written(self._spec), self._device)),
            switches={name: functools.partial(_depthwise_kernel, name) for name in libraries},
            setting=functools.partial(tf32_allowed, self._forward.tf32),
        )

    def call_of(self, layer: reference.WholeCall, weight: Tensor | None = None) -> Call:
        has_forward, of_input, of_weight = self._computes
        operands = (self._input, self._weight if weight is None else weight, self._bias, self._slope)
        return Differentiated(layer, operands, (of_input, *[of_weight] * 3), self._gradient, has_forward)

    def _in_other_layout(self) -> Call:
        """torch in the layout that it would not have used. Activations and their gradients are converted
        within the call, both ways. The weight is converted beforehand, since a model could store it so.

        torch has no channels-last in 1D, so there the layer runs as a 2D one of a single row.
        """
        given, shape = self._spec, self._weight.shape
        input_role, _, output_role = ROLES[given.kind]
        is_1d = given.geometry.rank == 1
        by_torch = ConvSpec.of(given.kind, given.geometry, self._input.stride(), self._weight.stride())
        last = output_role not in by_torch.channels_last
        geometry = _as_one_row(given.geometry) if is_1d else given.geometry
        run = _as_written(given._replace(geometry=geometry, channels_last=("x", "w", "y") if last else ()))

        def layer(input: Tensor, weight: Tensor, bias: Tensor | None, slope: Tensor | None) -> Tensor:
            if is_1d:
                input, weight = input.unsqueeze(2), weight.unsqueeze(2)
            output = run(_in_layout(input, last), weight, bias, slope)
            output = _in_layout(output, output_role in given.channels_last)
            return output.squeeze(2) if is_1d else output

        # Strides are spelt out, since a depthwise weight passes for either layout and `.to` would keep them.
        weight = self._weight.new_empty_strided(shape, dense_strides(shape, last)).copy_(self._weight)
        call = self.call_of(layer, weight)

        def with_input_gradient() -> Sequence[Tensor]:
            dx, *others = call()  # Autograd hands a gradient on as it lies.
            return _in_layout(dx, input_role in given.channels_last), *others

        return with_input_gradient if self._computes[1] else call


@contextlib.contextmanager
def _depthwise_kernel(library: str) -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    before, cudnn.depthwise_kernel = cudnn.depthwise_kernel, library
    try:
        yield
    finally:
        cudnn.depthwise_kernel = before


def public_call(forward: ConvProblem, package: ModuleType) -> reference.WholeCall:
    """The call of a public function that looks up the layer's problems."""
    spec, geometry, activation = forward.call, forward.geometry, forward.activation
    pairs = tuple(zip(geometry.padding, (max(after, 0) for after in geometry.padding_after), strict=True))
    function = getattr(package, f"conv{'' if spec.kind == 'fprop' else '_transpose'}{geometry.rank}d")
    if spec.kind == "fprop":
        arguments: tuple[object, ...] = (geometry.stride, pairs, geometry.dilation, geometry.groups)
    else:
        axes = zip(geometry.x_size, pairs, geometry.covered, strict=True)
        spare = tuple(size + before + after - covered for size, (before, after), covered in axes)
        arguments = (geometry.stride, pairs, spare, geometry.groups, geometry.dilation)
    number = activation.slope if activation and activation.name == "leaky_relu" else None
    name, keeps = activation and activation.name, _keeps_layout(forward)
    return lambda x, w, bias, slope: function(
        x, w, bias, *arguments, activation=name, slope=number if slope is None else slope, keep_layout=keeps
    )


def _keeps_layout(forward: ConvProblem) -> bool:
    spec = forward.call
    if forward.dtype is torch.float64 and ROLES[spec.kind][2] not in spec.channels_last:
        return False  # On a GPU, torch's float64 result is always contiguous.
    for keeps in (False, True):
        made = ConvSpec.of(
            spec.kind, spec.geometry, forward.layout(forward.roles[0]).strides, forward.w.strides, keeps
        )
        if set(made.channels_last) == set(spec.channels_last):
            return keeps
    raise UnsupportedError("no call returns this output_layout: it is neither torch's nor the input's")


def _as_one_row(geometry: Geometry) -> Geometry:
    units = {"x_size": 1, "y_size": 1, "kernel": 1, "stride": 1, "dilation": 1, "padding": 0}
    return geometry._replace(**{field: (unit, *getattr(geometry, field)) for field, unit in units.items()})  # type: ignore[arg-type]


def _in_layout(tensor: Tensor, channels_last: bool) -> Tensor:
    """`layout.with_layout` in one operator where torch has one, to keep the rival's host cost down."""
    if channels_last and tensor.dim() in _CHANNELS_LAST:
        return tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.dim()])
    return with_layout(tensor, channels_last)
