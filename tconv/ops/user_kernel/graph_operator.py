"""The operator that stands for a kernel's launch under torch.compile.

With it the check, the search, the cache and `best_config` work in a graph as they do outside, at every size.
"""

import functools
from typing import Any

import torch

from tconv.cache.store import digest
from tconv.errors import UnsupportedError
from tconv.ops.user_kernel import source
from tconv.ops.user_kernel.examples import Examples
from tconv.ops.user_kernel.graph_site import Site
from tconv.triton_tracing import TracedLaunch

_sites: dict[str, Site] = {}


def add(site: Site, launch: TracedLaunch, examples: Examples) -> object:
    """Puts it into Dynamo's graph."""
    written, read, numbers = (
        [launch.in_graph(examples.traced[name]) for name in names]
        for names in (site.written, site.read, site.symbols)
    )
    for constants in site.grids.values():
        numbers += [*launch.grid_for(examples.traced | constants), 1, 1][:3]
    # A graph on disk is found by its operators' arguments, and must not meet another launch's site.
    layout = digest([site.written, site.read, site.symbols, *map(source.text_of, site.grids)])
    _sites[name := f"{source.function_of(site.kernel).__name__}-{len(_sites)}-{layout}"] = site
    return launch.as_operator(_operator_writing(len(written)), *written, read, numbers, name)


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
