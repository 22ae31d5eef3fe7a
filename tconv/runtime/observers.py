"""Shows `explain`, `warm_up` and `record` the calls of every operator, and who served each pass.

A layer's call is one `ObservedCall`, with the passes that ran within it. A pass that runs outside every call,
as a gradient does, is one of its own. Nothing here changes what runs.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from tconv import torch_api
from tconv.launch.tensors import dtype_name
from tconv.runtime import eligibility
from tconv.runtime.decision import Decision
from tconv.runtime.layer import Layer
from tconv.runtime.op import Op, Runner
from tconv.settings import Options
from tconv.tracing import never_traced

_Result = TypeVar("_Result")

_ORIGIN = "tconv"


class ObservedPass(NamedTuple):
    layer: Layer
    name: str
    problem: Any
    decision: Decision | None = None
    """None if PyTorch served it and the cache was never asked."""


class ObservedCall(NamedTuple):
    layers: Sequence[Layer]
    """With the gradients that autograd may ask for. Fused ones come first. Empty if no kernel takes it."""
    device: torch.device
    backend: str
    weight: Tensor | None = None
    """By which its module is found."""
    passes: Sequence[ObservedPass] = ()
    """Those that ran."""
    is_backward: bool = False
    """Whether it computes gradients for an earlier call."""
    route: Literal["tconv", "function", "operator"] = "tconv"
    """Where it never reached tconv: `F.conv2d` and its kin, or the operator below, as in a compiled graph."""
    obstacle: str = ""
    """Why no kernel could serve it, on any device."""
    has_data: bool = True
    """False for meta and fake tensors."""
    is_matched: bool | None = None
    """In a graph of `backend="tconv"`, whether the backend has taken the layer."""
    remarks: str = ""
    """What else `explain` should say of it."""
    related: Sequence[Layer] = ()
    """Its other forms that a deployed process may look up, as a compiler does before it picks a layout."""
    origin: "Origin | None" = None
    """The same for a call and for its gradients, where autograd's graph joins them."""


class Origin:
    """What a call leaves on the nodes that it has added to autograd's graph."""

    call: ObservedCall
    due: set[str]
    """The gradients' passes, if PyTorch's own nodes are to run them."""


Observer = Callable[[ObservedCall], None]
Amendment = Callable[[ObservedCall], ObservedCall | None]
"""None hides the call."""

observers: list[Observer] = []


class _Thread(threading.local):
    passes: list[ObservedPass] | None = None
    """Those so far of the call that is running."""
    amend: Amendment | None = None
    dense_weights: Collection[tuple[int, ...]] = ()


_thread = _Thread()


def is_outside() -> bool:
    """Whether what this thread runs now is a call of its own, and not a part of one, or of a race."""
    return _thread.passes is None


def is_only_for_observers(device: torch.device, options: Options) -> bool:
    """Whether a call goes the kernels' way though none can serve there, so that it is seen as a GPU has it.

    A trace depends on the observers only then. Where kernels serve, a graph is the same with and without.
    """
    if device.type == "meta" and torch.compiler.is_dynamo_compiling():
        return False  # An operator of tconv's would not run its own code there.
    return not eligibility.serves_at(device, options.backend) and len(observers) > 0


@contextlib.contextmanager
def hidden() -> Iterator[list[ObservedPass]]:
    """The observers see nothing of a block. It gives the passes that run in it."""
    outer, _thread.passes = _thread.passes, (passes := list[ObservedPass]())
    try:
        yield passes
    finally:
        _thread.passes = outer


@contextlib.contextmanager
def amending(amend: Amendment, dense_weights: Collection[tuple[int, ...]]) -> Iterator[None]:
    """For a caller that knows more of this thread's calls in a block than their operator does.

    It also gets PyTorch's dense layers whose weights have these shapes.
    """
    outer = _thread.amend, _thread.dense_weights
    _thread.amend, _thread.dense_weights = amend, dense_weights
    try:
        yield
    finally:
        _thread.amend, _thread.dense_weights = outer


def wants_dense(weight: Tensor) -> bool:
    return tuple(weight.shape) in _thread.dense_weights


