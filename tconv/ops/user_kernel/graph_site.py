"""One launch in a graph of torch.compile's: what is fixed when it is traced, and what it does when it runs.

The config is chosen at run time, as in eager code. Its heuristics' values and its grid are those of the
trace, as they would be under Inductor, since the rest of the graph was built on them.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from tconv import torch_api
from tconv.errors import UnsupportedError
from tconv.launch.triton_api import ttir
from tconv.ops.user_kernel import source
from tconv.ops.user_kernel.arguments import tensors_in
from tconv.ops.user_kernel.effects import Effects
from tconv.ops.user_kernel.examples import Examples
from tconv.ops.user_kernel.selection import Selection
from tconv.ops.user_kernel.widening import AXES

_MOST_CONFIGS = 1024
# Up to this many sets of block sizes, each is compiled to see what it writes.
_FEW_BLOCKS = 16

Finder = Callable[[Any, Mapping[str, object]], Selection | None]
"""Gives the selection for a kernel and a launch's keywords, if it knows the kernel."""

Blocks = tuple[object, ...]
"""The values of those of a kernel's parameters that differ among its configs."""


class TracedConfig(NamedTuple):
    config: triton.Config
    """A copy, as it was."""
    constants: dict[str, object]
    """All that the kernel then gets beside the launch's own arguments."""
    blocks: Blocks


@dataclasses.dataclass
class Site:
    finder: Finder
    kernel: Any
    named: dict[str, object]
    """The arguments in their order. Those that the operator gets are None."""
    positional: int
    written: list[str]
    read: list[str]
    differentiable: list[str]
    """The tensors that required a gradient, which a heuristic or a pruner may ask."""
    symbols: list[str]
    block_names: list[str]
    configs: list[TracedConfig]
    """The latest to have served comes first."""
    grids: dict[Blocks, dict[str, object]]
    """The constants for each grid that the operator gets."""
    listed: list[triton.Config] | None
    """The autotuner's configs at the trace. None once no config could be chosen, which is not tried again."""

    @classmethod
    def of(cls, finder: Finder, examples: Examples, is_careful: bool) -> "Site":
        """Raises if no operator can stand for the launch, or, where it `is_careful`, if that is in doubt."""
        selection, named = finder(examples.kernel, examples.keywords), examples.named
        assert selection
        autotuner = selection.autotuner
        every = [*examples.configs_of(selection), *autotuner.configs, *autotuner.cache.values()]
        configs = list({source.text_of((*own.all_kwargs().items(),)): own for own in every}.values())
        has_hooks = any(config.pre_hook for config in configs)
        if is_careful and has_hooks:
            raise UnsupportedError("a config's pre_hook may change any of its tensors")
        if len(configs) > _MOST_CONFIGS:
            raise UnsupportedError(f"it has more than {_MOST_CONFIGS} configs")
        constants = list(map(examples.constants_for, configs))
        names = [
            name
            for name in autotuner.arg_names
            if any(own.get(name) != constants[0].get(name) for own in constants)
        ]
        traced = [
            TracedConfig(_copied(config), values, tuple(map(values.get, names)))
            for config, values in zip(configs, constants, strict=True)
        ]
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        outputs = _outputs_of(examples, traced, list(tensors), is_careful)
        if has_hooks:  # The graph must keep whatever one of them writes.
            outputs |= {name for name, tensor in tensors.items() if not tensor.requires_grad}
        memories = {id(tensors[name].untyped_storage()) for name in outputs}
        written = [name for name, tensor in tensors.items() if id(tensor.untyped_storage()) in memories]
        differentiable = [name for name, tensor in tensors.items() if tensor.requires_grad]
        if hidden := [name for name in written if name in differentiable]:
            raise UnsupportedError(f"it writes to {hidden[0]}, which requires a gradient")
        symbols = [name for name, value in named.items() if isinstance(value, torch.SymInt)]
        return cls(
            finder,
            examples.kernel,
            named | dict.fromkeys([*tensors, *symbols]),
            len(examples.arguments),
            written,
            [name for name in tensors if name not in written],
            differentiable,
            symbols,
            names,
            traced,
            {own.blocks: own.constants for own in traced},
            list(autotuner.configs),
        )

    def launch(self, written: Sequence[Tensor], read: Sequence[Tensor], numbers: Sequence[int]) -> None:
        """`numbers` has the symbols' values, and then the grids."""
        names = (*self.written, *self.read, *self.symbols)
        named: dict[str, Any] = self.named | dict(zip(names, (*written, *read, *numbers), strict=False))
        named |= {name: named[name].detach().requires_grad_() for name in self.differentiable}

        def grid(values: Mapping[str, object]) -> tuple[int, ...]:
            start = len(self.symbols) + 3 * [*self.grids].index(tuple(map(values.get, self.block_names)))
            return tuple(numbers[start : start + 3])

        *others, last = self._candidates(named, grid)
        for traced in others:
            with contextlib.suppress(triton.TritonError):  # It does not compile, or does not fit.
                return self._run(traced, named, grid)
        return self._run(last, named, grid)

    def _candidates(self, named: dict[str, Any], grid: Callable[..., tuple[int, ...]]) -> list[TracedConfig]:
        """The winner alone. All, if there is none that the graph knows, as after `release`."""
        pairs = [*named.items()]
        arguments, keywords = [value for _, value in pairs[: self.positional]], dict(pairs[self.positional :])
        selection = self.finder(self.kernel, keywords)
        if selection is None or self.listed is None or list(selection.autotuner.configs) != self.listed:
            return self.configs
        choice = selection.attempt(selection.choice, grid, arguments, selection.own_keywords(keywords))
        if not choice:
            self.listed = None
            return self.configs
        winner = choice[1]
        alike = [own for own in self.configs if own.config.kwargs == winner.kwargs]
        if same := [own for own in alike if own.config.all_kwargs() == winner.all_kwargs()]:
            return [same[0]._replace(config=winner)]
        if not alike:
            return self.configs
        # It is a wider winner, whose options no block size depends on.
        options = {name: getattr(winner, name) for name in AXES if name not in self.kernel.arg_names}
        constants = {
            name: value
            for name, value in (alike[0].constants | options).items()
            if value is not None or name not in options
        }
        return [alike[0]._replace(config=winner, constants=constants)]

    def _run(self, traced: TracedConfig, named: dict[str, Any], grid: Callable[..., tuple[int, ...]]) -> None:
        arguments = named | traced.constants
        if isinstance(self.kernel, triton.runtime.Autotuner):
            self.kernel.best_config = traced.config
        if traced.config.pre_hook:
            before = _places_of(named)
            traced.config.pre_hook(arguments)
            if _places_of(named) != before:
                raise UnsupportedError("a config's pre_hook resizes a tensor; compile without fullgraph=True")
        source.jit_of(self.kernel).run(grid=grid(traced.constants), warmup=False, **arguments)
        if self.configs[0].constants is not traced.constants:
            self.configs = sorted(self.configs, key=lambda own: own.constants is not traced.constants)


