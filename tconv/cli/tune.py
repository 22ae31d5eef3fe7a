"""`tconv tune`."""

import contextlib
import functools
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import pytimeparse2
import torch
import typer

from tconv import terminal
from tconv.bench.report import can_plot
from tconv.cache.store import Store
from tconv.cli import kernels, layers, output, ranks, sizes
from tconv.errors import ArgumentError, BusyError
from tconv.hardware import cudnn, gpu
from tconv.hardware.device import DEFAULT_TARGET, is_simulated, simulation_notes, target
from tconv.tuning.progress import standing_of

if TYPE_CHECKING:
    from tconv.tuning.tuner import Tuner
    from tconv.workloads.jobs import Job, TuningRun

_MOST_SECONDS = 2**21


def tune(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[WORKLOAD|FOLDER]...",
            help="JSON lists of layers, or folders from `tconv run --record`. Default: built-in layers.",
        ),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            help="Configs to try for each pass. Default: 48 on a GPU, 8 without, all with --budget."
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Start no trial after this long, such as 90s, 10m or 7h30m."),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="The limit on compiling one config, and on timing it.")
    ] = "2m",
    cache: output.CacheOption = None,
    arch: Annotated[
        str | None,
        typer.Option(
            "--target", help=f"Estimate for this target, as is done for {DEFAULT_TARGET} without a GPU."
        ),
    ] = None,
    batch: layers.BatchOption = None,
    length: sizes.LengthOption = None,
    size: sizes.SizeOption = None,
    recorded_at: sizes.RecordedAtOption = None,
    only: layers.OnlyOption = None,
    as_json: output.JsonOption = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Draw each pass's convergence here. Needs the plot extra."),
    ] = None,
    wider: Annotated[
        bool,
        typer.Option("--wider", help="For recorded calls, also search num_warps, num_stages and maxnreg."),
    ] = False,
) -> None:
    """Find the best config for each layer or call, and store it in the cache. Run it again to resume."""
    with output.plain_errors():
        if trials is not None and trials < 1:
            raise ArgumentError(f"--trials must be at least 1, not {trials}")
        deadline = math.inf if budget is None else time.monotonic() + seconds_in("--budget", budget)
        seconds = seconds_in("--timeout", timeout)
        if kernels.are_recorded(paths or []):
            unfit: dict[str, object] = {"target": arch, "batch": batch, "length": length, "size": size}
            unfit |= {"recorded-at": recorded_at, "only": only, "plot": plot}
            if given := [name for name, value in unfit.items() if value]:
                raise ArgumentError(f"--{given[0]} is for workloads, and not for recorded calls")
            return _tune_calls(paths or [], output.store_at(cache), wider, trials, seconds, deadline, as_json)
        if wider:
            raise ArgumentError("--wider is for a folder from `tconv run --record`")
        if plot and not can_plot():
            raise ArgumentError("--plot needs matplotlib; install it, or tconv's plot extra")
        chosen = sizes.layers_over(paths, only, batch, length, size, recorded_at)
        passes, store = [row for each in chosen for row in each.passes_to_tune()], output.store_at(cache)
        labels = sizes.labels_of([layer for layer, _ in passes], bool(length or size))
        from tconv.tuning.tuner import Estimating, Measuring
        from tconv.workloads import jobs  # Imports Triton.

        rank = jobs.Rank.from_environment()
        device = None if arch else _own_gpu(rank.local)
        tuner = (
            Measuring(device, seconds, store, shows_progress=True)
            if device
            else Estimating(target(arch or DEFAULT_TARGET), seconds, store)
        )
        with cudnn.benchmark(True):  # An entry counts as tuned only if it has met that rival.
            run = jobs.TuningRun(jobs.share_of(passes, rank, labels), tuner, store, trials, deadline)
        has_work = any(job.is_open for job in run.jobs)
        if has_work or store.read_only:
            store.require_writable()
        if has_work and device:
            require_free_launches()
        if plot:
            plot.mkdir(parents=True, exist_ok=True)
        layers.mention_untried(layer for layer, _ in passes)
    label = rank.label
    with ranks.failing_last(rank.number, rank.world, deadline), output.plain_errors():
        if has_work:
            # Nobody waits for an offline run, so the rival is cuDNN at its best.
            with _resumable(), tuner, cudnn.benchmark(True), _progress(run, deadline, label) as report:
                run.work(*report)
        if plot:
            _draw(run, tuner, store, plot)
        rows, names = [], []
        for position, job in sorted((use, each) for each in run.jobs for use in each.uses):
            study = jobs.journal_of(job, tuner.info, store)
            layer, pass_name = passes[position]
            named = layer.named(pass_name) | _outcome(job, is_first=position == job.uses[0])
            rows.append(named | sizes.fields_of(layer) | {"study": str(study) if study.exists() else None})
            names.append(labels[position])
        if as_json:
            output.print_json(rows)
        else:
            _print_table(names, rows, device, tuner.info.name, label, f"{_tally(run)} at {store.path}")
        failed = [job for job in run.jobs if job.error]
        for job in failed:
            output.say(f"{job}: {job.error}")
        if failed:
            raise typer.Exit(1)


def _tune_calls(
    paths: list[Path],
    store: Store,
    wider: bool,
    trials: int | None,
    seconds: float,
    deadline: float,
    as_json: bool,
) -> None:
    from tconv.workloads.jobs import Rank  # Imports Triton.

    rank = Rank.from_environment()
    calls = kernels.share_of(paths, rank.number, rank.world)
    if (device := _own_gpu(rank.local)) is None:
        raise ArgumentError("recorded calls are tuned on a GPU, and torch sees none")
    store.require_writable()
    require_free_launches()
    from tconv.adoption.replay import Search

    search = Search(device, store, wider, trials, seconds, deadline)
    with ranks.failing_last(rank.number, rank.world, deadline), gpu.selected(device), _resumable():
        if not kernels.tune(calls, search, rank.label, as_json):
            raise typer.Exit(1)


