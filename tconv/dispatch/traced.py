"""Calls under torch.compile: what is traced, and what the operators of `schema` run.

An eager call avoids the operators, since they cost the host several times what the Function does.
"""

import contextlib
import functools
import importlib
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tconv import memos, settings, tracing
from tconv.conv import activation as activations
from tconv.conv import eligibility, reference
from tconv.conv.layout import with_layout
from tconv.conv.problem import GRADIENTS, ROLES, Operation, Pass, Problem
from tconv.dispatch import schema
from tconv.dispatch.schema import AS_TRACED, CHANNELS_LAST, Call
from tconv.dispatch.site import Site, ask_policy, is_triton_usable
from tconv.errors import CacheMissError
from tconv.launch.layout import Layout
from tconv.launch.sizes import Shape
from tconv.settings import Options
from tconv.tuning import setbacks

log = logging.getLogger("tconv")

_sites: dict[tuple[Any, ...], Site] = memos.new()


def convolve(
    operation: Operation, after: Shape | None, first: Tensor, second: Tensor, bias: Tensor | None, slope: Any
) -> Tensor:
    """The operator where a kernel may serve, and else torch's own, which the compiler can see into.

    `after` is a forward layer's padding after, as the caller wrote it.
    """
    slope = slope if isinstance(slope, Tensor) else None
    if torch.compiler.is_dynamo_compiling() and not tracing.is_exporting():
        options, tensors = settings.current_when_traced(), (first, second, bias, slope)
        place = (first.device, options.backend)
        if eligibility.wants_kernels(operation, *place) and eligibility.accepts(tensors, *place, traced=True):
            wanted = [torch.is_grad_enabled() and own is not None and own.requires_grad for own in tensors]
            won = _where_torch_has_won(operation, options, first, second, bias is not None, wanted)
            if len(won) < 2:
                _teach_inductor()
                call = schema.call_of(operation, options, won[0] if won else None)
                side = operation.activation is not None and operation.activation.needs_sums and any(wanted)
                return torch.ops.tconv.one_pass(*tensors, operation.kind, side, *call)[0]
    if after is not None and (torch.jit.is_tracing() or not tracing.are_static(list(first.shape[2:]))):
        before = operation.geometry.padding
        is_symmetric = tracing.are_static([*before, *after]) and before == after
        return reference.for_any_size(operation, after, is_symmetric)(first, second, bias, slope)
    return reference.layer(operation, as_written=True)(first, second, bias, slope)


@tracing.runs_when_traced
def _teach_inductor() -> bool:
    return _import_the_rules()


@functools.cache
def _import_the_rules() -> bool:
    """They rest on private names of Inductor's. The operators are right without them, between copies."""
    try:
        importlib.import_module("tconv.dispatch.inductor")
    except (ImportError, AttributeError, TypeError) as error:
        log.warning("tconv's layers keep their traced layouts under this version of Inductor: %s", error)
        return False
    return True


def _where_torch_has_won(
    operation: Operation, options: Options, first: Tensor, second: Tensor, bias: bool, wanted: list[bool]
) -> tuple[str, ...]:
    """Those of the two ways to lie in which the cache leaves every pass to torch.

    Sizes that vary have no one answer.
    """
    sizes, *rest = schema.call_of(operation, options)
    if options.backend == "triton" or not tracing.are_static([*sizes, *first.stride(), *second.stride()]):
        return ()
    sizes, *strides = [tuple([int(n) for n in own]) for own in (sizes, first.stride(), second.stride())]
    return _ask_the_cache((sizes, *rest), strides, first.dtype, first.device, bias, wanted)


@tracing.runs_when_traced
def _ask_the_cache(
    call: Any, strides: Any, dtype: torch.dtype, where: torch.device, bias: bool, wanted: list[bool]
) -> tuple[str, ...]:
    operation, options = Call(*call).operation(), Call(*call).options
    if operation.geometry.batch == 0 or not is_triton_usable(options):
        return AS_TRACED, CHANNELS_LAST
    from tconv.tuning import policy

    def has_won(laid: Operation, operands: Sequence[Layout], options: Options) -> bool:
        problems = _passes_due(laid, operands, dtype, bias, wanted)
        return all(policy.has_torch_won(own, where, options) for own in problems)

    as_traced = when_moved = has_won(operation, [Layout(tuple(own)) for own in strides], options)
    if schema.may_be_moved(operation):
        moved = operation._replace(channels_last=ROLES[operation.kind])
        # As in `_ask_policy`, what is known as traced is no miss.
        options = options._replace(on_miss="torch") if as_traced and options.on_miss == "error" else options
        when_moved = has_won(moved, _dense_operands(moved, moved.kind), options)
    if as_traced != when_moved and not reference.is_native(operation.geometry):
        return ()  # Inductor can choose only where torch's layer is one convolution.
    return tuple(itertools.compress((AS_TRACED, CHANNELS_LAST), (as_traced, when_moved)))


def _passes_due(
    operation: Operation, operands: Sequence[Layout], dtype: torch.dtype, bias: bool, wanted: list[bool]
) -> list[Problem]:
    layouts = (*operands, operation.result_layout(ROLES[operation.kind][2]))
    problems = [operation.problem(operation.kind, dtype, layouts[0], layouts[1], bias, fused=True)]
    for kind, left, right in itertools.compress(GRADIENTS[operation.kind], wanted):
        sums_bias = kind == "wgrad" and wanted[2] and operation.fuses_bias_gradient
        problems.append(operation.problem(kind, dtype, layouts[left], layouts[right], sums_bias))
    return problems


