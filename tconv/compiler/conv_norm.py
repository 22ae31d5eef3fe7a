"""The operators of a layer with its batch norms: what they run, and their derivative.

They are in a graph only if the kernels have won. If one then fails its check, the reference serves.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tconv import memos
from tconv.compiler import binding, library
from tconv.compiler.binding import Arguments, Bound, Buffers
from tconv.compiler.library import GraphCall, SchemaValue
from tconv.eager.autograd import Context
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.ops.conv import reference
from tconv.ops.conv.layout import is_channels_last, with_layout
from tconv.ops.conv.problem import ROLES
from tconv.ops.conv_norm import layer
from tconv.ops.conv_norm import reference as fused_reference
from tconv.ops.conv_norm.op import CONV_NORM
from tconv.ops.conv_norm.problem import (
    BATCH,
    FUSED_BACKWARD,
    FUSED_FORWARD,
    FUSED_PASSES,
    ConvNormProblem,
    Fusion,
)
from tconv.ops.conv_norm.reference import NormTerms
from tconv.runtime import observers
from tconv.runtime.bind import Step
from tconv.runtime.op import Runner
from tconv.runtime.plan_cache import PlanCache

_plans = memos.owned(PlanCache[Step]())


class FusedCall(NamedTuple):
    """The arguments of `tconv::fused`, in groups."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    vectors: Sequence[Any]
    """The four of each norm, or None for each."""
    eps: Sequence[float]
    fusion: Fusion
    fuses_backward: bool
    call: GraphCall

    @classmethod
    def of(cls, x: SchemaValue, weight: SchemaValue, bias: SchemaValue, *rest: SchemaValue) -> "FusedCall":
        eps, before, after, fuses_backward, *call = rest[8:]
        return cls(x, weight, bias, rest[:8], eps, Fusion(before, after), fuses_backward, GraphCall(*call))

    @property
    def flat(self) -> tuple[SchemaValue, ...]:
        return *self[:3], *self.vectors, self.eps, *self.fusion, self.fuses_backward, *self.call

    def norm(self, position: int) -> NormTerms | None:
        vectors = self.vectors[4 * position :][:4]
        return None if vectors[0] is None else NormTerms._make([*vectors, self.eps[position]])


def laid_like(call: GraphCall, x: Tensor, weight: Tensor) -> GraphCall:
    """The call in which y and the gradients lie as these do."""
    roles = zip(ROLES["fprop"], (x, weight, x), strict=True)
    last = [role for role, tensor in roles if is_channels_last(tensor.shape, tensor.stride())]
    return call._replace(channels_last="".join(last))


def _problem(kind: str, fused: FusedCall) -> ConvNormProblem:
    layout, has_bias = Layout.of(fused.weight), fused.bias is not None
    problem = ConvNormProblem.of(kind, fused.call.spec(), fused.fusion, fused.x.dtype, layout, has_bias)
    dtypes = [None if vector is None else vector.dtype for vector in fused.vectors]
    return problem.with_dtypes(dtypes)._replace(eps=(fused.eps[0], fused.eps[1]))


def _plan(kind: str, fused: FusedCall) -> Runner:
    x, layout, has_bias = fused.x, Layout.of(fused.weight), fused.bias is not None
    dtypes = tuple(None if vector is None else vector.dtype for vector in fused.vectors)
    key = (
        kind,
        *fused.call.sizes,
        *fused.call[1:],
        *fused.eps,
        fused.fusion,
        x.dtype,
        x.device,
        layout,
        has_bias,
        dtypes,
    )
    if (step := _plans.get(key)) is None:
        # It has won before the graph was built round it.
        step = _plans.miss(key, CONV_NORM, _problem(kind, fused), x.device, fused.call.options, compete=False)
    return cast(Runner, step.run)


def _dense(tensor: Tensor, call: GraphCall) -> Tensor:
    """As the kernels take it, which is how a compiled graph has it unless a hook has stepped in."""
    is_last = "x" in call.channels_last
    if tensor.is_contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format):
        return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor
    return with_layout(tensor, is_last)


def _bind_forward(*arguments: SchemaValue) -> Bound:
    fused = FusedCall.of(*arguments)
    run, call = _plan(FUSED_FORWARD, fused), fused.call
    return lambda into, given: run(_dense(given[0], call), *given[1:11], into=into)


