"""`tconv inspect`, and what the commands that work through a workload share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tconv import ops, settings, terminal
from tconv.cache.entry import Entry
from tconv.cli import output
from tconv.errors import UnsupportedError
from tconv.hardware.device import DEFAULT_TARGET, target
from tconv.models.report import some
from tconv.runtime.layer import Layer
from tconv.workloads import workload

WorkloadArgument = Annotated[
    Path | None,
    typer.Argument(metavar="[WORKLOAD]", help="A JSON list of layers. Default: a few built-in ones."),
]
WorkloadsArgument = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[WORKLOAD]...", help="JSON lists of layers. Default: three built-in layers."),
]
OnlyOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="Only the layers whose name or module path matches this glob. May be repeated."
    ),
]
BatchOption = Annotated[
    list[int] | None,
    typer.Option(metavar="N", help="This batch size in place of each layer's. May be repeated."),
]

TIMES = ("default", "tuned", "torch", "ratio")
TIMES_NOTE = (
    "Times are microseconds on the GPU: of the default config, the best one, and torch. "
    "The ratio is torch's time over the best config's."
)
BOUND_NOTE = "bound_us is a lower bound read from compiled code. It is estimated: nothing was timed."
WINNER_NOTE = "Unless TCONV_OBJECTIVE=device, a kernel wins only if it also repays its cost to the host."


def inspect(
    paths: WorkloadsArgument = None,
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
        passes, info = passes_of(paths, only), target(arch)
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
        from tconv.workloads import inspection  # Imports Triton.

        rows, stems = [], set()
        with terminal.progress_bar() as bar:
            task = bar.add_task("compiling", total=len(passes))
            for number, (layer, pass_name) in enumerate(inspection.compiled_ahead(passes, info), 1):
                stem = f"{file_name(layer.name)}.{pass_name}"
                stem += f".{number}" if stem in stems else ""
                stems.add(stem)
                rows.append(inspection.inspect_pass(layer, pass_name, info, dump and dump / stem))
                bar.advance(task)
    if as_json:
        output.print_json(rows)
        return
    columns = {
        "pass": "pass",
        "family": "kernel",
        "registers": "regs",
        "spill_bytes": "spills",
        "shared_bytes": "shared",
        "instructions_per_element": "instr",
        "round_trips": "waits",
        "bytes_in_flight": "flight",
        "floor_us": "floor_us",
        "bound_us": "bound_us",
        "config": "config",
    }
    cells = ([layer.label, *map(row.get, columns)] for (layer, _), row in zip(passes, rows, strict=True))
    note = (
        "spills and shared are bytes, and instr is instructions for each element. waits is the round trips "
        "to memory in one trip of the kernel's loop, and flight the bytes that an SM loads in each. "
    )
    title, spare = f"Default configs, estimated for {info.arch}", ("config", "shared", "kernel", "regs")
    output.print_table(title, ["name", *columns.values()], cells, [note + BOUND_NOTE], spare)


def file_name(layer_name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", layer_name)[:100]


def mention_untried(chosen: Iterable[Layer]) -> None:
    by_reason: dict[str | None, dict[str, None]] = {}
    for layer in chosen:
        by_reason.setdefault(layer.why_torch("auto"), {})[layer.label] = None
    for reason, labels in by_reason.items():
        if reason:
            output.say(f'{some(list(labels))}: {reason}, unless backend="triton" is set')


def entry_row(entry: Entry) -> dict[str, object]:
    """The winner of an entry, with those of its figures that belong to its kind."""
    won = entry.kernel_wins(settings.current().objective)
    figures = ("triton_us", "torch_us", "default_us", "ratio") if entry.kind == "measured" else ("bound_us",)
    return {
        "family": entry.family if won else "torch",
        "config": entry.config if won else {},
        "kind": entry.kind,
        **output.device_fields(entry.device),
        **{figure: getattr(entry, figure) for figure in figures},
    }


def times_in(row: Mapping[str, Any]) -> list[object]:
    """The cells under `TIMES`."""
    ratio = row.get("ratio")
    return [row.get("default_us"), row.get("triton_us"), row.get("torch_us"), ratio and terminal.Ratio(ratio)]


def winner_in(row: Mapping[str, object]) -> str | None:
    """An estimate has won nothing."""
    return None if row["kind"] != "measured" else "torch" if row["family"] == "torch" else "tconv"


def passes_of(paths: Sequence[Path] | None, only: Sequence[str] | None) -> list[tuple[Layer, str]]:
    layers = workload.read_all(paths or [workload.BUILT_IN], only or ())
    require_triton()
    return [(layer, pass_name) for layer in layers for pass_name in layer.passes]


def require_triton() -> None:
    if fault := ops.triton_fault():
        raise UnsupportedError(f"this command compiles kernels, and {fault}")
