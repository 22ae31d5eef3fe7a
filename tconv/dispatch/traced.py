"""Calls under torch.compile: what is traced, and what the operators of `schema` run.

An eager call avoids the operators, since they cost the host several times what the Function does.
"""

import contextlib
import functools
import importlib
import itertools
import logging
import operator
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tconv import memos, settings, torch_api, tracing
from tconv.conv import activation as activations
from tconv.conv import eligibility, reference
from tconv.conv.layout import with_layout
from tconv.conv.problem import ROLES, Operation, Pass, Problem
from tconv.conv.schedule import Due, Name, Wanted, gradients, schedule, sums_bias
from tconv.conv.torchs_layout import laid_out_as_torchs
from tconv.dispatch import schema
from tconv.dispatch.autograd import Context
from tconv.dispatch.planning import Compute, ask_policy, is_triton_usable
from tconv.dispatch.schema import AS_TRACED, CHANNELS_LAST, GraphCall, SchemaValue
from tconv.dispatch.site import Site
from tconv.errors import CacheMissError
from tconv.hardware import gpu
from tconv.launch.layout import Layout
from tconv.launch.sizes import Shape
from tconv.settings import Options
from tconv.short.work import can_recompute, has_one_pass_backward, usual_backward

log = logging.getLogger("tconv")

_RESULTS: tuple[Name, ...] = ("first", "second", "bias")
"""Whose gradients `tconv::gradients` returns."""

_TYPICAL_BATCH, _TYPICAL_LENGTH = 8, 2048

_sites: dict[tuple[object, ...], Site] = memos.new()


