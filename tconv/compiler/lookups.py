"""What a trace asks the cache about a convolution, before the compiler has picked its layout."""

import contextlib
import itertools
import logging
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tconv import torch_api, tracing
from tconv.compiler import library
from tconv.compiler.library import AS_TRACED, CHANNELS_LAST, GraphCall, SchemaValue
from tconv.errors import CacheMissError
from tconv.hardware import gpu
from tconv.launch.layout import Layout
from tconv.launch.sizes import Shape
from tconv.ops.causal.op import CAUSAL_OP
from tconv.ops.causal.problem import has_one_pass_backward, usual_backward
from tconv.ops.conv import names, reference
from tconv.ops.conv.op import CONV
from tconv.ops.conv.problem import ROLES, ConvProblem, ConvSpec
from tconv.ops.conv.schedule import Name, NeedsGrad, schedule
from tconv.runtime import eligibility, fallback
from tconv.runtime.select import lenient, on_miss_of, select
from tconv.settings import Options

log = logging.getLogger("tconv")

_TYPICAL_BATCH, _TYPICAL_LENGTH = 8, 2048


class Outlook(NamedTuple):
    """All that the cache says about the shape of a layer's graph."""

    one_pass: bool
    """Whether the one-pass backward is likely to serve."""
    torch_won: tuple[str, ...]
    """Those of the two ways to lie in which the cache leaves every pass to torch."""


def outlook(
    spec: ConvSpec, options: Options, first: Tensor, second: Tensor, bias: Tensor | None, slope: Tensor | None
) -> Outlook:
    if not eligibility.serves_at(first.device, options.backend):
        return Outlook(False, ())
    needs, has_bias = wanted(first, second, bias, slope), bias is not None
    if needs[0] and needs[1] and _foresees_one_pass(spec, options, first, second, has_bias):
        return Outlook(True, ())
    return Outlook(False, _where_torch_has_won(spec, options, first, second, has_bias, needs))


def wanted(*tensors: Tensor | None) -> list[bool]:
    """Whether each will get a gradient."""
    return [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]


def _foresees_one_pass(spec: ConvSpec, options: Options, first: Tensor, second: Tensor, bias: bool) -> bool:
    """For sizes that vary, a typical batch answers."""
    if not has_one_pass_backward(spec):
        return False
    geometry, strides = spec.geometry, (first.stride(), second.stride())
    if not tracing.are_static([geometry.batch, *geometry.x_size, *strides[0]]):
        length = _TYPICAL_LENGTH + geometry.y_size[0] - geometry.x_size[0]
        geometry = geometry._replace(batch=_TYPICAL_BATCH, x_size=(_TYPICAL_LENGTH,), y_size=(length,))
        spec = spec._replace(geometry=geometry)
        strides = (spec.result_layout("x").strides, strides[1])
    call = library.call_of(spec, options)
    if not tracing.are_static([*call.sizes, *strides[0], *strides[1]]):
        return False
    sizes, *plain = [tuple([operator.index(n) for n in values]) for values in (call.sizes, *strides)]
    call = call._replace(sizes=sizes, number=0.0)  # A trace may leave a float open, and this one is moot.
    return _is_one_pass_selected(tuple(call), plain, first.dtype, first.device, bias)


@torch_api.runs_when_traced
def _is_one_pass_selected(
    call: Sequence[SchemaValue], strides: list[Shape], dtype: torch.dtype, device: torch.device, bias: bool
) -> bool:
    spec, options = GraphCall(*call).spec(), GraphCall(*call).options
    if spec.geometry.batch == 0:
        return False
    x, w = (Layout(tuple(steps)) for steps in strides)
    problem = usual_backward(spec, dtype, x, w, spec.result_layout("y"), bias)
    return select(CAUSAL_OP, problem, gpu.info_of(device), options).candidate is not None


def _where_torch_has_won(
    spec: ConvSpec, options: Options, first: Tensor, second: Tensor, bias: bool, wanted: list[bool]
) -> tuple[str, ...]:
    """Sizes that vary have no one answer."""
    call = library.call_of(spec, options)
    if options.backend == "triton" or not tracing.are_static(
        [*call.sizes, *first.stride(), *second.stride()]
    ):
        return ()
    sizes, *strides = [
        tuple([operator.index(n) for n in values]) for values in (call.sizes, first.stride(), second.stride())
    ]
    return _ask_the_cache(tuple(call._replace(sizes=sizes)), strides, first.dtype, first.device, bias, wanted)


