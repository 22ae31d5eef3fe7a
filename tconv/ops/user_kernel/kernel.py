"""A decorated kernel, and the way of its calls."""

import contextlib
import dataclasses
import functools
import logging
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import triton
from torch.compiler import is_dynamo_compiling

from tconv import dynamo_api, memos, settings, torch_api
from tconv.errors import ArgumentError
from tconv.ops.user_kernel import calls, filing, source
from tconv.ops.user_kernel.arguments import Arguments
from tconv.ops.user_kernel.calls import Calls, Specialization
from tconv.ops.user_kernel.choosing import Chooser, KernelDecision
from tconv.ops.user_kernel.doubt import Doubt
from tconv.ops.user_kernel.keys import KernelKey
from tconv.ops.user_kernel.sample import LaunchGrid, Sample
from tconv.ops.user_kernel.spec import AutotuneSpec
from tconv.ops.user_kernel.task import KernelCall
from tconv.ops.user_kernel.winners import Slot, Slots, Winner

if TYPE_CHECKING:
    import optuna

log = logging.getLogger("tconv")


_WAY_OUT = "launch it inside a torch.library.custom_op"


class _Call(NamedTuple):
    """One that has no winner yet."""

    grid: LaunchGrid
    positional: int
    named: dict[str, object]
    spec: AutotuneSpec
    configs: Sequence[triton.Config]
    """Those that the pruners leave."""
    key: KernelKey


# By the exact values of a call's keys, since `prune_configs_by` may tell apart those of one bucket.
_winners: dict[tuple[object, ...], Winner] = memos.new()
_winners_by_key: dict[tuple[object, ...], Winner] = memos.new()