def convolve(
    operation: Operation,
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
        if eligibility.wants_kernels(operation, *place) and eligibility.accepts(tensors, *place, traced=True):
            laid = laid_out_as_torchs(operation, first.dtype, first.device) if untouched else operation
            result = by_operator(laid, options, is_uneven(operation, after), *tensors)
            if result is not None:
                return result
    return by_torch(operation, after, untouched, first, second, bias, slope)


def is_uneven(operation: Operation, after: Shape | None) -> bool:
    """Whether the padding may differ at the two ends. torch then pads a copy, and saves that."""
    before = operation.geometry.padding
    return after is not None and not (tracing.are_static([*before, *after]) and before == after)


def copied(tensor: Tensor) -> Tensor:
    """A copy for an operator to save. Inductor drops it if no code outside the graph can reach the tensor."""
    teach_inductor()
    return torch.ops.tconv.copy(tensor)


def by_operator(
    operation: Operation,
    options: Options,
    saves_a_copy: bool,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
) -> Tensor | None:
    """None if torch has won however the layer lies."""
    tensors, has_bias = (first, second, bias, slope), bias is not None
    wanted = [torch.is_grad_enabled() and own is not None and own.requires_grad for own in tensors]
    one_pass = wanted[0] and wanted[1] and _foresees_one_pass(operation, options, first, second, has_bias)
    won = () if one_pass else _where_torch_has_won(operation, options, first, second, has_bias, wanted)
    if len(won) == 2:
        return None
    teach_inductor()
    call = schema.call_of(operation, options, won[0] if won else None)
    side = operation.activation is not None and operation.activation.needs_sums and any(wanted)
    if side and one_pass and can_recompute(operation):
        side, bias = False, None if bias is None else copied(bias)
    first = copied(first) if saves_a_copy and any(wanted[:3]) else first
    return torch.ops.tconv.one_pass(first, second, bias, slope, operation.kind, side, *call)[0]


def by_torch(
    operation: Operation,
    after: Shape | None,
    untouched: bool,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
) -> Tensor:
    if after is not None and (torch.jit.is_tracing() or not tracing.are_static(list(first.shape[2:]))):
        run = reference.for_any_size(operation, after, not is_uneven(operation, after), untouched)
    else:
        run = reference.layer(operation, as_written=True, untouched=untouched)
    return run(first, second, bias, slope)


@torch_api.runs_when_traced
def teach_inductor() -> bool:
    return _import_the_rules()


@functools.cache
def _import_the_rules() -> bool:
    """They rest on private names of Inductor's. The operators are right without them, between copies."""
    try:
        importlib.import_module("tconv.dispatch.inductor")
        importlib.import_module("tconv.dispatch.inductor_copies")
    except (ImportError, AttributeError, TypeError) as error:
        log.warning("tconv's layers keep their traced layouts under this version of Inductor: %s", error)
        return False
    return True


def _foresees_one_pass(
    operation: Operation, options: Options, first: Tensor, second: Tensor, bias: bool
) -> bool:
    """Whether the one-pass backward is likely to serve. For sizes that vary, a typical batch answers."""
    if not has_one_pass_backward(operation):
        return False
    geometry, strides = operation.geometry, (first.stride(), second.stride())
    if not tracing.are_static([geometry.batch, *geometry.x_size, *strides[0]]):
        length = _TYPICAL_LENGTH + geometry.y_size[0] - geometry.x_size[0]
        geometry = geometry._replace(batch=_TYPICAL_BATCH, x_size=(_TYPICAL_LENGTH,), y_size=(length,))
        operation = operation._replace(geometry=geometry)
        strides = (operation.result_layout("x").strides, strides[1])
    call = schema.call_of(operation, options)
    if not tracing.are_static([*call.sizes, *strides[0], *strides[1]]):
        return False
    sizes, *plain = [tuple([operator.index(n) for n in own]) for own in (call.sizes, *strides)]
    call = call._replace(sizes=sizes, number=0.0)  # A trace may leave a float open, and this one is moot.
    return _ask_the_contest(tuple(call), plain, first.dtype, first.device, bias)


@torch_api.runs_when_traced
def _ask_the_contest(
    call: Sequence[SchemaValue], strides: list[Shape], dtype: torch.dtype, where: torch.device, bias: bool
) -> bool:
    operation, options = GraphCall(*call).operation(), GraphCall(*call).options
    if operation.geometry.batch == 0 or not is_triton_usable(options):
        return False
    from tconv.dispatch import contest
    from tconv.dispatch.short_tasks import BackwardTask
    from tconv.launch import on_cpu

    x, w = (Layout(tuple(own)) for own in strides)
    task = BackwardTask(usual_backward(operation, dtype, x, w, operation.result_layout("y"), bias), operation)
    return contest.foreseen(task, on_cpu.device_at(where), options).choice is not None


def _where_torch_has_won(
    operation: Operation, options: Options, first: Tensor, second: Tensor, bias: bool, wanted: list[bool]
) -> tuple[str, ...]:
    """Those of the two ways to lie in which the cache leaves every pass to torch.

    Sizes that vary have no one answer.
    """
    call = schema.call_of(operation, options)
    if options.backend == "triton" or not tracing.are_static(
        [*call.sizes, *first.stride(), *second.stride()]
    ):
        return ()
    sizes, *strides = [
        tuple([operator.index(n) for n in own]) for own in (call.sizes, first.stride(), second.stride())
    ]
    return _ask_the_cache(tuple(call._replace(sizes=sizes)), strides, first.dtype, first.device, bias, wanted)


@torch_api.runs_when_traced
def _ask_the_cache(
    call: Sequence[SchemaValue],
    strides: list[Shape],
    dtype: torch.dtype,
    where: torch.device,
    bias: bool,
    wanted: list[bool],
) -> tuple[str, ...]:
    operation, options = GraphCall(*call).operation(), GraphCall(*call).options
    if operation.geometry.batch == 0 or not is_triton_usable(options):
        return AS_TRACED, CHANNELS_LAST
    from tconv.dispatch.tasks import ConvolutionTask
    from tconv.tuning import forecast, policy

    def tasks_of(laid: Operation, operands: Sequence[Layout]) -> list[ConvolutionTask]:
        return [
            ConvolutionTask(own, laid) for own in _passes_due(laid, operands, dtype, bias, Wanted(*wanted))
        ]

    def has_won(tasks: Sequence[ConvolutionTask], options: Options) -> bool:
        return all(forecast.has_torch_won(own, gpu.describe(where), options) for own in tasks)

    tasks = tasks_of(operation, [Layout(tuple(own)) for own in strides])
    as_traced = when_moved = has_won(tasks, options)
    if schema.may_be_moved(operation):
        moved = operation._replace(channels_last=ROLES[operation.kind])
        # As in `_ask_policy`, what is known as traced is no miss.
        lenient = options._replace(on_miss="torch") if as_traced and options.on_miss == "error" else options
        lenient = lenient._replace(strict=options.strict and not as_traced)
        when_moved = has_won(tasks_of(moved, _dense_operands(moved, moved.kind)), lenient)
    if as_traced and when_moved:  # No operator of tconv's will be there to say what a deployed file lacks.
        for task in tasks:
            policy.tell_want(policy.by_entries(task, where, options), task, options)
    if as_traced != when_moved and not reference.is_native(operation.geometry):
        return ()  # Inductor can choose only where torch's layer is one convolution.
    return tuple(itertools.compress((AS_TRACED, CHANNELS_LAST), (as_traced, when_moved)))


def _passes_due(
    operation: Operation, operands: Sequence[Layout], dtype: torch.dtype, bias: bool, wanted: Wanted
) -> list[Problem]:
    (first, second), gradient = operands, operation.result_layout(ROLES[operation.kind][2])
    layouts: dict[Name, Layout] = {"first": first, "second": second, "gradient": gradient}
    backward = [
        due.problem(operation, dtype, layouts)
        for due in schedule(operation.kind, operation.activation, wanted)
    ]
    return [operation.problem(operation.kind, dtype, first, second, bias, fused=True), *backward]


def _dense_operands(operation: Operation, kind: Pass) -> list[Layout]:
    return [operation.result_layout(role) for role in ROLES[kind][:2]]


def _ask_policy(
    call: GraphCall, operation: Operation, problem: Problem, where: torch.device, options: Options
) -> tuple[Compute | None, bool]:
    """A site's planner. A cache made by eager calls cannot foresee the compiler's layouts, so a pass is a
    miss only if it is one as it was traced, too.
    """
    traced = operation._replace(channels_last=schema.roles_in(call.traced))
    if set(traced.channels_last) == set(operation.channels_last) or not is_triton_usable(options):
        return ask_policy(operation, problem, where, options)
    from tconv.dispatch.tasks import ConvolutionTask
    from tconv.tuning import policy

    if policy.on_miss_of(options) in ("race", "tune"):
        return ask_policy(operation, problem, where, options)
    with contextlib.suppress(CacheMissError):
        return ask_policy(operation, problem, where, options._replace(on_miss="error"))
    x, w, y = map(traced.result_layout, ROLES["fprop"])
    as_traced = policy.by_entries(ConvolutionTask(problem._replace(x=x, w=w, y=y), traced), where, options)
    # A site asks a second time, for graph capture.
    if as_traced.choice and as_traced.entry and options == call.options:
        warn_of_a_moved_layer(call.cache, problem.kind)
    return ask_policy(operation, problem, where, options._replace(on_miss="torch"))


def warn_of_a_moved_layer(cache: str, kind: Pass) -> None:
    log.warning(
        "the cache %s has the %s of a layer only in other layouts than torch.compile gives it, so no "
        "tuned kernel serves it; record and tune the model channels-last as well",
        cache,
        kind,
    )


def _site_of(call: Sequence[SchemaValue], like: Tensor, slope: Tensor | None = None) -> Site:
    sizes, *others = call
    key = (*sizes, *others, like.dtype, like.device, slope is not None and slope.numel())
    if (site := _sites.get(key)) is None:
        own = GraphCall(*call)
        site = Site(
            own.operation(slope), like.dtype, like.device, own.options, functools.partial(_ask_policy, own)
        )
        memos.remember(_sites, key, site)
    return site


def _run(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
    kind: Pass,
    side: bool,
    *call: SchemaValue,
) -> tuple[Tensor, Tensor]:
    site = _site_of(call, first, slope)
    site.require_operands(kind, first, second)  # A saved tensor may have come back through a hook.
    operation, sums_bias = site.operation, side and kind == "wgrad"
    step = site.step(kind, first, second, sums_bias or bias is not None, operation.activation is not None)
    results = step.run(first, second, bias, slope, lean=not side)
    if not step.fused_problem:
        # The graph was promised a dense tensor of its own, and torch may return a view in any layout.
        sums = with_layout(results[0], ROLES[kind][2] in operation.channels_last)
        sums = sums.clone() if sums.storage_offset() else sums
        results = activations.activate(sums, operation.activation, slope), results[1] if sums_bias else sums
    return results[0], results[1] if side else first.new_empty(0)


def _one_by_one(
    one_pass: Callable[..., Sequence[Tensor]],
    passes: Sequence[Due],
    tensors: dict[Name, Tensor],
    call: GraphCall,
) -> dict[Name, Tensor]:
    def run(due: Due, first: Tensor, second: Tensor) -> Sequence[Tensor]:
        return one_pass(first, second, None, None, due.kind, due.sums_bias, *call)

    return gradients(passes, tensors, run)


def _run_gradients(
    first: Tensor, second: Tensor, gradient: Tensor, wanted: Sequence[bool], *fields: SchemaValue
) -> tuple[Tensor, ...]:
    call = GraphCall(*fields).following(first, second)
    tensors: dict[Name, Tensor] = {"first": first, "second": second, "gradient": gradient}
    site, passes = _site_of(call, first), schedule(call.called, None, Wanted(*wanted))
    found = None
    if site.one_pass and site.admits(call.called, first, second, gradient):
        found = site.one_pass.in_place_of(passes, tensors)
    return _in_order(found or _one_by_one(_run_plainly, passes, tensors, call), first)


def _run_recomputed(
    first: Tensor, second: Tensor, bias: Tensor | None, gradient: Tensor, *fields: SchemaValue
) -> tuple[Tensor, ...]:
    call = GraphCall(*fields)
    site, has_bias = _site_of(call.following(first, second), first), bias is not None
    one_pass = site.one_pass if site.admits(call.called, first, second, gradient) else None
    if one_pass and (found := one_pass.gradients(first, second, bias, gradient, has_bias, recomputes=True)):
        return _in_order(found, first)
    assert site.operation.activation
    _, sums = _run_plainly(first, second, bias, None, call.called, True, *call)
    gradient, _ = activations.differentiate(site.operation.activation, gradient, sums, None, False)
    return _run_gradients(first, second, gradient, (True, True, has_bias), *call._replace(activation=None))


def _in_order(found: Mapping[Name, Tensor], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(found[name] if name in found else like.new_empty(0) for name in _RESULTS)


def _save(ctx: Context, inputs: tuple[SchemaValue, ...], output: tuple[Tensor, Tensor]) -> None:
    first, second, bias, slope, ctx.kind, ctx.side, *ctx.call = inputs
    activation = GraphCall(*ctx.call).operation(slope).activation
    ctx.recomputes = bool(activation and activation.needs_sums and not ctx.side)
    kept = bias if ctx.recomputes else output[activation.needs_sums] if activation else None
    ctx.save_for_backward(first, second, slope, kept)
    ctx.set_materialize_grads(False)
    if not (activation and ctx.side):
        ctx.mark_non_differentiable(output[1])


def _backward(ctx: Context, gradient: Tensor | None, of_sums: Tensor | None) -> tuple[Tensor | None, ...]:
    """The activation's part is in torch's operators, which the compiler fuses with its sums."""
    first, second, slope, kept = ctx.saved_tensors
    call, wanted = GraphCall(*ctx.call), Wanted(*ctx.needs_input_grad[:4])
    activation, has_graph, of_slope = call.operation(slope).activation, torch.is_grad_enabled(), None
    unused = [None] * len(ctx.needs_input_grad[4:])
    if ctx.recomputes and gradient is not None:
        if not has_graph:
            dx, dw, dbias = torch.ops.tconv.recomputed(first, second, kept, gradient, *call)
            return dx, dw, dbias if wanted.bias else None, None, *unused
        _, kept = torch.ops.tconv.one_pass(first, second, kept, None, ctx.kind, True, *call)
    if activation and gradient is not None:
        gradient, of_slope = activations.differentiate(activation, gradient, kept, slope, has_graph)
    if of_sums is not None:
        gradient = of_sums if gradient is None else gradient + of_sums
    found: dict[Name, Tensor] = {}
    if gradient is not None:
        # Only `one_pass` has derivatives, and theirs are passes of the same layer.
        is_plain = ctx.kind == call.called and not has_graph
        passes, call = (
            schedule(ctx.kind, activation, wanted, not is_plain),
            call._replace(activation=None, number=0.0),
        )
        if passes and is_plain:
            mask = [wanted.first, wanted.second, sums_bias(passes)]
            results = torch.ops.tconv.gradients(first, second, gradient, mask, *call)
            found = dict(itertools.compress(zip(_RESULTS, results, strict=True), mask))
        else:
            tensors: dict[Name, Tensor] = {"first": first, "second": second, "gradient": gradient}
            found = _one_by_one(torch.ops.tconv.one_pass, passes, tensors, call)
        # Last, or Inductor would fix the gradient's layout for this sum, and copy it for the passes.
        if wanted.bias and "bias" not in found:
            found["bias"] = reference.sum_per_channel(gradient)
    return *map(found.get, _RESULTS), of_slope, *unused


def _run_plainly(first: Tensor, *rest: SchemaValue) -> tuple[Tensor, Tensor]:
    """Autocast has done its work before the operator, and must not reach torch's passes within it."""
    if not torch.is_autocast_enabled(first.device.type):
        return _run(first, *rest)
    with torch.autocast(first.device.type, enabled=False):
        return _run(first, *rest)


def _copy(tensor: Tensor) -> Tensor:
    copy, cells = schema.room_like(tensor), tuple(slice(None if step else 1) for step in tensor.stride())
    copy[cells] = tensor[cells]  # Once along an expanded axis.
    return copy


schema.library.impl("copy", _copy, "CompositeExplicitAutograd")
schema.library.impl("one_pass", _run_plainly, "CompositeExplicitAutograd")
schema.library.impl("gradients", _run_gradients, "CompositeExplicitAutograd")
schema.library.impl("recomputed", _run_recomputed, "CompositeExplicitAutograd")
torch.library.register_autograd("tconv::one_pass", _backward, setup_context=_save, lib=schema.library)
torch.library.register_autograd("tconv::copy", lambda ctx, gradient: gradient, lib=schema.library)
