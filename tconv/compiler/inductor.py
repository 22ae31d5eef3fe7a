"""Has Inductor lay out a converted model as it lays out the plain one. Importing this registers the rules.

Inductor decides from a forward graph's aten convolutions whether to run them all channels-last, and prepares
the tensors round each. So every layer gets a reference in torch's own operators, which takes part in that
decision. The lowering then runs the layer in the layout that was decided on, and drops the reference. If
torch has won in that layout, it keeps the reference instead.

A backward graph decides nothing. It follows the layouts in which the forward graph saved its tensors.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tconv import torch_api, tracing
from tconv.compiler import lookups
from tconv.compiler.inductor_calls import Untyped, as_in_the_graph, fakes_of, lowered, replaces
from tconv.compiler.library import AS_TRACED, CHANNELS_LAST, GraphCall, SchemaValue
from tconv.launch.sizes import Shape
from tconv.ops.conv import reference
from tconv.ops.conv.activation import activate
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.problem import ROLES, Pass

V, ExternKernel = map(torch_api.inductor, ("V", "ExternKernel"))
register_lowering, add_needs_realized_inputs = map(
    torch_api.inductor, ("register_lowering", "add_needs_realized_inputs")
)

_ONE_PASS = torch.ops.tconv.one_pass.default
_GRADIENTS = torch.ops.tconv.gradients.default
_EITHER = torch.ops.tconv.either.default


def _is_a_layer(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
    kind: Pass,
    side: bool,
    *call: SchemaValue,
) -> bool:
    """Whether torch would run this pass as `aten.convolution`."""
    return kind == GraphCall(*call).called and kind != "wgrad"


@replaces(_ONE_PASS, when=_is_a_layer)
def _with_torchs_layer(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
    kind: Pass,
    side: bool,
    *call: SchemaValue,
) -> tuple[Tensor, Tensor]:
    spec = GraphCall(*call).spec()
    preact = torch.convolution(first, second, bias, *_torchs_arguments(spec.geometry, kind == "dgrad"))
    result = activate(preact, spec.activation, slope)
    return _EITHER(preact, result, first, second, bias, slope, kind, side, *call)


def _torchs_arguments(geometry: Geometry, transposed: bool) -> tuple[Shape, Shape, Shape, bool, Shape, int]:
    """Those of `torch.convolution`. They are the layer's own wherever the reference may be kept.

    Elsewhere the padding is one that is legal at every size, and so does not tie the graph to this one.
    """
    zeros = (0,) * geometry.rank
    is_static = tracing.are_static([*geometry.x_size, *geometry.y_size, *geometry.padding])
    if is_static and reference.is_native(geometry):
        padding, spare = geometry.padding, geometry.spare if transposed else zeros
    else:
        halves = [taps * step // 2 for taps, step in zip(geometry.kernel, geometry.dilation, strict=True)]
        padding, spare = zeros if transposed else tuple(halves), zeros
    return geometry.stride, padding, geometry.dilation, transposed, spare, geometry.groups


@register_lowering(_EITHER, type_promotion_kind=None)
def _lower_either(
    sums: Untyped,
    result: Untyped,
    first: Untyped,
    second: Untyped,
    bias: Untyped,
    slope: Untyped,
    kind: Pass,
    side: bool,
    *rest: SchemaValue,
) -> Untyped:
    call, fakes = GraphCall(*rest), fakes_of(V.graph.current_node)
    is_moved = V.graph.layout_opt and call.spec().may_be_moved
    if call.torch_won == (CHANNELS_LAST if is_moved else AS_TRACED):
        if is_moved:
            lookups.warn_if_untuned(call, fakes[2], bias is not None)
        return result, sums
    if is_moved:
        operands = [ExternKernel.require_channels_last(arg) for arg in (first, second)]
        call = call._replace(channels_last="".join(ROLES[kind]))
    else:
        operands = as_in_the_graph((first, second), fakes[2:4])
    vectors = as_in_the_graph((bias, slope), fakes[4:6])
    return lowered(_ONE_PASS, *operands, *vectors, kind, side, *call)


def _moved_roles(first: Tensor, second: Tensor, call: GraphCall) -> set[str]:
    """The operands that were saved channels-last, though they were not traced so."""
    moved = set(call.following(first, second).channels_last) - set(call.traced)
    return moved if call.spec().may_be_moved else set()


def _has_torch_won(
    first: Tensor, second: Tensor, gradient: Tensor, wanted: Sequence[bool], *rest: SchemaValue
) -> bool:
    call = GraphCall(*rest)
    return call.torch_won == (CHANNELS_LAST if _moved_roles(first, second, call) else AS_TRACED)


@replaces(_GRADIENTS, when=_has_torch_won)
def _torchs_gradients(
    first: Tensor, second: Tensor, gradient: Tensor, wanted: Sequence[bool], *call: SchemaValue
) -> Sequence[Tensor]:
    spec = GraphCall(*call).spec()
    arguments = _torchs_arguments(spec.geometry, spec.kind == "dgrad")
    bias_sizes = [gradient.shape[1]] if wanted[2] else None
    return torch.ops.aten.convolution_backward(gradient, first, second, bias_sizes, *arguments, wanted)


# Otherwise another reader of the gradient, such as the bias's sum, would compute it again from its sources.
add_needs_realized_inputs([_GRADIENTS])


@register_lowering(_GRADIENTS, type_promotion_kind=None)
def _lower_gradients(
    first: Untyped, second: Untyped, gradient: Untyped, wanted: Sequence[bool], *rest: SchemaValue
) -> Untyped:
    call, fakes = GraphCall(*rest), fakes_of(V.graph.current_node)
    operands = as_in_the_graph((first, second), fakes[:2])
    gradient.realize()
    if ROLES[call.called][0] in _moved_roles(fakes[0], fakes[1], call):
        gradient = ExternKernel.require_channels_last(gradient)
    else:
        (gradient,) = as_in_the_graph([gradient], fakes[2:3])
    return lowered(_GRADIENTS, *operands, gradient, wanted, *call)


# The tags of these have Inductor lay their tensors out as they were traced.
for _name in ("one_pass", "recomputed", "causal", "causal_backward", "causal_update", "causal_states"):
    _operator = getattr(torch.ops.tconv, _name).default
    register_lowering(_operator, type_promotion_kind=None)(functools.partial(lowered, _operator))
