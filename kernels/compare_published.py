"""Prints a Markdown page that sets tconv's counts beside others' published timings. Needs no GPU."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tconv.hardware.device import target
from tconv.launch.estimate import estimate
from tconv.launch.floor import floor_us
from tconv.ops import task_of
from tconv.version import library_versions
from tconv.workloads import workload

PUBLISHED = Path(__file__).with_name("published_timings.json")

HEADING = """\
# Published timings beside tconv's counts

**The published columns are other people's timings, and none was reproduced. tconv's columns are counts from
compiled code, and not timings.** So their ratio is no speed-up. At most it says how large one could be,
and for a batch of 1, where a launch's own cost decides, it says nothing.

This page is from `python kernels/compare_published.py`, with {versions}. Each row has the default config,
compiled for the card's architecture. The [manual](../docs/tuning.md#estimates) defines the counts, and
[published_timings.json](../kernels/published_timings.json) has the layers. All figures are microseconds.

| Layer | Pass | Card | Published: PyTorch | Published: others | Counted: `floor_us` | Counted: `bound_us` \
| Counted: `latency_us` | Family |
|---|---|---|--:|---|--:|--:|--:|---|"""


def rows(published: list[dict[str, Any]]) -> Iterator[str]:
    for each in published:
        problem, info = workload.parse_layer(each["layer"]).problem(each["pass"]), target(each["target"])
        counts = estimate(problem, default := task_of(problem).default(info), info, save_preact=False)
        others = dict(each["published_us"])
        cells = [each["name"], each["pass"], each["card"], others.pop("torch", "")]
        cells.append(", ".join(f"{name} {time}" for name, time in others.items()))
        cells += [f"{time:.1f}" for time in (floor_us(problem, info), counts.bound_us, counts.latency_us)]
        yield f"| {' | '.join(map(str, cells))} | {default.family.name} |"


def sources(published: list[dict[str, Any]]) -> Iterator[str]:
    yield "\n## Sources\n"
    for name, source, note in dict.fromkeys(
        (each["name"], each["source"], each["note"]) for each in published
    ):
        yield f"- {name}: {source}. {note}"


def main() -> None:
    published = json.loads(PUBLISHED.read_text())
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    print(HEADING.format(versions=versions), *rows(published), *sources(published), sep="\n")


if __name__ == "__main__":
    main()
