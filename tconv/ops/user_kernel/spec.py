"""What the decorator was told about a kernel, apart from its configs."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from tconv.errors import ArgumentError
from tconv.ops.user_kernel import source
from tconv.tuning.tuner import MEASURED_TRIALS


@dataclasses.dataclass(frozen=True)
class AutotuneSpec:
    """`tconv.autotune` says what the fields mean."""

    function: source.Jitted
    keys: Sequence[str]
    bucket: Sequence[str]
    reset_to_zero: Sequence[str]
    restore_value: Sequence[str]
    pre_hook: Callable[..., object] | None
    post_hook: Callable[..., object] | None
    do_bench: Callable[..., Any] | None
    reference: Callable[[dict[str, Any]], Mapping[str, Tensor]] | None
    rtol: float | None
    atol: float | None
    trials: int | None
    isolate: bool
    timeout: float
    home: str
    """The module in which the decorator was called."""
    is_product: bool
    """Whether the configs were given as a dict of lists."""

    @property
    def name(self) -> str:
        return source.function_of(self.function).__name__

    def trials_among(self, count: int) -> int:
        """A list is tried in full, as Triton would try it."""
        return self.trials or (MEASURED_TRIALS if self.is_product else count)

    def checked(self, has_choice: bool) -> "AutotuneSpec":
        """Triton uses `reset_to_zero` and `restore_value` only if there is a choice of configs."""
        if not source.is_jitted(self.function):
            raise ArgumentError(f"tconv.autotune goes above @triton.jit, and {self.function!r} is not jitted")
        keys, bucket = _names("key", self.keys), _names("bucket", self.bucket)
        zeroed, restored = (
            _names("reset_to_zero", self.reset_to_zero),
            _names("restore_value", self.restore_value),
        )
        parameters = self.function.arg_names
        if unknown := [name for name in bucket if name not in keys]:
            raise ArgumentError(f"bucket names {unknown[0]!r}, which is not among the keys {list(keys)}")
        used = (*zeroed, *restored) if has_choice and not self.pre_hook else ()
        if unknown := [name for name in (*bucket, *used) if name not in parameters]:
            raise ArgumentError(
                f"{self.name} has no parameter {unknown[0]!r}; it has {', '.join(parameters)}"
            )
        if unknown := [name for name in keys if name not in parameters]:  # Triton lets these pass.
            warnings.warn(
                f"{self.name} has no parameter {unknown[0]!r}, so that key is ignored", stacklevel=3
            )
        if self.trials is not None and not (_is_number(self.trials, numbers.Integral) and self.trials >= 1):
            raise ArgumentError(f"trials must be a whole number of at least 1, not {self.trials!r}")
        if not (_is_number(self.timeout, numbers.Real) and 0 < self.timeout <= 2**21):
            raise ArgumentError(f"timeout must be a number of seconds, up to 24 days, not {self.timeout!r}")
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (_is_number(value, numbers.Real) and 0 <= value < math.inf):
                raise ArgumentError(f"{name} must be a number of at least 0, not {value!r}")
        for name in ("pre_hook", "post_hook", "do_bench", "reference"):
            if not ((hook := getattr(self, name)) is None or callable(hook)):
                raise ArgumentError(f"{name} must be a function, not a {type(hook).__name__}")
        keys, zeroed, restored = (
            tuple(name for name in names if name in parameters) for names in (keys, zeroed, restored)
        )
        return dataclasses.replace(
            self, keys=keys, bucket=bucket, reset_to_zero=zeroed, restore_value=restored
        )

    def zero(self, arguments: dict[str, Any]) -> None:
        for name in () if self.pre_hook else self.reset_to_zero:
            if arguments.get(name) is not None:
                arguments[name].detach().zero_()


def _names(argument: str, given: object) -> tuple[str, ...]:
    """A lone name is taken too: `key=("n")` is common, and runs under Triton."""
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"{argument} must be a list of parameters' names, not {given!r}")
    return tuple(dict.fromkeys(map(str, names)))


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
