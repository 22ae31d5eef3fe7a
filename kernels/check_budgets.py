"""Holds the default configs' compiled code, for sm_90, to its goals. Needs g++, and no GPU.

Prints a Markdown report, and exits with status 1 if a figure is over its goal, or over the figure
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

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))  # `tools` is not installed.

from tconv.hardware.device import target  # noqa: E402
from tconv.launch import waves  # noqa: E402
from tconv.launch.floor import floor_us  # noqa: E402
from tconv.launch.plan import fitted_launches  # noqa: E402
from tconv.ops import task_of  # noqa: E402
from tconv.version import library_versions  # noqa: E402
from tconv.workloads import inspection, workload  # noqa: E402
from tools.ptxrun import traffic  # noqa: E402

REAL_LAYERS = HERE.parent / "tuning" / "real_layers.json"
SAMPLED_BLOCKS = 64
MOST_STORE_WASTE = 1 / 0.15
LEAST_BYTES_IN_FLIGHT = 8000

Record = dict[str, Any]


class Goal(NamedTuple):
    """For a figure of some `passes`: its geometric mean, its worst, or that of each."""

    figure: str
    most: float
    kind: str = "mean"
    passes: str = "all"


class Suite(NamedTuple):
    path: Path
    goals: list[Goal]
    chosen: Callable[[Record], bool] = lambda record: True
    changes: Record = {}  # noqa: RUF012


def _is_depthwise(record: Record) -> bool:
    return "depthwise" in record["class"]


def _is_grouped(record: Record) -> bool:
    return not _is_depthwise(record)


CHANNELS_LAST = {"layout": "channels_last"}
SUITES = {
    "reference": Suite(HERE / "reference_layers.json", [Goal("rough", 1.23)]),
    "depthwise": Suite(
        REAL_LAYERS,
        [
            *(Goal("bound", 1.3), Goal("bound", 3, "worst")),
            *(Goal("least", 1.17), Goal("least", 6, "worst"), Goal("rough", 1.15)),
        ],
        _is_depthwise,
    ),
    "recorded": Suite(
        REAL_LAYERS,
        [
            *(Goal("bound", 2.2), Goal("least", 2.15), Goal("least", 6, "worst"), Goal("rough", 3.1)),
            *(Goal("rough", 1.5, passes="narrow"), Goal("rough", 2.3, passes="wide")),
        ],
        _is_grouped,
    ),
    "channels_last": Suite(REAL_LAYERS, [Goal("bound", 1.5)], _is_grouped, CHANNELS_LAST),
    "large_channels_last": Suite(
        REAL_LAYERS,
        [Goal("least", 0.8, "worst")],
        lambda record: record["name"].startswith("replknet31b_c128"),
        CHANNELS_LAST,
    ),
    "cliffs": Suite(
        HERE / "cliffs.json", [Goal("least", 3, "each"), Goal("bound", 1.2, "each", "short_rows_1d")]
    ),
    "fused": Suite(
        HERE / "mobilenet_v2_fused.json",
        [
            Goal("rough", 1.5, passes="pointwise"),
            Goal("round_trips", 1, "worst", "fused_backward"),
            Goal("merge_us", 4, "worst"),
        ],
    ),
}

BUDGETS = {
    "instructions": ("instructions_per_element", "instruction_budgets"),
    "rough": ("rough", "traffic_budgets"),
    "round trips": ("round_trips", "latency_budgets"),
}
"""For each ceiling of a reference pass: the figure's key, and the file that has it."""

EPILOGUE_LAYERS = ("dw3_cl", "g4_cl", "dw1d_token_major")
EPILOGUE_BUDGETS = {"relu": 4, "silu": 15}


def inspect(layer_pass: tuple[Record, str]) -> Record:
    layer, info = workload.parse_layer(layer_pass[0]), target("sm_90")
    row, problem = inspection.inspect_pass(layer, layer_pass[1], info), layer.problem(layer_pass[1])
    candidate, geometry = task_of(problem).default(info), problem.geometry
    profiles = traffic.profile(problem, candidate, info, SAMPLED_BLOCKS)
    launches = fitted_launches(problem, candidate, info)
    kernels = {
        each.kernel.__name__: (each, profile) for each, profile in zip(launches, profiles, strict=True)
    }
    launch, main = kernels.get(candidate.family.name, (launches[0], profiles[0]))
    is_narrow = geometry.groups > 1 and max(geometry.x_width, geometry.y_width) <= 16
    width = (
        "pointwise" if candidate.family.name.startswith("pointwise") else "narrow" if is_narrow else "wide"
    )
    floor = floor_us(problem, info)
    return row | {
        "width": width,
        "bound": sum(profile.bound_us for profile in profiles) / floor,
        "least": sum(profile.least_us for profile in profiles) / floor,
        "rough": sum(profile.rough_us for profile in profiles) / floor,
        "waves": launch.programs / info.sms / waves.resident_programs(launch, info),
        "conflicts": sum(profile.run.counts.shared_conflicts for profile in profiles),
        "store_waste": 32 * main.run.counts.store_sectors / main.run.counts.store_bytes,
        "merge_us": kernels["merge_moments"][1].rough_us if "merge_moments" in kernels else 0,
    }


def passes_of(suite: Suite) -> list[tuple[Record, str]]:
    records = [
        record | suite.changes for record in json.loads(suite.path.read_text()) if suite.chosen(record)
    ]
    return [(record, name) for record in records for name in workload.parse_layer(record).passes]


