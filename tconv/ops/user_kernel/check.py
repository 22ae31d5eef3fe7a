"""Whether a config writes what the user's reference gives, or else what another config writes."""

import collections
import functools
from typing import NamedTuple

import torch

from tconv.errors import MismatchError
from tconv.ops.user_kernel import cells, comparison, reference, tolerance
from tconv.ops.user_kernel.comparison import in_order
from tconv.ops.user_kernel.effects import Output
from tconv.ops.user_kernel.findings import Findings, findings_of
from tconv.ops.user_kernel.partial_results import count_filled, hold_the_same_terms
from tconv.ops.user_kernel.sample import Sample
from tconv.ops.user_kernel.sensitivity import Extent, Probe
from tconv.ops.user_kernel.tolerance import Limits
from tconv.ops.user_kernel.trial import TrialResult, Written, first_outcome, outcome_of
from tconv.tuning.check import TF32_TOLERANCE, TOLERANCES

_ATOMIC_REPEATS = 3
# A few launches show only a part of the spread that many would.
_SPREADS = 4


class _Expected(NamedTuple):
    outcome: TrialResult
    outputs: dict[str, Output]
    spreads: dict[str, float]
    """By how much the anchor's own launches differ."""
    unjudged: frozenset[str] = frozenset()
    """The outputs in which those have too little in common."""


