"""The ways of running one case: through tconv's public functions, and through torch at its best."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv import functional, settings
from tconv.bench.cases import Case
from tconv.errors import UnsupportedError
from tconv.launch.layout import Layout, dense_strides
from tconv.ops.conv import reference
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.layout import with_layout
from tconv.ops.conv.problem import ROLES, ConvSpec, shape_of
from tconv.tuning.check import random_tensor
from tconv.tuning.timing import Setting
from tconv.workloads.workload import Layer

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSES = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_as_written = functools.partial(reference.layer, as_written=True)


class Operands(NamedTuple):
    """A layer's operands, and the gradient of its output."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    slope: Tensor | None
    gradient: Tensor

    @classmethod
    def random(cls, layer: Layer, device: torch.device) -> "Operands":
        spec, generator = layer.spec, torch.Generator(device).manual_seed(0)
        roles = ROLES[spec.kind]
        input, weight, output = (shape_of(spec.geometry, role) for role in roles)
        draw = functools.partial(random_tensor, dtype=layer.dtype, generator=generator)
        has_slope = spec.activation is not None and spec.activation.name == "prelu"
        return cls(
            draw(input, layer.input),
            # Outputs of about unit size, as in a network.
            draw(weight, layer.weight, scale=(math.prod(weight) / output[1]) ** -0.5),
            draw(output[1:2], Layout((1,))) if layer.bias else None,
            draw(output[1:2], Layout((1,)), scale=0.25) if has_slope else None,
            draw(output, layer.gradient or spec.result_layout(roles[2])),
        )


class Contender:
    """A call that runs a case's passes through autograd, and returns their results.

    For a gradient alone, the forward pass runs once, when the contender is made.
    """

    def __init__(
        self,
        name: str,
        layer: reference.WholeCall,
        case: Case,
        tensors: Operands,
        setting: Setting = contextlib.nullcontext,
    ) -> None:
        self.name, self.setting, self._layer, self._gradient = name, setting, layer, tensors.gradient
        self._operands = [None if operand is None else operand.detach() for operand in tensors[:4]]
        wanted = (case.wants("input_grad"), *[case.wants("weight_grad")] * 3)
        self._leaves = [
            operand.requires_grad_()
            for operand, is_wanted in zip(self._operands, wanted, strict=True)
            if is_wanted and operand is not None
        ]
        with setting():
            self._output = None if "forward" in case.passes else self._forward()

    def __call__(self) -> tuple[Tensor, ...]:
        if self._output is not None:
            return torch.autograd.grad(self._output, self._leaves, self._gradient, retain_graph=True)
        output = self._forward()
        if not self._leaves:
            return (output,)
        return (*torch.autograd.grad(output, self._leaves, self._gradient), output.detach())

    def _forward(self) -> Tensor:
        return self._layer(*self._operands)  # type: ignore[arg-type]


def ours(name: str, case: Case, tensors: Operands, backend: str, cache: str) -> Contender:
    setting = functools.partial(settings.options, backend=backend, on_miss="torch", cache=cache)
    return Contender(name, public_call(case.layer), case, tensors, setting)


def plain_torch(name: str, case: Case, tensors: Operands) -> Contender:
    return Contender(name, _as_written(case.layer.spec), case, tensors)


def compiled_torch(name: str, case: Case, tensors: Operands) -> Contender:
    # Dynamo stops compiling a function after a few shapes, and would then time eager torch.
    torch.compiler.reset()
    mode = "max-autotune-no-cudagraphs" if tensors.input.is_cuda else None
    layer = torch.compile(_as_written(case.layer.spec), fullgraph=True, dynamic=False, mode=mode)
    return Contender(name, layer, case, tensors)


def with_depthwise_kernels(rival: Contender) -> Iterator[Contender]:
    """The rival with each library forced on its depthwise layers, where torch has that switch."""
    for library in ("cudnn", "native") if hasattr(torch.backends.cudnn, "depthwise_kernel") else ():
        variant = copy.copy(rival)
        variant.name, variant.setting = (
            f"{rival.name}_{library}",
            functools.partial(_depthwise_kernel, library),
        )
        yield variant


@contextlib.contextmanager
def _depthwise_kernel(library: str) -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    before, cudnn.depthwise_kernel = cudnn.depthwise_kernel, library
    try:
        yield
    finally:
        cudnn.depthwise_kernel = before


class OtherLayout(Contender):
    """torch in the layout that it would not have used. Activations and their gradients are converted
    within the call, both ways. The weight is converted beforehand, since a model could store it so.

    torch has no channels-last in 1D, so there the layer runs as a 2D one of a single row.
    """

    def __init__(self, name: str, case: Case, tensors: Operands) -> None:
        given, shape = case.layer.spec, tensors.weight.shape
        input_role, _, output_role = ROLES[given.kind]
        is_1d = given.geometry.rank == 1
        by_torch = ConvSpec.of(given.kind, given.geometry, tensors.input.stride(), tensors.weight.stride())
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
        weight = tensors.weight.new_empty_strided(shape, dense_strides(shape, last)).copy_(tensors.weight)
        super().__init__(name, layer, case, tensors._replace(weight=weight))
        self._has_input_gradient = case.wants("input_grad")
        self._input_is_last = input_role in given.channels_last

    def __call__(self) -> tuple[Tensor, ...]:
        results = super().__call__()
        if not self._has_input_gradient:
            return results
        # Autograd hands a gradient on as it lies.
        return (_in_layout(results[0], self._input_is_last), *results[1:])


def public_call(layer: Layer) -> reference.WholeCall:
    """The call of a public function that looks up the layer's problems."""
    spec, geometry, activation = layer.spec, layer.spec.geometry, layer.spec.activation
    pairs = tuple(zip(geometry.padding, (max(after, 0) for after in geometry.padding_after), strict=True))
    functions: Sequence[Callable[..., Tensor]] = _CONVOLUTIONS if spec.kind == "fprop" else _TRANSPOSES
    if spec.kind == "fprop":
        arguments: tuple[object, ...] = (geometry.stride, pairs, geometry.dilation, geometry.groups)
    else:
        axes = zip(geometry.x_size, pairs, geometry.covered, strict=True)
        spare = tuple(size + before + after - covered for size, (before, after), covered in axes)
        arguments = (geometry.stride, pairs, spare, geometry.groups, geometry.dilation)
    number = activation.slope if activation and activation.name == "leaky_relu" else None
    name, keeps = activation and activation.name, _keeps_layout(layer)
    return lambda x, w, bias, slope: functions[geometry.rank - 1](
        x, w, bias, *arguments, activation=name, slope=number if slope is None else slope, keep_layout=keeps
    )


def _keeps_layout(layer: Layer) -> bool:
    spec = layer.spec
    if layer.dtype is torch.float64 and ROLES[spec.kind][2] not in spec.channels_last:
        return False  # On a GPU, torch's float64 result is always contiguous.
    for keeps in (False, True):
        made = ConvSpec.of(spec.kind, spec.geometry, layer.input.strides, layer.weight.strides, keeps)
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
