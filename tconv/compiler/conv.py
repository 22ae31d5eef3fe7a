"""Calls under torch.compile: what is traced, and the derivatives of the operators of `library`.

An eager call avoids the operators, since they cost the host several times what the Function does.
"""

import functools
import importlib
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tconv import settings, torch_api, tracing
from tconv.compiler import library, lookups
from tconv.compiler.library import GraphCall, SchemaValue
from tconv.compiler.lookups import Outlook
from tconv.eager.autograd import Context
from tconv.launch.sizes import Shape
from tconv.ops.causal.problem import can_recompute
from tconv.ops.conv import activation as activations
from tconv.ops.conv import reference
from tconv.ops.conv.problem import ConvSpec
from tconv.ops.conv.schedule import BackwardPass, Name, NeedsGrad, gradients, schedule, sums_bias
from tconv.ops.conv.torchs_layout import laid_out_as_torchs
from tconv.runtime import eligibility, observers
from tconv.settings import Options

_RESULTS: tuple[Name, ...] = ("first", "second", "bias")
"""Whose gradients `tconv::gradients` returns."""


def convolve(
    spec: ConvSpec,
    after: Shape | None,
    untouched: bool,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
) -> Tensor:
    """The operator where a kernel may serve, and else torch's own, which the compiler can see into.

    `after` is a forward layer's padding after, as the caller wrote it. An `untouched` result lies as torch's.
    """
    if torch.compiler.is_dynamo_compiling() and not tracing.is_exporting():
        options, tensors = settings.current_when_traced(), (first, second, bias, slope)
        place = (first.device, options.backend)
        if (
            not spec.why_torch(options.backend)
            and (eligibility.serves_at(*place) or observers.is_only_for_observers(first.device, options))
            and eligibility.accepts(tensors, *place, traced=True)
        ):
            laid = laid_out_as_torchs(spec, first.dtype, first.device) if untouched else spec
            outlook = lookups.outlook(laid, options, *tensors)
            result = by_operator(laid, options, outlook, is_uneven(spec, after), *tensors)
            if result is not None:
                return result
    return by_torch(spec, after, untouched, first, second, bias, slope)


def is_uneven(spec: ConvSpec, after: Shape | None) -> bool:
    """Whether the padding may differ at the two ends. torch then pads a copy, and saves that."""
    before = spec.geometry.padding
    return after is not None and not (tracing.are_static([*before, *after]) and before == after)


def copied(tensor: Tensor) -> Tensor:
    """A copy for an operator to save. Inductor drops it if no code outside the graph can reach the tensor."""
    teach_inductor()
    return torch.ops.tconv.copy(tensor)


def by_operator(
    spec: ConvSpec,
    options: Options,
    outlook: Outlook,
    saves_a_copy: bool,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
) -> Tensor | None:
    """None if torch has won however the layer lies."""
    (one_pass, won), wanted = outlook, lookups.wanted(first, second, bias, slope)
    if len(won) == 2:
        return None
    teach_inductor()
    call = library.call_of(spec, options, won[0] if won else None)
    side = spec.activation is not None and spec.activation.needs_preact and any(wanted)
    if side and one_pass and can_recompute(spec):
        side, bias = False, None if bias is None else copied(bias)
    first = copied(first) if saves_a_copy and any(wanted[:3]) else first
    return torch.ops.tconv.one_pass(first, second, bias, slope, spec.kind, side, *call)[0]


def by_torch(
    spec: ConvSpec,
    after: Shape | None,
    untouched: bool,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
) -> Tensor:
    if after is not None and (torch.jit.is_tracing() or not tracing.are_static(list(first.shape[2:]))):
        run = reference.for_any_size(spec, after, not is_uneven(spec, after), untouched)
    else:
        run = reference.layer(spec, as_written=True, untouched=untouched)
    return run(first, second, bias, slope)


@torch_api.runs_when_traced
def teach_inductor() -> bool:
    for rules in ("inductor", "inductor_copies", "inductor_fused", "inductor_planned"):
        importlib.import_module(f"tconv.compiler.{rules}")
    return True


def _save(ctx: Context, inputs: tuple[SchemaValue, ...], output: tuple[Tensor, Tensor]) -> None:
    first, second, bias, slope, ctx.kind, ctx.side, *ctx.call = inputs
    activation = GraphCall(*ctx.call).spec(slope).activation
    ctx.recomputes = bool(activation and activation.needs_preact and not ctx.side)
    saved = bias if ctx.recomputes else output[activation.needs_preact] if activation else None
    ctx.save_for_backward(first, second, slope, saved)
    ctx.set_materialize_grads(False)
    if not (activation and ctx.side):
        ctx.mark_non_differentiable(output[1])


def _with_graph(call: GraphCall, backward: BackwardPass, first: Tensor, second: Tensor) -> Sequence[Tensor]:
    return torch.ops.tconv.one_pass(first, second, None, None, backward.kind, backward.sums_bias, *call)


def _backward(ctx: Context, gradient: Tensor | None, of_preact: Tensor | None) -> tuple[Tensor | None, ...]:
    """The activation's part is in torch's operators, which the compiler fuses with its sums."""
    first, second, slope, saved = ctx.saved_tensors
    call, needs = GraphCall(*ctx.call), NeedsGrad(*ctx.needs_input_grad[:4])
    activation, has_graph, of_slope = call.spec(slope).activation, torch.is_grad_enabled(), None
    unused = [None] * len(ctx.needs_input_grad[4:])
    if ctx.recomputes and gradient is not None:
        if not has_graph:
            dx, dw, dbias = torch.ops.tconv.recomputed(first, second, saved, gradient, *call)
            return dx, dw, dbias if needs.bias else None, None, *unused
        _, saved = torch.ops.tconv.one_pass(first, second, saved, None, ctx.kind, True, *call)
    if activation and gradient is not None:
        gradient, of_slope = activations.differentiate(activation, gradient, saved, slope, has_graph)
    if of_preact is not None:
        gradient = of_preact if gradient is None else gradient + of_preact
    found: dict[Name, Tensor] = {}
    if gradient is not None:
        # Only `one_pass` has derivatives, and theirs are passes of the same layer.
        is_plain = ctx.kind == call.called and not has_graph
        passes, call = (
            schedule(ctx.kind, activation, needs, not is_plain),
            call._replace(activation=None, number=0.0),
        )
        if passes and is_plain:
            mask = [needs.first, needs.second, sums_bias(passes)]
            results = torch.ops.tconv.gradients(first, second, gradient, mask, *call)
            found = dict(itertools.compress(zip(_RESULTS, results, strict=True), mask))
        else:
            tensors: dict[Name, Tensor] = {"first": first, "second": second, "gradient": gradient}
            found = gradients(passes, tensors, functools.partial(_with_graph, call))
        # Last, or Inductor would fix the gradient's layout for this sum, and copy it for the passes.
        if needs.bias and "bias" not in found:
            found["bias"] = reference.sum_per_channel(gradient)
    return *map(found.get, _RESULTS), of_slope, *unused


torch.library.register_autograd("tconv::one_pass", _backward, setup_context=_save, lib=library.library)
torch.library.register_autograd("tconv::copy", lambda ctx, gradient: gradient, lib=library.library)
