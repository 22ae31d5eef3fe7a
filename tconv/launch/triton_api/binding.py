"""What Triton would specialize a kernel on, for arguments that it has not been given yet."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
import triton.testing
from triton.backends import backends
from triton.runtime.jit import create_function_from_signature

Binder = Callable[..., tuple[dict[str, Any], list[tuple[object, object]], dict[str, Any]]]
"""Takes a launch's arguments. Gives them by name, the type and hint of each, and the other keywords."""


def binder(function: Any, names: Collection[str] | None = None) -> Binder:
    """Triton's own, for these parameters of a `JITFunction` or for all. A missing one counts as None."""
    chosen = [param for param in function.params if names is None or param.name in names]
    parameters = [function.signature.parameters[param.name] for param in chosen]
    optional = [
        param.replace(default=None)
        if param.default is param.empty and param.kind != param.VAR_POSITIONAL
        else param
        for param in parameters
    ]
    backend = backends["amd" if torch.version.hip else "nvidia"].compiler
    return create_function_from_signature(inspect.Signature(optional), chosen, backend)


def launch_state() -> tuple[object, ...]:
    """What else decides which binary a launch gets."""
    device = triton.runtime.driver.active.get_current_device()
    return device, triton.knobs.runtime.debug, triton.knobs.compilation.instrumentation_mode


TIMER_ATTRIBUTES = ("do_bench", "_do_bench")
"""Where an `Autotuner` keeps a timer that was assigned to it, and the one that it was made with."""


def own_timer(autotuner: Any) -> Callable[..., Any] | None:
    """None if it has only Triton's default, which it notes at its first search."""
    assigned, given = map(vars(autotuner).get, TIMER_ATTRIBUTES)
    return given if assigned in (None, triton.testing.do_bench) else assigned


def is_tritons_run(run: object) -> bool:
    """Whether no one has replaced this method of an autotuner or a kernel. A wrapper may copy its name."""
    return getattr(run, "__globals__", {}).get("__name__") in (
        "triton.runtime.jit",
        "triton.runtime.autotuner",
    )


def only_launches(function: Any) -> bool:
    """Whether a warm `run` of a `JITFunction` calls no one else's code."""
    return not function.pre_run_hooks and is_tritons_run(function.run)


def has_own_bench(autotuner: Any) -> bool:
    """A subclass may so veto configs."""
    return type(autotuner)._bench is not triton.runtime.Autotuner._bench
