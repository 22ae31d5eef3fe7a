"""What `tconv.autotune` makes of a kernel."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import triton
from torch.compiler import is_dynamo_compiling

from tconv import dynamo_api, torch_api
from tconv.launch.triton_api import binding
from tconv.ops.user_kernel import traced
from tconv.ops.user_kernel.sample import LaunchGrid
from tconv.ops.user_kernel.selection import Selection
from tconv.ops.user_kernel.spec import AutotuneSpec

if TYPE_CHECKING:
    import optuna


class Autotuned(triton.runtime.Autotuner):
    """Launch it as `kernel[grid](...)`."""

    def __init__(
        self,
        spec: AutotuneSpec,
        configs: list[triton.Config],
        pruners: Mapping[str, Any],
        cache_results: bool,
    ) -> None:
        self.spec, self.selection = spec, Selection(self, self._spec)
        self.best_config: triton.Config | None = None
        """That of the latest call."""
        super().__init__(
            *(spec.function, spec.function.arg_names, configs, list(spec.keys)),
            *(spec.reset_to_zero, spec.restore_value, spec.pre_hook, spec.post_hook, pruners),
            do_bench=spec.do_bench,
            cache_results=cache_results,
        )
        self._first_hooks = {"pre_hook": self.pre_hook, "post_hook": self.post_hook}
        functools.update_wrapper(self, self.base_fn, updated=())  # type: ignore[arg-type]
        traced.take_over(_selection_of)

    @property
    def study(self) -> "optuna.Study | None":
        """That of this process's latest search."""
        return self.selection.study

    @property
    def configs(self) -> list[triton.Config]:
        return self._configs

    @configs.setter
    def configs(self, configs: list[triton.Config]) -> None:
        self._configs = configs
        self.selection.withdraw()

    def __getitem__(self, grid: LaunchGrid) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def run(
        self, /, *arguments: object, grid: LaunchGrid, warmup: bool = False, **keywords: object
    ) -> object:
        if is_dynamo_compiling():  # It reads this only where it has no GPU to take a kernel for.
            way_out = "for one graph, launch it inside a torch.library.custom_op"
            torch_api.break_graph(f"without a GPU, {self.spec.name} is launched outside the graph; {way_out}")
            return _run_eagerly(self, *arguments, grid=grid, warmup=warmup, **keywords)
        if warmup:
            return self._compiled(grid, arguments, keywords)
        selection = self.selection
        return selection.launch(selection.choice(grid, arguments, keywords), grid, arguments, keywords)

    def _compiled(self, grid: LaunchGrid, arguments: Sequence[object], keywords: dict[str, object]) -> object:
        """Runs nothing. Gives the binary of the key's winner, or else compiles all and gives the first."""
        compiled = functools.partial(self.fn.run, *arguments, grid=grid, warmup=True, **keywords)
        call, fit = self.selection.call(grid, arguments, keywords), []
        held = self.cache.get(self.selection.tritons_key(call.named))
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
            do_bench=binding.own_timer(self),
            **hooks,
        )


def _selection_of(kernel: object, keywords: Mapping[str, object]) -> Selection | None:
    return kernel.selection if isinstance(kernel, Autotuned) else None


dynamo_api.never_compile(Autotuned.run)
_run_eagerly = torch_api.without_dynamo(Autotuned.run)