def described(
    layers: Callable[[], Sequence[Layer]], backend: str, input: Tensor, weight: Tensor | None
) -> ObservedCall:
    """`layers` is asked only of tensors that have the layout and the dtype of a problem."""
    operands = [input] if weight is None else [input, weight]
    has_data = not any(tensor.is_meta or torch_api.is_fake(tensor) for tensor in operands)
    call = ObservedCall((), input.device, backend, weight, has_data=has_data)
    if not all(tensor.dtype in eligibility.KERNEL_DTYPES and tensor.numel() for tensor in operands):
        return call._replace(obstacle=f"no kernel takes this {dtype_name(input.dtype)} {list(input.shape)}")
    if has_data and (obstacle := eligibility.obstacle_in(operands)):
        return call._replace(obstacle=f"no kernel takes {obstacle}")
    return call._replace(layers=layers())


@never_traced
def watch(
    run: Callable[[], _Result], describe: Callable[[], ObservedCall], own: Sequence[str] = ("forward",)
) -> _Result:
    """Runs an operator's call, if there are `observers`, and shows it to them. It computes its `own` passes.

    It is described only once it has run, so its arguments are sound.
    """
    if not is_outside():
        return run()
    origin, first_node = Origin(), torch_api.next_node_number()

    def show(passes: Sequence[ObservedPass]) -> ObservedCall:
        with hidden(), torch_api.without_dispatch_modes():
            call = describe()
        if call.has_data and not (passes or call.obstacle) and torch_api.is_in_mode():
            call = call._replace(obstacle=eligibility.IN_A_MODE)
        return _show(call._replace(passes=passes or _by_torch(call.layers, own), origin=origin))

    try:
        with hidden() as passes:
            result = run()
    except Exception:
        if passes:  # A checkpoint ends its second run with an exception, after the last launch it needs.
            show(passes)
        raise
    call = show(passes)
    origin.call = call._replace(weight=None, passes=(), origin=None)
    origin.due = set() if passes else {name for layer in call.layers for name in layer.passes} - set(own)
    if isinstance(result, Tensor):
        for node in torch_api.nodes_since(first_node, result):
            node.metadata.setdefault(_ORIGIN, origin)
    return result


def running_origin() -> Origin | None:
    """That of the node whose backward pass this thread is in."""
    node = torch_api.running_node()
    return None if node is None else node.metadata.get(_ORIGIN)


def show_gradients(origin: Origin, gradient: Tensor | None, skipped: Collection[str] = ()) -> None:
    """PyTorch's own node has differentiated a call, but for the `skipped` passes."""
    call = origin.call
    again = [layer.second_order() for layer in call.layers] if torch.is_grad_enabled() else []
    layers, related = (
        [layer if gradient is None else layer.with_gradient(gradient) for layer in each if layer]
        for each in (call.layers, again)
    )
    names = [
        name
        for layer in layers
        for name in origin.due
        if {name, *layer.replaced_by(name)}.isdisjoint(skipped)
    ]
    if passes := _by_torch(layers, names):
        _show(call._replace(layers=layers, passes=passes, is_backward=True, related=related, origin=origin))


def watched(
    op: Op, problem: Any, decision: Decision, run: Runner | None, where: ObservedCall
) -> Runner | None:
    """`run`, but it shows its pass. If there is none, the caller's way round the pass is shown at once."""
    found = op.pass_of(problem)

    def show() -> None:
        if found is None:
            return
        observed = ObservedPass(*found, problem, decision)
        if _thread.passes is None:
            _show(
                where._replace(layers=found[:1], passes=[observed], is_backward=True, origin=running_origin())
            )
        else:
            _thread.passes.append(observed)

    def run_and_show(*given: Any, **keywords: Any) -> Sequence[Tensor]:
        assert run
        with hidden():
            results = run(*given, **keywords)
        show()
        return results

    if run is None:
        show()
    return run and run_and_show


def _by_torch(layers: Sequence[Layer], names: Collection[str]) -> list[ObservedPass]:
    return [
        ObservedPass(layer, name, layer.problem(name))
        for layer in layers
        for name in layer.passes
        if name in names
    ]


@never_traced
def _show(call: ObservedCall) -> ObservedCall:
    with hidden(), torch_api.without_dispatch_modes():
        if _thread.amend and not call.is_backward:
            if (amended := _thread.amend(call)) is None:
                return call._replace(layers=())
            call = amended
        for observer in tuple(observers):
            observer(call)
    return call
