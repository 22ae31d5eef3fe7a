"""How a causal call meets autograd and the tracers: as a Function, as an operator, or as its reference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tconv import engine, settings, torch_api, tracing
from tconv.compiler import conv
from tconv.compiler.library import GraphOptions, SchemaValue, for_a_graph, library
from tconv.eager import causal
from tconv.eager.autograd import Context
from tconv.ops.causal import checks, reference
from tconv.ops.causal.reference import Sequences
from tconv.runtime.observers import is_only_for_observers

MaybeTensor = Tensor | None


def convolve(
    given: Sequences, activation: str | None, has_final: bool, private: Sequence[str] = ("initial",)
) -> tuple[Tensor, MaybeTensor]:
    """The backward pass gets copies of the `private` operands, which a cache may change before it runs."""
    if _is_followed():
        with tracing.jit_paused():
            checks.require_sequences(given, has_final)
        if options := _operators_options(given):
            given = _with_copies(given, private, conv.copied)
            y, final = torch.ops.tconv.causal(*given, activation, has_final, *options)
            return y, final if has_final else None
        return reference.forward(given, activation, has_final)
    if engine.wants_gradient(*given):
        return _enter(*_with_copies(given, private, torch.clone), activation, has_final, settings.current())
    return causal.forward(given, activation, has_final, settings.current())


def update(
    tensors: tuple[Tensor, Tensor, Tensor, MaybeTensor, MaybeTensor, MaybeTensor], activation: str | None
) -> Tensor:
    is_differentiated = engine.wants_gradient(*tensors) or tracing.is_in_dual_level()
    if not (is_differentiated or _is_followed()):
        return causal.update(*tensors, activation, settings.current())
    with tracing.jit_paused():
        checks.require_step(*tensors)
    if not is_differentiated and (options := _operators_options(tensors)):
        return torch.ops.tconv.causal_update(*tensors, activation, *options)
    # The step's own kernel has no backward pass, but those of whole sequences have.
    return reference.update(*tensors, activation, functools.partial(convolve, private=("x", "initial")))


def last_tokens(x: Tensor, cu_seqlens: Tensor, count: int) -> Tensor:
    if not _is_followed():
        return causal.last_tokens(x, cu_seqlens, count, settings.current())
    with tracing.jit_paused():
        checks.require_bounds(x, cu_seqlens)
    if options := _operators_options((x, cu_seqlens)):
        return torch.ops.tconv.causal_states(x.detach(), cu_seqlens, count, *options)
    return reference.last_tokens(x.detach(), cu_seqlens, count)


def gradients(
    given: Sequences, activation: str | None, dy: Tensor, dfinal: MaybeTensor, dx: MaybeTensor
) -> Sequence[MaybeTensor]:
    """For a caller that is itself a backward pass."""
    with torch.no_grad():
        if not _is_followed():
            return causal.backward(given, activation, dy, dfinal, dx, settings.current())
        checks.require_gradients(given, dy, dfinal, dx)
        if options := _operators_options((*given, dy, dfinal)):
            values, *others = _by_operator(given, activation, dy, dfinal, options)
        else:
            values, *others = reference.backward(given, activation, dy, dfinal)
        return values if dx is None or values is None else dx.copy_(values), *others


def has_kernels(tensors: causal.Given) -> bool:
    """Whether a call with these tensors would go to the kernels, rather than to the reference."""
    if _is_followed():
        return _operators_options(tensors) is not None
    options = settings.current()
    return causal.takes(tensors, options) or is_only_for_observers(cast(Tensor, tensors[0]).device, options)


def _with_copies(given: Sequences, names: Sequence[str], copy: Callable[[Tensor], Tensor]) -> Sequences:
    named = zip(Sequences._fields, given, strict=True) if engine.wants_gradient(*given) else ()
    return given._replace(
        **{name: copy(tensor) for name, tensor in named if name in names and tensor is not None}
    )


def _is_followed() -> bool:
    """Whether something has to see each operator that a call runs."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch_api.is_in_transform()
        or torch_api.is_in_dual_level()
    )


def _operators_options(tensors: causal.Given) -> GraphOptions | None:
    """None if the reference is to be traced."""
    if not torch.compiler.is_dynamo_compiling() or tracing.is_exporting():
        return None
    options = settings.current_when_traced()
    is_wanted = causal.takes(tensors, options, traced=True)
    is_wanted = is_wanted or is_only_for_observers(cast(Tensor, tensors[0]).device, options)
    return for_a_graph(options) if is_wanted else None


class CausalFilter(torch.autograd.Function):
    """It saves the operands alone, whoever serves, so a checkpoint's two runs may differ in that."""

    @staticmethod
    def forward(ctx: Context, *inputs: Any) -> tuple[Tensor, MaybeTensor]:
        *tensors, activation, has_final, options = inputs
        _save(ctx, inputs, None)
        y, final = causal.forward(Sequences(*tensors), activation, has_final, options)
        return y, None if final is None else final.detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Context, dy: MaybeTensor, dfinal: MaybeTensor) -> tuple[MaybeTensor, ...]:  # type: ignore[override]
        return _backward_eagerly(ctx, dy, dfinal)


_enter = torch_api.bare_apply(CausalFilter)


def _save(ctx: Context, inputs: Sequence[SchemaValue], output: object) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.activation, ctx.has_final, ctx.options = inputs[6], inputs[7], inputs[8:]
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Context, dy: MaybeTensor, dfinal: MaybeTensor, run: Callable[..., Sequence[MaybeTensor]]
) -> tuple[MaybeTensor, ...]:
    given, dfinal = Sequences(*ctx.saved_tensors), dfinal if ctx.has_final else None
    dy = torch.zeros_like(given.x) if dy is None else dy
    if (
        torch.is_grad_enabled() or torch_api.is_in_dual_level()
    ):  # The reference has derivatives of every order.
        dx, dw, dbias, dinitial = reference.backward(given, ctx.activation, dy, dfinal)
    else:
        dx, dw, dbias, dinitial = run(given, ctx.activation, dy, dfinal, options=ctx.options)  # type: ignore[assignment]
    return dx, dw, dbias, None, None, dinitial, *[None] * len(ctx.needs_input_grad[6:])


@tracing.never_traced
def _backward_eagerly(ctx: Context, dy: MaybeTensor, dfinal: MaybeTensor) -> tuple[MaybeTensor, ...]:
    return _backward(ctx, dy, dfinal, lambda *given, options: causal.backward(*given, None, *options))  # type: ignore[call-arg,misc]


def _by_operator(
    given: Sequences, activation: str | None, dy: Tensor, dfinal: MaybeTensor, options: Sequence[SchemaValue]
) -> Sequence[MaybeTensor]:
    dx, dw, dbias, dinitial = torch.ops.tconv.causal_backward(*given, activation, dy, dfinal, *options)
    return dx, dw, None if given.bias is None else dbias, None if given.initial is None else dinitial


torch.library.register_autograd(
    "tconv::causal",
    lambda ctx, dy, dfinal: _backward(ctx, dy, dfinal, _by_operator),
    setup_context=_save,
    lib=library,
)