class Check:
    """Without a reference, configs are held to the one at `anchor`.

    A lenient check is for a kernel of which no config passes a strict one. It takes a config that does not
    repeat for one with atomics, and a reference to be as imprecise as the least precise tensor.
    """

    def __init__(
        self, sample: Sample, answer: reference.Answer | None, anchor: int, is_lenient: bool
    ) -> None:
        self._sample, self._answer, self._anchor, self._is_lenient = sample, answer, anchor, is_lenient
        self._given = sample.arguments.tensors()
        self._passed: set[int] = set()
        self._known_limits: dict[tuple[str, Output], Limits] = {}
        self._partial_results: dict[tuple[str, str], Written] = {}
        self._idle_blocks: dict[str, set[str]] = collections.defaultdict(set)
        """For each output, the `kwargs` that have been changed with no effect on it."""

    def require_right(self, number: int) -> None:
        """Raises MismatchError for a config that is wrong, and KernelError for one that does not run."""
        sample = self._sample
        if (
            number in self._passed
            or sample.is_tried_in_place(number)
            or sample.is_tried_in_place(self._anchor)
        ):
            return
        expected = self._expected
        if self._answer is not None or number != self._anchor:
            written = sample.effects(number).outputs
            outputs = {
                name: _joined(written.get(name), expected.outputs.get(name))
                for name in {**expected.outputs, **written}
            }
            outcome = first_outcome(sample, number, outputs)
            if expected.outcome.stays_in_views and not outcome.stays_in_views:
                raise MismatchError("it writes outside its tensors, into the memory that they are views of")
            self._require_agreement(number, outputs, outcome)
            if not self._may_vary(number):
                self._require_repeat(number, outputs, outcome)
        # Later configs may show that what seemed to be partial results are none.
        if all(blocks != str(sample.configs[number].kwargs) for _, blocks in self._partial_results):
            self._passed.add(number)

    def require_steady(self, number: int, rounds: int) -> None:
        """Checks a right config again and again, since a race may show in only one launch of many."""
        outputs = dict(self._sample.effects(number).outputs)
        outcome = first_outcome(self._sample, number, outputs)
        for _ in range(rounds):
            if self._may_vary(number):
                self._passed.discard(number)
                self.require_right(number)
            else:
                self._require_repeat(number, outputs, outcome)

    def findings(self) -> Findings:
        sample = self._sample
        if sample.obstacle:
            return Findings(sample.obstacle)
        if any(effects.escapes_copies for effects in sample.known_effects.values()):
            return Findings("it reaches memory by its address")
        if self._answer == {}:
            return Findings()
        return findings_of(self._anchors_probe(self._expected.outputs), self._expected.unjudged)

    def extent(self) -> Extent:
        return self._anchors_probe(self._expected.outputs).extent()

    @functools.cached_property
    def _expected(self) -> _Expected:
        sample, anchor = self._sample, self._anchor
        outputs = dict(sample.effects(anchor).outputs)
        if self._answer is not None:
            outputs = {name: outputs.get(name, Output()) for name in self._answer}
            return _Expected(
                TrialResult({name: self._by_reference(name, outputs[name]) for name in outputs}), outputs, {}
            )
        outcome = first_outcome(sample, anchor, outputs)
        if not self._may_vary(anchor):
            self._require_repeat(anchor, outputs, outcome)
            return _Expected(outcome, outputs, {})
        spreads, unjudged = dict.fromkeys(outputs, 0.0), set()
        for _ in range(_ATOMIC_REPEATS):
            other = outcome_of(sample, anchor, outputs, outcome.blanked)
            for name in [name for name in outputs if not outcome.repeats(other, name)]:
                pair = [outcome.tensors[name], other.tensors[name]]
                if not tolerance.is_near(pair[1].values, pair[0].values):
                    outputs[name] = outputs[name]._replace(is_unordered=True)
                    pair = list(map(in_order, pair))
                if tolerance.is_near(pair[1].values, pair[0].values):
                    spreads[name] = max(spreads[name], cells.largest_gap(pair[0].values, pair[1].values))
                else:
                    unjudged.add(name)
            del other
        return _Expected(outcome, outputs, spreads, frozenset(unjudged))

    def _by_reference(self, name: str, output: Output) -> Written:
        assert self._answer
        values, is_overwritten = self._answer[name]
        before = cells.as_stored(self._given[name], output)
        if name in self._sample.spec.reset_to_zero or self._sample.hooked_tensors(self._anchor):
            before = before.new_zeros(()).expand_as(before)
        return Written(reference.as_stored(values, self._given[name], output), before, is_overwritten)

    def _may_vary(self, number: int) -> bool:
        effects = self._sample.effects(number)
        return effects.has_atomics or effects.is_assumed or self._is_lenient

    def _require_repeat(self, number: int, outputs: dict[str, Output], outcome: TrialResult) -> None:
        other = outcome_of(self._sample, number, outputs, outcome.blanked)
        for name in outputs if self._answer is None else self._answer:
            if not outcome.repeats(other, name):
                raise MismatchError(f"in {name}, two launches differ though it has no atomics: it has a race")

    def _require_agreement(self, number: int, outputs: dict[str, Output], outcome: TrialResult) -> None:
        compared = outputs if self._answer is None else self._answer
        names = [name for name in compared if name not in self._expected.unjudged]
        wrong = {name: count for name in names if (count := self._judged(number, outputs, outcome, name))}
        for name, count in wrong.items():
            if not self._is_scratch(number, outcome, name, set(names) - wrong.keys()):
                total = max(outcome.tensors[name].values.numel(), count)
                raise MismatchError(f"in {name}, {count} of {total} values differ from the reference's")

    def _judged(self, number: int, outputs: dict[str, Output], outcome: TrialResult, name: str) -> int:
        """How many of an output's values are wrong, once every allowance is made."""
        output, got, spec = outputs[name], outcome.tensors[name], self._sample.spec
        if not (count := self._count_wrong(name, output, got)):
            self._idle_blocks[name] |= self._other_blocks(number)
            return 0
        right, limits = self._right(name, output), self._limits(name, output)
        probe = Probe(self._sample, number, outputs, outcome)
        if self._other_blocks(number) and name in self._expected.outputs:
            # The first config with these blocks stands for them: the others must agree with it cell by cell.
            place, share = (name, str(self._sample.configs[number].kwargs)), self._share(name, output)
            if self._may_be_partial(number, name, got):
                if first := self._partial_results.get(place):
                    tolerated = tolerance.limits_of(spec, output, share, first, got.values.dtype)
                    return comparison.count_wrong(first, got, output, tolerated)
                if hold_the_same_terms(self._anchors_probe(outputs), probe, name, limits, share):
                    self._partial_results[place] = got
                    return 0
        may_cancel = limits.row_share and output.folds and got.values.shape == right.values.shape
        if may_cancel and spec.rtol is None:
            return count if comparison.count_wrong(right, got, output, limits, probe.noise(name)) else 0
        return count

    def _may_be_partial(self, number: int, name: str, got: Written) -> bool:
        """Not if other values of the same blocks leave every cell as it is, unless those need fewer parts."""
        if self._other_blocks(number) - self._idle_blocks[name]:
            return True
        return count_filled(got) > count_filled(self._expected.outcome.tensors[name])

    def _anchors_probe(self, outputs: dict[str, Output]) -> Probe:
        compared = {name: outputs[name] for name in self._expected.outputs}
        return Probe(self._sample, self._anchor, compared, self._expected.outcome)

    def _count_wrong(self, name: str, output: Output, got: Written) -> int:
        right, limits = self._right(name, output), self._limits(name, output)
        count = comparison.count_wrong(right, got, output, limits)
        if count and output.is_unordered:
            return count if comparison.count_wrong(in_order(right), in_order(got), output, limits) else 0
        return count

    def _right(self, name: str, output: Output) -> Written:
        """A tensor that the anchor leaves alone must stay as it is."""
        given = cells.as_stored(self._given[name], output)
        right = self._expected.outcome.tensors.get(name)
        return (
            right if right and (self._answer or right.values.dtype == given.dtype) else Written(given, given)
        )

    def _limits(self, name: str, output: Output) -> Limits:
        if (name, output) not in self._known_limits:
            right, share = self._right(name, output), self._share(name, output)
            limits = tolerance.limits_of(self._sample.spec, output, share, right, right.before.dtype)
            spread = _SPREADS * self._expected.spreads.get(name, 0)
            self._known_limits[name, output] = limits._replace(margin=limits.margin + spread)
        return self._known_limits[name, output]

    def _share(self, name: str, output: Output) -> float:
        right = self._right(name, output)
        share = tolerance.share_of(output, (right.values.dtype, right.before.dtype))
        if (self._is_lenient and self._answer) or self._sample.effects(self._anchor).is_assumed:
            dtypes = {tensor.dtype for tensor in self._given.values() if tensor.is_floating_point()}
            shares = [TOLERANCES.get(dtype, TF32_TOLERANCE) for dtype in dtypes]
            return max([share, *shares, TF32_TOLERANCE * (output.has_dot and torch.float32 in dtypes)])
        return share

    def _other_blocks(self, number: int) -> set[str]:
        """The names of the `kwargs` in which it differs from the anchor. With a reference none count."""
        ours, theirs = (self._sample.configs[at].kwargs for at in (number, self._anchor))
        names = (*ours, *theirs) if self._answer is None else ()
        return {name for name in names if ours.get(name) != theirs.get(name)}

    def _is_scratch(self, number: int, outcome: TrialResult, name: str, agreeing: set[str]) -> bool:
        """Whether it is a workspace, a lock or a counter, and what is made with it agrees."""
        sizes, is_atomic = [], False
        for at, result in ((number, outcome), (self._anchor, self._expected.outcome)):
            effects = self._sample.effects(at)
            if output := effects.outputs.get(name):
                others = [effects.outputs[other] for other in agreeing & effects.outputs.keys()]
                is_used = any(name in other.sources or name in effects.steering for other in others)
                is_cleared = name in result.blanked or name in self._sample.spec.reset_to_zero
                # An output may serve as a workspace first. It is then worked on in place, and keeps its size.
                if not (is_used and (output.is_atomic or (is_cleared and name not in output.sources))):
                    return False
                is_atomic |= output.is_atomic
            sizes.append(count_filled(result.tensors[name]) if output else 0)
        return bool(self._other_blocks(number)) and (is_atomic or sizes[0] != sizes[1])


def _joined(first: Output | None, second: Output | None) -> Output:
    """Two configs are compared at the precision of the less precise."""
    pairs = zip(first or Output(), second or Output(), strict=True)
    return Output._make(ours | theirs for ours, theirs in pairs)  # type: ignore[operator]
