"""A step of a model, or of one of its methods, for a caller that has none of its own to observe."""

import contextlib
import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tconv import dynamo_api, torch_api
from tconv.graphs.backend import compile_graph
from tconv.models.keeping import copied
from tconv.models.report import labelled_modules

Runnable = torch.nn.Module | Callable[..., object]
"""A model, or a bound method of one."""

NO_BATCH = object()

_GRADIENTS: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.ones_like,
    lambda output: output.new_ones(output.shape),
    lambda output: output.new_ones(()).expand(output.shape),  # That of a sum.
)
"""One in each layout that a loss may give an output's gradient."""


def is_a_block(tool: str, model: object, batch: object) -> bool:
    if (model is None) != (batch is NO_BATCH):
        raise TypeError(
            f"tconv.{tool} takes a model and a batch, or neither: `with tconv.{tool}() as report:`"
        )
    return model is None


def module_of(model: Runnable) -> torch.nn.Module:
    module = getattr(model, "__self__", model) if inspect.isroutine(model) else model
    if inspect.isroutine(model) and not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}; a bound method of one serves too"
        )
    return labelled_modules(module)[0][1]  # type: ignore[arg-type]


def forward(model: Runnable, batch: object) -> tuple[list[Tensor], list[Tensor]]:
    """Runs it on a copy of the batch. Returns the outputs to differentiate, and what for."""
    batch = _copy_of(batch, module_of(model))
    leaves = [tensor for tensor in _tensors_in(batch) if tensor.requires_grad]
    arguments, keywords = _spread(_entry_of(model), batch)
    # Inductor cannot run meta tensors. tconv's backend does without it there.
    is_eager = any(tensor.is_meta for tensor in _tensors_in(batch)) and not dynamo_api.is_compiled_by(
        module_of(model), compile_graph
    )
    with torch.compiler.set_stance("force_eager") if is_eager else contextlib.nullcontext():
        outputs = [tensor for tensor in _tensors_in(model(*arguments, **keywords)) if tensor.grad_fn]
    return outputs, [*leaves, *(tensor for tensor in module_of(model).parameters() if tensor.requires_grad)]


def step(model: Runnable, batch: object, for_any_loss: bool = False) -> None:
    """A forward and a backward pass. If it is `for_any_loss`, one for each layout of the outputs' gradients.

    Each backward pass has its own forward pass, since a compiled or checkpointed graph may not be kept.
    """
    outputs, leaves = forward(model, batch)
    if not (outputs and leaves):
        return
    layouts = {
        tuple(make(torch.empty_like(output, device="meta")).stride() for output in outputs): make
        for make in reversed(_GRADIENTS if for_any_loss else _GRADIENTS[:1])
    }
    due = [(make, slice(None)) for make in layouts.values()]
    for number, (make, chosen) in enumerate(due):
        outputs, leaves = forward(model, batch) if number else (outputs, leaves)
        if not _differentiate(outputs[chosen], leaves, make) and len(outputs[chosen]) > 1:
            # The loss may use only those that have a derivative.
            due += [(make, slice(at, at + 1)) for at in range(len(outputs))]


def _differentiate(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], make: Callable[[Tensor], Tensor]
) -> bool:
    """False if torch lacks a derivative on the way."""
    is_cast = torch.amp.is_autocast_available(kind := outputs[0].device.type)
    try:
        with torch.autocast(kind, enabled=False) if is_cast else contextlib.nullcontext():
            torch.autograd.grad(outputs, leaves, [*map(make, outputs)], allow_unused=True)
    except RuntimeError as error:
        if "not implemented" in str(error):
            return False
        if "use_reentrant" not in str(error):
            raise
        warnings.warn(
            "tconv cannot run the gradients of a checkpoint with use_reentrant=True by itself; put "
            "`with tconv.warm_up():` or `with tconv.explain() as report:` around your own step",
            stacklevel=4,
        )
    return True


def _copy_of(batch: object, model: torch.nn.Module) -> object:
    """The model may change a tensor in place, or fill a cache that the batch holds."""
    known: dict[int, object] = {id(module): module for module in model.modules()}
    known |= {id(tensor): copied(tensor) for tensor in _tensors_in(batch)}
    try:
        return copy.deepcopy(batch, known)
    except TypeError:  # It holds something that has no copy, such as a lock.
        return torch_api.map_tensors(lambda tensor: known.get(id(tensor), tensor), batch)


def _tensors_in(value: object) -> Iterator[Tensor]:
    """Those in containers, and in the attributes of objects such as a distribution."""
    pending, seen = [value], set()
    for item in pending:
        if id(item) in seen or callable(item) or inspect.ismodule(item):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, (Mapping, list, tuple)):
            pending += item.values() if isinstance(item, Mapping) else item
        elif dataclasses.is_dataclass(item):
            pending += [getattr(item, field.name) for field in dataclasses.fields(item)]
        else:
            pending += getattr(item, "__dict__", {}).values()


def _entry_of(model: Runnable) -> Callable[..., object]:
    """The function that gets the batch, below the wrappers of DDP and torch.compile."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return _entry_of(model.module)
    if isinstance(model, torch.nn.Module):
        inner = dict(model.named_children()).get("_orig_mod")
        return model.forward if inner is None else _entry_of(inner)
    return model


def _spread(function: Callable[..., object], batch: object) -> tuple[tuple[object, ...], dict[str, object]]:
    if not isinstance(batch, (tuple, Mapping)):
        return (batch,), {}
    arguments, keywords = (batch, {}) if isinstance(batch, tuple) else ((), dict(batch))
    if _fits(function, arguments, keywords) or not _fits(function, (batch,), {}):
        return arguments, keywords
    return (batch,), {}


def _fits(
    function: Callable[..., object], arguments: tuple[object, ...], keywords: dict[str, object]
) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # TorchScript's methods have no signature.
        pass
    return True
