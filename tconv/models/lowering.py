"""`lower`: puts a cache's kernels into an exported program."""

import os
from typing import TYPE_CHECKING, NamedTuple

import torch

from tconv import ops, settings
from tconv.cache.store import open_store
from tconv.errors import ArgumentError, CacheMissError, UnsupportedError
from tconv.hardware import device as devices
from tconv.models.report import InPlaceReport, refuse_report, some
from tconv.runtime.select import cards_of

if TYPE_CHECKING:
    from tconv.graphs.exported import Choice


class LoweredLayer(NamedTuple):
    layer: str
    served_by: str
    """A kernel's name, or "torch"."""
    reason: str


def lower(
    program: "torch.export.ExportedProgram",
    *,
    cache: str | os.PathLike[str] | None = None,
    target: str | None = None,
    strict: bool | None = None,
) -> InPlaceReport[LoweredLayer]:
    """Replaces each layer that a kernel wins in the cache, in place. Gives a report to print.

    The program is then for inference at the sizes that it was exported with. Nothing is raced. With `target`,
    such as "sm_90", the entries of a GPU of that architecture decide, wherever the program's tensors lie.
    `strict` raises if a kernel should serve a layer and cannot, and then nothing is changed.
    """
    refuse_report(program)
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"program must be what torch.export.export returns, not {type(program).__name__}")
    from tconv.graphs import exported, strides

    with settings.options(cache=cache, strict=strict, objective="device"):
        options = settings.current()
        store = open_store(options.cache)
        if cache is not None and not store.path.exists():
            raise ArgumentError(f"there is no cache at {store.path}")
        store.require_readable()
        if fault := ops.triton_fault():
            raise UnsupportedError(f"lower needs the kernels, and {fault}")
        card = None if target is None else cards_of(devices.target(target), store)[0]
        modules = [each for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
        with strides.refreshed(program.graph_module):
            choices = [choice for each in modules for choice in exported.choices(each.graph, card, options)]
            left = [_row(each) for each in choices if each.decision.is_miss or each.decision.has_failed]
            if left and options.strict:
                names = some([row.layer for row in left])
                raise CacheMissError(
                    f"strict is set, and {store.path} cannot serve {names}: {left[0].reason}"
                )
    rows = [_row(choice) for choice in choices]
    for choice in choices:
        choice.apply()
    for module in modules:
        module.recompile()
    served = sum(row.served_by != "torch" for row in rows)
    notes = [f"Kernels serve {served} of {len(rows)} depthwise, grouped and transposed layers."]
    if any(choice.decision.is_miss for choice in choices):
        notes.append('To fill the cache, run the model in eval mode, converted or with backend="tconv".')
    return InPlaceReport("lower", rows, notes)


def _row(choice: "Choice") -> LoweredLayer:
    paths = [path for path, _ in choice.node.meta.get("nn_module_stack", {}).values()]
    name = paths[-1] if paths and paths[-1] else choice.node.name
    remark = f"; {choice.plan.layer.remark}" if choice.plan and choice.plan.layer.remark else ""
    return LoweredLayer(name, choice.plan.family if choice.plan else "torch", choice.decision.remark + remark)
