"""How Inductor lays out the operators of a layer with its batch norms. Importing this registers the rules.

A depthwise layer has won in both layouts, and only follows Inductor's decision. A 1x1 layer has kernels for
channels-last alone. So one that was traced NCHW gets a reference in torch's operators, which takes part in
that decision, and serves if the graph stays NCHW.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tconv import torch_api
from tconv.compiler import conv_norm
from tconv.compiler.conv_norm import FusedArguments, GradientArguments
from tconv.compiler.inductor_calls import Untyped, as_in_the_graph, fakes_of, lowered, replaces
from tconv.compiler.library import SchemaValue

V, ExternKernel, register_lowering, add_needs_realized_inputs = map(
    torch_api.inductor, ("V", "ExternKernel", "register_lowering", "add_needs_realized_inputs")
)

_FUSED = torch.ops.tconv.fused.default
_EITHER = torch.ops.tconv.either_fused.default
_GRADIENTS = torch.ops.tconv.fused_gradients.default

# Otherwise another reader of an operand would compute it again from its sources.
add_needs_realized_inputs([_FUSED, _GRADIENTS])


def _needs_moving(*arguments: SchemaValue) -> bool:
    fused = FusedArguments.of(*arguments)
    return fused.is_pointwise and "x" not in fused.call.channels_last


@replaces(_FUSED, when=_needs_moving)
def _with_torchs_layer(*arguments: SchemaValue) -> Sequence[Tensor]:
    return _EITHER(*conv_norm.by_torch(*arguments), *arguments)


@register_lowering(_EITHER, type_promotion_kind=None)
def _lower_either(*arguments: Untyped) -> Untyped:
    if not V.graph.layout_opt:
        return arguments[:3]
    return _lowered_forward(arguments[3:], fakes_of(V.graph.current_node)[3:])


@register_lowering(_FUSED, type_promotion_kind=None)
def _lower_forward(*arguments: Untyped) -> Untyped:
    return _lowered_forward(arguments, fakes_of(V.graph.current_node))


def _lowered_forward(arguments: Sequence[Untyped], examples: Sequence[Untyped]) -> Untyped:
    fused, fakes = FusedArguments.of(*arguments), FusedArguments.of(*examples)
    weight, bias, *vectors = as_in_the_graph([*fused[1:3], *fused.vectors], [*fakes[1:3], *fakes.vectors])
    call = fused.call._replace(channels_last="xwy") if V.graph.layout_opt else fused.call
    x, gate = _laid_out(fused.x, "x" in call.channels_last), _laid_out(fused.gate, False)
    fused = fused._replace(x=x, weight=weight, bias=bias, vectors=vectors, gate=gate, call=call)
    return lowered(_FUSED, *fused.flat)


def _has_stayed(*arguments: SchemaValue) -> bool:
    """Whether the forward graph has left a 1x1 layer NCHW. Its input alone may have been saved so."""
    given = GradientArguments.of(*arguments)
    saved = (tensor for tensor in (given.x, given.y) if tensor is not None)
    is_last = any(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in saved)
    return given.fused.is_pointwise and not is_last


replaces(_GRADIENTS, when=_has_stayed)(conv_norm.gradients_by_torch)


@register_lowering(_GRADIENTS, type_promotion_kind=None)
def _lower_gradients(*arguments: Untyped) -> Untyped:
    given, fakes = GradientArguments.of(*arguments), GradientArguments.of(*fakes_of(V.graph.current_node))
    is_last = "x" in fakes.fused.call.channels_last
    weight, *vectors = as_in_the_graph([given.weight, *given.vectors], [fakes.weight, *fakes.vectors])
    x, gradient, y = (_laid_out(buffer, is_last) for buffer in (given.x, given.gradient, given.y))
    gate, *statistics = (_laid_out(buffer, False) for buffer in (given.gate, *given.statistics))
    laid = GradientArguments(
        x, weight, gradient, vectors, gate, y, statistics, given.eps, given.before, given.call
    )
    return lowered(_GRADIENTS, *laid.flat)


def _laid_out(buffer: Untyped, is_last: bool) -> Untyped:
    """Dense, as a fused layer takes it."""
    if buffer is None:
        return None
    buffer.realize()
    return (ExternKernel.require_channels_last if is_last else ExternKernel.require_contiguous)(buffer)
