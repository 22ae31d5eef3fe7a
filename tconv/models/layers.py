"""From a watched call to the workload layers that it looks up, and from a layer to its form in a file."""

from typing import Any

import torch
from torch import Tensor

from tconv.conv.eligibility import KERNEL_DTYPES, PLAIN_TYPES
from tconv.conv.geometry import Geometry
from tconv.conv.layout import is_channels_last
from tconv.conv.problem import ROLES, Operation, allows_tf32, dtype_name, shape_of
from tconv.launch.layout import Layout, dense_strides
from tconv.workloads.workload import Layer


def is_tunable(operation: Operation, first: Tensor, second: Tensor) -> bool:
    """Whether a kernel could serve the call. Meta and fake tensors do not have the real layouts."""
    operands = (first, second)
    return (
        not torch._C._are_functorch_transforms_active()
        and all(type(tensor) in PLAIN_TYPES for tensor in operands)
        and all(torch._C._has_storage(tensor) and not tensor.is_meta for tensor in operands)
        and first.dtype in KERNEL_DTYPES
        and 0 not in operation.geometry.x_shape
    )


def layers_of(operation: Operation, first: Tensor, second: Tensor, bias: Tensor | None) -> list[Layer]:
    """A call's passes, with those of the gradients that autograd will ask for. The layers have no names."""
    first_grad, second_grad = (torch.is_grad_enabled() and own.requires_grad for own in (first, second))
    tf32 = allows_tf32(first.dtype) if first.dtype is torch.float32 else None
    if operation.kind == "wgrad":
        # `tconv.grad.conv2d_weight` is one pass of a forward layer, and its gradients are the other two.
        passes = _passes(second_grad, first_grad, True)
        forward, weight = operation._replace(kind="fprop"), operation.result_layout("w")
        layer = Layer("", forward, first.dtype, Layout.of(first), weight, False, passes, tf32=tf32)
        return [with_gradient(layer, second)]
    passes = _passes(True, first_grad, second_grad)
    layer = Layer(
        "", operation, first.dtype, Layout.of(first), Layout.of(second), bias is not None, passes, tf32=tf32
    )
    if second_grad and operation.fuses_bias_gradient and bias is not None and not bias.requires_grad:
        # The weight's gradient has no bias gradient to sum on its way, and so is another problem.
        return [layer._replace(passes=passes[:-1]), bare(layer)._replace(passes=passes[-1:])]
    return [layer]


def with_gradient(layer: Layer, gradient: Tensor) -> Layer:
    """The layer whose output gets this gradient. A fused activation passes on a new tensor instead."""
    operation, role = layer.operation, ROLES[layer.operation.kind][2]
    if operation.activation or not torch._C._has_storage(gradient):
        return layer
    layout = Layout.of(gradient)
    is_as_output = layout.aligned and layout.is_dense(gradient.shape, role in operation.channels_last)
    return layer if is_as_output else layer._replace(gradient=layout)


def bare(layer: Layer) -> Layer:
    """The layer without its bias and activation."""
    return layer._replace(operation=layer.operation._replace(activation=None), bias=False)


def short_name(layer: Layer) -> str:
    """Such as depthwise_c96_k3x3_s2_i112."""
    geometry = layer.operation.geometry
    shape = shape_of(geometry, ROLES[layer.operation.kind][0])
    if layer.operation.kind == "dgrad":
        kind = "transposed"
    else:
        kind = "dense" if geometry.groups == 1 else "depthwise" if geometry.x_width == 1 else "grouped"
    kernel, stride, size = geometry.kernel, _uniform(geometry.stride), _uniform(shape[2:])
    k, s, i = ("x".join(map(str, values)) for values in (kernel, stride, size))
    return f"{kind}_c{shape[1]}_k{k}_s{s}_i{i}"


def to_json(layer: Layer) -> dict[str, Any]:
    """What `workload.parse_layer` reads back as this layer."""
    operation, geometry = layer.operation, layer.operation.geometry
    input_role, _, output_role = ROLES[operation.kind]
    input_shape = shape_of(geometry, input_role)
    input_is_last = is_channels_last(input_shape, layer.input.strides)
    fields = {
        "name": layer.name,
        "op": "conv" if operation.kind == "fprop" else "conv_transpose",
        "input": input_shape,
        "weight": geometry.w_shape,
        "bias": layer.bias,
        "stride": geometry.stride,
        **_padding(geometry, operation.kind == "dgrad"),
        "dilation": geometry.dilation,
        "groups": geometry.groups,
        "dtype": dtype_name(layer.dtype),
        "layout": _layout_name(input_is_last),
        "weight_layout": _layout_name("w" in operation.channels_last),
        "output_layout": _layout_name(output_role in operation.channels_last),
    }
    views = (
        ("input_strides", "offset", layer.input, dense_strides(input_shape, input_is_last)),
        ("weight_strides", "weight_offset", layer.weight, operation.result_layout("w").strides),
        ("gradient_strides", "gradient_offset", layer.gradient, None),
    )
    for strides, offset, layout, dense in views:
        if layout and layout.strides != dense:
            fields[strides] = layout.strides
        if layout and not layout.aligned:
            fields[offset] = 1
    if layer.tf32 is not None:
        fields["tf32"] = layer.tf32
    if operation.activation:
        fields["activation"] = operation.activation.name
        if operation.activation.name == "leaky_relu":
            fields["slope"] = operation.activation.slope
    return fields | {"passes": layer.passes}


def _passes(forward: bool, input_grad: bool, weight_grad: bool) -> tuple[str, ...]:
    wanted = {"forward": forward, "input_grad": input_grad, "weight_grad": weight_grad}
    return tuple(name for name in wanted if wanted[name])


def _padding(geometry: Geometry, transposed: bool) -> dict[str, Any]:
    """The arguments that give both of the geometry's sizes, in torch's own form where there is one."""
    padding: list[int | tuple[int, int]] = []
    extra = []
    axes = zip(geometry.padding, geometry.spare, geometry.stride, geometry.dilation, strict=True)
    for before, spare, stride, dilation in axes:
        is_symmetric = 0 <= spare < (max(stride, dilation) if transposed else stride)
        after = before if is_symmetric else max(before - spare, 0)
        padding.append(before if after == before else (before, after))
        extra.append(spare - before + after)
    return {"padding": padding, **({"output_padding": extra} if transposed else {})}


def _uniform(values: tuple[int, ...]) -> tuple[int, ...]:
    return values[:1] if len(set(values)) == 1 else values


def _layout_name(channels_last: bool) -> str:
    return "channels_last" if channels_last else "contiguous"