@contextlib.contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        output.say("interrupted; the same command resumes from the last finished trial")
        raise typer.Exit(130) from None


def seconds_in(option: str, text: str) -> float:
    """A duration such as 90, 90s, 10min or 1h30m."""
    seconds = pytimeparse2.parse(text)
    # "1:30" and "10ms" could each be meant in two ways.
    if (
        isinstance(seconds, (int, float))
        and 0 < seconds <= _MOST_SECONDS
        and not re.search(":|ms", text.lower())
    ):
        return float(seconds)
    raise ArgumentError(f"{option} must be a time such as 90s, 10m or 1h30m, up to 24 days, not {text!r:.80}")


def require_free_launches() -> None:
    if name := gpu.launches_block():
        raise ArgumentError(f"{name} is set, which adds the host's time to every timing; unset it")


def _own_gpu(local_rank: int | None) -> torch.device | None:
    if local_rank is None or not (gpus := gpu.on_this_host()):
        return gpu.current()
    if len(gpus) == 1:  # SLURM shows each rank its own GPU alone. Ranks that do share one take turns.
        return gpus[0]
    if local_rank >= len(gpus):
        raise ArgumentError(
            f"LOCAL_RANK={local_rank} has no GPU of its own among {len(gpus)}; lower --nproc-per-node"
        )
    return gpus[local_rank]


@contextlib.contextmanager
def _progress(
    run: "TuningRun", deadline: float, label: str
) -> Iterator[tuple[Callable[["Job"], None], Callable[["Job"], None]]]:
    """What to call after a trial and after a batch. A terminal gets a bar, and a log a line a batch."""
    began, due = time.monotonic(), sum(max(job.wanted - job.done, 0) for job in run.jobs)
    with terminal.progress_bar(shown=not label) as bar:
        task = bar.add_task("starting", total=1)

        def on_trial(job: "Job") -> None:
            shares = (
                sum(job.trials for job in run.jobs) / due,
                (time.monotonic() - began) / (deadline - began),
            )
            name = terminal.printable(f"{job}: {job.progress}")
            bar.update(task, description=name, completed=min(max(shares), 0.99))

        def on_batch(job: "Job") -> None:
            # The final has timed the best configs again, so its figures replace the trials'.
            figures = f"; {standing_of(job.entry)}" if job.entry else ""
            line = f"{job}: {job.done} of {job.wanted} trials{figures}"
            bar.update(task, description=terminal.printable(line))
            if label or not sys.stderr.isatty():
                output.say(label + line)

        yield on_trial, on_batch
        bar.update(task, description="done", completed=1)


def _draw(run: "TuningRun", tuner: "Tuner", store: Store, folder: Path) -> None:
    """A picture for each pass that has a study, be it this run's or an earlier one's."""
    from tconv.bench import plots  # Imports matplotlib.
    from tconv.cli import convergence
    from tconv.workloads.jobs import journal_of

    for job in run.jobs:
        progress, journal = job.progress, journal_of(job, tuner.info, store)
        with contextlib.suppress(BusyError):
            progress = progress or (tuner.progress_in(job.task, journal) if journal.exists() else None)
        if progress is None:
            output.say(f"{job} has no study here to draw")
            continue
        # The position keeps apart layers of one name, also among ranks.
        name = f"{job.uses[0] + 1}.{layers.file_name(job.layer.name)}.{job.pass_name}.png"
        title = terminal.printable(f"{str(job)[-80:]} on {tuner.info.name}")
        plots.save(functools.partial(convergence.draw, title=title), progress, folder / name)


def _outcome(job: "Job", is_first: bool) -> dict[str, object]:
    """A repeated layer's trials count in its first row."""
    winner = layers.entry_row(job.entry) if job.entry else dict.fromkeys(("family", "config", "kind"))
    return {**winner, "trials": job.trials if is_first else 0, "failures": job.failures if is_first else []}


def _tally(run: "TuningRun") -> str:
    tuned = sum(job.was_tuned for job in run.jobs)
    rows = [job for job in run.jobs for _ in job.uses]
    untuned = sum(job.entry is None for job in rows)
    rest = f"{len(rows) - tuned - untuned} read from the cache"
    return f"{tuned} tuned, {f'{untuned} left untuned, ' if untuned else ''}{rest}"


def _print_table(
    labels: list[str],
    rows: list[dict[str, object]],
    device: torch.device | None,
    card: str,
    rank: str,
    summary: str,
) -> None:
    if device is None:
        title, note = f"Estimated for {card}, without a GPU", layers.BOUND_NOTE
    else:
        title = f"{'Modelled' if is_simulated(card) else 'Measured'} on {card}"
        note = " ".join([*simulation_notes(card), layers.TIMES_NOTE, layers.WINNER_NOTE])
    headings = ["name", "pass", "winner", *layers.TIMES, "bound_us", "trials", "failed", "kernel", "config"]
    cells = [
        [
            *(
                label,
                row["pass"],
                layers.winner_in(row),
                *layers.times_in(row),
                row.get("bound_us"),
                row["trials"],
            ),
            *(len(cast(list[str], row["failures"])), row["family"], row["config"]),
        ]
        for label, row in zip(labels, rows, strict=True)
    ]
    spare = ("config", "kernel", "failed", "trials") if device else ("config", "failed", "trials")
    output.print_table(rank + title, headings, cells, [note, summary], spare)
