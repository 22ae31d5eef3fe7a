"""One launch of a config on copies of the tensors that it writes."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from torch import Tensor

from tconv.launch.guards import Guards
from tconv.ops.user_kernel import cells
from tconv.ops.user_kernel.arguments import tensors_in
from tconv.ops.user_kernel.effects import Output
from tconv.ops.user_kernel.sample import Sample
from tconv.tuning.check import widened

Alterations = Mapping[str, Callable[[Tensor], object]]
"""Changes to the copies of some inputs, by their names."""


class Written(NamedTuple):
    """A tensor after a launch."""

    values: Tensor
    before: Tensor
    """As the caller and the hooks had left it."""
    is_blanked: bool = False
    """Whether it was blank at the launch, so that a cell which is not blank has been set."""

    def part(self, part: tuple[slice, ...]) -> "Written":
        return Written(self.values[part], self.before[part], self.is_blanked)

    def is_set(self) -> Tensor:
        """Without blanks, only a cell that has changed is known to be."""
        if self.is_blanked:
            return ~cells.is_blank(self.values)
        return widened(self.values) != widened(self.before)

    def as_served(self) -> Tensor:
        """What the caller would have got."""
        if not self.is_blanked:
            return self.values
        return (
            cells.bits_of(self.values)
            .where(self.is_set(), cells.bits_of(self.before))
            .view(self.values.dtype)
        )


class TrialResult(NamedTuple):
    tensors: dict[str, Written]
    """Those that lie in copied memory."""
    stays_in_views: bool = True
    """Whether the memory between and beside them is as it was."""

    @property
    def blanked(self) -> frozenset[str]:
        return frozenset(name for name, tensor in self.tensors.items() if tensor.is_blanked)

    def repeats(self, other: "TrialResult", name: str) -> bool:
        return cells.have_equal_bits(self.tensors[name].values, other.tensors[name].values)


def outcome_of(
    sample: Sample,
    number: int,
    outputs: Mapping[str, Output],
    blanked: Collection[str],
    alterations: Alterations | None = None,
    guards: Guards | None = None,
) -> TrialResult:
    """`outputs` has the config's own, and those that it is compared in. A stray store is a MismatchError."""
    alterations, guards = alterations or {}, guards or Guards()
    names = sample.arguments.sharing(sample.changed_tensors(number).union(outputs, alterations))
    copies = sample.arguments.copies(names, guards.allocate)
    arguments = sample.arguments.within(copies)

    def stored(named: Mapping[str, object]) -> dict[str, Tensor]:
        tensors = tensors_in(named)
        return {name: cells.as_stored(tensors[name], outputs.get(name, Output())) for name in sorted(names)}

    prepared, given = stored(arguments), stored(sample.arguments.within({}))
    for name, alter in alterations.items():
        alter(prepared[name])
    for name in blanked:
        cells.blank(prepared[name])
    sample.spec.zero(arguments)
    with sample.hooked(number, arguments):
        tensors = {
            name: Written(value, given[name], name in blanked) for name, value in stored(arguments).items()
        }
        for name in sample.hooked_tensors(number).union(sample.spec.reset_to_zero) & names:
            tensors[name] = _after_hooks(tensors[name])
        sample.run(number, arguments)
        if sample.spec.post_hook:  # It may put back what the launch has changed.
            tensors |= {name: tensors[name]._replace(values=tensors[name].values.clone()) for name in outputs}
    if any(tensors[name].values.shape != tensor.shape for name, tensor in given.items()):
        return TrialResult(tensors)  # A hook has resized one, into its guard zone.
    guards.require_intact()
    return TrialResult(tensors, sample.arguments.differ_only_in_views(copies))


def first_outcome(sample: Sample, number: int, outputs: Mapping[str, Output]) -> TrialResult:
    """With every output blanked that the launch does not depend on.

    One that the kernel also loads may be one that it has stored first. A launch with it blanked tells.
    """
    effects, sharing = sample.effects(number), sample.arguments.sharing
    outcome = outcome_of(sample, number, outputs, blanked := outputs.keys() - sharing(effects.reads))
    for name in sorted(effects.outputs.keys() - blanked - sharing(effects.steering)):
        if not (outputs[name].is_atomic or name in sample.spec.reset_to_zero):
            other = outcome_of(sample, number, outputs, blanked | {name})
            # An input of zeros that stays so would seem to be left alone: a NaN's bits may pass through.
            is_set = other.tensors[name].is_set().any()
            if is_set and all(_serve_alike(outcome.tensors[name], other.tensors[name]) for name in outputs):
                outcome, blanked = other, blanked | {name}
            del other
    return outcome


def _after_hooks(tensor: Written) -> Written:
    values, before, is_blanked = tensor
    is_as_prepared = cells.is_blank(values).all() if is_blanked else cells.have_equal_bits(values, before)
    return tensor if is_as_prepared and values.shape == before.shape else Written(values, values.clone())


def _serve_alike(first: Written, second: Written) -> bool:
    return all(
        cells.have_equal_bits(first.part(part).as_served(), second.part(part).as_served())
        for part in cells.parts_of(first.values)
    )