def _dense_operands(operation: Operation, kind: Pass) -> list[Layout]:
    return [operation.result_layout(role) for role in ROLES[kind][:2]]


def _ask_policy(
    call: Call, operation: Operation, problem: Problem, where: torch.device, options: Options
) -> Any:
    """A site's planner. A cache made by eager calls cannot foresee the compiler's layouts, so a pass is a
    miss only if it is one as it was traced, too.
    """
    traced = operation._replace(channels_last=schema.roles_in(call.traced))
    if set(traced.channels_last) == set(operation.channels_last) or not is_triton_usable(options):
        return ask_policy(operation, problem, where, options)
    from tconv.tuning import policy

    if policy.on_miss_of(options) in ("race", "tune"):
        return ask_policy(operation, problem, where, options)
    with contextlib.suppress(CacheMissError):
        return ask_policy(operation, problem, where, options._replace(on_miss="error"))
    layouts: Any = {role: traced.result_layout(role) for role in problem.roles}
    as_traced = policy.by_entries(traced, problem._replace(**layouts), where, options)
    # A site asks a second time, for graph capture.
    if as_traced.choice and as_traced.entry and options == call.options:
        setbacks.warn_of_a_moved_layer(call.cache, problem.kind)
    return ask_policy(operation, problem, where, options._replace(on_miss="torch"))


def _new_site(call: Call, slope: Tensor | None, like: Tensor) -> Site:
    return Site(
        call.operation(slope), like.dtype, like.device, call.options, functools.partial(_ask_policy, call)
    )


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
        site = memos.remember(_sites, key, _new_site(Call(*call), slope, first))
    operation, role, kept = site.operation, ROLES[kind][2], None
    site.require_operands(kind, first, second)  # A saved tensor may have come back through a hook.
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


def _pass_by_pass(
    run: Any, of: Pass, tensors: tuple[Tensor, Tensor, Tensor], wanted: Sequence[bool], call: Call
) -> list[Tensor | None]:
    """The wanted gradients of a pass's operands and bias, and None for the rest. `run` is `one_pass`."""
    gradients: list[Tensor | None] = [None, None, None]
    for position, (kind, left, right) in enumerate(GRADIENTS[of]):
        if wanted[position]:
            side = wanted[2] and kind == "wgrad"
            gradients[position], sums = run(tensors[left], tensors[right], None, None, kind, side, *call)
            gradients[2] = sums if side else gradients[2]
    return gradients


def _run_gradients(
    first: Tensor, second: Tensor, gradient: Tensor, wanted: Sequence[bool], *call: Any
) -> tuple[Tensor, ...]:
    following = Call(*call).following(first, second)
    gradients = _pass_by_pass(_run_plainly, following.called, (first, second, gradient), wanted, following)
    return tuple(first.new_empty(0) if own is None else own for own in gradients)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    first, second, _, slope, ctx.kind, ctx.side, *ctx.call = inputs
    activation = Call(*ctx.call).operation(slope).activation
    ctx.save_for_backward(first, second, slope, output[activation.needs_sums] if activation else None)
    ctx.set_materialize_grads(False)
    if not (activation and ctx.side):
        ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Any, of_sums: Tensor | None) -> tuple[Tensor | None, ...]:
    """The activation's part is in torch's operators, which the compiler fuses with its sums."""
    first, second, slope, kept = ctx.saved_tensors
    call, wanted = Call(*ctx.call), ctx.needs_input_grad
    operation = call.operation(slope)
    gradients: list[Tensor | None] = [None] * len(wanted)
    if operation.activation and gradient is not None:
        gradient, gradients[3] = activations.differentiate(
            operation.activation, gradient, kept, slope, torch.is_grad_enabled()
        )
    if of_sums is not None:
        gradient = of_sums if gradient is None else gradient + of_sums
    if gradient is None:
        return tuple(gradients)
    tensors, call = (first, second, gradient), call._replace(activation=None, number=0.0)
    # Only `one_pass` has derivatives, and theirs are passes of the same layer.
    is_plain = ctx.kind == call.called and not torch.is_grad_enabled()
    due = [*wanted[:2], is_plain and wanted[1] and wanted[2] and operation.fuses_bias_gradient]
    if any(due):
        if is_plain:
            results = torch.ops.tconv.gradients(*tensors, due, *call)
        else:
            results = _pass_by_pass(torch.ops.tconv.one_pass, ctx.kind, tensors, due, call)
        for position in itertools.compress(range(3), due):
            gradients[position] = results[position]
    # Last, or Inductor would fix the gradient's layout for this sum, and copy it for the passes.
    if wanted[2] and not due[2]:
        gradients[2] = reference.sum_per_channel(gradient)
    return tuple(gradients)


def _run_plainly(first: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Autocast has done its work before the operator, and must not reach torch's passes within it."""
    if not torch.is_autocast_enabled(first.device.type):
        return _run(first, *rest)
    with torch.autocast(first.device.type, enabled=False):
        return _run(first, *rest)


schema.library.impl("one_pass", _run_plainly, "CompositeExplicitAutograd")
schema.library.impl("gradients", _run_gradients, "CompositeExplicitAutograd")
torch.library.register_autograd("tconv::one_pass", _backward, setup_context=_save, lib=schema.library)
