"""`tconv compile`."""

import itertools
from typing import Annotated

import typer

from tconv import ops, settings
from tconv.cli import layers, output
from tconv.hardware import gpu
from tconv.hardware.device import DEFAULT_TARGET, target
from tconv.runtime.select import cards_of, lenient, select


def compile(
    paths: layers.WorkloadsArgument = None,
    cache: output.CacheOption = None,
    arch: Annotated[
        str | None,
        typer.Option("--target", help=f"The architecture. Default: this GPU's, or else {DEFAULT_TARGET}."),
    ] = None,
    batch: layers.BatchOption = None,
    only: layers.OnlyOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Fill Triton's cache with each pass's winner, or its default config. Needs no GPU."""
    with output.plain_errors(), settings.options(cache=cache):
        passes, store, options = (
            layers.passes_of(paths, only, batch),
            output.store_at(cache),
            settings.current(),
        )
        store.require_readable()
        served = dict.fromkeys(layer.with_alternatives() for layer, _ in passes)
        layers.mention_untried(served)
        passes = [(layer, pass_name) for layer in served for pass_name in layer.passes]
        from tconv.launch import triton_api  # Imports Triton.
        from tconv.workloads import compiling

        device = None if arch else gpu.current()
        infos = [gpu.describe(device)] if device else cards_of(target(arch or DEFAULT_TARGET), store, True)
        # A pass with no entry gets the config that a race would start with.
        planning = lenient(options)._replace(on_miss="race", objective="device")
        rows, launches = [], []
        for info, (layer, pass_name) in itertools.product(infos, passes):
            due = compiling.due_candidates(layer, pass_name, info, options)
            if not due and set(layer.replaced_by(pass_name)) & set(layer.passes):
                continue  # The layer's other passes serve in its place.
            problem = layer.problem(pass_name)
            planned = select(ops.op_of(problem), problem, info, planning).candidate
            candidate = due[0] if due and planned not in due else planned
            launches += compiling.launches_of(layer, pass_name, due or [*filter(None, [planned])], info)
            family, config = (candidate.family.name, candidate.config) if candidate else ("torch", {})
            row = {"batch": layer.input_shape[0], "device": info.name, "family": family, "config": config}
            rows.append(layer.named(pass_name) | row)
        compiling.compile_all(launches, infos[0])
        binaries = {triton_api.compile_launch(launch, infos[0]).hash for launch in launches}
        folder = triton_api.cache_folder()
    if as_json:
        output.print_json(rows)
    else:
        cards = ", ".join(info.name for info in infos)
        output.print_text(f"The {len(binaries)} kernels of {len(passes)} passes for {cards} are in {folder}")
