"""Counts the passes that run in a block, and turns them into the rows of a report."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from tconv import ops
from tconv.errors import CacheMissError, KernelError, UnsupportedError
from tconv.hardware import device as devices
from tconv.hardware import gpu
from tconv.launch.floor import floor_us
from tconv.models import causes
from tconv.models.conversion import is_ours
from tconv.models.paths import Paths, Place
from tconv.models.summary import Explanation, Finding
from tconv.runtime import eligibility
from tconv.runtime.decision import Decision
from tconv.runtime.deferral import DEFERRED
from tconv.runtime.layer import Layer
from tconv.runtime.observers import ObservedCall, ObservedPass
from tconv.runtime.select import lenient, select
from tconv.settings import Options

Decide = Callable[[ObservedPass, torch.device], Decision | None]
"""Gives the decision to report in place of the one that a pass met. It may raise what a call would."""


class _Key(NamedTuple):
    """One layer of the model, called in one way."""

    name: str
    layers: tuple[Layer, ...]
    device: torch.device
    backend: str
    has_data: bool
    route: str
    why_torch: str | None
    remarks: str


@dataclasses.dataclass
class _Counted:
    observed: ObservedPass
    count: int = 0


class Tally:
    def __init__(self, model: torch.nn.Module | None, is_planning: bool) -> None:
        """With a `model`, the calls of others are left out. A plan counts the passes that a call expects."""
        self.replays = 0
        self._model, self._is_planning = model, is_planning
        self._lock, self._paths = threading.RLock(), Paths(model)
        self._calls: collections.Counter[_Key] = collections.Counter()
        self._passes: dict[_Key, dict[object, _Counted]] = collections.defaultdict(dict)
        self._ran: set[int] = set()

    def observe(self, call: ObservedCall) -> None:
        with self._lock:
            place = self._paths.place(call)
            if (self._is_planning and call.is_backward) or not self._is_wanted(place):
                return
            self._ran.add(id(place.module))
            key, passes = self._key(place, causes.why_unreached(place)), call.passes
            if self._is_planning:
                passes = [
                    ObservedPass(layer, name, layer.problem(name))
                    for layer in call.layers
                    for name in layer.passes
                ]
            self._calls[key] += 1
            for each in passes:
                outcome = each.decision and (str(each.decision.candidate), each.decision.reason)
                self._passes[key].setdefault((each.name, each.problem, outcome), _Counted(each)).count += 1

    def count_replay(self) -> None:
        self.replays += 1

    def findings(self, options: Options, decide: Decide) -> list[Finding]:
        """For each layer in the order of the first calls, one for each pass."""
        with self._lock:
            return [finding for key in self._calls for finding in self._of_layer(key, options, decide)]

    def idle_layers(self) -> list[Finding]:
        reason = "converted, but never ran: this step skips it, or its weight is used without calling it"
        return [
            Finding(Explanation(self._paths.name(module) or "(model)", None, None, reason=reason))
            for module in dict.fromkeys(module for root in self._paths.roots for module in root.modules())
            if is_ours(module) and id(module) not in self._ran
        ]

    def _is_wanted(self, place: Place) -> bool:
        """Another thread may be running another model."""
        if self._model is None:
            return True
        return any(module is caller for caller in place.callers for module in self._model.modules())

    def _key(self, place: Place, unreached: str | None) -> _Key:
        call = place.call
        unnamed = call.layers[-1].shape_name if call.layers and place.module is None else "(model)"
        return _Key(
            place.path or unnamed,
            tuple(layer.replace(passes=()) for layer in call.layers),
            call.device,
            call.backend,
            call.has_data,
            call.route,
            call.obstacle or unreached,
            call.remarks,
        )

    def _of_layer(self, key: _Key, options: Options, decide: Decide) -> Iterator[Finding]:
        """A pass that replaces others is shown only if a kernel serves it."""
        if not key.layers:
            row = Explanation(key.name, "forward", "torch", reason=key.why_torch or "")
            yield Finding(row, calls=self._calls[key])
            return
        findings, notes, replaced, lost = list[tuple[int, Finding]](), [key.remarks], set[str](), set[Layer]()
        counted = self._passes[key].values()
        for each in sorted(counted, key=lambda each: not each.observed.layer.replaced_by(each.observed.name)):
            layer, name, problem, met = each.observed
            # Where PyTorch only stood in, a pass and those that it replaces have all come up.
            is_forecast = self._is_planning or met is DEFERRED
            if is_forecast and (name in replaced or (layer in lost and layer.replaced_by(name))):
                continue
            finding = self._of_pass(key, each.observed, options, decide)
            if parts := layer.replaced_by(name):
                if finding.row.kernel == "torch" and not (layer.remark and met):
                    lost.add(layer)
                    notes += (
                        [f"no {name}: {finding.row.reason}"] if layer.remark and not key.why_torch else []
                    )
                    continue
                replaced.update((name, *parts))
                findings = [pair for pair in findings if not (is_forecast and pair[1].row.pass_ in parts)]
            floor = floor_us(problem, devices.target(devices.DEFAULT_TARGET))
            remarks = [layer.remark] if met or finding.row.kernel != "torch" else []
            finding = _noted(finding, remarks)._replace(shape=key.layers, calls=each.count, floor_us=floor)
            findings.append((ops.pass_names().index((*parts, name)[0]), finding))
        yield from (_noted(finding, notes) for _, finding in sorted(findings, key=lambda pair: pair[0]))

    def _of_pass(self, key: _Key, observed: ObservedPass, options: Options, decide: Decide) -> Finding:
        row = Explanation(key.name, observed.name, "torch")
        if observed.decision is None:
            backend = options.backend if self._is_planning else key.backend
            nowhere = None if self._is_planning else _why_nowhere(key)
            if reason := key.why_torch or observed.layer.why_torch(backend) or nowhere:
                return Finding(row._replace(reason=reason))
        try:
            decision = decide(observed, key.device) or observed.decision
        except (CacheMissError, KernelError, UnsupportedError) as error:
            return Finding(row._replace(kernel="error", reason=str(error)))
        if decision is None and key.route == "tconv":
            decision = Decision(None, causes.TORCHS_OWN_CALL)
        return _decided(row, observed, decision or _of_a_graph(observed, key.device, options))


def _why_nowhere(key: _Key) -> str | None:
    if not key.has_data:
        return f'the tensors have no data; target="{devices.DEFAULT_TARGET}" shows the plan for a GPU'
    return eligibility.why_not_at(key.device, key.backend)


def _of_a_graph(observed: ObservedPass, device: torch.device, options: Options) -> Decision:
    """Why tconv has put PyTorch's operator into a compiled graph, as far as the cache still says."""
    decision = select(ops.op_of(observed.problem), observed.problem, gpu.info_of(device), lenient(options))
    return Decision(None, causes.OUTDATED_GRAPH) if decision.candidate or decision.to_race else decision


def _decided(row: Explanation, observed: ObservedPass, decision: Decision) -> Finding:
    candidate, entry, timed_on = decision.candidate, decision.entry, None
    row = row._replace(reason=decision.remark)
    if candidate:
        row = row._replace(kernel=candidate.family.name, config=candidate.config)
    if entry and not decision.is_borrowed:
        task = ops.task_of(observed.problem)
        row = row._replace(triton_us=entry.triton_us, torch_us=entry.torch_us, bound_us=entry.bound_us)
        is_same = entry.key == task.key and entry.cells in (None, task.cells)
        timed_on = entry.device if is_same and entry.ratio else None
        if entry.ratio and not is_same:
            row = row._replace(reason=f"{row.reason}, at another size")
    return Finding(
        row,
        timed_on=timed_on,
        must_race=bool(decision.to_race and not row.torch_us),
        is_simulated=bool(entry and devices.is_simulated(entry.device)),
    )


def _noted(finding: Finding, notes: Sequence[str]) -> Finding:
    reason = "; ".join(filter(None, [finding.row.reason, *notes]))
    return finding._replace(row=finding.row._replace(reason=reason))
