"""Runs one causal pass, outside autograd: by its kernels where they can serve, and else by its reference.

A call's tensors are checked when their shapes, strides and dtypes are first seen, and that is also when they
get a plan.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tconv import memos, torch_api
from tconv.launch.layout import VECTOR_BYTES
from tconv.ops.causal import checks, layer, problem, reference
from tconv.ops.causal.op import CAUSAL_OP
from tconv.ops.causal.problem import BACKWARD, CAUSAL, STATES, UPDATE
from tconv.ops.causal.reference import Sequences
from tconv.runtime import eligibility
from tconv.runtime.bind import Step
from tconv.runtime.observers import ObservedCall, described, is_outside, observers, watch
from tconv.runtime.op import Runner
from tconv.runtime.plan_cache import PlanCache
from tconv.settings import Options
from tconv.tracing import never_traced

Given = Sequence[Tensor | None]

_Result = TypeVar("_Result")

_plans = memos.owned(PlanCache[Step]())


def forward(
    given: Sequences, activation: str | None, has_final: bool, options: Options
) -> tuple[Tensor, Tensor | None]:
    """The output, and the final states if they are asked for."""
    given = with_rising_bounds(given)
    if observers and is_outside():
        call = functools.partial(forward, given, activation, has_final, options)
        return _watch(call, CAUSAL, given, activation, lambda: _final_cells(given, has_final), options)
    if run := forward_plan(given, activation, has_final, options):
        y, final = run(*given)
        return y, _no_states(given.x, given.cu_seqlens) if has_final and final is None else final
    return reference.forward(given, activation, has_final)


def forward_plan(
    given: Sequences, activation: str | None, has_final: bool, options: Options
) -> Runner | None:
    return _plan_for(CAUSAL, given, activation, has_final, options, lambda: _final_cells(given, has_final))


def _final_cells(given: Sequences, has_final: bool) -> int | None:
    checks.require_sequences(given, has_final)
    return given.weight.shape[1] - 1 if has_final else None


def backward(
    given: Sequences,
    activation: str | None,
    dy: Tensor,
    dfinal: Tensor | None,
    dx: Tensor | None,
    options: Options,
) -> Sequence[Tensor | None]:
    """The gradients of x, the weight, the bias and the initial states. The first goes to `dx` if given."""
    given = with_rising_bounds(given)
    tensors = (*given, dy, dfinal) if dx is None else (*given, dy, dfinal, dx)
    if observers and is_outside():
        call = functools.partial(backward, given, activation, dy, dfinal, dx, options)
        return _watch(call, BACKWARD, tensors, activation, lambda: _require_gradients(*tensors), options)
    if run := backward_plan(tensors, activation, options):
        *others, dinitial = run(*tensors) if dx is None else (_changed(dx), *run(*tensors))
        if dinitial is None and given.initial is not None:
            dinitial = _no_states(given.initial, None)
        return *others, dinitial
    values, *rest = reference.backward(given, activation, dy, dfinal)
    return values if dx is None else dx.copy_(values), *rest


def backward_plan(tensors: Given, activation: str | None, options: Options) -> Runner | None:
    return _plan_for(BACKWARD, tensors, activation, None, options, lambda: _require_gradients(*tensors))


def _require_gradients(*tensors: Any) -> None:
    """Takes the sequences' tensors, dy, dfinal and, if it is given, dx."""
    dy, dfinal, *dx = tensors[6:]
    checks.require_gradients(Sequences(*tensors[:6]), dy, dfinal, dx[0] if dx else None)


def update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache_seqlens: Tensor | None,
    state_indices: Tensor | None,
    activation: str | None,
    options: Options,
) -> Tensor:
    tensors = (x, state, weight, bias, cache_seqlens, state_indices)
    if observers and is_outside():
        call = functools.partial(update, *tensors, activation, options)
        return _watch(call, UPDATE, tensors, activation, lambda: None, options)
    if run := update_plan(tensors, activation, options):
        _changed(state)
        return run(*tensors)[0]
    with torch.no_grad():
        return reference.update(*tensors, activation)