def _places_of(named: Mapping[str, object]) -> list[object]:
    return [(tensor.data_ptr(), tensor.shape) for tensor in tensors_in(named).values()]


def _copied(config: triton.Config) -> triton.Config:
    copied = copy.copy(config)
    copied.kwargs = dict(config.kwargs)
    return copied


def _outputs_of(
    examples: Examples,
    configs: Sequence[TracedConfig],
    tensors: Sequence[str],
    is_careful: bool,
) -> set[str]:
    """What any config may write. Of many configs, each value of each block size is compiled at least once."""
    outputs, seen, compiled = set[str](), set[tuple[int, object]](), set[Blocks]()
    are_many = len({own.blocks for own in configs}) > _FEW_BLOCKS
    with torch_api.without_dispatch_modes():
        arguments, keywords = examples.stand_ins()
        named = dict(zip(examples.named, [*arguments, *keywords.values()], strict=True))
        # Triton would take a symbol that happens to be 1 for a constant, and drop branches.
        named |= {
            name: 2 for name in named if isinstance(examples.named[name], torch.SymInt) and named[name] == 1
        }
        for _, values, blocks in configs:
            if blocks in compiled or (are_many and seen.issuperset(enumerate(blocks))):
                continue
            with contextlib.suppress(triton.TritonError):  # Then it will not serve either.
                binary = source.jit_of(examples.kernel).run(grid=(1,), warmup=True, **named | values)
                if (kernel := ttir.read(binary)) is None:
                    raise UnsupportedError("it has no Triton IR that shows what it writes")
                effects = Effects.of(kernel, tensors)
                if effects.has_addresses or (is_careful and effects.offsets):
                    raise UnsupportedError("it may reach memory that is none of its arguments")
                outputs, seen = outputs | effects.outputs.keys(), seen | set(enumerate(blocks))
                compiled.add(blocks)
    if not outputs:
        raise UnsupportedError("no config compiles and writes to its tensors")
    return outputs
