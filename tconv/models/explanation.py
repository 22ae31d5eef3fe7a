"""`explain`: who serves each layer and pass of a model, and why."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tconv import dynamo_api, ops, settings, torch_api
from tconv.cache.store import open_store
from tconv.errors import CacheMissError, KernelError, UnsupportedError
from tconv.graphs.backend import compile_graph
from tconv.hardware import device as devices
from tconv.hardware.device import DeviceInfo
from tconv.launch.floor import floor_us
from tconv.models import interception, paths, running
from tconv.models.conversion import is_ours, obstacle
from tconv.models.report import labelled_modules
from tconv.models.summary import NOT_CONVERTED, Explanation, Observation, Summary
from tconv.runtime import eligibility
from tconv.runtime.bind import foresee
from tconv.runtime.layer import Layer
from tconv.runtime.observers import ObservedCall
from tconv.runtime.select import AnyDevice, cards_of

_LEFT_BY_THE_BACKEND = (
    'backend="tconv" has not taken it: it lies outside every graph, as after a graph break in a loop, '
    "or the backend has left its graph or its tensors to torch"
)


class _Call(NamedTuple):
    name: str
    layers: tuple[Layer, ...]
    """Empty if no kernel takes its tensors."""
    device: torch.device
    why_torch: str | None
    remarks: str


def explain(model: running.Runnable, batch: object, *, target: str | None = None) -> Summary:
    """Runs one forward pass, and returns a report to print: the time saved, and who serves each pass.

    `model` may be a bound method. A tuple or dict is spread over its arguments if it fits them. The model's
    buffers and gradients and the random generators are left as they were. A miss in the cache is dealt with
    as in any call. With a `target`, such as "sm_90", nothing is raced, and the report has the plan for it.
    """
    root, info = running.module_of(model), None if target is None else _card_of(target)
    names = {id(module): name for name, module in labelled_modules(root)}
    calls: collections.Counter[_Call] = collections.Counter()
    ran: set[str] = set()
    is_compiled = dynamo_api.is_compiled_by(root, compile_graph)

    def observe(call: ObservedCall) -> None:
        if (caller := next((module for module in paths.callers(call) if id(module) in names), None)) is None:
            return  # Another thread's work.
        module = paths.owner(caller, call.weight)
        name, why_torch = names.get(id(module), names[id(caller)]), None
        if interception.is_only_observed():
            why_torch = _LEFT_BY_THE_BACKEND if is_compiled else _why_unreached(module, caller)
        else:
            ran.add(name)
        calls[_Call(name, tuple(call.layers), call.device, call.obstacle or why_torch, call.remarks)] += 1

    with running.untouched(root), interception.observing(observe), settings.options(backend="torch"):
        running.run(model, batch)

    findings = [
        finding._replace(calls=count) for call, count in calls.items() for finding in _findings(call, info)
    ]
    if root is model:  # A method is not meant to run every layer.
        idle = [name for name, module in labelled_modules(root) if is_ours(module) and name not in ran]
        reason = "converted, but never ran: this batch skips it, or its weight is used without calling it"
        findings += [Observation(Explanation(name, None, None, reason=reason)) for name in idle]
    return Summary(findings, _notes(findings, info))


def _card_of(target: str) -> DeviceInfo:
    """A GPU of that architecture that the cache has entries for, or else the target itself."""
    info = devices.target(target)
    if fault := ops.triton_fault():
        raise UnsupportedError(f"a plan for a target needs the kernels, and {fault}")
    return cards_of(info, open_store(settings.current().cache))[0]


def _findings(call: _Call, info: DeviceInfo | None) -> list[Observation]:
    """One for each pass that runs. A pass that replaces others does so only if a kernel serves it."""
    if not call.layers:
        return [Observation(Explanation(call.name, "forward", "torch", reason=call.why_torch or ""))]
    options, device = settings.current(), info or call.device
    shape, notes = tuple(layer.replace(passes=()) for layer in call.layers), [call.remarks]
    rows = [(layer, name) for layer in call.layers for name in layer.passes]
    findings, replaced, lost = [], set[str](), set[Layer]()
    for layer, name in sorted(rows, key=lambda row: not row[0].replaced_by(row[1])):
        if name in replaced or (layer in lost and layer.replaced_by(name)):
            continue
        why_torch = call.why_torch or _why_no_kernels(layer, device, options)
        row = Explanation(call.name, name, "torch", reason=why_torch or "")
        finding = Observation(row) if why_torch else _decided(row, layer, device, options)
        if layer.replaced_by(name) and finding.row.kernel == "torch":
            lost.add(layer)
            notes += [f"no {name}: {finding.row.reason}"] if layer.remark and not why_torch else []
            continue
        replaced.update(layer.replaced_by(name))
        floor = floor_us(layer.problem(name), devices.target(devices.DEFAULT_TARGET))
        place = ops.pass_names().index((*layer.replaced_by(name), name)[0])
        findings.append((place, _noted(finding, [layer.remark])._replace(shape=shape, floor_us=floor)))
    return [_noted(finding, notes) for _, finding in sorted(findings, key=lambda placed: placed[0])]


def _noted(finding: Observation, notes: Sequence[str]) -> Observation:
    reason = "; ".join(filter(None, [finding.row.reason, *notes]))
    return finding._replace(row=finding.row._replace(reason=reason))


def _decided(row: Explanation, layer: Layer, device: AnyDevice, options: settings.Options) -> Observation:
    if fault := ops.triton_fault():
        is_error = options.backend == "triton" or options.strict
        return Observation(row._replace(kernel="error" if is_error else "torch", reason=fault))
    task = ops.task_of(problem := layer.problem(str(row.pass_)))
    try:
        if not isinstance(device, DeviceInfo):
            eligibility.accepts((), device, options.backend)
        decision = foresee(ops.op_of(problem), problem, device, options)
    except (CacheMissError, KernelError, UnsupportedError) as error:
        return Observation(row._replace(kernel="error", reason=str(error)))
    candidate, entry, timed_on = decision.candidate, decision.entry, None
    row = row._replace(reason=decision.reason)
    if candidate:
        row = row._replace(kernel=candidate.family.name, config=candidate.config)
    elif entry and not entry.kernel_wins("device") and not decision.is_miss:
        row = row._replace(reason=f"{row.reason}: torch won")
    if entry and not decision.is_borrowed:
        row = row._replace(triton_us=entry.triton_us, torch_us=entry.torch_us, bound_us=entry.bound_us)
        is_same = entry.key == task.key and entry.cells in (None, task.cells)
        timed_on = entry.device if is_same and entry.ratio else None
        if entry.ratio and not is_same:
            row = row._replace(reason=f"{row.reason}, at another size")
    return Observation(
        row,
        timed_on=timed_on,
        must_race=bool(decision.to_race and not row.torch_us),
        is_simulated=bool(entry and devices.is_simulated(entry.device)),
    )


def _why_no_kernels(layer: Layer, device: AnyDevice, options: settings.Options) -> str | None:
    if reason := layer.why_torch(options.backend):
        return reason
    if isinstance(device, DeviceInfo) or eligibility.serves_at(device, options.backend):
        return None
    if options.backend == "torch":
        return 'backend="torch"'
    if device.type == "cuda":
        return "Triton is not installed"
    return f'the tensors are on {device}, not a GPU; target="{devices.DEFAULT_TARGET}" shows the plan for one'


def _why_unreached(module: torch.nn.Module, caller: torch.nn.Module) -> str:
    if module is caller and isinstance(module, torch_api.convolution_classes()) and not obstacle(module):
        return NOT_CONVERTED
    return "a call of torch's function; tconv.enable() reaches it"


def _notes(findings: Sequence[Observation], info: DeviceInfo | None) -> list[str]:
    if not (rows := [finding.row for finding in findings]):
        return ["No depthwise, grouped, transposed or causal convolution ran."]
    share = f"{sum(row.is_ours for row in rows)} of {sum(bool(row.pass_) for row in rows)} passes"
    notes = [f"tconv's kernels serve {share}."]
    if info:
        notes = [f"On {info.name}, {share} have a kernel."]
        if any(finding.must_race for finding in findings):
            notes[0] += " One with no timing must still beat torch in a race."
    if any(row.bound_us is not None for row in rows):
        notes.append("The bound is an estimate from compiled code, not a timing.")
    return notes
