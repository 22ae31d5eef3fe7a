"""One call of a decorated kernel, which can be tried with any of its configs."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import triton

from tconv.errors import KernelError
from tconv.hardware import gpu
from tconv.launch.triton_api import ttir
from tconv.ops.user_kernel import source
from tconv.ops.user_kernel.arguments import Arguments
from tconv.ops.user_kernel.effects import Effects
from tconv.ops.user_kernel.spec import AutotuneSpec

LaunchGrid = tuple[int, ...] | Callable[[dict[str, Any]], tuple[int, ...]]

NO_MEMORY = "there is too little free memory for copies of its tensors"

_MOST_REASON = 600


@dataclasses.dataclass(eq=False)
class Sample:
    spec: AutotuneSpec
    configs: Sequence[triton.Config]
    arguments: Arguments
    positional: int
    """How many of the arguments were passed by position."""
    grids: Sequence[LaunchGrid | str]
    """For each config its grid, or why it has none."""
    obstacle: str | None = None
    """Why nothing can be checked. Configs are then timed on the caller's tensors."""
    known_effects: dict[int, Effects] = dataclasses.field(default_factory=dict)

    def effects(self, number: int) -> Effects:
        """Compiles the config, and raises KernelError if that fails."""
        if number not in self.known_effects:
            kernel = None
            if source.has_readable_ir(self.spec.function, [self.configs[number]]):
                # A hook may set what is compiled, such as a descriptor's block shape.
                arguments = self.arguments.within(self.arguments.copies(self.hooked_tensors(number)))
                with self.hooked(number, arguments):
                    binary = self.run(number, arguments, warmup=True)
                kernel = ttir.read(binary)
            self.known_effects[number] = (
                self._effects_in(kernel) if kernel else Effects.assumed(self.arguments.places)
            )
        if self.known_effects[number].has_addresses and self.spec.isolate:
            raise KernelError("it reaches memory by its address, which isolate=True cannot take along")
        return self.known_effects[number]

    def _effects_in(self, kernel: ttir.IrKernel) -> Effects:
        """A tensor that a heuristic gives may be any of the arguments."""
        names, heuristics = self.arguments.places, dict(source.heuristics_of(self.spec.function))
        computed = [name for name in kernel.pointers if name.partition("[")[0] in heuristics]
        effects = Effects.of(kernel, [*names, *computed])
        if any(
            name in names and self.arguments.leads_elsewhere(name, offset) for name, offset in effects.offsets
        ):
            effects = effects._replace(has_addresses=True, escapes_copies=True)
        return Effects.assumed(names)._replace(escapes_copies=effects.escapes_copies) if computed else effects

    def is_tried_in_place(self, number: int) -> bool:
        return self.effects(number).escapes_copies or self.obstacle is not None

    def hooked_tensors(self, number: int) -> frozenset[str]:
        """Those that the hooks may change: there is no telling which, if there is a hook."""
        # A config's own is meant for the caller's tensors, so it may have them if there is no other way.
        has_own = self.configs[number].pre_hook and self.obstacle != NO_MEMORY
        has_hooks = has_own or self.spec.pre_hook or self.spec.post_hook
        return frozenset(self.arguments.places if has_hooks else ())

    def changed_tensors(self, number: int) -> frozenset[str]:
        """Those that a trial may change."""
        named = self.arguments.places.keys() & set(self.spec.reset_to_zero)
        return self.hooked_tensors(number).union(self.effects(number).outputs, named)

    @contextlib.contextmanager
    def hooked(self, number: int, arguments: dict[str, Any]) -> Iterator[None]:
        """The hooks that Triton runs round a trial's launch. A failure raises KernelError."""
        config, whole = self.configs[number], arguments | self.configs[number].all_kwargs()
        after = self.spec.post_hook or (lambda arguments, exception: None)
        try:
            for hook in filter(None, (config.pre_hook, self.spec.pre_hook)):
                hook(whole)
            try:
                yield
            except Exception as error:
                after(whole, exception=error)
                raise
            after(whole, exception=None)
        except Exception as error:
            if gpu.is_crash(error) or isinstance(error, (KernelError, torch.OutOfMemoryError, OSError)):
                raise
            raise KernelError(reason_of(error)) from error

    def run(self, number: int, arguments: dict[str, Any], warmup: bool = False) -> object:
        if isinstance(grid := self.grids[number], str):
            raise KernelError(grid)
        pairs = list(arguments.items())
        keywords = dict(pairs[self.positional :], **self.configs[number].all_kwargs())
        positional = [value for _, value in pairs[: self.positional]]
        return self.spec.function.run(*positional, grid=grid, warmup=warmup, **keywords)

    def with_fixed_grids(self) -> "Sample":
        """For a worker: a grid's function is mostly a closure, which does not pickle."""
        named = self.arguments.within({})
        grids = map(functools.partial(self._fixed, named), self.configs, self.grids)
        return dataclasses.replace(self, grids=list(grids))

    def _fixed(
        self, named: Mapping[str, object], config: triton.Config, grid: LaunchGrid | str
    ) -> LaunchGrid | str:
        if not callable(grid):
            return grid
        function = source.function_of(self.spec.function)
        whole, parameters = {**named, **config.all_kwargs()}, inspect.signature(function).parameters.values()
        try:
            for name, heuristic in source.heuristics_of(self.spec.function):
                whole[name] = heuristic(dict(whole))
            return tuple(
                map(int, grid({param.name: whole.get(param.name, param.default) for param in parameters}))
            )
        except Exception as error:
            return f"its grid fails: {reason_of(error)}"


def reason_of(error: BaseException) -> str:
    """Triton's errors quote the source, and keep the cause at the end of a chain."""
    while error.__cause__:
        error = error.__cause__
    words = " ".join((getattr(error, "error_message", None) or str(error)).split())
    return f"{type(error).__name__}: {words}".removesuffix(": ")[:_MOST_REASON]
