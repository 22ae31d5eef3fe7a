"""The way of a kernel's calls: each gets its winner, which then stands in an `Autotuner`'s `cache`."""

import functools
import logging
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

import triton

from tconv import memos, settings, torch_api
from tconv.errors import ArgumentError
from tconv.launch.family import Candidate
from tconv.ops.user_kernel import calls, filing, source, widening
from tconv.ops.user_kernel.arguments import Arguments
from tconv.ops.user_kernel.calls import Calls, Specialization
from tconv.ops.user_kernel.choosing import Chooser, KernelDecision
from tconv.ops.user_kernel.doubt import Doubt
from tconv.ops.user_kernel.findings import Findings
from tconv.ops.user_kernel.keys import KernelKey
from tconv.ops.user_kernel.sample import LaunchGrid, Sample
from tconv.ops.user_kernel.spec import AutotuneSpec
from tconv.ops.user_kernel.task import KernelCall
from tconv.ops.user_kernel.winners import Slot, Slots, Winner
from tconv.settings import Options

if TYPE_CHECKING:
    import optuna

log = logging.getLogger("tconv")

_Result = TypeVar("_Result")

Choice = tuple[Winner | None, triton.Config, dict[str, object] | None]
"""A call's winner, its config, and the values of the heuristics if they are at hand."""


class Call(NamedTuple):
    """One that has no winner yet."""

    grid: LaunchGrid
    positional: int
    named: dict[str, object]
    spec: AutotuneSpec
    configs: Sequence[triton.Config]
    """Those that the pruners leave."""
    key: KernelKey
    specialization: Specialization
    calls: Calls

    def for_trials(self, grids: Sequence[LaunchGrid | str] = ()) -> KernelCall:
        grids = grids or [self.grid] * len(self.configs)
        return KernelCall(
            self.key, Sample(self.spec, self.configs, Arguments(self.named), self.positional, grids)
        )

    def computed(self, config: triton.Config) -> Specialization:
        return self.calls.computed(dict(self.named), config.all_kwargs())[1]

    def binary_of(self, config: triton.Config) -> str:
        """A stable name for all that Triton specializes a config on, in this call."""
        return calls.name_of(self.specialization, self.computed(config))

    @property
    def wider_key(self) -> KernelKey:
        return widening.key_for(self.key, calls.name_of(self.specialization))


class Observer(Protocol):
    """Hears of every kernel's new calls, while kernels are adopted."""

    @property
    def is_recording(self) -> bool:
        """Nothing is then timed, and kernels of one config count too."""

    def chosen(
        self, selection: "Selection", call: Call, config: triton.Config, decision: KernelDecision
    ) -> Findings | None:
        """May give a reason to hear of the call again."""


# By the exact values of a call's keys, since `prune_configs_by` may tell apart those of one bucket.
_winners: dict[tuple[object, ...], Winner] = memos.new()
_winners_by_key: dict[tuple[object, ...], Winner] = memos.new()


