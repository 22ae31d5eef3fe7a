"""What a passed check is worth: on inputs of zeros it may be worth nothing."""

from collections.abc import Iterable
from typing import NamedTuple

from tconv.ops.user_kernel import cells
from tconv.ops.user_kernel.sensitivity import Probe
from tconv.ops.user_kernel.trial import Written
from tconv.tuning.check import widened


class Findings(NamedTuple):
    gap: str | None = None
    """What the check could not judge."""
    is_vacuous: bool = False
    """Whether it could hardly have failed."""
    void_inputs: tuple[str, ...] = ()
    """Inputs of zeros or NaN, behind which a fault may hide."""


def findings_of(anchor: Probe, unjudged: Iterable[str]) -> Findings:
    """`anchor` has the right values, and `unjudged` names the outputs that were not compared."""
    sample, number, outputs, outcome = anchor
    effects, given = sample.effects(number), sample.arguments.tensors()
    gap = f"each launch gives other values in {names}" if (names := ", ".join(sorted(unjudged))) else None
    # What is loaded only after the launch has stored it, or is only added to, is no input.
    atomic = {name for name, output in effects.outputs.items() if output.is_atomic}
    inputs = effects.reads - atomic - outcome.blanked - set(sample.spec.reset_to_zero)
    void = tuple(sorted(name for name in inputs if cells.is_void(given[name])))
    floats = {name for name in inputs if given[name].is_floating_point()}
    shows = [_shows(outcome.tensors[name], bool(effects.reads)) for name in outputs]
    if not any(shows) or (floats and floats.issubset(void) and not all(shows)):
        return Findings(gap, True, void)
    # Integers, and what is updated in place, are often zero in earnest. They count if they are the bulk.
    most = max((given[name].numel() for name in inputs if name not in void), default=0)
    bulk = {name for name in inputs - effects.steering if given[name].numel() > most > 0}
    hiding = bulk | {name for name in floats - effects.outputs.keys() if given[name].numel()}
    return Findings(gap, False, tuple(name for name in void if name in hiding))


def _shows(output: Written, has_inputs: bool) -> bool:
    """Whether a launch has set anything that a fault would have changed."""
    parts = map(output.part, cells.parts_of(output.values))
    return any(
        (part.is_set() & ((widened(part.values).abs() > 0) | (not has_inputs))).any() for part in parts
    )