Figure = tuple[str, float, float]
"""A label, a value and its goal."""


def headlines(name: str, rows: list[Record]) -> Iterator[Figure]:
    for figure, most, kind, passes in SUITES[name].goals:
        meant = [row for row in rows if passes in ("all", row["width"], row["family"], row["name"])]
        ratios = [row[figure] for row in meant]
        label = " ".join(word for word in (name, passes, kind, figure) if word != "all")
        if kind == "each":
            yield from ((f"{name} {row['name']} {row['pass']} {figure}", row[figure], most) for row in meant)
        elif ratios:
            mean = statistics.geometric_mean(max(ratio, 1) for ratio in ratios)
            yield label, mean if kind == "mean" else max(ratios), most


def details(name: str, rows: list[Record], budgets: Record) -> Iterator[Figure]:
    for row in rows:
        label = f"{name} {row['name']} {row['pass']}"
        yield f"{label} spill_bytes", row["spill_bytes"], 0
        yield f"{label} bank conflicts", row["conflicts"], 0
        if row["family"] == "gemm_gather":
            yield f"{label} store waste", row["store_waste"], MOST_STORE_WASTE
        if name == "reference":
            yield f"{label} bytes missing in flight", LEAST_BYTES_IN_FLIGHT - row["bytes_in_flight"], 0
            for figure, (key, _) in BUDGETS.items():
                yield f"{label} {figure}", row[key], budgets[figure][row["name"]][row["pass"]]


def failures(name: str, rows: list[Record], budgets: Record, misses: Record) -> list[str]:
    return [
        f"{label} is {value:.2f}, over {limit:g}"
        for label, value, goal in (*details(name, rows, budgets), *headlines(name, rows))
        if value > (limit := misses[label]["reached"] if label in misses else goal)
    ]


def report(suites: dict[str, list[Record]]) -> Iterator[str]:
    yield "\n## Goals\n\n| Figure | Reached | Goal |\n|---|--:|--:|"
    for name, rows in suites.items():
        for label, value, goal in headlines(name, rows):
            yield f"| {label} | {value:.2f} | {goal}{', missed' if value > goal else ''} |"
    yield "\n## Passes\n"
    headings = (
        "Registers | Instr. | Waves | Round trips | KB in flight | floor_us | bound | least | rough | latency"
    )
    yield f"| Suite | Layer | Pass | Family | {headings} |\n|---|---|---|---|{'--:|' * 10}"
    for name, rows in suites.items():
        for row in rows:
            yield (
                f"| {name} | {row['name']} | {row['pass']} | {row['family']} | {row['registers']} "
                f"| {row['instructions_per_element']:.1f} | {row['waves']:.1f} | {row['round_trips']:.1f} "
                f"| {row['bytes_in_flight'] / 1e3:.0f} | {row['floor_us']:.1f} | {row['bound']:.2f} "
                f"| {row['least']:.2f} | {row['rough']:.2f} | {row['latency_us'] / row['floor_us']:.2f} |"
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
    yield "| Layer | Activation | Registers | Added instr. | Budget |\n|---|---|--:|--:|--:|"
    for row in rows:
        yield (
            f"| {row['name']} | {row['activation']} | {row['registers']} "
            f"| {row['added']:.1f} | {EPILOGUE_BUDGETS[row['activation']]} |"
        )


HEADING = """\
# Counts from compiled code

**Nothing here is a timing.** These are the default configs for sm_90, from `python kernels/check_budgets.py`
with {versions}.

`bound`, `least`, `rough` and `latency` are ratios to `floor_us`. The [manual](../docs/tuning.md#estimates)
defines the floor, the bound, the latency, the round trips and the bytes in flight.
[ptxrun](../tools/ptxrun/README.md#profile) defines `least` and `rough`, which come from {blocks} blocks
of each launch. They assume an H100's 3.0 TB/s of memory and 5.5 TB/s of L2, and that L1 serves one line a
clock for `rough` or up to four for `least`. A good GEMM scores a `rough` of 2.15.

Means are geometric, and in them a ratio under 1 counts as 1. `narrow` is groups of up to 16 channels, and
`wide` the rest. Instr. is thread instructions for each element. Waves is the main kernel's programs over
those that the GPU holds at once. `merge_us` is the `rough_us` of `merge_moments` alone.
[known_misses.json](../kernels/known_misses.json) explains each miss."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="only this suite; may be repeated")
    names = parser.parse_args().suite or list(SUITES)
    budgets = {name: json.loads((HERE / f"{file}.json").read_text()) for name, (_, file) in BUDGETS.items()}
    misses = json.loads((HERE / "known_misses.json").read_text())
    with multiprocessing.get_context("spawn").Pool() as pool:
        suites = {name: pool.map(inspect, passes_of(SUITES[name]), chunksize=1) for name in names}
        fused = epilogue_rows(pool) if "reference" in names else []
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    heading = HEADING.format(versions=versions, blocks=SAMPLED_BLOCKS)
    print(heading, *report(suites), *(epilogue_report(fused) if fused else ()), sep="\n")
    failed = [line for name, rows in suites.items() for line in failures(name, rows, budgets, misses)]
    sys.exit("\n".join(failed + epilogue_failures(fused)) or 0)


if __name__ == "__main__":
    main()
