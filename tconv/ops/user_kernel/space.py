"""The configs of a decorated kernel: from a list or a product."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import triton

from tconv import memos
from tconv.cache.entry import Value
from tconv.errors import ArgumentError
from tconv.ops.user_kernel.source import text_of

MOST_CONFIGS = 100_000
OPTIONS = tuple(inspect.signature(triton.Config).parameters)[1:]


def configs_of(
    configs: Iterable[triton.Config] | Mapping[str, Iterable[object]] | None,
    legal: Callable[[dict[str, Any]], bool] | None,
) -> list[triton.Config]:
    every = _product(configs) if isinstance(configs, Mapping) else _listed(configs)
    if legal is None:
        # As in Triton, a config that is added to the caller's list later on counts too.
        return configs if isinstance(configs, list) and configs else every
    if not (kept := [config for config in every if legal(config.all_kwargs())]):
        raise ArgumentError(f"legal refuses all {len(every)} configs")
    return kept


def pruners_for(count: int, prune_configs_by: Mapping[str, Any] | None) -> dict[str, Any]:
    """With a `top_k` that keeps one config at least, which Triton sees to only from 3.9 on."""
    pruners = dict(prune_configs_by or {})
    if pruners.get("perf_model"):
        top_k = 1.0 if pruners.get("top_k") is None else pruners["top_k"]
        if not (isinstance(top_k, int) or (isinstance(top_k, float) and top_k <= 1)):
            raise ArgumentError(
                f"top_k must be a number of configs, or a share of at most 1.0, not {top_k!r}"
            )
        pruners["top_k"] = top_k if (top_k * count if isinstance(top_k, float) else top_k) >= 1 else 1
    return pruners


def stored_form(config: triton.Config) -> dict[str, Value]:
    """A config as an entry and a study hold it. It only ever picks one of the kernel's own configs."""
    return {name: _stored(value) for name, value in config.all_kwargs().items()}


def _stored(value: object) -> Value:
    plain = memos.plain(value)
    return plain if isinstance(plain, (int, float, str)) and not _is_extreme(plain) else text_of(value)


def _is_extreme(value: float | str) -> bool:
    return not isinstance(value, str) and not abs(value) < 2**63


def _listed(configs: Iterable[triton.Config] | None) -> list[triton.Config]:
    if isinstance(configs, (triton.Config, str)) or not isinstance(configs or [], Iterable):
        raise ArgumentError(f"configs must be a list of triton.Config or a dict of lists, not {configs!r}")
    every = list(itertools.islice(configs or (), MOST_CONFIGS + 1)) or [triton.Config({})]
    _require_few(len(every))
    for config in every:
        if not isinstance(config, triton.Config):
            raise ArgumentError(
                f"configs must be a list of triton.Config or a dict of lists, but holds {config!r}"
            )
    return every


def _product(axes: Mapping[str, Iterable[object]]) -> list[triton.Config]:
    lists = {}
    for name, values in axes.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        lists[name] = list(itertools.islice(values, MOST_CONFIGS + 1)) if is_list else []
        if not lists[name]:
            raise ArgumentError(f"configs[{name!r}] must be a list of one value or more, not {values!r}")
    _require_few(math.prod(map(len, lists.values())))
    rows = (dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values()))
    return [
        triton.Config(
            {name: value for name, value in row.items() if name not in OPTIONS},
            **{name: value for name, value in row.items() if name in OPTIONS},
        )
        for row in rows
    ]


def _require_few(count: int) -> None:
    if count > MOST_CONFIGS:
        raise ArgumentError(f"configs has more than the limit of {MOST_CONFIGS:,} members")
