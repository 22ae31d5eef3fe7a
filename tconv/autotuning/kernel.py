"""A decorated kernel, and the way of its calls."""

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import triton
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tconv import memos, settings, torch_api
from tconv.autotuning import choosing, source
from tconv.autotuning.arguments import Arguments, tensors_in
from tconv.autotuning.keys import KernelBucket, KernelIdentity, KernelKey
from tconv.autotuning.recipe import Recipe
from tconv.autotuning.sample import LaunchGrid, Sample
from tconv.autotuning.space import Space, stored_form
from tconv.autotuning.task import Dossier
from tconv.cache.store import digest
from tconv.errors import ArgumentError
from tconv.launch.sizes import next_power_of_2

if TYPE_CHECKING:
    import optuna

log = logging.getLogger("tconv")

_SCALARS = frozenset([int, float, bool, str, type(None)])
_WAY_OUT = (
    "a kernel under tconv.autotune is launched outside the graph; for one whole graph, launch it inside a "
    "torch.library.custom_op"
)

Winner = tuple[triton.Config, dict[str, object]]
"""A config, with its values as the keywords of a launch."""

# By the exact values of a call's keys, since `prune_configs_by` may tell apart those of one bucket.
_winners: dict[tuple[object, ...], Winner] = memos.new()
_winners_by_key: dict[tuple[object, ...], Winner] = memos.new()


