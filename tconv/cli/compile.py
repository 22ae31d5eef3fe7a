"""`tconv compile`."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tconv import ops, settings, terminal
from tconv.cli import layers, output, sizes
from tconv.hardware import gpu
from tconv.hardware.device import DEFAULT_TARGET, DeviceInfo, target
from tconv.models.report import some
from tconv.runtime.select import cards_of

if TYPE_CHECKING:
    from tconv.workloads.compiling import Prepared


def compile(
    paths: layers.WorkloadsArgument = None,
    cache: output.CacheOption = None,
    arch: Annotated[
        str | None,
        typer.Option("--target", help=f"The architecture. Default: this GPU's, or else {DEFAULT_TARGET}."),
    ] = None,
    batch: layers.BatchOption = None,
    length: sizes.LengthOption = None,
    size: sizes.SizeOption = None,
    recorded_at: sizes.RecordedAtOption = None,
    only: layers.OnlyOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Fill Triton's cache with each pass's winner, or its default config. Needs no GPU."""
    with output.plain_errors(), settings.options(cache=cache):
        chosen = sizes.layers_over(paths, only, batch, length, size, recorded_at)
        store, options = output.store_at(cache), settings.current()
        store.require_readable()
        # Two files may have one layer, and scale it differently.
        distinct = {each if each.cells else each.layer.with_alternatives(): each for each in chosen}
        served = [varying.layer.with_alternatives() for varying in distinct.values()]
        layers.mention_untried(served)
        from tconv.launch import triton_api  # Imports Triton.
        from tconv.workloads import compiling

        device = None if arch else gpu.current()
        infos = [gpu.describe(device)] if device else cards_of(target(arch or DEFAULT_TARGET), store, True)
        rows, launches, unsettled = [], [], dict[str, None]()
        with terminal.progress_bar(shown=bool(length or size)) as bar:
            work = list(itertools.product(infos, distinct.values()))
            for info, varying in bar.track(work, description="finding the kernels that the sizes need"):
                found = list(compiling.prepared(varying, info, options))
                launches += [launch for one in found for launch in one.launches]
                rows += _rows(found, info)
                if varying.cells and any(one.is_unsettled for one in found):
                    unsettled[varying.layer.label] = None
        launches = list({triton_api.binaries([launch]): launch for launch in launches}.values())
        compiling.compile_all(launches, infos[0])
        binaries = {triton_api.compile_launch(launch, infos[0]).hash for launch in launches}
        folder = triton_api.cache_folder()
    if unsettled:
        output.say(
            f"{some(list(unsettled))}: some sizes have no entry, so a call may still race and compile; "
            "run `tconv tune` with the same ranges first"
        )
    if as_json:
        output.print_json(rows)
    else:
        cards, passes = ", ".join(info.name for info in infos), sum(len(layer.passes) for layer in served)
        ranges = ", ".join(map(str, sizes.ranges_in(length, size)))
        subject = f"{passes} passes" + f" at {ranges}" * bool(ranges)
        output.print_text(f"The {len(binaries)} kernels of {subject} for {cards} are in {folder}")


def _rows(found: Sequence["Prepared"], info: DeviceInfo) -> list[dict[str, object]]:
    """One for each pass, cache key and config, with the largest size that was compiled for it."""
    rows = {}
    for layer, pass_name, candidate, *_ in sorted(found, key=lambda one: math.prod(one.layer.input_shape)):
        family, config = (candidate.family.name, candidate.config) if candidate else ("torch", {})
        row = sizes.fields_of(layer) | {"device": info.name, "family": family, "config": config}
        problem = layer.problem(pass_name)
        rows[pass_name, ops.op_of(problem).key(problem), str(candidate)] = layer.named(pass_name) | row
    return list(rows.values())
