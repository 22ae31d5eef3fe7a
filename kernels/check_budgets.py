"""Holds the default configs' compiled code, for sm_90, to its budgets. Needs no GPU.

Prints a Markdown report, and exits with status 1 if a figure is over its budget, or over the figure
that known_misses.json records for it.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tconv import offline, workload
from tconv.device import target
from tconv.version import library_versions

HERE = Path(__file__).parent
REAL_LAYERS = HERE.parent / "tuning" / "real_layers.json"

Record = dict[str, Any]


class Suite(NamedTuple):
    title: str
    path: Path
    chosen: Callable[[Record], bool]
    changes: Record
    most_mean: float | None = None
    """For `bound_us / floor_us`. A suite without it has instruction budgets instead."""
    most_ratio: float | None = None


def _is_depthwise(record: Record) -> bool:
    return "depthwise" in record["class"]


def _is_grouped(record: Record) -> bool:
    return not _is_depthwise(record)


SUITES = {
    "reference": Suite("Reference layers", HERE / "reference_layers.json", lambda record: True, {}),
    "depthwise": Suite("Real depthwise layers", REAL_LAYERS, _is_depthwise, {}, 1.3, 3.0),
    "channels_last": Suite(
        "Real grouped and transposed layers, channels-last",
        REAL_LAYERS,
        _is_grouped,
        {"layout": "channels_last"},
        1.5,
    ),
    "recorded": Suite("Real grouped and transposed layers, as recorded", REAL_LAYERS, _is_grouped, {}, 2.2),
}

EPILOGUE_LAYERS = ("dw3_cl", "g4_cl", "dw1d_token_major")
EPILOGUE_BUDGETS = {"relu": 4, "silu": 15}


def inspect(work: tuple[Record, str]) -> Record:
    row = offline.inspect_pass(workload.parse_layer(work[0]), work[1], target("sm_90"))
    return {**row, "ratio": row["bound_us"] / row["floor_us"]}


def passes_of(suite: Suite) -> list[tuple[Record, str]]:
    records = [
        record | suite.changes for record in json.loads(suite.path.read_text()) if suite.chosen(record)
    ]
    return [(record, name) for record in records for name in workload.parse_layer(record).passes]


def mean_ratio(rows: list[Record]) -> float:
    """A tensor-core depthwise kernel can be under its floor, and then counts as 1."""
    return statistics.geometric_mean(max(row["ratio"], 1) for row in rows)


def figures(name: str, rows: list[Record], budgets: Record) -> Iterator[tuple[str, float, float]]:
    """Each figure's label, its value and its goal."""
    suite = SUITES[name]
    for row in rows:
        label = f"{name} {row['name']} {row['pass']}"
        yield f"{label} spill_bytes", row["spill_bytes"], 0
        if suite.most_mean is None:
            yield f"{label} instructions", row["instructions_per_element"], budgets[row["name"]][row["pass"]]
        if suite.most_ratio is not None:
            yield f"{label} ratio", row["ratio"], suite.most_ratio
    if suite.most_mean is not None:
        yield f"{name} mean", mean_ratio(rows), suite.most_mean


def failures(name: str, rows: list[Record], budgets: Record, misses: Record) -> list[str]:
    return [
        f"{label} is {value:.2f}, over {limit}"
        for label, value, goal in figures(name, rows, budgets)
        if value > (limit := misses[label]["reached"] if label in misses else goal)
    ]


def report(suite: Suite, rows: list[Record], budgets: Record) -> Iterator[str]:
    yield f"\n## {suite.title}\n"
    if suite.most_mean is not None:
        worst = max(row["ratio"] for row in rows)
        mean = f"{mean_ratio(rows):.2f} (goal {suite.most_mean})"
        yield f"bound_us / floor_us: geometric mean {mean}, worst {worst:.2f}.\n"
    yield "| Layer | Pass | Family | Registers | Spills | Instr. | Budget | floor_us | bound_us | Ratio |"
    yield "|---|---|---|--:|--:|--:|--:|--:|--:|--:|"
    for row in rows:
        budget = budgets.get(row["name"], {}).get(row["pass"], "")
        yield (
            f"| {row['name']} | {row['pass']} | {row['family']} | {row['registers']} | {row['spill_bytes']} "
            f"| {row['instructions_per_element']:.1f} | {budget} | {row['floor_us']:.1f} "
            f"| {row['bound_us']:.1f} | {row['ratio']:.2f} |"
        )


def epilogue_rows(pool: Any) -> list[Record]:
    """What a bias and each activation add to some reference layers' forward passes."""
    records = [r for r in json.loads(SUITES["reference"].path.read_text()) if r["name"] in EPILOGUE_LAYERS]
    rows = []
    for record in records:
        fused = [(record | {"bias": True, "activation": name}, "forward") for name in EPILOGUE_BUDGETS]
        plain, *others = pool.map(inspect, [(record | {"bias": False}, "forward"), *fused], chunksize=1)
        for name, row in zip(EPILOGUE_BUDGETS, others, strict=True):
            added = row["instructions_per_element"] - plain["instructions_per_element"]
            rows.append(row | {"activation": name, "added": added})
    return rows


def epilogue_failures(rows: list[Record]) -> list[str]:
    return [
        f"{row['name']} with {row['activation']} adds {row['added']:.2f} and spills {row['spill_bytes']}"
        for row in rows
        if row["added"] > EPILOGUE_BUDGETS[row["activation"]] or row["spill_bytes"]
    ]


def epilogue_report(rows: list[Record]) -> Iterator[str]:
    yield "\n## Bias and activation\n"
    yield "| Layer | Activation | Registers | Spills | Added instr. | Budget |\n|---|---|--:|--:|--:|--:|"
    for row in rows:
        yield (
            f"| {row['name']} | {row['activation']} | {row['registers']} | {row['spill_bytes']} "
            f"| {row['added']:.1f} | {EPILOGUE_BUDGETS[row['activation']]} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="only this suite; may be repeated")
    names = parser.parse_args().suite or list(SUITES)
    budgets, misses = (
        json.loads((HERE / f"{name}.json").read_text()) for name in ("instruction_budgets", "known_misses")
    )
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    print("# Counts from compiled code\n")
    print(f"Default configs for sm_90, from `python kernels/check_budgets.py` with {versions}.")
    print("**Nothing here is a timing.** docs/tuning.md defines the figures. Instr. is for each element.")
    failed = []
    with multiprocessing.get_context("spawn").Pool() as pool:
        for name in names:
            rows = pool.map(inspect, passes_of(SUITES[name]), chunksize=1)
            print(*report(SUITES[name], rows, budgets), sep="\n", flush=True)
            failed += failures(name, rows, budgets, misses)
            if name == "reference":
                rows = epilogue_rows(pool)
                print(*epilogue_report(rows), sep="\n", flush=True)
                failed += epilogue_failures(rows)
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main()
