"""`explain`: who serves each layer and pass of a model, and why."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tconv import dynamo_api, settings, torch_api
from tconv.cache.store import open_store
from tconv.eager.planning import triton_fault
from tconv.errors import CacheMissError, KernelError, UnsupportedError
from tconv.graphs.backend import compile_graph
from tconv.graphs.calls import FusionHint, fusion_hint
from tconv.hardware import device as devices
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.models import interception, layers, paths, running
from tconv.models.conversion import is_ours, obstacle
from tconv.models.report import labelled_modules
from tconv.models.summary import NOT_CONVERTED, Explanation, Observation, Summary
from tconv.ops.causal.problem import BACKWARD
from tconv.ops.conv.problem import ConvSpec, dtype_name, floor_us
from tconv.ops.conv_norm.problem import FUSED_FORWARD
from tconv.runtime import eligibility
from tconv.workloads.workload import PAIR, Layer

_LEFT_BY_THE_BACKEND = (
    'backend="tconv" has not taken it: it lies outside every graph, as after a graph break in a loop, '
    "or the backend has left its graph or its tensors to torch"
)


class _Call(NamedTuple):
    name: str
    layer: Layer | None
    """None if no kernel takes its tensors."""
    device: torch.device
    why_torch: str | None
    fused: Layer | None = None
    """What runs in the layer's place, if it wins."""
    obstacles: str = ""
    """What keeps norms from joining it under `backend="tconv"`."""


def explain(model: running.Runnable, batch: object, *, target: str | None = None) -> Summary:
    """Runs one forward pass, and returns a report to print: the time saved, and who serves each pass.

    `model` may be a bound method. A tuple or dict is spread over its arguments if it fits them. The model's
    buffers and gradients and the random generators are left as they were. A miss in the cache is dealt with
    as in any call. With a `target`, such as "sm_90", nothing is raced, and the report has the plan for it.
    """
    root, card = running.module_of(model), None if target is None else _card_of(target)
    names = {id(module): name for name, module in labelled_modules(root)}
    calls: collections.Counter[_Call] = collections.Counter()
    ran: set[str] = set()
    is_compiled = dynamo_api.is_compiled_by(root, compile_graph)

    def watch(spec: ConvSpec, first: Tensor, second: Tensor, bias: Tensor | None, _: Tensor) -> None:
        if (caller := next((own for own in paths.callers() if id(own) in names), None)) is None:
            return  # Another thread's work.
        module = paths.owner(caller, second)
        name, why_torch = names.get(id(module), names[id(caller)]), None
        if interception.is_only_observed():
            why_torch = _LEFT_BY_THE_BACKEND if is_compiled else _why_unreached(module, caller)
        else:
            ran.add(name)
        if layers.is_tunable(spec, first, second):
            found, hint = layers.layers_of(spec, first, second, bias), fusion_hint.get() or FusionHint()
            fused, obstacles = layers.fused_layer(found, hint), "; ".join(hint.obstacles)
            fused = fused and fused._replace(shared_bytes=hint.shared_bytes)
            for layer in found:
                calls[_Call(name, layer, first.device, why_torch, fused, obstacles)] += 1
        else:
            reason = f"no kernel takes this {dtype_name(first.dtype)} {list(first.shape)} on {first.device}"
            calls[_Call(name, None, first.device, reason)] += 1

    with running.untouched(root), interception.observing(watch), settings.options(backend="torch"):
        running.run(model, batch)

    findings = [own._replace(calls=count) for call, count in calls.items() for own in _findings(call, card)]
    if root is model:  # A method is not meant to run every layer.
        idle = [name for name, module in labelled_modules(root) if is_ours(module) and name not in ran]
        reason = "converted, but never ran: this batch skips it, or its weight is used without calling it"
        findings += [Observation(Explanation(name, None, None, reason=reason)) for name in idle]
    return Summary(findings, _notes([own.row for own in findings], card))


def _card_of(target: str) -> DeviceInfo:
    """A GPU of that architecture that the cache has entries for, or else the target itself."""
    device = devices.target(target)
    if fault := triton_fault():
        raise UnsupportedError(f"a plan for a target needs the kernels, and {fault}")
    from tconv.tuning import forecast

    return forecast.cards_of(device, open_store(settings.current().cache))[0]


