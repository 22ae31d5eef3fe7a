"""`warm_up`: all that a model's first step would wait for, done at once and with progress."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tconv import ops, settings, terminal
from tconv.hardware import gpu
from tconv.models import explanation, running
from tconv.models.interception import is_only_observed, observing
from tconv.models.recording import Recorder
from tconv.models.summary import Summary
from tconv.runtime import eligibility, fallback
from tconv.runtime.bind import foresee
from tconv.runtime.layer import Layer
from tconv.runtime.observers import ObservedCall
from tconv.tuning import waiting


def warm_up(model: running.Runnable, batch: object) -> Summary:
    """Compiles the kernels of a step in parallel, and races them. Returns the report of `explain`.

    Call it under the step's autocast, and under `torch.no_grad()` if the step has no backward pass.
    The model's buffers and gradients and the random generators are left as they were.
    """
    options, recorders = settings.current(), dict[torch.device, Recorder]()

    def observe(call: ObservedCall) -> None:
        is_tried = any(not layer.why_torch(options.backend) for layer in call.layers)
        if is_tried and not is_only_observed() and eligibility.serves_at(call.device, options.backend):
            recorders.setdefault(call.device, Recorder()).observe(call)

    with observing(observe), settings.options(backend="torch"):
        _step(model, batch)
    with waiting.expected():
        if recorders and not any(fallback.triton_obstacle(op, options) for op in ops.OPS):
            for device, recorder in recorders.items():
                _prepare(recorder.close(), device, options)
            # This loads and checks whatever is left, and fills the sites.
            with torch.compiler.set_stance("force_eager"):
                _step(model, batch)
        return explanation.explain(model, batch)


def _prepare(layers: Sequence[Layer], device: torch.device, options: settings.Options) -> None:
    from tconv.workloads import compiling  # Imports Triton.

    if device.type != "cuda":
        return  # The interpreter has nothing to compile or race.
    passes, info = [(layer, name) for layer in layers for name in layer.passes], gpu.describe(device)
    # Once the passes that another replaces have entries, that one may no longer be raced.
    passes.sort(key=lambda row: not row[0].replaced_by(row[1]))
    due = (compiling.launches_of(*row, compiling.due_candidates(*row, info, options), info) for row in passes)
    compiling.compile_all([launch for launches in due for launch in launches], info)
    # A thread that redraws the bar would disturb the timings.
    with terminal.progress_bar(animated=False) as bar:
        line = bar.add_task("", total=len(passes))
        for layer, name in passes:
            bar.update(line, description=terminal.printable(f"{layer.label} {name}"), refresh=True)
            foresee(ops.op_of(problem := layer.problem(name)), problem, device, options)
            bar.advance(line)
        bar.update(line, description=f"{len(passes)} passes are ready")


def _step(model: running.Runnable, batch: object) -> None:
    """A forward pass, and a backward pass for each layout that a loss may give the outputs' gradients."""
    module = running.module_of(model)
    with running.untouched(module):
        outputs = [tensor for tensor in _tensors_in(running.run(model, batch)) if tensor.grad_fn]
        leaves = [tensor for tensor in (*module.parameters(), *_tensors_in(batch)) if tensor.requires_grad]
        if not (outputs and leaves):
            return
        with torch.autocast(outputs[0].device.type, enabled=False):
            if not _differentiate(outputs, leaves):
                for output in outputs:  # The loss may use only those that have a derivative.
                    _differentiate([output], leaves)


def _differentiate(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> bool:
    """False if torch lacks a derivative on the way."""
    kinds = (
        [torch.ones_like(output) for output in outputs],
        [output.new_ones(output.shape) for output in outputs],
        [output.new_ones(()).expand(output.shape) for output in outputs],  # That of a sum.
    )
    try:
        for gradients in {tuple(tensor.stride() for tensor in kind): kind for kind in kinds}.values():
            torch.autograd.grad(outputs, leaves, gradients, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        if "not implemented" in str(error):
            return False
        if "use_reentrant" not in str(error):
            raise
        message = "tconv.warm_up cannot warm the gradients of a checkpoint with use_reentrant=True"
        warnings.warn(message, stacklevel=4)
    return True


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
