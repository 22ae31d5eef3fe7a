"""A run in words and tables, the same for the terminal and the report."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tconv import ops
from tconv.bench.cases import FORWARD_BACKWARD
from tconv.bench.results import OURS, Quartiles, Results, Row, peers
from tconv.hardware.device import is_simulated, simulation_notes
from tconv.terminal import config_text

_RIVALS = {
    f"{name}{suffix}": f"{label}{library}"
    for name, label in {
        "torch": "as given",
        "torch_other_layout": "other layout",
        "torch_compile": "compiled",
    }.items()
    for suffix, library in {"": "", "_cudnn": ", cuDNN", "_native": ", native"}.items()
}
_NOISY = 0.1


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: list[list[str | None]]
    notes: list[str]


def title(results: Results) -> str:
    if is_simulated(results.device):
        return f"Modelled times, not timings, of the {results.device}"
    if results.kind == "gpu":
        return f"GPU timing on {results.device}"
    return f"CPU timing of the fallback on {results.device}"


def caveats(results: Results) -> list[str]:
    """What must be read before any figure."""
    notes = simulation_notes(results.device)
    if results.kind != "gpu":
        notes.append(
            "No Triton kernel ran: on a CPU tconv calls PyTorch. This says nothing of its speed on a GPU."
        )
    if not results.is_finished:
        notes.append(f"Unfinished: it has {len(results.rows)} of {results.planned_rows} rows.")
    compared = ([row.time(row.entrant), row.time(row.rival())] for row in results.rows)
    if noisy := sum(any(time and time.spread > _NOISY for time in times) for times in compared):
        notes.append(f"Noisy: in {noisy} of {len(results.rows)} rows a time spreads by over {_NOISY:.0%}.")
    if untuned := sum(bool(row.kernels) and "tuned" not in row.kernels for row in results.rows):
        notes.append(
            f"{untuned} of {len(results.rows)} rows have only a default config; `tconv tune` adds the tuned."
        )
    return notes


def ceilings(results: Results) -> str:
    rates = results.roofline.multiply_adds_per_us.items()
    matmuls = (f"{name} matmul {2 * rate / 1e6:.3g} TFLOP/s" for name, rate in rates)
    source = "Modelled" if is_simulated(results.device) else "Measured"
    return (
        f"{source} roofline: {', '.join([f'copy {results.roofline.bytes_per_us / 1e3:.0f} GB/s', *matmuls])}."
    )


def passes(results: Results) -> list[str]:
    present = dict.fromkeys(row.pass_name for row in results.rows)
    return [
        name for name in dict.fromkeys((*ops.pass_names(), FORWARD_BACKWARD, *present)) if name in present
    ]


def by_row(results: Results) -> Table:
    """tconv against torch's best."""
    entrants = [name for name in reversed(OURS) if any(name in row.contenders for row in results.rows)]
    headings = ["name", "pass", *(f"{name} us" for name in entrants), "torch us", "torch's best", "speed-up"]
    headings += ["eager", "roofline", "MiB", "torch MiB"] if results.kind == "gpu" else ["roofline"]
    lines = []
    for row in results.rows:
        entrant, rival = row.entrant, row.rival()
        line = [row.shown, row.pass_name, *(_time(row.time(name)) for name in (*entrants, rival))]
        line += [_RIVALS.get(rival or "", rival), _ratio(row.speedup(entrant))]
        share = _share(row.roofline_share(entrant))
        if results.kind == "gpu":
            line += [
                _ratio(row.speedup(entrant, "eager_us")),
                share,
                _memory(row, entrant),
                _memory(row, rival),
            ]
        else:
            line += [share]
        lines.append(line)
    note = "Times are medians, +- half the distance between the quartiles. A speed-up under 1 is a loss."
    if results.kind == "gpu":
        note += " Times and speed-up are the device's; eager is the speed-up with the host's cost."
    return Table("Each layer and pass", headings, lines, [note, ceilings(results)])


def by_peer(results: Results) -> list[Table]:
    """The functions that take only some layers side by side, if the run has any."""
    rows = [row for row in results.rows if not row.contenders.keys().isdisjoint(peers())]
    names = [name for name in peers() if any(name in row.contenders for row in rows)]
    headings = ["name", "pass", *(f"{peers()[name]} us" for name in names), "torch us"]
    lines: list[list[str | None]] = [
        [row.shown, row.pass_name, *(_time(row.time(name)) for name in (*names, row.rival()))] for row in rows
    ]
    note = "Other packages' functions are timed on a GPU, where they are installed."
    return [Table("Functions for these layers alone", headings, lines, [note])] if rows else []


def by_class(results: Results) -> Table:
    """Geometric means, in which a halving cancels a doubling."""
    groups: dict[str, list[Row]] = {}
    for row in results.rows:
        groups.setdefault(row.category or "no class", []).append(row)
    classes = [*groups.items(), ("all", results.rows)] if len(groups) > 1 else [("all", results.rows)]
    headings = ["class", "pass", "rows", "losses", "failed", "speed-up", "worst", "roofline"]
    headings += ["eager", "default config"] if results.kind == "gpu" else []
    lines = []
    for category, members in classes:
        for pass_name in passes(results):
            if rows := [row for row in members if row.pass_name == pass_name]:
                speedups = [ratio for row in rows if (ratio := row.speedup(row.entrant))]
                counts = (len(rows), sum(ratio < 1 for ratio in speedups), len(rows) - len(speedups))
                line = [category, pass_name, *map(str, counts), _ratio(_mean(speedups))]
                line.append(_ratio(min(speedups, default=None)))
                line.append(_share(_mean([row.roofline_share(row.entrant) for row in rows])))
                line.append(_ratio(_mean([row.speedup(row.entrant, "eager_us") for row in rows])))
                line.append(_ratio(_mean([row.speedup("default") for row in rows])))
                lines.append(line[: len(headings)])
    note = "Every row that was timed counts, the losses too."
    return Table("Geometric means by class", headings, lines, [note])


def by_contender(results: Results) -> Table:
    headings = ["name", "pass", "contender", "us", "eager us", "host us", "rounds", "MiB", "kernel"]
    lines = []
    for row in results.rows:
        for name, figures in row.contenders.items():
            line = [row.shown, row.pass_name, name, _time(figures.device_us), _time(figures.eager_us)]
            line += [f"{figures.host_us:.1f}", str(figures.rounds), _memory(row, name)]
            kernel = row.kernels.get(name, {}).get(row.pass_name)
            lines.append([*line, kernel and config_text(kernel.config, kernel.family)])
    shown = range(len(headings)) if results.kind == "gpu" else (0, 1, 2, 3, 6)
    return Table(
        "Every contender", [headings[at] for at in shown], [[line[at] for at in shown] for line in lines], []
    )


def failures(results: Results) -> list[str]:
    return [
        f"{row.shown} {row.pass_name}, {contender}: {reason}"
        for row in results.rows
        for contender, reason in row.failures.items()
    ]


def _mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None


def _time(time: Quartiles | None) -> str | None:
    return time and f"{time.median:.1f} +-{time.spread:.0%}"


def _ratio(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}"


def _share(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _memory(row: Row, contender: str | None) -> str | None:
    peak = row.contenders[contender].peak_bytes if contender else None
    return None if peak is None else f"{peak / 2**20:.1f}"
