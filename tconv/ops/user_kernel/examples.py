"""The arguments of a traced launch: fake tensors, symbols and constants."""

import functools
import inspect
from typing import Any

import torch
import triton
from torch import Tensor

from tconv.ops.user_kernel import source
from tconv.ops.user_kernel.selection import Selection
from tconv.triton_tracing import SYMBOLS, TracedLaunch, guarded, hint_of


class Examples:
    """Only a whole number that is no `tl.constexpr` stays a symbol, as in torch's own trace of a kernel."""

    def __init__(self, launch: TracedLaunch) -> None:
        self.kernel, self._launch = launch.kernel, launch
        constants = {param.name for param in source.jit_of(launch.kernel).params if param.is_constexpr}

        def example(name: str, value: object) -> Any:
            value = launch.example_of(value)
            return value if isinstance(value, torch.SymInt) and name not in constants else guarded(value)

        names = launch.kernel.arg_names[: len(launch.arguments)]
        self.arguments = [example(*pair) for pair in zip(names, launch.arguments, strict=True)]
        self.keywords = {name: example(name, value) for name, value in launch.keywords.items()}
        self.named = dict(zip(names, self.arguments, strict=True)) | self.keywords
        self.traced = dict(zip(names, launch.arguments, strict=True)) | launch.keywords
        """The same, as the tracer holds them."""

    @functools.cached_property
    def is_dynamic(self) -> bool:
        return any(isinstance(value, SYMBOLS) for value in self.named.values())

    def configs_of(self, selection: Selection) -> list[triton.Config]:
        """The graph holds only for sizes at which the pruners leave the same."""
        return selection.pruned(None, self.arguments, selection.own_keywords(self.keywords))

    def constants_for(self, config: triton.Config) -> dict[str, Any]:
        """The kernel's other arguments: defaults, the config's and the heuristics'."""
        values = config.all_kwargs()
        for name, heuristic in source.heuristics_of(self.kernel):
            values[name] = guarded(self._launch.result_of(heuristic, self.traced | values))
            if isinstance(values[name], Tensor):
                raise TypeError(f"a heuristic gives a tensor for {name}")
        parameters = inspect.signature(source.function_of(self.kernel)).parameters.values()
        absent = (own for own in parameters if own.default is not own.empty and own.name not in self.named)
        return {own.name: own.default for own in absent} | values

    def stand_ins(self) -> tuple[list[object], dict[str, object]]:
        """Arguments and keywords on which Triton specializes as on the traced ones, with no memory."""
        keywords = {name: _stand_in(value) for name, value in self.keywords.items()}
        return [*map(_stand_in, self.arguments)], keywords


def _stand_in(value: object) -> object:
    if not isinstance(value, Tensor):
        return hint_of(value)
    shape, strides = ([*map(hint_of, sizes)] for sizes in (value.shape, value.stride()))
    empty = torch.empty(0, dtype=value.dtype, device="meta")
    return empty.set_(empty.untyped_storage(), hint_of(value.storage_offset()), shape, strides)
