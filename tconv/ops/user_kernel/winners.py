"""What a process remembers of a kernel's winners, and how that keeps step with Triton's `cache`."""

import dataclasses
from typing import Any

from tconv import memos
from tconv.ops.user_kernel.calls import Specialization
from tconv.ops.user_kernel.doubt import Doubt

Cache = dict[tuple[object, ...], Any]
"""An `Autotuner`'s configs by key. Its user may clear or fill it at any time."""

_GIVEN_UP = object()


@dataclasses.dataclass(eq=False)
class Slot:
    """One key of the cache. Its winners hold while the cache still has `config` there."""

    key: tuple[object, ...]
    config: Any
    is_pinned: bool = False
    """Whether the user has put the config there. It then serves as it is."""
    was_cleared: bool = False
    """Whether the user has taken the last one out, which asks for a new search."""


@dataclasses.dataclass(eq=False)
class Winner:
    """The config for calls that have one key and compile to one binary."""

    slot: Slot
    config: Any = None
    """None until one is chosen."""
    computed: Specialization = ()
    """What the heuristics beneath the decorator gave when the config was checked."""
    others: "dict[Specialization, Winner]" = dataclasses.field(default_factory=dict)
    """For the calls at which they give something else."""
    doubt: Doubt | None = None

    def take(self, config: Any, computed: Specialization, doubt: Doubt | None, cache: Cache) -> None:
        with memos.lock_for(Slot):
            self.config = None  # Another thread must not take the last one with the new values.
            self.computed, self.others, self.doubt = computed, {}, doubt
            self.config = config
            if self.slot.config is not _GIVEN_UP:
                cache[self.slot.key] = self.slot.config = config
                self.slot.was_cleared = False


class Slots(dict[tuple[object, ...], Slot]):
    def at(self, key: tuple[object, ...], cache: Cache) -> Slot:
        with memos.lock_for(Slot):
            held, slot = cache.get(key), self.get(key)
            if slot is None or held is not slot.config:
                if slot:
                    slot.config = _GIVEN_UP
                self[key] = Slot(key, held, held is not None, slot is not None and held is None)
            return self[key]

    def withdraw(self, cache: Cache) -> None:
        """Takes out of the cache all that tconv has put there."""
        with memos.lock_for(Slot):
            for key, slot in list(self.items()):
                if not slot.is_pinned and cache.get(key) is slot.config:
                    cache.pop(key, None)
                    self.pop(key).config = _GIVEN_UP