class Selection:
    """The configs, the keys, the pruners and the cache are the autotuner's, and may change at any time."""

    observer: ClassVar[Observer | None] = None
    is_adopted = False

    def __init__(self, autotuner: Any, spec: Callable[[], AutotuneSpec]) -> None:
        self.autotuner, self.spec = autotuner, spec
        self.study: optuna.Study | None = None
        self._slots, self._searches = Slots(), filing.Searches()
        self._rejected, self._said = set[str](), set[str]()
        self._calls: tuple[object, Calls] | None = None
        self._is_widened: tuple[Options, bool] | None = None

    @property
    def kernel(self) -> source.Jitted:
        """What the program launches."""
        return self.autotuner

    @property
    def calls(self) -> Calls:
        if self._calls is None or self._calls[0] is not self.autotuner.keys:
            self._calls = (keys := self.autotuner.keys, Calls(self.autotuner.fn, keys))
        return self._calls[1]

    def has_choice(self) -> bool:
        """A lone config serves as it is, unless it has a reference to meet or may give way to a wider one."""
        if len(self.autotuner.configs) > 1 or self._has_reference:
            return True
        if (observer := Selection.observer) is None:
            return False
        options, known = settings.current(), self._is_widened
        if known is None or known[0] is not options:
            self._is_widened = known = (options, widening.has_winners(self.spec().name, options))
        return known[1] or observer.is_recording

    @functools.cached_property
    def _has_reference(self) -> bool:
        return self.spec().reference is not None

    @property
    def has_trial_hooks(self) -> bool:
        """torch takes no autotuner that has them into a graph."""
        return bool(self.autotuner.user_defined_pre_hook or self.autotuner.user_defined_post_hook)

    def withdraw(self) -> None:
        """Takes tconv's winners out of the autotuner's cache."""
        if self._slots:
            self._slots.withdraw(self.autotuner.cache)

    def tritons_key(self, named: Mapping[str, object]) -> tuple[object, ...]:
        return filing.tritons_key(self.spec(), named)

    def own_keywords(self, keywords: dict[str, object]) -> dict[str, object]:
        """Those of a launch that no config stands for."""
        return keywords

    def choice(self, grid: LaunchGrid, arguments: Sequence[object], keywords: dict[str, object]) -> Choice:
        autotuner = self.autotuner
        if (count := len(autotuner.configs)) == 1 and not self.has_choice():
            return None, autotuner.configs[0], None
        describer, call = self.calls, None
        specialization, device, keys = describer.describe(arguments, keywords)
        kind = (describer, settings.current(), count, specialization, device)
        winner = _winners.get((kind, keys))
        if winner is None or autotuner.cache.get(winner.slot.key) is not winner.slot.config:
            slot = self._slots.at(self.tritons_key(describer.named(arguments, keywords)), autotuner.cache)
            if slot.is_pinned:
                winner = Winner(slot, slot.config)
                self.pinned()
            else:
                place = (kind, slot, (call := self.call(grid, arguments, keywords)).key)
                winner = _winners_by_key.get(place) or memos.remember(_winners_by_key, place, Winner(slot))
            memos.remember(_winners, (kind, keys), winner)
        config, values = winner.config, None
        while config and describer.heuristics and not winner.slot.is_pinned:
            if values is None:
                values, computed = describer.computed(
                    describer.named(arguments, keywords), config.all_kwargs()
                )
            if computed == winner.computed:
                break
            winner = winner.others.get(computed) or winner.others.setdefault(computed, Winner(winner.slot))
            values = values if winner.config is config else None
            config = winner.config
        if config is None or (winner.doubt and winner.doubt.is_due(describer.named(arguments, keywords))):
            call = call or self.call(grid, arguments, keywords)
            with torch_api.unobserved():
                return winner, self._choose(winner, call), None
        return winner, config, values

    def launch(
        self, choice: Choice, grid: LaunchGrid, arguments: Sequence[object], keywords: dict[str, object]
    ) -> object:
        winner, config, values = choice
        self.autotuner.best_config, chosen = config, config.all_kwargs()  # A pruner may edit it at any time.
        if config.pre_hook:
            config.pre_hook(self.calls.named(arguments, keywords | chosen))
        try:
            if values and not config.pre_hook:
                return self.calls.inner.run(*arguments, grid=grid, warmup=False, **keywords | chosen | values)
            return self.autotuner.fn.run(*arguments, grid=grid, warmup=False, **keywords, **chosen)
        except Exception:
            if winner and not winner.slot.is_pinned:
                winner.config = None  # It may have been chosen unchecked. The next call chooses again.
            raise

    def pruned(
        self, grid: object, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> list[triton.Config]:
        autotuner = self.autotuner
        if len(autotuner.configs) == 1:
            return list(autotuner.configs)
        with memos.lock_for(Selection):
            before = getattr(autotuner, "nargs", None)
            autotuner.nargs = dict(zip(autotuner.arg_names, arguments, strict=False))
            configs = autotuner.prune_configs({"grid": grid, "warmup": False, **keywords})
            autotuner.nargs = before
        return list(configs)

    def call(
        self,
        grid: LaunchGrid,
        arguments: Sequence[object],
        keywords: dict[str, object],
        configs: list[triton.Config] | None = None,
    ) -> Call:
        """`configs` takes the place of the pruners."""
        spec, named = self.spec(), self.calls.named(arguments, keywords)
        configs = configs or self.pruned(grid, arguments, keywords)
        if both := named.keys() & {name for config in configs for name in config.all_kwargs()}:
            raise ArgumentError(
                f"the configs of {spec.name} set {', '.join(sorted(both))}, so a call may not"
            )
        # A pruner may edit a config.
        searches = filing.Searches() if self.autotuner.early_config_prune else self._searches
        key = filing.key_of(spec, named, searches.digest_of(spec, configs))
        specialization = self.calls.describe(arguments, keywords)[0]
        return Call(grid, len(arguments), named, spec, configs, key, specialization, self.calls)

    def chooser(self, call: Call, kernel_call: KernelCall, options: Options, **more: Any) -> Chooser:
        binary_of = functools.cache(lambda at: call.binary_of(call.configs[at]))
        return Chooser(
            kernel_call,
            options,
            binary_of=lambda candidate: binary_of(kernel_call.candidates.index(candidate)),
            warn=self.warn,
            rejected=self._rejected,
            **more,
        )

    def _choose(self, winner: Winner, call: Call) -> triton.Config:
        observer, options, began = Selection.observer, settings.current(), time.time()
        if observer and observer.is_recording:
            options = options._replace(on_miss="torch", strict=False)
        kernel_call, afresh = call.for_trials(), winner.slot.was_cleared and not self.autotuner.cache_results
        if not afresh and (wider := widening.stored(call.wider_key, call.configs, call.binary_of, options)):
            config, decision = wider
        else:
            config, decision = self._decided(winner, call, kernel_call, options, afresh)
        log.info("%s: %s (%s)", call.key, decision.candidate, decision.reason)
        findings = (observer and observer.chosen(self, call, config, decision)) or decision.findings
        if decision.cacheable:
            doubt = Doubt.of(findings, call.named, winner.doubt.calls if winner.doubt else 1)
            winner.take(config, call.computed(config), doubt, self.autotuner.cache)
        if decision.times:
            self._report(decision, kernel_call, winner.slot, time.time() - began)
        else:  # A program may read these, also in a run that has had no search.
            milliseconds = ((decision.entry and decision.entry.triton_us) or math.nan) / 1e3
            if config not in getattr(self.autotuner, "configs_timings", ()):
                self.autotuner.configs_timings, self.autotuner.bench_time = {config: [milliseconds] * 3}, 0.0
        return config

    def _decided(
        self, winner: Winner, call: Call, kernel_call: KernelCall, options: Options, afresh: bool
    ) -> tuple[triton.Config, KernelDecision]:
        def listed(config: object) -> Candidate | None:
            pairs = zip(call.configs, kernel_call.candidates, strict=True)
            return next((candidate for own, candidate in pairs if config is not None and own == config), None)

        untested = listed(winner.config) if winner.doubt and winner.doubt.findings.is_vacuous else None
        latest = listed(winner.slot.config) if isinstance(winner.slot.config, triton.Config) else None
        decision = self.chooser(
            call, kernel_call, options, untested=untested, latest=latest, afresh=afresh
        ).choose()
        if decision.has_failed:
            self.untuned(call, decision)
        return call.configs[kernel_call.candidates.index(decision.candidate)], decision

    def attempt(self, step: Callable[..., _Result], *arguments: object) -> _Result | None:
        """None if the step has failed, and the launch is to go on without it."""
        return step(*arguments)

    def pinned(self) -> None:
        """A config that tconv has not put into the cache is about to serve."""

    def untuned(self, call: Call, decision: KernelDecision) -> None:
        """No config could be tried."""
        served = f"so {decision.candidate} serves and nothing is stored"
        self.warn("untuned", f"tconv cannot tune {call.key}, {served}: {decision.reason}")

    def _report(self, decision: KernelDecision, kernel_call: KernelCall, slot: Slot, seconds: float) -> None:
        """Notes a search where Triton does."""
        times = decision.times or {}
        pairs = zip(kernel_call.sample.configs, map(str, kernel_call.candidates), strict=True)
        timings = {config: [times[name] / 1e3] * 3 for config, name in pairs if name in times}
        self.study, self.autotuner.bench_time, self.autotuner.configs_timings = (
            decision.study,
            seconds,
            timings,
        )
        if triton.knobs.autotuning.print:
            print(f"tconv.autotune, {kernel_call.key}: {decision.candidate} ({decision.reason})")
        if listener := getattr(triton.knobs.autotuning, "listener", None):
            more = {"configs_timings": timings, "duration": seconds, "cache_hit": False}
            listener(fn=source.jit_of(self.autotuner.fn), key=slot.key, best_config=slot.config, **more)

    def warn(self, topic: str, message: str) -> None:
        """Once for each topic."""
        if topic in self._said:
            log.info("%s", message)
        else:
            self._said.add(topic)
            self.say(message)

    def say(self, message: str) -> None:
        warnings.warn(message, stacklevel=3)
