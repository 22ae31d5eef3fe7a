"""Runs one causal pass, outside autograd: by its kernels where they can serve, and else by its twin.

These kernels are never raced, since torch has no operator to race. A call's tensors are checked when their
shapes, strides and dtypes are first seen, and that is also when they get a plan.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tconv import memos
from tconv.eager.planning import Compute, plan_short_pass
from tconv.launch.layout import VECTOR_BYTES, Layout, dense_strides
from tconv.launch.tensors import TensorSpec
from tconv.ops.causal import checks, reference
from tconv.ops.causal.problem import BACKWARD, CAUSAL, STATES, TENSORS, UPDATE, CausalProblem
from tconv.ops.causal.reference import Sequences
from tconv.runtime import eligibility
from tconv.settings import Options
from tconv.tracing import never_traced

# A thread's registers hold four values for each tap. Beyond this they spill.
_MOST_TAPS = 32
_STATES = ("initial", "final", "dinitial", "dfinal")

Given = Sequence[Tensor | None]

_plans: dict[tuple[object, ...], tuple[Compute | None]] = memos.new()


def forward(
    given: Sequences, activation: str | None, has_final: bool, options: Options
) -> tuple[Tensor, Tensor | None]:
    """The output, and the final states if they are asked for."""
    given = _with_rising_bounds(given)

    def results() -> list[TensorSpec]:
        checks.require_sequences(given, has_final)
        count = given.x.shape[0] if given.cu_seqlens is None else given.cu_seqlens.shape[0] - 1
        final = _states("final", given.x, count, given.weight.shape[1] - 1)
        return [_like("y", given.x), *[final] * has_final]

    if run := _plan_for(CAUSAL, given, activation, has_final, options, results):
        y, final = run(*given)
        return y, final
    return reference.forward(given, activation, has_final)


def backward(
    given: Sequences,
    activation: str | None,
    dy: Tensor,
    dfinal: Tensor | None,
    dx: Tensor | None,
    options: Options,
) -> Sequence[Tensor | None]:
    """The gradients of x, the weight, the bias and the initial states. The first goes to `dx` if given."""
    x, weight, bias, _, _, initial = given = _with_rising_bounds(given)

    def results() -> list[TensorSpec]:
        checks.require_gradients(given, dy, dfinal, dx)
        terms = {"dw": weight, "dbias": bias}.items()
        found = [
            TensorSpec(name, "write", own.dtype, tuple(own.shape)) for name, own in terms if own is not None
        ]
        found += [] if initial is None else [_states("dinitial", initial, *initial.shape[::2])]
        return found + [_like("dx", x)] * (dx is None)

    tensors = (*given, dy, dfinal) if dx is None else (*given, dy, dfinal, dx)
    if run := _plan_for(BACKWARD, tensors, activation, None, options, results):
        return run(*tensors) if dx is None else (_changed(dx), *run(*tensors))
    values, *others = reference.backward(given, activation, dy, dfinal)
    return values if dx is None else dx.copy_(values), *others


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

    def results() -> list[TensorSpec]:
        checks.require_step(*tensors)
        return [_like("y", x)]

    if run := _plan_for(UPDATE, tensors, activation, None, options, results):
        _changed(state)
        return run(*tensors)[0]
    with torch.no_grad():
        return reference.update(*tensors, activation)


def last_tokens(x: Tensor, cu_seqlens: Tensor, count: int, options: Options) -> Tensor:
    cu_seqlens = reference.rising(cu_seqlens)

    def results() -> list[TensorSpec]:
        checks.require_bounds(x, cu_seqlens)
        return [_states("final", x, cu_seqlens.shape[0] - 1, count)]

    if run := _plan_for(STATES, (x, cu_seqlens), None, count, options, results):
        return run(x, cu_seqlens)[0]
    return reference.last_tokens(x.detach(), cu_seqlens, count)


def takes(tensors: Given, options: Options, traced: bool = False) -> bool:
    """Whether kernels may serve these tensors now. Under `backend="triton"`, True or an error."""
    device = tensors[0].device  # type: ignore[union-attr]
    if not eligibility.serves_at(device, options.backend):
        return False
    plain = eligibility.PLAIN_TYPES
    others = [
        own for own in tensors if own is not None and (own.is_floating_point() or type(own) not in plain)
    ]
    return eligibility.accepts(tuple(others), device, options.backend, traced)


def _with_rising_bounds(given: Sequences) -> Sequences:
    """The kernels find a token's sequence by halving, which needs the bounds in order."""
    return (
        given if given.cu_seqlens is None else given._replace(cu_seqlens=reference.rising(given.cu_seqlens))
    )


