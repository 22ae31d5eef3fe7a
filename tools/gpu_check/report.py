"""The README.md of a gpu-check folder."""

import statistics
import textwrap
from collections.abc import Iterable
from pathlib import Path

from tconv.bench.report import markdown_table
from tconv.bench.tables import Table
from tconv.cache.store import Store
from tconv.hardware.device import simulation_notes
from tools.gpu_check.records import PassTrials, Report


def readme(report: Report, folder: Path) -> str:
    environment = ", ".join(f"{name} {value}" for name, value in report["environment"].items())
    steps = report["steps"]
    notes = simulation_notes(report["device"])
    parts = [
        f"# {'A rehearsal' if notes else 'GPU timings'} on {report['device']}",
        *notes,
        f"    {report['command']}",
        f"{report['date']}: {environment}.",
    ]
    if lacks := report.get("lacks"):
        parts.append(lacks)
    if (folder / "bench.md").exists():
        parts.append("[bench.md](bench.md) has the benchmark.")
    for step in steps:
        if step.get("output"):
            parts += [f"## {step['name'].capitalize()}", textwrap.indent(step["output"], "    ")]
    lines: list[list[str | None]] = [
        [step["name"], str(step["status"]), str(step["seconds"]), step["last_line"]] for step in steps
    ]
    note = "Status 0 is a pass. log.txt has each step's output."
    tables = [Table("Steps", ["step", "status", "seconds", "last line"], lines, [note])]
    tables += [
        tuning(folder / "tuned.json"),
        estimates(row for step in steps for row in step.get("estimates", [])),
    ]
    return "\n\n".join([*parts, *(markdown_table(table) for table in tables if table.rows)]) + "\n"


def tuning(exported: Path) -> Table:
    lines = [
        [
            str(entry.key),
            entry.family if entry.winner == "triton" else "torch",
            str(entry.trials),
            *map(number, (entry.triton_us, entry.torch_us)),
        ]
        for entry in (Store(exported).entries() if exported.exists() else [])
    ]
    note = "Each race or search, against PyTorch in the given layout. tuned.json has the entries."
    return Table("Tuning", ["problem", "winner", "trials", "triton us", "torch us"], lines, [note])


def estimates(rows: Iterable[PassTrials]) -> Table:
    """A pass that several pieces have tuned counts by its latest row."""
    lines = []
    for row in {(row["name"], row["pass"]): row for row in rows}.values():
        pairs = [
            (trial["bound_us"], trial["measured_us"])
            for trial in row["trials"]
            if trial["bound_us"] and trial["measured_us"] is not None
        ]
        if pairs:
            ratios = [measured / bound for bound, measured in pairs]
            regret = min(pairs, key=lambda pair: pair[0])[1] / min(measured for _, measured in pairs)
            figures = (min(ratios), statistics.median(ratios), max(ratios), regret)
            lines.append([row["name"], row["pass"], str(len(pairs)), *map(number, figures)])
    note = (
        "The tuner's time over the bound from compiled code, among the configs that it tried. The last "
        "column is the time of the config with the lowest bound, over the best. run.json has every config."
    )
    headings = ["name", "pass", "configs", "least", "median", "most", "lowest bound's time"]
    return Table("Estimates against the tuner's times", headings, lines, [note])


def number(value: float | None) -> str | None:
    return None if value is None else f"{value:.2f}"