def update_plan(tensors: Given, activation: str | None, options: Options) -> Runner | None:
    return _plan_for(UPDATE, tensors, activation, None, options, lambda: checks.require_step(*tensors))  # type: ignore[arg-type]


def last_tokens(x: Tensor, cu_seqlens: Tensor, count: int, options: Options) -> Tensor:
    cu_seqlens = reference.rising(cu_seqlens)

    def check() -> int:
        checks.require_bounds(x, cu_seqlens)
        return count

    if observers and is_outside() and count:
        call = functools.partial(last_tokens, x, cu_seqlens, count, options)
        return _watch(call, STATES, (x, cu_seqlens), None, check, options)
    if run := _plan_for(STATES, (x, cu_seqlens), None, count, options, check):
        return run(x, cu_seqlens)[0]
    return reference.last_tokens(x.detach(), cu_seqlens, count)


def takes(tensors: Given, options: Options, traced: bool = False) -> bool:
    """Whether kernels may serve these tensors now. Under `backend="triton"`, True or an error."""
    device = tensors[0].device  # type: ignore[union-attr]
    if not eligibility.serves_at(device, options.backend):
        return False
    plain = eligibility.PLAIN_TYPES
    others = [
        tensor
        for tensor in tensors
        if tensor is not None and (tensor.is_floating_point() or type(tensor) not in plain)
    ]
    return eligibility.accepts(tuple(others), device, options.backend, traced)


def with_rising_bounds(given: Sequences) -> Sequences:
    """The kernels find a token's sequence by halving, which needs the bounds in order."""
    return (
        given if given.cu_seqlens is None else given._replace(cu_seqlens=reference.rising(given.cu_seqlens))
    )


def _watch(
    call: Callable[[], _Result],
    kind: str,
    given: Given,
    activation: str | None,
    cells: Callable[[], int | None],
    options: Options,
) -> _Result:
    own = BACKWARD if kind == BACKWARD else "forward"
    trains = kind == CAUSAL and torch_api.is_in_a_functions_forward()

    def layers() -> list[layer.CausalLayer]:
        return [layer.of_call(kind, given, activation, cells(), [own, *[BACKWARD] * trains])]

    def describe() -> ObservedCall:
        weight = dict(zip(problem.TENSORS[kind], given, strict=False)).get("weight")
        found = described(layers, options.backend, cast(Tensor, given[0]), weight)
        return found._replace(is_backward=kind == BACKWARD)

    return watch(call, describe, [own])


def _plan_for(
    kind: str,
    given: Given,
    activation: str | None,
    form: object,
    options: Options,
    check: Callable[[], int | None],
) -> Runner | None:
    """`check` gives the cells of the states that the pass returns. `form` is all that they depend on."""
    if not takes(given, options):
        check()
        return None
    tensors = [
        None
        if tensor is None
        else (
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.data_ptr() % VECTOR_BYTES == 0,
        )
        for tensor in given
    ]
    key = (kind, activation, form, options, *tensors)
    step = _plans.get(key) or _miss(key, kind, given, activation, check(), options)
    return step and step.run


@never_traced
def _miss(
    key: tuple[object, ...],
    kind: str,
    given: Given,
    activation: str | None,
    cells: int | None,
    options: Options,
) -> Step | None:
    found = problem.of_call(kind, layer.specs_of(kind, given), activation, cells)
    present = [spec for spec in found.tensors if spec.is_present]
    is_empty = any(spec.elements == 0 for spec in present) or all(spec.is_given for spec in present)
    if is_empty or problem.why_torch(found.taps, options.backend):
        return None
    return _plans.miss(key, CAUSAL_OP, found, given[0].device, options)  # type: ignore[union-attr]


def _no_states(like: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Those of a filter of one tap, which the kernels do without."""
    return like.new_empty(len(like) if cu_seqlens is None else len(cu_seqlens) - 1, like.shape[1], 0)


def _changed(tensor: Tensor) -> Tensor:
    """Tells autograd what a kernel does behind its back."""
    torch.autograd.graph.increment_version(tensor)
    return tensor
