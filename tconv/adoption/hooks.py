"""Puts tconv into Triton's classes, so that it reaches every kernel, whenever that was imported.

An autotuner comes by `Autotuner.run`. A plain kernel comes by `kernel[grid]`, which no autotuner calls.
"""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton
from torch.compiler import is_dynamo_compiling
from triton import JITFunction, KernelInterface
from triton.runtime import Autotuner, Heuristics

from tconv import dynamo_api, memos, settings
from tconv.adoption import kernels, report, run_settings
from tconv.adoption.kernels import Adopted, Plain
from tconv.adoption.recorder import Observer
from tconv.adoption.scope import Scope
from tconv.cache.store import open_store
from tconv.launch.triton_api import binding
from tconv.ops.user_kernel import source, traced
from tconv.ops.user_kernel.kernel import Autotuned
from tconv.ops.user_kernel.sample import LaunchGrid
from tconv.ops.user_kernel.selection import Choice, Selection
from tconv.ops.user_kernel.widening import AXES

_UNSEEN = (None, None)
_NO_CHOICE = "it has one config; `tconv tune --wider` searches more for a recording"


class _Adoption:
    """Another library may have wrapped its hooks since. After `close` they pass every call on."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self._is_open = scope, True
        # By `id`. Each holds its kernel, so no other can take that.
        self._kernels: dict[int, tuple[object, Adopted | None]] = {}
        self._plain: dict[tuple[object, ...], Plain] = {}
        self._binaries: dict[tuple[object, ...], Any] = {}
        self._passed_on: dict[int, tuple[object, object]] = {}
        """The kernels that have no choice of launch options, with tconv's options under which that holds."""
        self._hooks = {
            (Autotuner, "run"): self._hook_of_autotuners(Autotuner.run),
            (JITFunction, "__getitem__"): self._hook_of_plain_kernels(JITFunction.__getitem__),
            (Heuristics, "__getitem__"): self._hook_of_plain_kernels(Heuristics.__getitem__),
        }
        self._replaced = {(owner, name): vars(owner).get(name) for owner, name in self._hooks}
        for (owner, name), hook in self._hooks.items():
            setattr(owner, name, hook)

    def forget(self) -> None:
        for _, adopted in list(self._kernels.values()):
            if adopted:
                adopted.withdraw()
        self._kernels.clear()
        self._plain.clear()
        self._binaries.clear()
        self._passed_on.clear()

    def close(self) -> None:
        self._is_open = False
        self.forget()
        for (owner, name), hook in self._hooks.items():
            if vars(owner).get(name) is hook:
                if (before := self._replaced[owner, name]) is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)

    def selection_of(self, kernel: Any, keywords: Mapping[str, object]) -> Adopted | None:
        _, adopted = self._kernels.get(id(kernel)) or self._meet(kernel)
        if not (keywords and isinstance(adopted, Plain)):
            return adopted
        key = (adopted, *map(keywords.get, AXES))
        return self._plain.get(key) or memos.remember(
            self._plain, key, Plain(kernel, keywords, self.scope.bucket_of(kernel.fn))
        )

    def _meet(self, kernel: Any) -> tuple[object, Adopted | None]:
        adopted, function = None, source.function_of(kernel)
        if self._is_open and not isinstance(kernel, Autotuned):
            if reason := self.scope.why_not(function) or kernels.why_not(kernel):
                report.left(kernel, reason)
            else:
                bucket = self.scope.bucket_of(function)
                adopted = (
                    Adopted(kernel, bucket) if isinstance(kernel, Autotuner) else Plain(kernel, {}, bucket)
                )
                if not adopted.attempt(adopted.has_choice):
                    report.left(kernel, _NO_CHOICE)
        with memos.lock_for(_Adoption):  # Two threads must not each take the other's winners for the user's.
            return self._kernels.get(id(kernel)) or memos.remember(
                self._kernels, id(kernel), (kernel, adopted)
            )

    def _hook_of_autotuners(self, previous: Callable[..., object]) -> Callable[..., object]:
        known, is_tritons = self._kernels, binding.is_tritons_run(previous)

        @functools.wraps(previous)
        def run(autotuner: Any, /, *arguments: object, **keywords: Any) -> object:
            if is_dynamo_compiling() or keywords.get("warmup", True) or "grid" not in keywords:
                return previous(autotuner, *arguments, **keywords)
            if adopted := (known.get(id(autotuner)) or self._meet(autotuner))[1]:
                own = keywords.copy()
                grid, _ = own.pop("grid"), own.pop("warmup")
                if not is_tritons:
                    return _beneath_a_wrapper(adopted, previous, grid, arguments, own)
                autotuner.nargs = dict(zip(autotuner.arg_names, arguments))  # noqa: B905 (the keyword is slow)
                if choice := adopted.attempt(adopted.choice, grid, arguments, own):
                    binary, autotuner.nargs = adopted.launch(choice, grid, arguments, own), None
                    return binary
            return previous(autotuner, *arguments, **keywords)

        dynamo_api.never_compile(run)
        return run

    def _hook_of_plain_kernels(self, previous: Callable[..., object]) -> Callable[..., object]:
        passed_on, current = self._passed_on, settings.current

        def with_grid(kernel: Any, grid: LaunchGrid) -> object:
            if is_dynamo_compiling() or passed_on.get(id(kernel), _UNSEEN)[0] is current():
                return previous(kernel, grid)
            inner = source.beneath_heuristics(kernel) if type(kernel) is Heuristics else kernel
            adopted = self.selection_of(inner, {}) if isinstance(inner, JITFunction) else None
            if adopted and adopted.attempt(adopted.has_choice):
                return functools.partial(self._launch_plain, kernel, grid)
            memos.remember(passed_on, id(kernel), (current(), kernel))
            return previous(kernel, grid)

        dynamo_api.never_compile(with_grid)
        return with_grid

    def _launch_plain(
        self, kernel: Any, grid: LaunchGrid, /, *arguments: object, **keywords: object
    ) -> object:
        """Heuristics count as the caller's own work, since torch.compile sees only the kernel beneath."""
        while type(kernel) is Heuristics:
            for name, heuristic in kernel.values.items():
                keywords[name] = heuristic(dict(zip(kernel.arg_names, arguments, strict=False), **keywords))
            kernel = kernel.fn
        if (first := self.selection_of(kernel, {})) is None:
            return kernel.run(*arguments, grid=grid, warmup=False, **keywords)
        assert isinstance(first, Plain)
        # Triton's `run` would bind the arguments a second time, which is half of what a launch costs.
        named, specialization, options = first.bind(*arguments, **keywords)
        kind = (first, settings.current(), binding.launch_state(), *specialization, str(options))
        if (binary := self._binaries.get(kind)) is not None and binding.only_launches(kernel):
            binary[(*(grid(named) if callable(grid) else grid), 1, 1)](*named.values())
            return binary
        plain, own = self.selection_of(kernel, keywords), first.own_keywords(keywords)
        if not (plain and (choice := plain.attempt(plain.choice, grid, arguments, own))):
            return kernel.run(*arguments, grid=grid, warmup=False, **keywords)
        binary, winner = plain.launch(choice, grid, arguments, own), choice[0]
        return (
            memos.remember(self._binaries, kind, binary)
            if winner and winner.config and not winner.doubt
            else binary
        )


