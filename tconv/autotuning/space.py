"""The configs of a decorated kernel: from a list or a product, and pruned for a call as in Triton."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import triton

from tconv import memos
from tconv.autotuning.source import text_of
from tconv.cache.entry import Value
from tconv.errors import ArgumentError

MOST_CONFIGS = 100_000

_OPTIONS = tuple(inspect.signature(triton.Config).parameters)[1:]
_PRUNERS = ("early_config_prune", "perf_model", "top_k")


class Space:
    def __init__(
        self,
        configs: Iterable[triton.Config] | Mapping[str, Iterable[object]] | None,
        legal: Callable[[dict[str, Any]], bool] | None,
        prune_configs_by: Mapping[str, Any] | None,
    ) -> None:
        every = _product(configs) if isinstance(configs, Mapping) else _listed(configs)
        self.configs = [config for config in every if legal is None or legal(config.all_kwargs())]
        if not self.configs:
            raise ArgumentError(f"legal refuses all {len(every)} configs")
        self._early, self._model, top_k = map((prune_configs_by or {}).get, _PRUNERS)
        top_k = 1.0 if top_k is None else top_k
        if not (isinstance(top_k, int) or (isinstance(top_k, float) and top_k <= 1)):
            raise ArgumentError(
                f"top_k must be a number of configs, or a share of at most 1.0, not {top_k!r}"
            )
        self._top_k = max(int(len(self.configs) * top_k) if isinstance(top_k, float) else top_k, 1)

    def pruned(self, positional: dict[str, object], keywords: dict[str, object]) -> Sequence[triton.Config]:
        """`configs` itself if there is nothing to prune by."""
        configs, model = self.configs, self._model
        if (
            self._early
            and len(configs) > 1
            and not (configs := list(self._early(configs, positional, **keywords) or ()))
        ):
            raise ArgumentError("early_config_prune has left no config")
        if model and len(configs) > self._top_k:
            ranked = sorted(
                configs, key=lambda config: model(**positional, **keywords, **config.all_kwargs())
            )
            return ranked[: self._top_k]
        return configs


def stored_form(config: triton.Config) -> dict[str, Value]:
    """A config as an entry and a study hold it. It only ever picks one of the kernel's own configs."""
    return {name: _stored(value) for name, value in config.all_kwargs().items()}


def _stored(value: object) -> Value:
    own = memos.plain(value)
    return own if isinstance(own, (int, float, str)) and not _is_extreme(own) else text_of(value)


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
            {name: value for name, value in row.items() if name not in _OPTIONS},
            **{name: value for name, value in row.items() if name in _OPTIONS},
        )
        for row in rows
    ]


def _require_few(count: int) -> None:
    if count > MOST_CONFIGS:
        raise ArgumentError(f"configs has more than the limit of {MOST_CONFIGS:,} members")
