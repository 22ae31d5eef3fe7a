"""Calls under torch.compile: one registered operator for the three passes, which is its own gradient.

An eager call avoids it, since it costs the host several times what the Function does.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from tconv import activation as activations
from tconv import dynamo, eligibility, memos, reference, settings
from tconv.activation import Activation
from tconv.dispatch import Site
from tconv.geometry import Geometry, Shape
from tconv.layout import Layout, with_layout
from tconv.problem import GRADIENTS, ROLES, Operation, Pass, shape_of
from tconv.settings import Options

_library = torch.library.Library("tconv", "DEF")
# `kind` is this pass, and `called` the layer's own. The second result is empty unless `side` asks for the
# sums that the activation's gradient needs, or of a wgrad for the bias's gradient.
_library.define(
    "convolution(Tensor first, Tensor second, Tensor? bias, Tensor? slope, str kind, bool side, "
    "SymInt[] geometry, str called, str channels_last, str? activation, float number, "
    "str backend, str? on_miss, str cache, str objective='auto') -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
_sites: dict[tuple[Any, ...], Site] = memos.new()


def convolve(
    operation: Operation, after: Shape | None, first: Tensor, second: Tensor, bias: Tensor | None, slope: Any
) -> Tensor:
    """The operator where a kernel may serve, and else torch's own, which the compiler can see into.

    `after` is a forward layer's padding after, as the caller wrote it.
    """
    slope = slope if isinstance(slope, Tensor) else None
    if torch.compiler.is_dynamo_compiling() and not dynamo.is_exporting():
        options, tensors = settings.current_when_traced(), (first, second, bias, slope)
        place = (first.device, options.backend)
        if eligibility.wants_kernels(operation, *place) and eligibility.accepts(tensors, *place, traced=True):
            wanted = [torch.is_grad_enabled() and own is not None and own.requires_grad for own in tensors]
            call = _flattened(operation, options)
            if not _is_torchs(call, first, second, bias is not None, wanted):
                side = operation.activation is not None and operation.activation.needs_sums and any(wanted)
                return torch.ops.tconv.convolution(*tensors, operation.kind, side, *call)[0]
    if after is not None and (torch.jit.is_tracing() or not dynamo.are_static(list(first.shape[2:]))):
        before = operation.geometry.padding
        is_symmetric = dynamo.are_static([*before, *after]) and before == after
        return reference.for_any_size(operation, after, is_symmetric)(first, second, bias, slope)
    return reference.layer(operation, as_written=True)(first, second, bias, slope)


def _flattened(operation: Operation, options: Options) -> tuple[Any, ...]:
    kind, geometry, channels_last, activation = operation
    sizes = [*geometry[:4], *[size for axes in geometry[4:] for size in axes]]
    name, number = (activation.name, activation.slope) if activation else (None, 0.0)
    return sizes, kind, "".join(channels_last), name, number, *options


def _restored(call: tuple[Any, ...], slope: Tensor | None) -> tuple[Operation, Options]:
    sizes, kind, channels_last, name, number, *options = call
    rank = (len(sizes) - 4) // 6
    axes: Any = [tuple(sizes[start : start + rank]) for start in range(4, len(sizes), rank)]
    activation = name and Activation(name, number, slope is not None and bool(slope.numel() == 1))
    return Operation(kind, Geometry(*sizes[:4], *axes), tuple(channels_last), activation), Options(*options)


def _is_torchs(call: Any, first: Tensor, second: Tensor, bias: bool, wanted: list[bool]) -> bool:
    """Whether the cache already leaves every pass to torch. Sizes that vary have no one answer."""
    if call[5] == "triton" or not dynamo.are_static([*call[0], *first.stride(), *second.stride()]):
        return False
    sizes, *strides = [tuple([int(n) for n in own]) for own in (call[0], first.stride(), second.stride())]
    return _has_torch_won((sizes, *call[1:]), strides, first.dtype, first.device, bias, wanted)


@dynamo.runs_when_traced
def _has_torch_won(
    call: Any, strides: Any, dtype: torch.dtype, where: torch.device, bias: bool, wanted: list[bool]
) -> bool:
    from tconv import policy  # Imports Triton.

    operation, options = _restored(call, None)
    result = operation.result_layout(ROLES[operation.kind][2])
    layouts = (Layout(tuple(strides[0])), Layout(tuple(strides[1])), result)
    problems = [operation.problem(operation.kind, dtype, *layouts[:2], bias, fused=True)]
    for kind, left, right in itertools.compress(GRADIENTS[operation.kind], wanted):
        sums_bias = kind == "wgrad" and wanted[2] and operation.fuses_bias_gradient
        problems.append(operation.problem(kind, dtype, layouts[left], layouts[right], sums_bias))
    return operation.geometry.batch == 0 or all(policy.has_torch_won(own, where, options) for own in problems)


def _run(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
    kind: Pass,
    side: bool,
    *call: Any,
) -> tuple[Tensor, Tensor]:
    key = (*call[0], *call[1:], first.dtype, first.device, slope is not None and slope.numel())
    if (site := _sites.get(key)) is None:
        operation, options = _restored(call, slope)
        site = memos.remember(_sites, key, Site(operation, first.device, options))
    operation, role, kept = site.operation, ROLES[kind][2], None
    if side and kind == "wgrad":
        bias = kept = first.new_empty(operation.geometry.y_channels)
    step = site.step(kind, first, second, bias, operation.activation is not None)
    if step.fused:
        kept = site.room_for_sums(first) if side else None
        result = step.run(first, second, bias, slope, kept)
    else:
        # The graph was promised a dense tensor of its own, and torch may return a view in any layout.
        result = with_layout(step.run(first, second, bias), role in operation.channels_last)
        result = result.clone() if result.storage_offset() else result
        if operation.activation:
            kept, result = result if side else None, activations.activate(result, operation.activation, slope)
    return result, first.new_empty(0) if kept is None else kept


def _shapes(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
    kind: Pass,
    side: bool,
    *call: Any,
) -> tuple[Tensor, Tensor]:
    operation, role = _restored(call, slope)[0], ROLES[kind][2]
    shape, strides = shape_of(operation.geometry, role), operation.result_layout(role).strides
    result = first.new_empty_strided(shape, strides)
    if side and kind != "wgrad":
        return result, first.new_empty_strided(shape, strides)
    return result, first.new_empty(operation.geometry.y_channels if side else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    first, second, _, slope, ctx.kind, ctx.side, *ctx.call = inputs
    activation = _restored(ctx.call, slope)[0].activation
    ctx.save_for_backward(first, second, slope, output[activation.needs_sums] if activation else None)
    ctx.set_materialize_grads(False)
    if not (activation and ctx.side):
        ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Any, of_sums: Tensor | None) -> tuple[Tensor | None, ...]:
    """The activation's part is in torch's operators, which the compiler fuses with its sums."""
    first, second, slope, kept = ctx.saved_tensors
    (operation, options), wanted = _restored(ctx.call, slope), ctx.needs_input_grad
    gradients: list[Tensor | None] = [None] * len(wanted)
    if operation.activation and gradient is not None:
        gradient, gradients[3] = activations.differentiate(
            operation.activation, gradient, kept, slope, torch.is_grad_enabled()
        )
    if of_sums is not None:
        gradient = of_sums if gradient is None else gradient + of_sums
    if gradient is None:
        return tuple(gradients)
    with_weight = wanted[2] and operation.fuses_bias_gradient and not torch.is_grad_enabled()
    tensors, call = (first, second, gradient), _flattened(operation._replace(activation=None), options)
    for position, (kind, left, right) in enumerate(GRADIENTS[ctx.kind]):
        if wanted[position]:
            operands, side = (tensors[left], tensors[right], None, None), with_weight and kind == "wgrad"
            gradients[position], sums = torch.ops.tconv.convolution(*operands, kind, side, *call)
            gradients[2] = sums if side else gradients[2]
    if wanted[2] and gradients[2] is None:
        gradients[2] = reference.sum_per_channel(gradient)
    return tuple(gradients)


def _run_plainly(first: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Autocast has done its work before the operator, and must not reach torch's passes within it."""
    if not torch.is_autocast_enabled(first.device.type):
        return _run(first, *rest)
    with torch.autocast(first.device.type, enabled=False):
        return _run(first, *rest)


_library.impl("convolution", _run_plainly, "CompositeExplicitAutograd")
torch.library.register_fake("tconv::convolution", _shapes, lib=_library)
torch.library.register_autograd("tconv::convolution", _backward, setup_context=_save, lib=_library)
