"""The operator that stands for a kernel's launch under torch.compile, and launches it as eager code does.

So the check, the search, the cache and `best_config` work in a graph as they do outside, at every size.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from tconv import torch_api
from tconv.cache.store import digest
from tconv.errors import UnsupportedError
from tconv.launch.triton_api import ttir
from tconv.ops.user_kernel import source
from tconv.ops.user_kernel.effects import Effects
from tconv.ops.user_kernel.examples import Examples
from tconv.ops.user_kernel.selection import Selection
from tconv.triton_tracing import TracedLaunch

_MOST_GRIDS = 1024
# Up to this many sets of block sizes, each is compiled to see what it writes.
_FEW_BLOCKS = 16

Blocks = tuple[object, ...]
"""The values of those of a kernel's parameters that its configs set."""

_sites: dict[str, "Site"] = {}


@dataclasses.dataclass
class Site:
    """One launch in a graph. The operator gets its tensors, its symbols, and a grid for each of `blocks`."""

    kernel: Any
    named: dict[str, object]
    """The arguments in their order. Those that the operator gets are None."""
    positional: int
    written: list[str]
    read: list[str]
    symbols: list[str]
    block_names: list[str]
    blocks: dict[Blocks, dict[str, object]]
    """With all that the kernel then gets beside the launch's own arguments."""

    @classmethod
    def of(cls, selection: Selection, examples: Examples, is_careful: bool) -> "Site":
        """Raises if no operator can stand for the launch, or, where it `is_careful`, if that is in doubt."""
        autotuner, named = selection.autotuner, examples.named
        configs = [*examples.configs_of(selection), *autotuner.cache.values()]
        if is_careful and any(config.pre_hook for config in configs):
            raise UnsupportedError("a config's pre_hook may change any of its tensors")
        names = [name for name in autotuner.arg_names if any(name in config.kwargs for config in configs)]
        distinct = {source.text_of(tuple(config.kwargs.items())): config for config in reversed(configs)}
        if len(distinct) > _MOST_GRIDS:
            raise UnsupportedError(f"its configs have more than {_MOST_GRIDS} sets of block sizes")
        constants = [examples.constants_for(config) for config in reversed(distinct.values())]
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        outputs = _outputs_of(autotuner.fn, examples, constants, list(tensors), is_careful)
        memories = {id(tensors[name].untyped_storage()) for name in outputs}
        written = [name for name, tensor in tensors.items() if id(tensor.untyped_storage()) in memories]
        if hidden := [name for name in written if tensors[name].requires_grad]:
            raise UnsupportedError(f"it writes to {hidden[0]}, which requires a gradient")
        symbols = [name for name, value in named.items() if isinstance(value, torch.SymInt)]
        return cls(
            examples.kernel,
            named | dict.fromkeys([*tensors, *symbols]),
            len(examples.arguments),
            written,
            [name for name in tensors if name not in written],
            symbols,
            names,
            {tuple(map(values.get, names)): values for values in constants},
        )

    def add_to(self, launch: TracedLaunch) -> object:
        given = dict(zip(self.named, [*launch.arguments, *launch.keywords.values()], strict=True))
        written, read, numbers = (
            [launch.in_graph(given[name]) for name in names]
            for names in (self.written, self.read, self.symbols)
        )
        for values in self.blocks.values():
            numbers += [*launch.grid_for(given | values), 1, 1][:3]
        # A graph on disk is found by its operators' arguments, and must not meet another launch's site.
        layout = digest([self.written, self.read, self.symbols, *map(source.text_of, self.blocks)])
        _sites[name := f"{source.function_of(self.kernel).__name__}-{len(_sites)}-{layout}"] = self
        return launch.as_operator(_operator_writing(len(written)), *written, read, numbers, name)

    def launch(self, written: Sequence[Tensor], read: Sequence[Tensor], numbers: Sequence[int]) -> None:
        names = (*self.written, *self.read, *self.symbols)
        pairs = [*(self.named | dict(zip(names, (*written, *read, *numbers), strict=False))).items()]

        def grid(values: Mapping[str, object]) -> tuple[int, ...]:
            start = len(self.symbols) + 3 * [*self.blocks].index(tuple(map(values.get, self.block_names)))
            return tuple(numbers[start : start + 3])

        self.kernel[grid](*[value for _, value in pairs[: self.positional]], **dict(pairs[self.positional :]))


def _outputs_of(
    function: source.Jitted,
    examples: Examples,
    constants: Sequence[dict[str, Any]],
    tensors: Sequence[str],
    is_careful: bool,
) -> set[str]:
    """What any config may write. Of many configs, each value of each block size is compiled at least once."""
    outputs, seen = set[str](), set[tuple[str, str]]()
    with torch_api.without_dispatch_modes():
        arguments, keywords = examples.stand_ins()
        named = dict(zip(examples.named, [*arguments, *keywords.values()], strict=True))
        # Triton would take a symbol that happens to be 1 for a constant, and drop branches.
        named |= {
            name: 2 for name in named if isinstance(examples.named[name], torch.SymInt) and named[name] == 1
        }
        for values in constants:
            pairs = {
                (name, source.text_of(value)) for name, value in values.items() if name in function.arg_names
            }
            if len(constants) > _FEW_BLOCKS and pairs <= seen:
                continue
            with contextlib.suppress(triton.TritonError):  # Then it will not serve either.
                binary = source.jit_of(function).run(grid=(1,), warmup=True, **named | values)
                if (kernel := ttir.read(binary)) is None:
                    raise UnsupportedError("it has no Triton IR that shows what it writes")
                effects = Effects.of(kernel, tensors)
                if effects.has_addresses or (is_careful and effects.offsets):
                    raise UnsupportedError("it may reach memory that is none of its arguments")
                outputs, seen = outputs | effects.outputs.keys(), seen | pairs
    if not outputs:
        raise UnsupportedError("no config compiles and writes to its tensors")
    return outputs


def _launch(*arguments: Any) -> None:
    *written, read, numbers, site = arguments
    if site not in _sites:
        raise UnsupportedError(f"this graph launches {site}, and runs only in the process that has traced it")
    _sites[site].launch(written, read, numbers)


_library = torch.library.Library("tconv", "FRAGMENT")


@functools.cache
def _operator_writing(count: int) -> object:
    """One for each number of written tensors, since `torch.cond` fails on a list of them."""
    name, written = f"launch_kernel_{count}", "".join(f"Tensor(a{at}!) written{at}, " for at in range(count))
    schema = f"{name}({written}Tensor[] read, SymInt[] numbers, str site) -> ()"
    _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, _launch, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # Autograd sees no launch.
    torch.library.register_fake(f"tconv::{name}", lambda *arguments: None, lib=_library)
    return getattr(torch.ops.tconv, name).default