def _run_forward(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    fused = FusedCall.of(*arguments)
    if observers.observers and observers.is_outside():
        return observers.watch(lambda: _run_forward(*arguments), lambda: _described(fused))
    y, *moments = _bind_forward(*arguments)((), arguments)
    if fused.fusion.after != BATCH:
        moments = [library.sums_for(fused.x, 0) for _ in range(2)]
    return binding.filled((y, *moments), fused.x)


def _described(fused: FusedCall) -> observers.ObservedCall:
    found = layer.of_problem(_problem(FUSED_FORWARD, fused))
    found = found.replace(passes=FUSED_PASSES) if fused.fuses_backward else found
    return observers.described(lambda: [found], fused.call.backend, fused.x, fused.weight)


def _bind_backward(x: Tensor, weight: Tensor, gradient: Tensor, *rest: SchemaValue) -> Bound:
    *vectors, eps, before = rest[:6]
    call = laid_like(GraphCall(*rest[6:]), x, weight)
    fused = FusedCall(x, weight, None, [*vectors, *[None] * 4], (eps, 0.0), Fusion(before), True, call)
    if (gradient.dtype, weight.dtype) != (x.dtype, x.dtype):
        raise TypeError(f"a saved tensor of a {gradient.dtype} layer has come back as {x.dtype}")
    run = _plan(FUSED_BACKWARD, fused)

    def bound(into: Buffers, given: Arguments) -> Buffers:
        x, weight, gradient, *vectors = given[:7]
        return run(_dense(x, call), weight, _dense(gradient, call), *vectors, into=into)

    return bound


def _run_backward(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    return binding.filled(_bind_backward(*arguments)((), arguments), arguments[0])


def _save(ctx: Context, inputs: tuple[SchemaValue, ...], output: tuple[Tensor, ...]) -> None:
    fused = FusedCall.of(*inputs)
    assert fused.norm(1) is None and fused.call.activation is None, "those are fused only without gradients"
    ctx.fields = fused[4:]
    ctx.save_for_backward(
        fused.x, fused.weight, *fused.vectors[:4], *output[: 2 * (fused.fusion.after == BATCH)]
    )


def _differentiate(ctx: Context, gradient: Tensor, *of_moments: Tensor) -> tuple[Tensor | None, ...]:
    """All but the layer's own passes is in torch's operators, which Inductor fuses with their neighbours."""
    (x, weight, *vectors), saved = ctx.saved_tensors[:6], ctx.saved_tensors[6:]
    fused = FusedCall(x, weight, None, vectors, *ctx.fields)
    if saved:
        gradient = (gradient + fused_reference.through_moments(*saved, *of_moments)).to(x.dtype)
    wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
    first, of_vectors = fused.norm(0), [None] * 8
    wanted = [wants_x or any(ctx.needs_input_grad[3:7]), wants_weight, wants_weight and wants_bias]
    dbias = None

    def of_layer(source: Tensor, weight: Tensor, gradient: Tensor) -> Sequence[Tensor]:
        nonlocal dbias
        dx, dw, sums = torch.ops.tconv.gradients(source, weight, gradient, wanted, *fused.call)
        dbias = sums if wanted[2] else None
        return dx if wanted[0] else torch.zeros_like(source), dw

    if first is None:
        dx, dw = of_layer(x, weight, gradient)
    else:
        before = fused.fusion.before
        if fused.fuses_backward:
            dx, dw, sums = torch.ops.tconv.fused_gradients(x, weight, gradient, *first, before, *fused.call)
        else:
            dx, dw, sums = fused_reference.backward(x, weight, gradient, first, before, of_layer)
        of_vectors[:4] = first.gradients(sums)  # type: ignore[assignment]
    if wants_bias and dbias is None:
        dbias = reference.sum_per_channel(gradient)
    found = (dx, dw, dbias, *of_vectors)
    return tuple(found[at] if is_wanted else None for at, is_wanted in enumerate(ctx.needs_input_grad))


def _forward_shapes(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    fused = FusedCall.of(*arguments)
    channels = len(fused.weight) if fused.fusion.after == BATCH else 0
    return library.room(fused.x, fused.call.spec(), "y"), *(
        library.sums_for(fused.x, channels) for _ in range(2)
    )


def _backward_shapes(x: Tensor, weight: Tensor, gradient: Tensor, *rest: SchemaValue) -> tuple[Tensor, ...]:
    spec = laid_like(GraphCall(*rest[6:]), x, weight).spec()
    return library.room(x, spec, "x"), library.room(x, spec, "w"), library.sums_for(x, 2, len(weight))


library.library.impl("fused", _run_forward, "CompositeExplicitAutograd")
library.library.impl("fused_gradients", _run_backward, "CompositeExplicitAutograd")
binding.binders.update(fused=_bind_forward, fused_gradients=_bind_backward)
torch.library.register_fake("tconv::fused", _forward_shapes, lib=library.library)
torch.library.register_fake("tconv::fused_gradients", _backward_shapes, lib=library.library)
torch.library.register_autograd("tconv::fused", _differentiate, setup_context=_save, lib=library.library)
