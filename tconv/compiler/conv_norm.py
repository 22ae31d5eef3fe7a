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
from tconv.ops import op_of
from tconv.ops.conv import reference
from tconv.ops.conv.layout import is_channels_last, with_layout
from tconv.ops.conv.problem import ROLES, allows_tf32
from tconv.ops.conv_norm import reference as fused_reference
from tconv.ops.conv_norm.problem import (
    BATCH,
    FUSED_BACKWARD,
    POOLING_FORWARD,
    STATISTICS_BACKWARD,
    ConvNormProblem,
    Fusion,
)
from tconv.ops.conv_norm.reference import NormTerms, Prologue, wide
from tconv.ops.pointwise.problem import PointwiseProblem
from tconv.runtime import observers
from tconv.runtime.bind import Step
from tconv.runtime.op import Runner
from tconv.runtime.plan_cache import PlanCache

# The last arguments of `torch.convolution`, for a 1x1 layer.
_ONE_TAP = ((1, 1), (0, 0), (1, 1), False, (0, 0), 1)

_plans = memos.owned(PlanCache[Step]())


class FusedArguments(NamedTuple):
    """Those of `tconv::fused`, in groups."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    vectors: Sequence[Any]
    """The four of each norm, or None for each."""
    gate: Tensor | None
    eps: Sequence[float]
    fusion: Fusion
    forward: str
    backward: str | None
    """None if the plain passes give the gradients."""
    call: GraphCall

    @classmethod
    def of(
        cls, x: SchemaValue, weight: SchemaValue, bias: SchemaValue, *rest: SchemaValue
    ) -> "FusedArguments":
        gate, eps, before, after, forward, backward, *call = rest[8:]
        fusion = Fusion(before, after, gate is not None)
        return cls(x, weight, bias, rest[:8], gate, eps, fusion, forward, backward, GraphCall(*call))

    @property
    def flat(self) -> tuple[SchemaValue, ...]:
        tensors, fusion = (self.x, self.weight, self.bias, *self.vectors, self.gate), self.fusion
        return *tensors, self.eps, fusion.before, fusion.after, self.forward, self.backward, *self.call

    @property
    def is_pointwise(self) -> bool:
        return _is_pointwise(self.weight)

    @property
    def prologue(self) -> Prologue:
        return Prologue(NormTerms.of(self.vectors[:4], self.eps[0]), self.fusion.before, self.gate)


class GradientArguments(NamedTuple):
    """Those of `tconv::fused_gradients`, in groups."""

    x: Tensor
    weight: Tensor
    gradient: Tensor
    vectors: Sequence[Any]
    """The four of the first norm, or None for each."""
    gate: Tensor | None
    y: Tensor | None
    statistics: Sequence[Any]
    """y's mean, and the gradients of its mean and its variance. They and y are for `statistics_backward`."""
    eps: float
    before: str | None
    call: GraphCall

    @classmethod
    def of(
        cls, x: SchemaValue, weight: SchemaValue, gradient: SchemaValue, *rest: SchemaValue
    ) -> "GradientArguments":
        gate, y, *statistics, eps, before = rest[4:11]
        return cls(x, weight, gradient, rest[:4], gate, y, statistics, eps, before, GraphCall(*rest[11:]))

    @property
    def flat(self) -> tuple[SchemaValue, ...]:
        tensors = (self.x, self.weight, self.gradient, *self.vectors, self.gate, self.y, *self.statistics)
        return *tensors, self.eps, self.before, *self.call

    @property
    def fused(self) -> FusedArguments:
        """Those of the call that it differentiates, as far as it knows them."""
        after, backward = (None, FUSED_BACKWARD) if self.y is None else (BATCH, STATISTICS_BACKWARD)
        fusion, vectors = Fusion(self.before, after, self.gate is not None), [*self.vectors, *[None] * 4]
        call = _laid_like(self.call, self.x, self.weight)
        return FusedArguments(
            self.x, self.weight, None, vectors, self.gate, (self.eps, 0.0), fusion, "", backward, call
        )


def _laid_like(call: GraphCall, x: Tensor, weight: Tensor) -> GraphCall:
    """The call in which y and the gradients lie as these do. Those of a 1x1 layer are channels-last."""
    if _is_pointwise(weight):
        return call._replace(channels_last="xwy")
    roles = zip(ROLES["fprop"], (x, weight, x), strict=True)
    last = [role for role, tensor in roles if is_channels_last(tensor.shape, tensor.stride())]
    return call._replace(channels_last="".join(last))


def _is_pointwise(weight: Tensor) -> bool:
    """A fused depthwise layer has several taps."""
    return weight.shape[-1] == 1


