"""`tconv compile`."""

from typing import Annotated

import typer

from tconv import settings
from tconv.cli import layers, output
from tconv.hardware import gpu
from tconv.hardware.device import DEFAULT_TARGET, target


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
        served = dict.fromkeys(layer.with_backward() for layer, _ in passes)
        layers.mention_dense(served)
        passes = [(layer, pass_name) for layer in served for pass_name in layer.passes]
        from tconv.launch import triton_api  # Imports Triton.
        from tconv.tuning import forecast
        from tconv.workloads import compiling
        from tconv.workloads.tasks import is_left_to_the_pair, task_of

        device = None if arch else gpu.current()
        devices = (
            [gpu.describe(device)]
            if device
            else forecast.cards_of(target(arch or DEFAULT_TARGET), store, True)
        )
        rows, launches = [], []
        for info in devices:
            for layer, pass_name in passes:
                task = task_of(layer, pass_name)
                if is_left_to_the_pair(task, info, options):
                    continue
                candidate = forecast.planned(task, info, options).candidate
                raced = forecast.due_choices(task, info, options)
                launches += compiling.launches_of(task, [candidate, *raced] if candidate else raced, info)
                winner = {
                    "family": candidate.family.name if candidate else "torch",
                    "config": candidate.config if candidate else {},
                }
                rows.append(
                    {
                        **layer.named(pass_name),
                        "batch": layer.spec.geometry.batch,
                        "device": info.name,
                        **winner,
                    }
                )
        compiling.compile_all(launches, devices[0])
        binaries = {triton_api.compile_launch(launch, devices[0]).hash for launch in launches}
        folder = triton_api.cache_folder()
    if as_json:
        output.print_json(rows)
    else:
        cards = ", ".join(info.name for info in devices)
        output.print_text(f"The {len(binaries)} kernels of {len(passes)} passes for {cards} are in {folder}")