def _findings(call: _Call, card: DeviceInfo | None) -> list[Observation]:
    if (layer := call.layer) is None:
        return [Observation(Explanation(call.name, "forward", "torch", reason=call.why_torch or ""))]
    options = settings.current()
    why_torch = call.why_torch or _why_no_kernels(layer.spec, card or call.device, options)

    def finding_of(own: Layer, name: str) -> Observation:
        row = Explanation(call.name, name, "torch", reason=why_torch or "")
        finding = Observation(row) if why_torch else _decided(row, own, card or call.device, options)
        floor = floor_us(own.work(name), devices.target(devices.DEFAULT_TARGET))
        return finding._replace(shape=layer._replace(passes=()), floor_us=floor)

    if BACKWARD in layer.passes and (backward := finding_of(layer, BACKWARD)).row.kernel != "torch":
        return [*(finding_of(layer, name) for name in layer.passes if name == "forward"), backward]
    findings, due, notes = [], [name for name in layer.passes if name != BACKWARD], [call.obstacles]
    for name in call.fused.passes if call.fused and not why_torch else ():
        assert call.fused
        if (fused := finding_of(call.fused, name)).row.kernel == "torch":
            notes.append(f"no {name}: {fused.row.reason}")
            break
        replaced = ("forward",) if name == FUSED_FORWARD else PAIR
        if replaced[-1] in due:  # A call's passes may be spread over two layers.
            findings.append(_noted(fused, [f"fused as {call.fused.fusion}"]))
        due = [own for own in due if own not in replaced]
    findings += [finding_of(layer, name) for name in due]
    return [_noted(own, notes) for own in findings]


def _noted(finding: Observation, notes: Sequence[str]) -> Observation:
    reason = "; ".join(filter(None, [finding.row.reason, *notes]))
    return finding._replace(row=finding.row._replace(reason=reason))


def _decided(
    row: Explanation, layer: Layer, device: torch.device | DeviceInfo, options: settings.Options
) -> Observation:
    if fault := triton_fault():
        is_error = options.backend == "triton" or options.strict
        return Observation(row._replace(kernel="error" if is_error else "torch", reason=fault))
    from tconv.workloads.tasks import decision_for, task_of

    task = task_of(layer, str(row.pass_))
    try:
        if not isinstance(device, DeviceInfo):
            eligibility.accepts((), device, options.backend)
        decision = decision_for(task, device, options)
    except (CacheMissError, KernelError, UnsupportedError) as error:
        return Observation(row._replace(kernel="error", reason=str(error)))
    candidate, entry, timed_on = decision.candidate, decision.entry, None
    row = row._replace(reason=decision.reason)
    if candidate:
        row = row._replace(kernel=candidate.family.name, config=candidate.config)
    elif entry and not entry.kernel_wins("device") and not decision.is_wanting:
        row = row._replace(reason=f"{row.reason}: torch won")
    if entry and not decision.is_borrowed:
        row = row._replace(triton_us=entry.triton_us, torch_us=entry.torch_us, bound_us=entry.bound_us)
        is_same = entry.key == task.key and entry.cells in (None, task.cells)
        timed_on = entry.device if is_same and entry.ratio else None
        if entry.ratio and not is_same:
            row = row._replace(reason=f"{row.reason}, at another size")
    return Observation(
        row, timed_on=timed_on, is_simulated=bool(entry and devices.is_simulated(entry.device))
    )


def _why_no_kernels(
    spec: ConvSpec, device: torch.device | DeviceInfo, options: settings.Options
) -> str | None:
    if spec.is_dense and options.backend != "triton":
        return "it is dense, and so left to torch"
    if isinstance(device, DeviceInfo) or eligibility.wants_kernels(spec, device, options.backend):
        return None
    if options.backend == "torch":
        return 'backend="torch"'
    if gpu.is_gpu(device):
        return "Triton is not installed"
    return f'the tensors are on {device}, not a GPU; target="{devices.DEFAULT_TARGET}" shows the plan for one'


def _why_unreached(module: torch.nn.Module, caller: torch.nn.Module) -> str:
    if module is caller and isinstance(module, torch_api.convolution_classes()) and not obstacle(module):
        return NOT_CONVERTED
    return "a call of torch's function; tconv.enable() reaches it"


def _notes(rows: list[Explanation], card: DeviceInfo | None) -> list[str]:
    if not rows:
        return ["No depthwise, grouped or transposed convolution ran."]
    share = f"{sum(row.is_ours for row in rows)} of {sum(bool(row.pass_) for row in rows)} passes"
    notes = [f"tconv's kernels serve {share}."]
    if card:
        notes = [f"On {card.name}, {share} have a kernel."]
        if any(row.reason in ("default config", "estimated entry") for row in rows):
            notes[0] += " One with no timing must still beat torch in a race."
    if any(row.bound_us is not None for row in rows):
        notes.append("The bound is an estimate from compiled code, not a timing.")
    return notes