def _problem(kind: str, fused: FusedArguments) -> ConvNormProblem:
    layout, has_bias = Layout.of(fused.weight), fused.bias is not None
    problem_type = PointwiseProblem if fused.is_pointwise else ConvNormProblem
    call = fused.call._replace(channels_last="xwy") if fused.is_pointwise else fused.call
    problem = problem_type.of(kind, call.spec(), fused.fusion, fused.x.dtype, layout, has_bias)
    dtypes = [None if vector is None else vector.dtype for vector in fused.vectors]
    return problem.with_dtypes(dtypes)._replace(eps=(fused.eps[0], fused.eps[1]))


def _plan(kind: str, fused: FusedArguments) -> Runner:
    x, call = fused.x, fused.call
    dtypes = tuple(None if vector is None else vector.dtype for vector in fused.vectors)
    tensors = (x.dtype, x.device, Layout.of(fused.weight), fused.bias is not None, dtypes)
    key = (kind, *call.sizes, *call[1:], *fused.eps, fused.fusion, allows_tf32(x.dtype), *tensors)
    if (step := _plans.get(key)) is None:
        # It has won before the graph was built round it.
        problem = _problem(kind, fused)
        step = _plans.miss(key, op_of(problem), problem, x.device, call.options, compete=False)
    return cast(Runner, step.run)


def _dense(tensor: Tensor | None, is_last: bool) -> Tensor | None:
    """As the kernels take it, which is how a compiled graph has it unless a hook has stepped in."""
    if tensor is None:
        return None
    if tensor.is_contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format):
        return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor
    return with_layout(tensor, is_last)


def _bind_forward(*arguments: SchemaValue) -> Bound:
    fused = FusedArguments.of(*arguments)
    run, is_last = _plan(fused.forward, fused), "x" in fused.call.channels_last
    is_moved = fused.is_pointwise and not is_last  # Never under Inductor, which has a better way.

    def bound(into: Buffers, given: Arguments) -> Buffers:
        operands = (_dense(given[0], is_last or is_moved), *given[1:11], _dense(given[11], False))
        if not is_moved:
            return run(*operands, into=into)
        y, *moments = run(*operands)
        return y.contiguous(), *moments

    return bound