class Autotuned(triton.KernelInterface):
    """Launch it as `kernel[grid](...)`."""

    def __init__(self, recipe: Recipe, space: Space) -> None:
        self.recipe, self.fn, self.arg_names = recipe, recipe.function, recipe.function.arg_names
        self.configs, self.keys = space.configs, list(recipe.keys)
        self.best_config: triton.Config | None = None
        """That of the latest call."""
        self.study: optuna.Study | None = None
        """That of this process's latest search."""
        self._space, self._rejected = space, set[str]()
        self._places = [(self.arg_names.index(name), name) for name in recipe.keys]
        functools.update_wrapper(self, source.function_of(self.fn), updated=())  # type: ignore[arg-type]

    def __getitem__(self, grid: LaunchGrid) -> Callable[..., Any]:
        return functools.partial(self._launch, grid)

    def run(
        self, /, *arguments: object, grid: LaunchGrid, warmup: bool = False, **keywords: object
    ) -> object:
        """What `triton.heuristics` calls, above this decorator."""
        if warmup:
            return self.warmup(*arguments, grid=grid, **keywords)
        return self._launch(grid, *arguments, **keywords)

    def warmup(self, /, *arguments: object, **keywords: object) -> list[object]:
        """Compiles every config that the call would try, and runs none."""
        configs = self._space.pruned(dict(zip(self.arg_names, arguments, strict=False)), keywords)
        return [self.fn.warmup(*arguments, **keywords, **config.all_kwargs()) for config in configs]

    def _launch(self, grid: LaunchGrid, /, *arguments: object, **keywords: object) -> object:
        if is_dynamo_compiling():
            torch_api.break_graph(_WAY_OUT)
            return _launch_eagerly(self, grid, *arguments, **keywords)
        values = (*arguments, *keywords.values()) if keywords else arguments
        case = [self, settings.current(), _device_of(values), *map(_dtypes_of, values), *keywords]
        for at, name in self._places:
            value = arguments[at] if at < len(arguments) else keywords.get(name)
            case.append(value if type(value) in _SCALARS else source.text_of(value))
        config, chosen = _winners.get(key := tuple(case)) or self._choose(key, grid, arguments, keywords)
        self.best_config = config
        if config.pre_hook:
            config.pre_hook({**dict(zip(self.arg_names, arguments, strict=False)), **keywords, **chosen})
        try:
            return self.fn[grid](*arguments, **keywords, **chosen)
        except Exception:
            # It may have been chosen unchecked, for want of memory. The next call chooses again.
            _winners.pop(key, None)
            _winners_by_key.clear()
            raise

    def _choose(
        self,
        case: tuple[object, ...],
        grid: LaunchGrid,
        arguments: Sequence[object],
        keywords: dict[str, object],
    ) -> Winner:
        positional = dict(zip(self.arg_names, arguments, strict=False))
        if len(arguments) > len(self.arg_names) or positional.keys() & keywords.keys():
            raise TypeError(f"{self.recipe.name} takes {', '.join(self.arg_names)}, and each of them once")
        named, options = positional | keywords, settings.current()
        configs = self._space.pruned(positional, {"grid": grid, "warmup": False, **keywords})
        key = self._key(named, configs)
        if known := _winners_by_key.get(place := (self, key, options, _device_of(tuple(named.values())))):
            return memos.remember(_winners, case, known)
        if both := named.keys() & {name for config in configs for name in config.all_kwargs()}:
            raise ArgumentError(
                f"the configs of {self.recipe.name} set {', '.join(sorted(both))}, so a call may not"
            )
        dossier = Dossier(
            key, Sample(self.recipe, configs, Arguments(named), len(arguments), [grid] * len(configs))
        )
        verdict = choosing.choose(dossier, options, self._rejected)
        config = configs[dossier.choices.index(verdict.choice)]
        log.info("%s: %s (%s)", key, verdict.choice, verdict.reason)
        # Also after a look at the cache, so that a program's results do not depend on what that holds.
        if verdict.lasting and len(configs) > 1:
            self.recipe.reset(named | config.all_kwargs())
        if verdict.has_tried and triton.knobs.autotuning.print:
            print(f"tconv.autotune, {key}: {verdict.choice} ({verdict.reason})")
        self.study, winner = verdict.study or self.study, (config, config.all_kwargs())
        if verdict.lasting:
            memos.remember(_winners, case, memos.remember(_winners_by_key, place, winner))
        return winner

    def _key(self, named: dict[str, object], configs: Sequence[triton.Config]) -> KernelKey:
        recipe = self.recipe
        identity = KernelIdentity(
            recipe.name,
            digest(source.code_of(self.fn)),
            tuple(
                f"{name}={source.text_of(named.get(name))}"
                for name in dict.fromkeys(
                    [*recipe.keys, *filter(lambda own: source.is_jitted(named[own]), named)]
                )
                if name not in recipe.bucket
            ),
            tuple(
                f"{name}={str(tensor.dtype).removeprefix('torch.')}"
                for name, tensor in tensors_in({name: named.get(name) for name in self.arg_names}).items()
            ),
            tuple(recipe.bucket),
        )
        sizes = tuple(_rounded(name, named.get(name)) for name in recipe.bucket)
        search = self._whole_search if configs is self.configs else self._search(configs)
        return KernelKey(identity, KernelBucket(sizes, search))

    def _search(self, configs: Sequence[triton.Config]) -> str:
        recipe, texts = self.recipe, sorted(str(sorted(stored_form(config).items())) for config in configs)
        hooks = {source.fingerprint(config.pre_hook) for config in configs}
        heuristics = [function for _, function in source.heuristics_of(self.fn)]
        rules = (recipe.reference, recipe.pre_hook, *heuristics, recipe.rtol, recipe.atol, recipe.trials)
        return digest([texts, sorted(hooks), *map(source.fingerprint, rules)])

    @functools.cached_property
    def _whole_search(self) -> str:
        return self._search(self.configs)


_launch_eagerly = torch_api.without_dynamo(Autotuned._launch)


def _dtypes_of(value: object) -> object:
    """A jitted function counts as a type of its own."""
    if type(value) in _SCALARS:
        return None
    if isinstance(value, tuple):
        return tuple(map(_dtypes_of, value))
    return getattr(value, "dtype", None) or getattr(value, "fn", None)


def _device_of(values: Sequence[object]) -> int | None:
    for value in values:
        if isinstance(value, Tensor):
            return value.get_device()
    return None


def _rounded(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or isinstance(value, Tensor):
        raise ArgumentError(f"{name} is in bucket, so it must be a whole number, not {source.text_of(value)}")
    return next_power_of_2(min(operator.index(value), 2**62))