class Autotuned(triton.runtime.Autotuner):
    """Launch it as `kernel[grid](...)`."""

    def __init__(
        self,
        spec: AutotuneSpec,
        configs: list[triton.Config],
        pruners: Mapping[str, Any],
        cache_results: bool,
    ) -> None:
        self.spec = spec
        self.best_config: triton.Config | None = None
        """That of the latest call."""
        self.study: optuna.Study | None = None
        """That of this process's latest search."""
        self._slots, self._searches = Slots(), filing.Searches()
        self._rejected, self._said = set[str](), set[str]()
        super().__init__(
            *(spec.function, spec.function.arg_names, configs, list(spec.keys)),
            *(spec.reset_to_zero, spec.restore_value, spec.pre_hook, spec.post_hook, pruners),
            do_bench=spec.do_bench,
            cache_results=cache_results,
        )
        self._first_hooks = {"pre_hook": self.pre_hook, "post_hook": self.post_hook}
        functools.update_wrapper(self, self.base_fn, updated=())  # type: ignore[arg-type]

    @property
    def configs(self) -> list[triton.Config]:
        return self._configs

    @configs.setter
    def configs(self, configs: list[triton.Config]) -> None:
        self._configs = configs
        if self._slots:
            self._slots.withdraw(self.cache)

    @property
    def keys(self) -> Sequence[str]:
        return self._keys

    @keys.setter
    def keys(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self.__dict__.pop("_calls", None)

    @property
    def user_defined_pre_hook(self) -> bool:
        """torch asks this before it takes a kernel into a graph, where Inductor picks a config unchecked.

        So where Dynamo can launch the kernel outside the graph, it is told that it must.
        """
        is_faking = torch_api.is_in_dispatch_mode() and torch_api.is_in_tracing_mode()
        may_break = None if is_faking else dynamo_api.may_break_graph()
        if self._has_pre_hook or (len(self._configs) == 1 and not self.spec.reference):
            return self._has_pre_hook
        if is_faking or may_break is False:
            self._warn(
                "graph",
                f"{self.spec.name} is traced into a graph, where Inductor times its configs and tconv "
                f"checks none; to keep the check, {_WAY_OUT}",
            )
        return bool(may_break)

    @user_defined_pre_hook.setter
    def user_defined_pre_hook(self, value: bool) -> None:
        self._has_pre_hook = value

    def __getitem__(self, grid: LaunchGrid) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def run(
        self, /, *arguments: object, grid: LaunchGrid, warmup: bool = False, **keywords: object
    ) -> object:
        if is_dynamo_compiling():  # It reads this only where it has no GPU to take a kernel for.
            torch_api.break_graph(
                f"{self.spec.name} is launched outside the graph; for one graph, {_WAY_OUT}"
            )
            return _run_eagerly(self, *arguments, grid=grid, warmup=warmup, **keywords)
        if warmup:
            return self._compiled(grid, arguments, keywords)
        values = None
        if len(self._configs) == 1 and not self.spec.reference:
            winner, config = None, self._configs[0]
            chosen = config.all_kwargs()
        else:
            winner, config, chosen, values = self._winner(grid, arguments, keywords)
        self.best_config = config
        if config.pre_hook:
            config.pre_hook(self._calls.named(arguments, keywords | chosen))
        try:
            if values and not config.pre_hook:
                return self._calls.inner.run(
                    *arguments, grid=grid, warmup=False, **keywords | chosen | values
                )
            return self.fn.run(*arguments, grid=grid, warmup=False, **keywords, **chosen)
        except Exception:
            if winner and not winner.slot.is_pinned:
                winner.config = None  # It may have been chosen unchecked. The next call chooses again.
            raise

    @functools.cached_property
    def _calls(self) -> Calls:
        return Calls(self.fn, self.keys)

    def _winner(
        self, grid: LaunchGrid, arguments: Sequence[object], keywords: dict[str, object]
    ) -> tuple[Winner, triton.Config, dict[str, object], dict[str, object] | None]:
        """With its config, that one's values, and those of the heuristics if they are at hand."""
        describer, call = self._calls, None
        specialization, device, keys = describer.describe(arguments, keywords)
        kind = (describer, settings.current(), len(self._configs), specialization, device)
        winner = _winners.get((kind, keys))
        if winner is None or self.cache.get(winner.slot.key) is not winner.slot.config:
            slot = self._slots.at(
                filing.tritons_key(self.spec, self.keys, describer.named(arguments, keywords)), self.cache
            )
            if slot.is_pinned:
                winner = Winner(slot, slot.config, slot.config.all_kwargs())
            else:
                place = (kind, slot, (call := self._call(grid, arguments, keywords)).key)
                winner = _winners_by_key.get(place) or memos.remember(_winners_by_key, place, Winner(slot))
            memos.remember(_winners, (kind, keys), winner)
        config, chosen, values = winner.config, winner.keywords, None
        while config and describer.heuristics and not winner.slot.is_pinned:
            if values is None:
                values, computed = describer.computed(describer.named(arguments, keywords), chosen)
            if computed == winner.computed:
                break
            winner = winner.others.get(computed) or winner.others.setdefault(computed, Winner(winner.slot))
            values = values if winner.config is config else None
            config, chosen = winner.config, winner.keywords
        if config is None or (winner.doubt and winner.doubt.is_due(describer.named(arguments, keywords))):
            call = call or self._call(grid, arguments, keywords)
            with torch_api.without_dispatch_modes():
                config = self._choose(winner, specialization, call)
            return winner, config, config.all_kwargs(), None
        return winner, config, chosen, values

    def _call(self, grid: LaunchGrid, arguments: Sequence[object], keywords: dict[str, object]) -> _Call:
        configs, spec, named = self._configs, self._spec(), self._calls.named(arguments, keywords)
        if len(configs) > 1:
            with memos.lock_for(Autotuned):
                self.nargs: dict[str, object] | None = dict(zip(self.arg_names, arguments, strict=False))
                configs = self.prune_configs({"grid": grid, "warmup": False, **keywords})
                self.nargs = None
        if both := named.keys() & {name for config in configs for name in config.all_kwargs()}:
            raise ArgumentError(
                f"the configs of {spec.name} set {', '.join(sorted(both))}, so a call may not"
            )
        searches = filing.Searches() if self.early_config_prune else self._searches  # It may edit a config.
        key = filing.key_of(spec, named, searches.digest_of(spec, configs))
        return _Call(grid, len(arguments), named, spec, list(configs), key)

    def _choose(self, winner: Winner, specialization: Specialization, call: _Call) -> triton.Config:
        configs, doubt, began = call.configs, winner.doubt, time.time()
        sample = Sample(
            call.spec, configs, Arguments(call.named), call.positional, [call.grid] * len(configs)
        )
        candidates = (kernel_call := KernelCall(call.key, sample)).candidates

        @functools.cache
        def computed(at: int) -> Specialization:
            return self._calls.computed(dict(call.named), configs[at].all_kwargs())[1]

        is_untested = doubt and doubt.findings.is_vacuous and winner.config and winner.config in configs
        decision = Chooser(
            kernel_call,
            settings.current(),
            binary_of=lambda candidate: calls.name_of(specialization, computed(candidates.index(candidate))),
            warn=self._warn,
            rejected=self._rejected,
            untested=candidates[configs.index(winner.config)] if is_untested else None,
            latest=candidates[configs.index(winner.slot.config)]
            if any(config is winner.slot.config for config in configs)
            else None,
            afresh=winner.slot.was_cleared and not self.cache_results,
        ).choose()
        config = configs[at := candidates.index(decision.candidate)]
        log.info("%s: %s (%s)", call.key, decision.candidate, decision.reason)
        if decision.cacheable:
            doubt = Doubt.of(decision.findings, call.named, doubt.calls if doubt else 1)
            winner.take(config, computed(at), doubt, self.cache)
        if decision.times:
            self._report(decision, kernel_call, winner.slot, time.time() - began)
        return config

    def _report(self, decision: KernelDecision, kernel_call: KernelCall, slot: Slot, seconds: float) -> None:
        """Notes a search where Triton does."""
        times, pairs = (
            decision.times or {},
            zip(kernel_call.sample.configs, map(str, kernel_call.candidates), strict=True),
        )
        self.study, self.bench_time = decision.study, seconds
        self.configs_timings = {config: [times[name] / 1e3] * 3 for config, name in pairs if name in times}
        if triton.knobs.autotuning.print:
            print(f"tconv.autotune, {kernel_call.key}: {decision.candidate} ({decision.reason})")
        if listener := getattr(triton.knobs.autotuning, "listener", None):
            *_, jitted, _ = source.layers_of(self.fn)
            timings = {"configs_timings": self.configs_timings, "duration": seconds, "cache_hit": False}
            listener(fn=jitted, key=slot.key, best_config=slot.config, **timings)

    def _compiled(self, grid: LaunchGrid, arguments: Sequence[object], keywords: dict[str, object]) -> object:
        """Runs nothing. Gives the binary of the key's winner, or else compiles all and gives the first."""
        compiled = functools.partial(self.fn.run, *arguments, grid=grid, warmup=True, **keywords)
        call, fit = self._call(grid, arguments, keywords), []
        held = self.cache.get(filing.tritons_key(self.spec, self.keys, call.named))
        for config in [held] if held else call.configs:
            with contextlib.suppress(triton.TritonError):
                compiled(**config.all_kwargs())
                fit.append(config)
        self.best_config = config = (fit or call.configs)[0]
        return compiled(**config.all_kwargs())

    def _spec(self) -> AutotuneSpec:
        """With what has been assigned to Triton's attributes since."""
        hooks = {
            name: getattr(self, name)
            for name, hook in self._first_hooks.items()
            if getattr(self, name) is not hook
        }
        return dataclasses.replace(
            self.spec,
            function=self.fn,
            keys=[name for name in self.keys if name in self.arg_names],
            reset_to_zero=self.reset_to_zero,
            restore_value=self.restore_value,
            do_bench=vars(self).get("do_bench", self._do_bench),
            **hooks,
        )

    def _warn(self, topic: str, message: str) -> None:
        if topic in self._said:
            log.info("%s", message)
        else:
            self._said.add(topic)
            warnings.warn(message, stacklevel=2)


dynamo_api.never_compile(Autotuned.run)
_run_eagerly = torch_api.without_dynamo(Autotuned.run)
