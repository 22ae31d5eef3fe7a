"""`tconv inspect`, and what the commands that work through a workload share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from tconv import settings
from tconv.cache.entry import Entry
from tconv.cli import output
from tconv.dispatch import planning
from tconv.errors import UnsupportedError
from tconv.hardware.device import DEFAULT_TARGET, target
from tconv.workloads import workload

WorkloadArgument = Annotated[
    Path | None,
    typer.Argument(metavar="[WORKLOAD]", help="A JSON list of layers. Default: three built-in ones."),
]
OnlyOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only the layers whose names match this glob.")
]

BOUND_NOTE = "bound_us is a lower bound read from compiled code. It is estimated: nothing was timed."
WINNER_NOTE = "Unless TCONV_OBJECTIVE=device, a kernel wins only if it also repays its cost to the host."


def inspect(
    path: WorkloadArgument = None,
    arch: Annotated[
        str, typer.Option("--target", help="The GPU architecture to compile for.")
    ] = DEFAULT_TARGET,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the binaries and disassembly here.")
    ] = None,
    only: OnlyOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Compile each pass's default config, and show what its code costs. Needs no GPU."""
    with output.plain_errors():
        passes, device = passes_of(path, only), target(arch)
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
        from tconv.workloads import inspection  # Imports Triton.

        rows, stems = [], set()
        with output.progress_bar() as bar:
            task = bar.add_task("compiling", total=len(passes))
            for number, (layer, pass_name) in enumerate(inspection.compiled_ahead(passes, device), 1):
                stem = f"{file_name(layer.name)}.{pass_name}"
                stem += f".{number}" if stem in stems else ""
                stems.add(stem)
                rows.append(inspection.inspect_pass(layer, pass_name, device, dump and dump / stem))
                bar.advance(task)
    if as_json:
        output.print_json(rows)
        return
    columns = [column for column in rows[0] if column not in ("kind", "target")]
    headings = [column.replace("instructions_per_element", "instr/element") for column in columns]
    title = f"Default configs, estimated for {device.arch}"
    output.print_table(title, headings, ([row[column] for column in columns] for row in rows), [BOUND_NOTE])


def file_name(layer_name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", layer_name)[:100]


def entry_row(entry: Entry) -> dict[str, object]:
    """The winner of an entry, with those of its figures that belong to its kind."""
    won = entry.kernel_wins(settings.current().objective)
    figures = ("triton_us", "torch_us") if entry.kind == "measured" else ("bound_us",)
    return {
        "family": entry.family if won else "torch",
        "config": entry.config if won else {},
        "kind": entry.kind,
        "device": entry.device,
        **{figure: getattr(entry, figure) for figure in figures},
    }


def passes_of(path: Path | None, only: str | None) -> list[tuple[workload.Layer, str]]:
    layers = workload.read(path or workload.BUILT_IN, only)
    if fault := planning.triton_fault():
        raise UnsupportedError(f"this command compiles kernels, and {fault}")
    return [(layer, pass_name) for layer in layers for pass_name in layer.passes]
