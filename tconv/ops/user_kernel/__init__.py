"""`tconv.autotune`: the tuner, the check and the cache for any Triton kernel."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tconv.ops.user_kernel import keys  # noqa: F401 (has the cache know these entries)

if TYPE_CHECKING:
    import triton

    from tconv.ops.user_kernel.kernel import Autotuned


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
    `reference(arguments)` returns the expected tensors by name; without it, the configs are compared with
    each other. `rtol` and `atol` replace the tolerances that follow the kernel's precision.
    `bucket` names the keys that are rounded up to powers of two. `trials` bounds a search; by default a list
    is tried in full, and a product gets 48.
    `isolate` runs trials in another process, where a crash or a hang of `timeout` seconds costs one trial.
    """
    from tconv.ops.user_kernel import space  # Imports Triton.
    from tconv.ops.user_kernel.kernel import Autotuned
    from tconv.ops.user_kernel.spec import AutotuneSpec

    if warmup is not None or rep is not None or use_cuda_graph:
        message = "warmup, rep and use_cuda_graph are deprecated in Triton, and tconv's timer ignores them"
        warnings.warn(message, DeprecationWarning, stacklevel=2)
    every, home = space.configs_of(configs, legal), sys._getframe(1).f_globals.get("__name__", "")
    pruners = space.pruners_for(len(every), prune_configs_by)

    def decorate(function: "triton.JITFunction") -> Autotuned:
        spec = AutotuneSpec(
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
            is_product=isinstance(configs, Mapping),
        )
        return Autotuned(spec.checked(len(every) > 1), every, pruners, cache_results)

    return decorate