def _plan_for(
    kind: str,
    given: Given,
    activation: str | None,
    form: object,
    options: Options,
    results: Callable[[], list[TensorSpec]],
) -> Compute | None:
    """`results` checks the call, and describes what it returns. `form` is all else that they depend on."""
    if not takes(given, options):
        results()
        return None
    tensors = [
        None
        if own is None
        else (own.shape, own.stride(), own.dtype, own.device, own.data_ptr() % VECTOR_BYTES == 0)
        for own in given
    ]
    key = (kind, activation, form, options, *tensors)
    return (_plans.get(key) or _new_plan(key, kind, given, activation, options, results()))[0]


@never_traced
def _new_plan(
    key: tuple[object, ...],
    kind: str,
    given: Given,
    activation: str | None,
    options: Options,
    results: list[TensorSpec],
) -> tuple[Compute | None]:
    specs = [_spec(name, own) for name, own in zip(TENSORS[kind], given, strict=False) if own is not None]
    if kind in (UPDATE, STATES):  # These gain nothing from an alignment, which a new batch size may change.
        specs = [own._replace(layout=Layout(own.strides, aligned=False)) for own in specs]
    # An empty tensor has no address. The kernels do without the empty states of a filter of one tap.
    named = {own.name: own for own in (*specs, *results) if own.elements or own.name not in _STATES}
    problem, run, cacheable = CausalProblem.of(kind, named, activation), None, True
    is_empty = any(own.elements == 0 for own in named.values()) or not any(own.elements for own in results)
    if not is_empty and (problem.taps <= _MOST_TAPS or options.backend == "triton"):
        run, cacheable = plan_short_pass(problem, given[0].device, options)  # type: ignore[union-attr]
    if run and (lacking := [own for own in results if own.name not in named]):
        run = functools.partial(_with_empty_states, run, lacking[0])
    return memos.remember(_plans, key, (run,)) if cacheable else (run,)


def _with_empty_states(
    run: Compute, states: TensorSpec, *given: Tensor | None, lean: bool = False
) -> Sequence[Tensor]:
    """They are a pass's last result."""
    *others, _ = run(*given)
    return *others, others[0].new_empty(states.shape, dtype=states.dtype)


def _spec(name: str, tensor: Tensor) -> TensorSpec:
    access = "update" if name in ("state", "dx") else "read"
    return TensorSpec(name, access, tensor.dtype, tuple(tensor.shape), Layout.of(tensor))  # type: ignore[arg-type]


def _like(name: str, x: Tensor) -> TensorSpec:
    strides = torch.empty_like(x, device="meta").stride()
    return TensorSpec(name, "write", x.dtype, tuple(x.shape), Layout(strides))


def _states(name: str, like: Tensor, sequences: int, cells: int) -> TensorSpec:
    shape = (sequences, like.shape[1], cells)
    return TensorSpec(name, "write", like.dtype, shape, Layout(dense_strides(shape, channels_last=True)))


def _changed(tensor: Tensor) -> Tensor:
    """Tells autograd what a kernel does behind its back."""
    torch.autograd.graph.increment_version(tensor)
    return tensor
