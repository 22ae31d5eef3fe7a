"""What `explain` returns, and how it prints: the time saved first, and then the largest layers."""

import collections
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tconv import terminal
from tconv.hardware.device import SIMULATION_NOTE, DeviceInfo
from tconv.models.causes import NOT_CONVERTED
from tconv.models.report import Report, some
from tconv.runtime.layer import Layer


class Explanation(NamedTuple):
    layer: str
    pass_: str | None
    kernel: str | None
    """A family, "torch" or "error"."""
    config: dict[str, int] | None = None
    triton_us: float | None = None
    torch_us: float | None = None
    bound_us: float | None = None
    reason: str = ""

    @property
    def is_ours(self) -> bool:
        return self.kernel not in (None, "torch", "error")


class Finding(NamedTuple):
    """A row, with what the printed report needs besides."""

    row: Explanation
    shape: tuple[Layer, ...] = ()
    """The same for like layers."""
    calls: int = 1
    floor_us: float = 0.0
    timed_on: str | None = None
    """The GPU, if the row's times are this very pass's, and not a neighbour's."""
    is_simulated: bool = False
    must_race: bool = False
    """Whether a plan for a target takes its kernel to win a race."""


class Summary(Report[Explanation]):
    """Its `rows` have every layer and pass, in the order of their calls."""

    def __init__(self) -> None:
        super().__init__([], ["The report is filled in when its block ends."])
        self._findings: Sequence[Finding] = ()
        self._answer = ""

    def fill(self, findings: Sequence[Finding], verb: str, target: DeviceInfo | None, replays: int) -> None:
        """`verb` is "saves" for launches that were seen. `replays` counts those of CUDA graphs."""
        self.rows, self._findings = [finding.row for finding in findings], findings
        self.notes = _notes(findings, verb, target, replays)
        self._answer = _answer(findings, verb, replays)

    def __repr__(self) -> str:
        width, groups = terminal.width_of(sys.stdout), _folded(self._findings)
        reasons = list(dict.fromkeys(group[0].row.reason for group in groups))
        marks = {reason: f"[{at}]" for at, reason in enumerate(reasons, 1)} if len(reasons) > 1 else {}
        headings = [
            "layer",
            "calls",
            "pass",
            "kernel",
            "tconv us",
            "torch us",
            "ratio",
            "bound us",
            "why",
            "config",
        ]
        cells = [[*_cells(group), marks.get(group[0].row.reason), group[0].row.config] for group in groups]
        lines = terminal.table(headings, cells, ["config", "calls", "tconv us"], width)[0] if cells else []
        opening = [self._answer, *_unconverted(self.rows)] if cells else []
        opening = [SIMULATION_NOTE] * any(finding.is_simulated for finding in self._findings) + opening
        closing = [*(f"{marks.get(reason, 'Why:')} {reason}" for reason in reasons), *self.notes]
        before, after = ([terminal.wrapped(text, width, 2) for text in texts] for texts in (opening, closing))
        return "\n".join([*before, *lines, *after])


def _answer(findings: Sequence[Finding], verb: str, replays: int) -> str:
    """Only timings of these very passes count. An estimate or a borrowed entry is no speed-up."""
    ours = [finding for finding in findings if finding.row.is_ours]
    if not ours and replays:
        return "The time saved in a step is unknown: none of tconv's kernels was seen to run."
    if not ours:
        return "tconv saves no time in a step: none of its kernels serves."
    if not any(finding.timed_on for finding in ours):
        remedy = " `tconv bench` times a recorded step as it is." * any(
            finding.row.torch_us for finding in ours
        )
        return (
            f"The time saved in a step is unknown: no pass has been timed at this size on this GPU.{remedy}"
        )
    timed = [finding for finding in findings if finding.timed_on]
    before = sum((finding.row.torch_us or 0) * finding.calls for finding in timed)
    saved = sum(
        ((finding.row.torch_us or 0) - (finding.row.triton_us or 0)) * finding.calls
        for finding in timed
        if finding.row.is_ours
    )
    answer = (
        f"tconv {verb} {saved:,.0f} us of GPU time in a step: these layers take {before - saved:,.0f} us, "
        f"against {before:,.0f} us in torch ({before / (before - saved):.2f}x), "
        f"as {'modelled' if timed[0].is_simulated else 'timed'} one by one on {timed[0].timed_on}."
    )
    untimed = sum(not finding.timed_on for finding in findings if finding.row.pass_)
    return answer + (f" That leaves out {untimed} passes with no timing of their own." if untimed else "")


def _notes(findings: Sequence[Finding], verb: str, target: DeviceInfo | None, replays: int) -> list[str]:
    unseen = [
        "The launches in the replay of a CUDA graph cannot be seen. Observe the step that captures it."
    ] * bool(replays)
    if not (rows := [finding.row for finding in findings]):
        return unseen or ["No depthwise, grouped, transposed or causal convolution ran."]
    is_forecast = verb != "saves" and any(row.is_ours for row in rows)
    passes = {
        (each.row.layer, each.shape, each.row.pass_, each.row.is_ours) for each in findings if each.row.pass_
    }
    share = f"{sum(is_ours for *_, is_ours in passes)} of {len(passes)} passes"
    notes = [f"tconv's kernels serve {share}{', from the next step on' * is_forecast}."]
    if target:
        notes = [f"On {target.name}, {share} have a kernel."]
        if any(finding.must_race for finding in findings):
            notes[0] += " One with no timing must still beat torch in a race."
    if any(row.bound_us is not None for row in rows):
        notes.append("The bound is an estimate from compiled code, not a timing.")
    return notes + unseen


def _unconverted(rows: Sequence[Explanation]) -> list[str]:
    if not (names := list(dict.fromkeys(row.layer for row in rows if row.reason == NOT_CONVERTED))):
        return []
    advice = "If they appeared after tconv.convert, as when a model is reparameterized, call it again."
    return [f"Not converted: {some(names)}. {advice}"]


def _folded(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Like layers' passes together. The layers that cost most come first, each with its passes in order."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings:
        groups.setdefault(
            (finding.shape, finding.row.pass_, finding.row.kernel, finding.row.reason), []
        ).append(finding)
    is_timed = all(finding.timed_on for finding in findings if finding.shape)
    costs: dict[tuple[Layer, ...], float] = collections.defaultdict(float)
    for finding in findings:
        costs[finding.shape] += finding.calls * (
            (finding.row.torch_us or 0) if is_timed else finding.floor_us
        )
    places = {shape: at for at, shape in enumerate(costs)}
    return sorted(groups.values(), key=lambda group: (-costs[group[0].shape], places[group[0].shape]))


def _cells(group: Sequence[Finding]) -> list[object]:
    row, others = group[0].row, len({finding.row.layer for finding in group}) - 1
    ratio = terminal.Ratio(row.torch_us / row.triton_us) if row.torch_us and row.triton_us else None
    name, calls = row.layer + (f" +{others}" if others else ""), sum(finding.calls for finding in group)
    return [
        name,
        calls if row.pass_ else None,
        row.pass_,
        row.kernel,
        row.triton_us,
        row.torch_us,
        ratio,
        row.bound_us,
    ]
