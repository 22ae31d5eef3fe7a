"""`warm_up`: all that a model's first step would wait for, done at once and with progress."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tconv import settings, terminal
from tconv.eager.planning import is_triton_usable
from tconv.hardware import gpu
from tconv.models import explanation, running
from tconv.models.interception import is_only_observed, observing
from tconv.models.recording import Recorder
from tconv.models.summary import Summary
from tconv.ops.conv.problem import ConvSpec
from tconv.runtime import eligibility
from tconv.tuning import waiting
from tconv.workloads.workload import PAIR, Layer


def warm_up(model: running.Runnable, batch: object) -> Summary:
    """Compiles the kernels of a step in parallel, and races them. Returns the report of `explain`.

    Call it under the step's autocast, and under `torch.no_grad()` if the step has no backward pass.
    The model's buffers and gradients and the random generators are left as they were.
    """
    options, recorders = settings.current(), dict[torch.device, Recorder]()

    def watch(spec: ConvSpec, first: Tensor, second: Tensor, bias: Tensor | None, result: Tensor) -> None:
        if not is_only_observed() and eligibility.wants_kernels(spec, first.device, options.backend):
            recorders.setdefault(first.device, Recorder()).watch(spec, first, second, bias, result)

    with observing(watch), settings.options(backend="torch"):
        _step(model, batch)
    with waiting.expected():
        if recorders and is_triton_usable(options):
            for device, recorder in recorders.items():
                _prepare(recorder.close(), device, options)
            # This loads and checks whatever is left, and fills the sites.
            with torch.compiler.set_stance("force_eager"):
                _step(model, batch)
        return explanation.explain(model, batch)


def _prepare(layers: Sequence[Layer], device: torch.device, options: settings.Options) -> None:
    from tconv.tuning import forecast  # Imports Triton.
    from tconv.workloads import compiling
    from tconv.workloads.tasks import decision_for, task_of

    if not gpu.is_gpu(device):
        return  # The interpreter has nothing to compile or race.
    tasks, info = [task_of(layer, name) for layer in layers for name in layer.passes], gpu.describe(device)
    tasks.sort(key=lambda task: task.pass_name in PAIR)  # Once they have entries, no `backward` is raced.
    due = (compiling.launches_of(task, forecast.due_choices(task, info, options), info) for task in tasks)
    compiling.compile_all([launch for launches in due for launch in launches], info)
    # A thread that redraws the bar would disturb the timings.
    with terminal.progress_bar(animated=False) as bar:
        line = bar.add_task("", total=len(tasks))
        for task in tasks:
            bar.update(
                line, description=terminal.printable(f"{task.layer.label} {task.pass_name}"), refresh=True
            )
            decision_for(task, device, options)
            bar.advance(line)
        bar.update(line, description=f"{len(tasks)} passes are ready")


def _step(model: running.Runnable, batch: object) -> None:
    """A forward pass, and a backward pass for each layout that a loss may give the outputs' gradients."""
    module = running.module_of(model)
    with running.untouched(module):
        outputs = [own for own in _tensors_in(running.run(model, batch)) if own.grad_fn]
        leaves = [own for own in (*module.parameters(), *_tensors_in(batch)) if own.requires_grad]
        if not (outputs and leaves):
            return
        with torch.autocast(outputs[0].device.type, enabled=False):
            if not _differentiate(outputs, leaves):
                for output in outputs:  # The loss may use only those that have a derivative.
                    _differentiate([output], leaves)


def _differentiate(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> bool:
    """False if torch lacks a derivative on the way."""
    kinds = (
        [torch.ones_like(own) for own in outputs],
        [own.new_ones(own.shape) for own in outputs],
        [own.new_ones(()).expand(own.shape) for own in outputs],  # That of a sum.
    )
    try:
        for gradients in {tuple(own.stride() for own in kind): kind for kind in kinds}.values():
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
