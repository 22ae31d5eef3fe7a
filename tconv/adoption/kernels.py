"""The selections of other people's kernels: of one with an autotuner, and of a plain `triton.jit` one."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import triton

from tconv import settings
from tconv.adoption import report
from tconv.errors import TransientError
from tconv.hardware import gpu
from tconv.launch.triton_api.binding import Binder, binder, has_own_bench, own_timer
from tconv.ops.user_kernel import filing, source
from tconv.ops.user_kernel.choosing import KernelDecision
from tconv.ops.user_kernel.sample import reason_of
from tconv.ops.user_kernel.selection import Call, Selection
from tconv.ops.user_kernel.spec import AutotuneSpec
from tconv.ops.user_kernel.widening import AXES
from tconv.tuning.tuner import TIMEOUT_SECONDS

log = logging.getLogger("tconv")

_Result = TypeVar("_Result")


class Adopted(Selection):
    is_adopted = True

    def __init__(self, autotuner: Any, bucket: Collection[str]) -> None:
        super().__init__(autotuner, functools.partial(_spec_of, autotuner, bucket))

    def tritons_key(self, named: Mapping[str, object]) -> tuple[object, ...]:
        """Never rounded, since the library or Triton may fill the cache too."""
        return filing.tritons_key(dataclasses.replace(self.spec(), bucket=()), named)

    def attempt(self, step: Callable[..., _Result], *arguments: object) -> _Result | None:
        """Triton then does what it would have done, unless the user has asked for errors."""
        try:
            return step(*arguments)
        except Exception as error:
            if gpu.is_crash(error) or (options := settings.current()).strict or options.on_miss == "error":
                raise
            report.left(self.autotuner, reason := reason_of(error))
            self.warn("left", f"tconv leaves {self.autotuner.base_fn.__name__} to Triton: {reason}")
            return None

    def pinned(self) -> None:
        if "left" not in self._said:  # Or else Triton has just put it there.
            report.left(self.autotuner, "its config was in the autotuner's cache already")

    def untuned(self, call: Call, decision: KernelDecision) -> None:
        raise TransientError(decision.reason)

    def say(self, message: str) -> None:
        """A program may turn warnings into errors."""
        log.warning("%s", message.replace("pass a `reference`", "exclude the kernel"))


class Plain(Adopted):
    """A kernel with the launch options that one caller gives it, as its only config."""

    def __init__(self, function: Any, options: Mapping[str, object], bucket: Collection[str]) -> None:
        config = triton.Config({}, num_ctas=None, **{name: options.get(name) for name in AXES})
        constants = [param.name for param in function.params if param.is_constexpr]
        super().__init__(
            triton.runtime.Autotuner(function, function.arg_names, [config], constants, None, None), bucket
        )

    @property
    def kernel(self) -> source.Jitted:
        return self.autotuner.fn

    @functools.cached_property
    def bind(self) -> Binder:
        return binder(self.kernel)

    def own_keywords(self, keywords: dict[str, object]) -> dict[str, object]:
        return {name: value for name, value in keywords.items() if name not in AXES}


def why_not(kernel: Any) -> str | None:
    """Why an autotuner or a plain kernel cannot be adopted."""
    is_plain = not isinstance(kernel, triton.runtime.Autotuner)
    if source.is_interpreted(kernel):
        return "it runs in Triton's interpreter"
    if not isinstance(
        inner := source.beneath_heuristics(kernel if is_plain else kernel.fn), triton.JITFunction
    ):
        return f"a {type(inner).__name__} stands between its autotuner and triton.jit"
    if not is_plain and has_own_bench(kernel):
        return f"its {type(kernel).__name__} judges configs in its own way"
    if is_plain and (taken := [name for name in AXES if name in kernel.arg_names]):
        return f"it has no autotuner, and takes {taken[0]} as a parameter"
    return None


def _spec_of(autotuner: Any, bucket: Collection[str]) -> AutotuneSpec:
    """Triton lets names pass that are none of the kernel's."""
    keys, zeroed, restored = (
        tuple(dict.fromkeys(name for name in names if name in autotuner.arg_names))
        for names in (autotuner.keys, autotuner.reset_to_zero, autotuner.restore_value)
    )
    return AutotuneSpec(
        autotuner.fn,
        keys=keys,
        bucket=tuple(key for key in keys if key in bucket),
        reset_to_zero=zeroed,
        restore_value=restored,
        pre_hook=autotuner.pre_hook if autotuner.user_defined_pre_hook else None,
        post_hook=autotuner.post_hook if autotuner.user_defined_post_hook else None,
        do_bench=own_timer(autotuner),
        reference=None,
        rtol=None,
        atol=None,
        trials=None,
        isolate=False,
        timeout=TIMEOUT_SECONDS,
        home=autotuner.base_fn.__module__,
        is_product=False,
    )
