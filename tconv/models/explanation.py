"""`explain`: who serves each layer and pass of a model, and why."""

import contextlib
import inspect
import random
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from tconv import settings, torch_api
from tconv.conv import eligibility
from tconv.conv.problem import Operation, dtype_name
from tconv.dispatch.planning import triton_fault
from tconv.errors import CacheMissError, KernelError, UnsupportedError
from tconv.hardware import gpu
from tconv.models import interception, layers
from tconv.models.conversion import is_ours, obstacle
from tconv.models.report import Report, labelled_modules
from tconv.workloads.workload import Layer


class Explanation(NamedTuple):
    layer: str
    pass_: str | None
    kernel: str | None
    """A family, or "torch"."""
    config: dict[str, int] | None = None
    triton_us: float | None = None
    torch_us: float | None = None
    bound_us: float | None = None
    reason: str = ""


class _Call(NamedTuple):
    name: str
    layer: Layer | None
    """None if no kernel takes its tensors."""
    where: torch.device
    why_torch: str | None


def explain(model: torch.nn.Module, batch: object) -> Report[Explanation]:
    """Runs one forward pass, and returns a report to print: each layer's and pass's kernel, and why.

    A tuple or dict is spread over the model's arguments if it fits them. The model's buffers and gradients
    and the random generators are left as they were. A miss in the cache is dealt with as in any call.
    """
    names = {id(module): name for name, module in labelled_modules(model)}
    calls: dict[_Call, None] = {}
    ran: set[str] = set()

    def watch(operation: Operation, first: Tensor, second: Tensor, bias: Tensor | None, _: Tensor) -> None:
        if (caller := _caller(names)) is None:
            return  # Another thread's work.
        module = _owner(caller, second)
        name, why_torch = names.get(id(module), names[id(caller)]), None
        if interception.is_only_watched():
            why_torch = _why_unreached(module, caller)
        else:
            ran.add(name)
        if layers.is_tunable(operation, first, second):
            for layer in layers.layers_of(operation, first, second, bias):
                calls[_Call(name, layer, first.device, why_torch)] = None
        else:
            reason = f"no kernel takes this {dtype_name(first.dtype)} {list(first.shape)} on {first.device}"
            calls[_Call(name, None, first.device, reason)] = None

    # DDP's own forward pass would wait for the other ranks.
    runner = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    arguments, keywords = _spread(runner, batch)
    with _untouched(model), interception.watching(watch), settings.options(backend="torch"):
        runner(*arguments, **keywords)

    rows = [row for call in calls for row in _rows(call)]
    idle = [name for name, module in labelled_modules(model) if is_ours(module) and name not in ran]
    reason = "converted, but never ran: this batch skips it, or its weight is used without calling it"
    rows += [Explanation(name, None, None, reason=reason) for name in idle]
    return Report(rows, _notes(rows))


def _rows(call: _Call) -> list[Explanation]:
    if call.layer is None:
        return [Explanation(call.name, "forward", "torch", reason=call.why_torch or "")]
    options = settings.current()
    why_torch = call.why_torch or _why_no_kernels(call.layer.operation, call.where, options)
    if why_torch:
        return [Explanation(call.name, name, "torch", reason=why_torch) for name in call.layer.passes]
    return [_decided(call.name, call.layer, name, call.where, options) for name in call.layer.passes]


def _decided(
    name: str, layer: Layer, pass_name: str, where: torch.device, options: settings.Options
) -> Explanation:
    try:
        eligibility.accepts((), where, options.backend)
        if fault := triton_fault():
            return Explanation(
                name, pass_name, "error" if options.backend == "triton" else "torch", reason=fault
            )
        from tconv.tuning import policy
        from tconv.workloads.tasks import LayerTask

        decision = policy.decision_for(LayerTask.of(layer, pass_name), where, options)
    except (CacheMissError, KernelError, UnsupportedError) as error:
        return Explanation(name, pass_name, "error", reason=str(error))
    choice, entry = decision.choice, decision.entry
    row = Explanation(name, pass_name, "torch", reason=decision.reason)
    if entry:
        row = row._replace(triton_us=entry.triton_us, torch_us=entry.torch_us, bound_us=entry.bound_us)
    if choice:
        return row._replace(kernel=choice.family.name, config=choice.config)
    return (
        row._replace(reason=f"{row.reason}: torch won") if entry and not entry.kernel_wins("device") else row
    )


