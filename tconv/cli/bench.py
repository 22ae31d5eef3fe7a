"""`tconv bench`."""

import contextlib
import math
import re
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from tconv import ops, terminal
from tconv.bench import files, report, tables
from tconv.bench.cases import cases_for
from tconv.bench.measure import Conditions
from tconv.bench.results import Results
from tconv.bench.run import Benchmark
from tconv.cli import layers, output
from tconv.cli.tune import require_free_launches, seconds_in
from tconv.errors import ArgumentError, UnsupportedError
from tconv.files import require_writable
from tconv.hardware import gpu
from tconv.workloads import workload

_NO_GPU = (
    "cannot time Triton kernels, since torch sees no GPU. `tconv inspect` shows what their compiled code "
    "costs, and `tconv bench --device cpu` times the fallback"
)


def bench(
    path: layers.WorkloadArgument = None,
    cache: output.CacheOption = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save JSON, a report and plots here. An unfinished run resumes."),
    ] = None,
    device_name: Annotated[
        str, typer.Option("--device", metavar="NAME", help="cuda, cuda:N, or cpu to time the fallback.")
    ] = "cuda",
    compiles: Annotated[bool, typer.Option("--compile", help="Add torch.compile to the rivals.")] = False,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="Start no row after this long, such as 90s or 10m.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="The limit on one row on a GPU.")] = "10m",
    render: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Time nothing, and draw a saved run's report again.")
    ] = None,
    only: layers.OnlyOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Check and time each layer and pass against PyTorch at its best. Losses are shown too."""
    with output.plain_errors():
        if render:
            if path or cache or only or budget or compiles or device_name != "cuda":
                raise ArgumentError("--render times nothing, so it goes only with --out and --json")
            results = files.read(render)
            page = _writable(out or render.parent) / f"{render.stem}.md"
            if page.exists() and page.samefile(render):
                raise ArgumentError(f"the report would replace the run {render}; give --out another folder")
            _write_report(results, page)
            _print(results, as_json)
            return
        deadline = math.inf if budget is None else time.monotonic() + seconds_in("--budget", budget)
        seconds, store = seconds_in("--timeout", timeout), output.store_at(cache)
        built_in = [workload.BUILT_IN, *filter(None, (op.benchmark_layers for op in ops.OPS))]
        chosen, device = workload.read_all([path] if path else built_in, only or ()), _device(device_name)
        if device_name != "cpu":
            layers.require_triton()
            require_free_launches()
            layers.mention_untried(chosen)
        file = out and _writable(out) / "bench.json"
        conditions = Conditions(device, str(store.path), compiles)
        with Benchmark(cases_for(chosen, device, store), conditions, seconds) as run:
            earlier = _unfinished(file, run.fingerprint) if file else None
            results = earlier or run.begin(_command(path, device_name, only, compiles))
            if file and file.exists() and not earlier:
                output.say(f"the earlier {file} is now {files.set_aside(file)}")
            was_interrupted = _measure(run, results, file, deadline)
        _print(results, as_json)
        if file:
            _write_report(results, file.with_suffix(".md"))
    for failure in (failures := tables.failures(results)):
        output.say(failure)
    if not results.is_finished:
        resuming = "the same command resumes" if file else "with --out DIR, a run can be resumed"
        output.say(f"stopped after {len(results.rows)} of {results.planned_rows} rows; {resuming}")
    if was_interrupted or failures:
        raise typer.Exit(130 if was_interrupted else 1)


def _device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ArgumentError(f"--device must be cuda, cuda:N or cpu, not {name!r}")
    if (device := gpu.current()) is None:
        raise UnsupportedError(_NO_GPU)
    if match[1] is None:
        return device
    if int(match[1]) >= len(gpus := gpu.on_this_host()):
        raise ArgumentError(f"--device {name} is not among this machine's {len(gpus)} GPUs")
    return gpus[int(match[1])]


def _writable(folder: Path) -> Path:
    require_writable(folder, "folder")
    return folder


def _unfinished(file: Path, fingerprint: str) -> Results | None:
    with contextlib.suppress(ArgumentError):
        saved = files.read(file)
        if saved.fingerprint == fingerprint and not saved.is_finished:
            output.say(f"resuming {file} after {len(saved.rows)} of {saved.planned_rows} rows")
            return saved
    return None


def _command(path: Path | None, device: str, only: list[str] | None, compiles: bool) -> str:
    """What decides the rows. A report is made to be shared, so it names no folder of this machine."""
    words = ["tconv", "bench", *([path.name if path.is_absolute() else str(path)] if path else [])]
    words += ["--device", device] if device != "cuda" else []
    words += [word for glob in only or () for word in ("--only", glob)]
    return shlex.join([*words, *(["--compile"] if compiles else [])])


def _measure(run: Benchmark, results: Results, file: Path | None, deadline: float) -> bool:
    """Adds rows to the results, at least one, and saves after each. Returns whether Ctrl-C stopped it."""
    saving = files.saving(results, file) if file else contextlib.nullcontext(lambda row: None)
    # Drawn only between rows: a thread that redraws it would disturb the host's times.
    with saving as save, terminal.progress_bar(animated=False) as bar:
        task = bar.add_task("starting", total=results.planned_rows, completed=len(results.rows))
        try:
            for row in run.remaining_rows(results):
                save(row)
                results.rows.append(row)
                name = terminal.printable(f"{row.shown} {row.pass_name}")
                bar.update(task, description=name, advance=1, refresh=True)
                if not sys.stderr.isatty():
                    output.say(f"{name}: row {len(results.rows)} of {results.planned_rows}")
                if time.monotonic() >= deadline:
                    break
        except KeyboardInterrupt:
            return True
    return False


def _write_report(results: Results, page: Path) -> None:
    report.write(results, page)
    hint = "" if report.can_plot() else "; for its plots, `pip install matplotlib` and use --render"
    output.say(f"wrote {page}{hint}")


def _print(results: Results, as_json: bool) -> None:
    if as_json:
        machine = {"kind": results.kind, **output.device_fields(results.device)}
        output.print_json([files.row_json(row) | machine for row in results.rows])
        return
    rows, classes = tables.by_row(results), tables.by_class(results)
    _print_table(rows._replace(title=tables.title(results)))
    for table in tables.by_peer(results):
        print()
        _print_table(table)
    print()
    _print_table(classes._replace(notes=[*classes.notes, *tables.caveats(results)]))


def _print_table(table: tables.Table) -> None:
    spare = ("torch MiB", "MiB", "roofline", "torch's best", "default us", "default config", "eager")
    output.print_table(*table, spare=[name for name in spare if name in table.headings])