@torch_api.runs_when_traced
def _ask_the_cache(
    call: Sequence[SchemaValue],
    strides: list[Shape],
    dtype: torch.dtype,
    device: torch.device,
    bias: bool,
    wanted: list[bool],
) -> tuple[str, ...]:
    spec, options = GraphCall(*call).spec(), GraphCall(*call).options
    if spec.geometry.batch == 0:
        return AS_TRACED, CHANNELS_LAST
    info, needs = gpu.info_of(device), NeedsGrad(*wanted)

    def has_torch_won(problem: ConvProblem, options: Options) -> bool:
        """Whether a call outside graph capture would go to torch, with no race and no error."""
        try:
            decision = select(CONV, problem, info, options)
        except CacheMissError:
            return False
        is_error = options.strict and (decision.is_miss or decision.has_failed)
        return not (decision.candidate or decision.to_race or is_error)

    problems = _passes_due(spec, [Layout(tuple(steps)) for steps in strides], dtype, bias, needs)
    as_traced = when_moved = all(has_torch_won(problem, options) for problem in problems)
    if spec.may_be_moved:
        moved = spec._replace(channels_last=ROLES[spec.kind])
        others = _passes_due(
            moved, [moved.result_layout(role) for role in ROLES[spec.kind][:2]], dtype, bias, needs
        )
        # As in `options_for`, what is known as traced is no miss.
        when_moved = all(
            has_torch_won(problem, lenient(options) if as_traced else options) for problem in others
        )
    if as_traced and when_moved:  # No operator of tconv's will be there to say what the cache lacks.
        for problem in problems:
            fallback.warn_of_miss(select(CONV, problem, info, options), CONV, problem, options)
    if as_traced != when_moved and not reference.is_native(spec.geometry):
        return ()  # Inductor can choose only where torch's layer is one convolution.
    return tuple(itertools.compress((AS_TRACED, CHANNELS_LAST), (as_traced, when_moved)))


def _passes_due(
    spec: ConvSpec, operands: Sequence[Layout], dtype: torch.dtype, bias: bool, needs: NeedsGrad
) -> list[ConvProblem]:
    (first, second), gradient = operands, spec.result_layout(ROLES[spec.kind][2])
    layouts: dict[Name, Layout] = {"first": first, "second": second, "gradient": gradient}
    backward = [
        backward.problem(spec, dtype, layouts) for backward in schedule(spec.kind, spec.activation, needs)
    ]
    return [spec.problem(spec.kind, dtype, first, second, bias, fused=True), *backward]


def options_for(call: GraphCall, device: torch.device, problem: ConvProblem) -> Options:
    """Those under which a compiled pass is looked up. A cache made by eager calls cannot foresee the
    compiler's layouts, so a pass is a miss only if it is one as it was traced, too.
    """
    options, info = call.options, gpu.info_of(device)
    traced = problem.call._replace(channels_last=library.roles_in(call.traced))
    if set(traced.channels_last) == set(problem.call.channels_last) or on_miss_of(options) in (
        "race",
        "tune",
    ):
        return options
    with contextlib.suppress(CacheMissError):
        select(CONV, problem, info, options._replace(on_miss="error"))
        return options
    x, w, y = map(traced.result_layout, ROLES["fprop"])
    as_traced = select(CONV, problem._replace(x=x, w=w, y=y, spec=traced), info, options)
    if as_traced.candidate and as_traced.entry:
        _warn_of_a_moved_layer(options.cache, problem)
    return options._replace(on_miss="torch")


def warn_if_untuned(call: GraphCall, like: Tensor, bias: bool) -> None:
    """A kernel may serve the layer as traced. Moved, it goes to torch, perhaps only for want of an entry."""
    spec = call.spec()._replace(channels_last=ROLES[call.called])
    first, second = (spec.result_layout(role) for role in ROLES[call.called][:2])
    problem = spec.problem(call.called, like.dtype, first, second, bias, fused=True)
    if select(CONV, problem, gpu.info_of(like.device), lenient(call.options)).entry is None:
        _warn_of_a_moved_layer(call.options.cache, problem)


def _warn_of_a_moved_layer(cache: str, problem: ConvProblem) -> None:
    log.warning(
        "the cache %s has %s %s only in other layouts than torch.compile gives it, so no "
        "tuned kernel serves it; record and tune the model channels-last as well",
        cache,
        names.layer_name(problem.call),
        names.pass_name(problem),
    )
