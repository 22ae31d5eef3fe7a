"""`tconv.autotune`: the tuner, the check and the cache for any Triton kernel."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tconv.autotuning import keys  # noqa: F401 (has the cache know these entries)

if TYPE_CHECKING:
    import triton

    from tconv.autotuning.kernel import Autotuned


def autotune(
    configs: "Sequence[triton.Config] | Mapping[str, Sequence[object]]",
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    legal: Callable[[dict[str, Any]], bool] | None = None,
    reference: Callable[[dict[str, Any]], Mapping[str, Tensor]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    bucket: Sequence[str] = (),
    trials: int | None = None,
    isolate: bool = False,
    timeout: float = 120.0,
) -> "Callable[[triton.JITFunction], Autotuned]":
    """`triton.autotune`, but it searches, rejects wrong configs, and keeps its winners in tconv's cache.

    `configs` may also be a dict of lists, which stands for their product. `legal(config)` filters them.
    `reference(arguments)` returns the expected tensors by name; without it, the first config that runs is
    the reference. `rtol` and `atol` replace the tolerances that follow the dtypes.
    `bucket` names the keys that are rounded up to powers of two. `trials` bounds a search; the default is 48.
    `isolate` runs trials in another process, where a crash or a hang of `timeout` seconds costs one trial.
    """
    from tconv.autotuning.kernel import Autotuned  # Imports Triton.
    from tconv.autotuning.recipe import Recipe
    from tconv.autotuning.space import Space

    if warmup is not None or rep is not None or use_cuda_graph:
        message = "warmup, rep and use_cuda_graph are deprecated in Triton, and tconv's timer ignores them"
        warnings.warn(message, DeprecationWarning, stacklevel=2)
    space, home = Space(configs, legal, prune_configs_by), sys._getframe(1).f_globals.get("__name__", "")

    def decorate(function: "triton.JITFunction") -> Autotuned:
        recipe = Recipe(
            function,
            keys=key,
            bucket=bucket,
            reset_to_zero=reset_to_zero or (),
            restore_value=restore_value or (),
            pre_hook=pre_hook,
            post_hook=post_hook,
            do_bench=do_bench,
            reference=reference,
            rtol=rtol,
            atol=atol,
            trials=trials,
            isolate=isolate,
            timeout=timeout,
            home=home,
        )
        return Autotuned(recipe.checked(), space)

    return decorate
