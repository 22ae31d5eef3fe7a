"""Times configs. Every launch starts from the caller's values, so that none which counts can run away."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tconv.ops.user_kernel.sample import NO_MEMORY, Sample
from tconv.tuning.timing import Quartiles, device_times

Restore = Callable[[Iterable[str] | None], None]
"""Gives the caller's values back to these tensors, or to all."""


class Lap:
    """One launch of a config with its hooks, on the arguments that `times_of` gives it."""

    def __init__(self, sample: Sample, number: int) -> None:
        self.sample, self.number = sample, number
        self.arguments: dict[str, Any] = {}

    def __call__(self) -> None:
        with self.sample.hooked(self.number, self.arguments):
            self.sample.run(self.number, self.arguments)


def times_of(sample: Sample, laps: Sequence[Lap], device: torch.device, rounds: int) -> list[Quartiles]:
    spec, numbers = sample.spec, [lap.number for lap in laps]
    stage = _in_place if any(map(sample.is_tried_in_place, numbers)) else _on_copies
    with stage(sample, numbers) as (arguments, restore):

        @contextlib.contextmanager
        def restored() -> Iterator[None]:
            restore(None)
            spec.zero(arguments)
            yield

        def by_users_timer(do_bench: Callable[..., Any], lap: Lap) -> Quartiles:
            # It has no way to leave anything untimed, so as in Triton only the named tensors are put back.
            def call() -> None:
                restore(spec.restore_value)
                spec.zero(arguments)
                lap()

            restore(None)
            times = do_bench(call, quantiles=(0.5, 0.2, 0.8))
            microseconds = 1e3 * float(times[0] if isinstance(times, Sequence) else times)
            return Quartiles(microseconds, microseconds, microseconds)

        for lap in laps:
            lap.arguments = arguments
        if spec.do_bench:
            return [by_users_timer(spec.do_bench, lap) for lap in laps]
        return device_times(laps, device, rounds, [restored] * len(laps))


@contextlib.contextmanager
def preserved(sample: Sample, names: Iterable[str]) -> Iterator[Restore]:
    """These tensors of the caller's are afterwards as they were."""
    arguments = sample.arguments
    memories = {name: arguments.bytes_of(name, {}) for name in names if name in arguments.places}
    restore = _restoring({name: (memory, memory.clone()) for name, memory in memories.items()})
    try:
        yield restore
    finally:
        restore(None)


def _restoring(pairs: Mapping[str, tuple[Tensor, Tensor]]) -> Restore:
    """Each pair has the bytes that laps change, and those that they start from."""

    def restore(chosen: Iterable[str] | None) -> None:
        for name in pairs if chosen is None else pairs.keys() & set(chosen):
            changed, start = pairs[name]
            changed.copy_(start)

    return restore


@contextlib.contextmanager
def _on_copies(sample: Sample, numbers: Sequence[int]) -> Iterator[tuple[dict[str, Any], Restore]]:
    arguments = sample.arguments
    copies = arguments.copies(names := frozenset[str]().union(*map(sample.changed_tensors, numbers)))
    pairs = {name: (arguments.bytes_of(name, copies), arguments.bytes_of(name, {})) for name in names}
    yield arguments.within(copies), _restoring(pairs)


@contextlib.contextmanager
def _in_place(sample: Sample, numbers: Sequence[int]) -> Iterator[tuple[dict[str, Any], Restore]]:
    """On the caller's own tensors, as Triton would."""
    spec, arguments, names = sample.spec, sample.arguments.within({}), set(sample.spec.restore_value)
    for number in numbers:
        names.update(sample.arguments.places if sample.effects(number).escapes_copies else ())
        names |= sample.changed_tensors(number)
    if sample.obstacle == NO_MEMORY:  # The real launch writes over what the kernel only writes.
        loaded = sample.arguments.sharing(name for number in numbers for name in sample.effects(number).reads)
        hooked = frozenset[str]().union(*map(sample.hooked_tensors, numbers))
        names &= {*loaded, *hooked, *spec.restore_value, *spec.reset_to_zero}
    with preserved(sample, names) as restore:
        yield arguments, restore
        if spec.pre_hook:
            spec.pre_hook(arguments | sample.configs[numbers[-1]].all_kwargs(), reset_only=True)
