"""Where another process finds a kernel and its hooks: jitted functions and lambdas do not pickle."""

import importlib
import sys
from typing import Any

import triton

from tconv.launch.triton_api.binding import TIMER_ATTRIBUTES
from tconv.ops.user_kernel import source

Locator = tuple[str | int, ...]
"""A module's name, then attributes and indexes."""

SCRIPTS = ("__main__", "__mp_main__")
"""To import one of these would run the program."""

OUT_OF_REACH = "is defined in __main__ or inside a function, where no other process can import it"


def locators_in(module: str) -> dict[int, Locator]:
    """By `id`, those of a module's kernels, and of the hooks of those that have an autotuner."""
    found: dict[int, Locator] = {}
    if module in SCRIPTS or module not in sys.modules:
        return found
    for name, value in list(getattr(sys.modules[module], "__dict__", {}).items()):
        # `isinstance` would wake an object that stands for a lazy import.
        is_kernel = issubclass(type(value), triton.KernelInterface)
        for depth, layer in enumerate(source.layers_of(value) if is_kernel else ()):
            parts: list[Locator] = [()]
            if isinstance(layer, triton.runtime.Autotuner):
                parts += [
                    (own,) for own in ("pre_hook", "post_hook", *TIMER_ATTRIBUTES) if own in vars(layer)
                ]
                parts += [("configs", at, "pre_hook") for at in range(len(layer.configs))]
            for part in parts:
                if (held := _follow(layer, part)) is not None:
                    found.setdefault(id(held), (module, name, *["fn"] * depth, *part))
    return found


def locate(kernel: source.Jitted) -> Locator | None:
    """One module may give an autotuner to another's kernel."""
    for module in (source.function_of(kernel).__module__, *list(sys.modules)):
        if locator := locators_in(module).get(id(kernel)):
            return locator
    return None


def resolve(locator: Locator) -> Any:
    """Imports its module."""
    return _follow(importlib.import_module(str(locator[0])), locator[1:])


def _follow(value: Any, steps: Locator) -> object:
    for step in steps:
        value = value[step] if isinstance(step, int) else getattr(value, step)
    return value
