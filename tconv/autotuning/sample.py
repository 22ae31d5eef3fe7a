"""One call of a decorated kernel, which can be tried with any of its configs."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

from tconv.autotuning import source
from tconv.autotuning.arguments import Arguments
from tconv.autotuning.recipe import Recipe
from tconv.errors import KernelError
from tconv.hardware import gpu

LaunchGrid = tuple[int, ...] | Callable[[dict[str, Any]], tuple[int, ...]]

_MOST_REASON = 600


@dataclasses.dataclass(eq=False)
class Sample:
    recipe: Recipe
    configs: Sequence[triton.Config]
    arguments: Arguments
    positional: int
    """How many of the arguments were passed by position."""
    grids: Sequence[LaunchGrid | str]
    """For each config its grid, or why it has none."""

    def launch(self, number: int, arguments: dict[str, Any]) -> None:
        """One trial's launch, with the hooks that Triton runs round it. A failure raises KernelError."""
        recipe, config, grid = self.recipe, self.configs[number], self.grids[number]
        if isinstance(grid, str):
            raise KernelError(grid)
        whole, names = arguments | config.all_kwargs(), list(arguments)
        keywords = {name: whole[name] for name in whole if name not in names[: self.positional]}
        after = recipe.post_hook or (lambda arguments, exception: None)
        try:
            for hook in filter(None, (config.pre_hook, recipe.pre_hook)):
                hook(whole)
            try:
                recipe.function[grid](*(whole[name] for name in names[: self.positional]), **keywords)
            except Exception as error:
                after(whole, exception=error)
                raise
            after(whole, exception=None)
        except Exception as error:
            if gpu.is_crash(error) or isinstance(error, (torch.OutOfMemoryError, OSError)):
                raise
            raise KernelError(reason_of(error)) from error

    def with_fixed_grids(self) -> "Sample":
        """For a worker: a grid's function is mostly a closure, which does not pickle."""
        named = self.arguments.within(self.arguments.memories)
        grids = map(functools.partial(self._fixed, named), self.configs, self.grids)
        return dataclasses.replace(self, grids=list(grids))

    def _fixed(
        self, named: Mapping[str, object], config: triton.Config, grid: LaunchGrid | str
    ) -> LaunchGrid | str:
        if not callable(grid):
            return grid
        function = source.function_of(self.recipe.function)
        whole, parameters = {**named, **config.all_kwargs()}, inspect.signature(function).parameters.values()
        try:
            for name, heuristic in source.heuristics_of(self.recipe.function):
                whole[name] = heuristic(dict(whole))
            return tuple(map(int, grid({own.name: whole.get(own.name, own.default) for own in parameters})))
        except Exception as error:
            return f"its grid fails: {reason_of(error)}"


def reason_of(error: BaseException) -> str:
    """Triton's errors quote the source, and keep the cause at the end of a chain."""
    while error.__cause__:
        error = error.__cause__
    words = " ".join((getattr(error, "error_message", None) or str(error)).split())
    return f"{type(error).__name__}: {words}".removesuffix(": ")[:_MOST_REASON]