def _run_forward(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    fused = FusedArguments.of(*arguments)
    if observers.observers and observers.is_outside():
        return observers.watch(lambda: _run_forward(*arguments), lambda: _described(fused))
    return _filled(_bind_forward(*arguments)((), arguments), fused.x)


def _filled(results: Buffers, x: Tensor) -> tuple[Tensor, ...]:
    return tuple(library.sums_for(x, 0) if result is None else result for result in results)


def _described(fused: FusedArguments) -> observers.ObservedCall:
    problem = _problem(fused.forward, fused)
    found = op_of(problem).pass_of(problem)
    assert found
    layer = found[0].replace(passes=tuple(filter(None, (fused.forward, fused.backward))))
    return observers.described(lambda: [layer], fused.call.backend, fused.x, fused.weight)


def _bind_backward(*arguments: SchemaValue) -> Bound:
    first = GradientArguments.of(*arguments)
    fused, dtype = first.fused, first.gradient.dtype
    for saved in (first.x, first.weight, first.gate, first.y):
        if saved is not None and saved.dtype != dtype:
            raise TypeError(f"a saved tensor of a {dtype} layer has come back as {saved.dtype}")
    run, is_last = _plan(str(fused.backward), fused), "x" in fused.call.channels_last

    def bound(into: Buffers, given: Arguments) -> Buffers:
        x, weight, gradient, *vectors, gate, y = given[:9]
        operands = (_dense(x, is_last), weight, _dense(gradient, is_last), *vectors, _dense(gate, False))
        return run(*operands, _dense(y, is_last), *given[9:12], into=into)

    return bound


def _run_backward(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    return _filled(_bind_backward(*arguments)((), arguments), arguments[0])


def _save(ctx: Context, inputs: tuple[SchemaValue, ...], output: tuple[Tensor, ...]) -> None:
    fused = FusedArguments.of(*inputs)
    only_infers = fused.vectors[4] is not None or fused.call.activation or fused.forward == POOLING_FORWARD
    assert not only_infers, "those are fused only without gradients"
    ctx.fields = fused[5:]
    statistics = output[: 2 * (fused.fusion.after == BATCH)]
    ctx.save_for_backward(fused.x, fused.weight, *fused.vectors[:4], fused.gate, *statistics)


def _differentiate(ctx: Context, gradient: Tensor, *of_moments: Tensor) -> tuple[Tensor | None, ...]:
    """All but the layer's own passes is in torch's operators, which Inductor fuses with their neighbours."""
    (x, weight, *vectors, gate), saved = ctx.saved_tensors[:7], ctx.saved_tensors[7:]
    fused = FusedArguments(x, weight, None, vectors, gate, *ctx.fields)
    wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
    wanted = [wants_x or any(ctx.needs_input_grad[3:12]), wants_weight, wants_weight and wants_bias]
    prologue, dbias, dgate = fused.prologue, None, None
    y, *statistics = (*saved, *of_moments) if fused.backward == STATISTICS_BACKWARD else [None] * 4
    if y is not None:
        # Summed over a channel, the variance's part is 0.
        dbias = (wide(gradient).sum((0, 2, 3)) + of_moments[0]).to(x.dtype) if wants_bias else None
    elif saved:
        gradient = fused_reference.with_moments_gradient(gradient, *saved, *of_moments)

    def of_layer(source: Tensor, weight: Tensor, gradient: Tensor) -> Sequence[Tensor]:
        nonlocal dbias
        dx, dw, sums = _plain_gradients(source, weight, gradient, wanted, fused.call)
        dbias = sums if wanted[2] else None
        return dx if wanted[0] else torch.zeros_like(source), dw

    if fused.backward:
        given = GradientArguments(
            x, weight, gradient, vectors, gate, y, statistics, fused.eps[0], fused.fusion.before, fused.call
        )
        dx, dw, sums = torch.ops.tconv.fused_gradients(*given.flat)
    else:
        dx, dw, sums = fused_reference.backward(x, weight, gradient, prologue, of_layer)
    if gate is not None:
        dgate, (dx, sums) = prologue.gate_gradient(x, dx), prologue.backward(x, dx)
    if wants_bias and dbias is None:
        dbias = reference.sum_per_channel(gradient)
    of_first = prologue.norm.gradients(sums) if prologue.norm else [None] * 4
    found = (dx, dw, dbias, *of_first, *[None] * 4, dgate)
    return tuple(found[at] if is_wanted else None for at, is_wanted in enumerate(ctx.needs_input_grad))


def by_torch(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    """The results of `tconv::fused` for a 1x1 layer, in operators that Inductor can compile."""
    fused = FusedArguments.of(*arguments)
    y = torch.convolution(
        fused.prologue.apply(fused.x).to(fused.x.dtype), fused.weight, fused.bias, *_ONE_TAP
    )
    return _filled((y, *(fused_reference.moments(y) if fused.fusion.after == BATCH else (None, None))), y)


def gradients_by_torch(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    """The same for `tconv::fused_gradients`."""
    given = GradientArguments.of(*arguments)
    fused, gradient = given.fused, given.gradient
    if given.y is not None:
        gradient = fused_reference.with_moments_gradient(gradient, given.y, *given.statistics)

    def of_layer(source: Tensor, weight: Tensor, gradient: Tensor) -> Sequence[Tensor]:
        return _plain_gradients(source, weight, gradient, (True, True, False), fused.call)[:2]

    return _filled(
        fused_reference.backward(fused.x, fused.weight, gradient, fused.prologue, of_layer), gradient
    )


def _plain_gradients(
    x: Tensor, weight: Tensor, gradient: Tensor, wanted: Sequence[bool], call: GraphCall
) -> Sequence[Tensor]:
    if not _is_pointwise(weight):
        return torch.ops.tconv.gradients(x, weight, gradient, wanted, *call)
    return torch.ops.aten.convolution_backward(gradient, x, weight, [len(weight)], *_ONE_TAP, wanted)


def _forward_shapes(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    fused = FusedArguments.of(*arguments)
    y = library.room(fused.x, fused.call.spec(), "y")
    channels = len(fused.weight) if fused.fusion.after == BATCH else 0
    mean = y.new_empty(y.shape[:2]) if fused.forward == POOLING_FORWARD else library.sums_for(y, channels)
    return y, mean, library.sums_for(y, channels)


def _backward_shapes(*arguments: SchemaValue) -> tuple[Tensor, ...]:
    fused = GradientArguments.of(*arguments).fused
    x, spec = fused.x, fused.call.spec()
    sums = (2, x.shape[1]) if fused.fusion.has_sums else (0,)
    return library.room(x, spec, "x"), library.room(x, spec, "w"), library.sums_for(x, *sums)


library.library.impl("fused", _run_forward, "CompositeExplicitAutograd")
library.library.impl("fused_gradients", _run_backward, "CompositeExplicitAutograd")
binding.binders.update(fused=_bind_forward, fused_gradients=_bind_backward)
torch.library.register_fake("tconv::fused", _forward_shapes, lib=library.library)
torch.library.register_fake(
    "tconv::either_fused", lambda *given: _forward_shapes(*given[3:]), lib=library.library
)
torch.library.register_fake("tconv::fused_gradients", _backward_shapes, lib=library.library)
torch.library.register_autograd("tconv::fused", _differentiate, setup_context=_save, lib=library.library)