dynamo_api.never_compile(_Adoption._launch_plain)


def _beneath_a_wrapper(
    adopted: Adopted,
    wrapper: Callable[..., object],
    grid: LaunchGrid,
    arguments: Sequence[object],
    keywords: dict[str, object],
) -> object:
    """Another library has replaced `run`, and has the last word. tconv answers where Triton would search."""
    autotuner = adopted.autotuner
    run = functools.partial(wrapper, autotuner, *arguments, grid=grid, warmup=False, **keywords)
    choose: Callable[[], Choice | None] = functools.partial(
        adopted.attempt, adopted.choice, grid, arguments, keywords
    )

    def prune(given: dict[str, object]) -> list[triton.Config]:
        del autotuner.prune_configs
        return [choice[1]] if (choice := choose()) else autotuner.prune_configs(given)

    with memos.lock_for(Selection):
        key = adopted.tritons_key(dict(zip(autotuner.arg_names, arguments, strict=False), **keywords))
        if key in autotuner.cache:
            if (choice := choose()) and choice[0]:  # Each of a key's binaries may have a winner of its own.
                autotuner.cache[key] = choice[0].slot.config = choice[1]
            return run()
        autotuner.prune_configs = prune
        try:
            return run()
        finally:
            vars(autotuner).pop("prune_configs", None)


_current: list[_Adoption] = []
_is_released = threading.Event()


def install(scope: Scope) -> None:
    open_store(settings.current().cache)  # A bad option is reported here, and not by a library's launch.
    Selection.observer = Observer()
    traced.take_over(_selection_of)
    if _current:
        _current[0].scope = scope
        _current[0].forget()
    else:
        _current.append(_Adoption(scope))


def install_for_run() -> None:
    """In a process of `tconv run`, unless the program has adopted or released by itself."""
    if not (_current or _is_released.is_set()) and (run := run_settings.current()):
        install(run.scope)


def remove() -> None:
    Selection.observer = None
    _is_released.set()
    if _current:
        _current.pop().close()


def _selection_of(kernel: KernelInterface, keywords: Mapping[str, object]) -> Selection | None:
    is_known = _current and isinstance(kernel, (Autotuner, JITFunction))
    return _current[0].selection_of(kernel, keywords) if is_known else None