def _why_no_kernels(operation: Operation, where: torch.device, options: settings.Options) -> str | None:
    if eligibility.wants_kernels(operation, where, options.backend):
        return None
    if options.backend == "torch":
        return 'backend="torch"'
    return "Triton is not installed" if gpu.is_gpu(where) else f"the tensors are on {where}, not a GPU"


def _why_unreached(module: torch.nn.Module, caller: torch.nn.Module) -> str:
    if module is caller and isinstance(module, torch_api.convolution_classes()) and not obstacle(module):
        return "not converted; tconv.convert takes it"
    return "a call of torch's function; tconv.enable() reaches it"


def _notes(rows: list[Explanation]) -> list[str]:
    passes = [row for row in rows if row.pass_]
    if not rows:
        return ["No depthwise, grouped or transposed convolution ran."]
    ours = sum(row.kernel not in ("torch", "error") for row in passes)
    notes = [f"tconv's kernels serve {ours} of {len(passes)} passes."]
    if any(row.bound_us is not None for row in rows):
        notes.append("bound_us is an estimate from compiled code, not a timing.")
    return notes


def _caller(names: dict[int, str]) -> torch.nn.Module | None:
    """The innermost of the model's modules on this thread's stack. Hooks would miss a direct `forward`."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if "self" in frame.f_code.co_varnames and id(module := frame.f_locals.get("self")) in names:
            return module
        frame = frame.f_back
    return None


def _owner(caller: torch.nn.Module, weight: Tensor) -> torch.nn.Module:
    """The layer below the caller whose weight it has passed to a function, as Mamba does, or else itself."""
    for module in caller.modules():
        own = (
            dict(module.named_parameters(recurse=False)).get("weight")
            if isinstance(module, torch_api.convolution_classes())
            else None
        )
        if own is not None and (weight is own or torch_api.base_of(weight) is own):
            return module
    return caller


def _spread(model: torch.nn.Module, batch: object) -> tuple[tuple[object, ...], dict[str, object]]:
    if not isinstance(batch, (tuple, Mapping)):
        return (batch,), {}
    arguments, keywords = (batch, {}) if isinstance(batch, tuple) else ((), dict(batch))
    if _fits(model, arguments, keywords) or not _fits(model, (batch,), {}):
        return arguments, keywords
    return (batch,), {}


def _fits(model: torch.nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]) -> bool:
    try:
        inspect.signature(model.forward).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # TorchScript's methods have no signature.
        pass
    return True


@contextlib.contextmanager
def _untouched(model: torch.nn.Module) -> Iterator[None]:
    """The block gets copies of the buffers: writing back to the real ones would spoil a pending backward."""
    # A lazy module cannot be put back. Attributes go with the buffers, since one may hold a buffer's length.
    modules = [module for module in model.modules() if not isinstance(module, LazyModuleMixin)]
    saved = [(module, dict(vars(module)), dict(torch_api.buffers_of(module).items())) for module in modules]
    gpus = {tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda}
    states = random.getstate(), numpy.random.get_state()
    copies: dict[int, Tensor] = {}
    try:
        for module, _, buffers in saved:
            for name, buffer in buffers.items():
                if buffer is not None:
                    torch_api.buffers_of(module)[name] = copies.setdefault(id(buffer), buffer.clone())
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        for module, attributes, buffers in saved:
            vars(module).clear()
            vars(module).update(attributes)
            for name in set(torch_api.buffers_of(module).keys()) - set(buffers):
                del torch_api.buffers_of(module)[name]
            for name, buffer in buffers.items():
                torch_api.buffers_of(module)[name] = buffer
        random.setstate(states[0])
        numpy.random.set_state(states[1])
