"""From a observed call to the workload layers that it looks up, and from a layer to its form in a file."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tconv import torch_api
from tconv.compiler.library import may_be_moved
from tconv.graphs.calls import FusionHint
from tconv.launch.layout import Layout, dense_strides
from tconv.ops.causal.problem import BACKWARD
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.layout import is_channels_last
from tconv.ops.conv.problem import ROLES, ConvSpec, allows_tf32, dtype_name, shape_of
from tconv.ops.conv.schedule import NeedsGrad, schedule, sums_bias
from tconv.ops.conv_norm.problem import passes_of
from tconv.runtime.eligibility import KERNEL_DTYPES, PLAIN_TYPES
from tconv.workloads.workload import PASSES, Layer


def is_tunable(spec: ConvSpec, first: Tensor, second: Tensor) -> bool:
    """Whether a kernel could serve the call. Meta and fake tensors do not have the real layouts."""
    operands = (first, second)
    return (
        not torch_api.is_in_transform()
        and all(type(tensor) in PLAIN_TYPES for tensor in operands)
        and all(torch_api.has_storage(tensor) and not tensor.is_meta for tensor in operands)
        and first.dtype in KERNEL_DTYPES
        and 0 not in spec.geometry.x_shape
    )


def layers_of(spec: ConvSpec, first: Tensor, second: Tensor, bias: Tensor | None) -> list[Layer]:
    """A call's passes, with those of the gradients that autograd will ask for. The layers have no names."""
    wanted = NeedsGrad(
        *(torch.is_grad_enabled() and own is not None and own.requires_grad for own in (first, second, bias))
    )
    backward = schedule(spec.kind, spec.activation, wanted)
    tf32 = allows_tf32(first.dtype) if first.dtype is torch.float32 else None
    layer = Layer("", spec, first.dtype, Layout.of(first), Layout.of(second), bias is not None, (), tf32=tf32)
    if spec.kind == "wgrad":
        # `tconv.grad.conv2d_weight` is one pass of a forward layer, and its gradients are the other two.
        forward, weight = spec._replace(kind="fprop"), spec.result_layout("w")
        layer = with_gradient(layer._replace(spec=forward, weight=weight), second)
    kinds = {spec.kind, *(due.kind for due in backward)}
    passes = tuple(name for name in PASSES if layer.problem(name).kind in kinds)
    if "weight_grad" in passes and layer.problem("weight_grad").bias != sums_bias(backward):
        # The weight's gradient has no bias gradient to sum on its way, and so is another problem.
        plain = bare(layer)._replace(passes=passes[1:]).with_backward()
        if BACKWARD in plain.passes:
            return [layer._replace(passes=passes[:1]), plain]
        return [layer._replace(passes=passes[:-1]), bare(layer)._replace(passes=passes[-1:])]
    return [layer._replace(passes=passes).with_backward()]


def fused_layer(plain: Sequence[Layer], hint: FusionHint) -> Layer | None:
    """What runs in place of a call's layers under `backend="tconv"`, if it wins."""
    if hint.fusion is None:
        return None
    layer, trains = plain[0], "weight_grad" in plain[-1].passes
    spec = layer.spec._replace(activation=hint.activation)
    passes = passes_of(spec, hint.fusion, layer.dtype, layer.weight, layer.bias, trains)
    spec = passes[0].spec
    return layer._replace(
        spec=spec,
        input=spec.result_layout("x"),
        passes=tuple(own.kind for own in passes),
        tf32=None,
        fusion=hint.fusion,
    )


def moved(layer: Layer) -> Layer:
    """The layer as Inductor may run it: channels-last, if it is a 2D one."""
    if not may_be_moved(layer.spec):
        return layer
    roles = ROLES[layer.spec.kind]
    spec = layer.spec._replace(channels_last=roles)
    return layer._replace(spec=spec, input=spec.result_layout(roles[0]), weight=spec.result_layout("w"))


def with_gradient(layer: Layer, gradient: Tensor) -> Layer:
    """The layer whose output gets this gradient. A fused activation passes on a new tensor instead."""
    spec, role = layer.spec, ROLES[layer.spec.kind][2]
    if spec.activation or not torch_api.has_storage(gradient):
        return layer
    layout = Layout.of(gradient)
    is_as_output = layout.aligned and layout.is_dense(gradient.shape, role in spec.channels_last)
    return layer if is_as_output else layer._replace(gradient=layout)


def bare(layer: Layer) -> Layer:
    """The layer without its bias and activation."""
    return layer._replace(spec=layer.spec._replace(activation=None), bias=False)


def short_name(layer: Layer) -> str:
    """Such as depthwise_c96_k3x3_s2_i112."""
    geometry = layer.spec.geometry
    shape = shape_of(geometry, ROLES[layer.spec.kind][0])
    if layer.spec.kind == "dgrad":
        kind = "transposed"
    else:
        kind = "dense" if geometry.groups == 1 else "depthwise" if geometry.x_width == 1 else "grouped"
    kernel, stride, size = geometry.kernel, _uniform(geometry.stride), _uniform(shape[2:])
    k, s, i = ("x".join(map(str, values)) for values in (kernel, stride, size))
    return f"{'fused' if layer.fusion else kind}_c{shape[1]}_k{k}_s{s}_i{i}"


def to_json(layer: Layer) -> dict[str, object]:
    """What `workload.parse_layer` reads back as this layer."""
    spec, geometry = layer.spec, layer.spec.geometry
    input_role, _, output_role = ROLES[spec.kind]
    input_shape = shape_of(geometry, input_role)
    input_is_last = is_channels_last(input_shape, layer.input.strides)
    fields = {
        "name": layer.name,
        **({"modules": layer.modules} if layer.modules else {}),
        "op": "conv" if spec.kind == "fprop" else "conv_transpose",
        "input": input_shape,
        "weight": geometry.w_shape,
        "bias": layer.bias,
        "stride": geometry.stride,
        **_padding(geometry, spec.kind == "dgrad"),
        "dilation": geometry.dilation,
        "groups": geometry.groups,
        "dtype": dtype_name(layer.dtype),
        "layout": _layout_name(input_is_last),
        "weight_layout": _layout_name("w" in spec.channels_last),
        "output_layout": _layout_name(output_role in spec.channels_last),
    }
    views = (
        ("input_strides", "offset", layer.input, dense_strides(input_shape, input_is_last)),
        ("weight_strides", "weight_offset", layer.weight, spec.result_layout("w").strides),
        ("gradient_strides", "gradient_offset", layer.gradient, None),
    )
    for strides, offset, layout, dense in views:
        if layout and layout.strides != dense:
            fields[strides] = layout.strides
        if layout and not layout.aligned:
            fields[offset] = 1
    if layer.tf32 is not None:
        fields["tf32"] = layer.tf32
    if spec.activation:
        fields["activation"] = spec.activation.name
        if spec.activation.name == "leaky_relu":
            fields["slope"] = spec.activation.slope
    if layer.fusion:
        fields |= {f"norm_{side}": own for side, own in layer.fusion._asdict().items() if own}
    return fields | {"passes": layer.passes}


def _padding(geometry: Geometry, transposed: bool) -> dict[str, object]:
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
