"""Replays the search on tables of recorded timings, and prints how near to the optimum it gets.

A table is a CSV file with a column for each parameter, then the time, or "invalid" for a config that failed.
"""

import argparse
import csv
import math
import os
import platform
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import optuna

import tconv
from tconv.tuning.studies.study import Study

MARKS = (30, 60, 100)


class Table:
    def __init__(self, path: Path) -> None:
        with path.open(newline="", encoding="utf-8-sig") as file:
            (*names, _), *rows = filter(None, csv.reader(file))
        self.name = path.stem
        self.candidates = [dict(zip(names, map(int, row[:-1]), strict=True)) for row in rows]
        self.times = np.array([math.inf if row[-1] == "invalid" else float(row[-1]) for row in rows])
        self.positions = {tuple(config.values()): at for at, config in enumerate(self.candidates)}

    def winners_of(self, tables: Sequence["Table"]) -> list[int]:
        """Where the best configs of the other tables of this kernel lie in this one."""
        winners = (table.candidates[table.times.argmin()] for table in tables if table is not self)
        return [self.candidates.index(config) for config in winners if config in self.candidates]

    def shares(self, order: list[int], trials: int) -> np.ndarray:
        """The best speed so far over the optimum's, after each measurement."""
        shares = self.times.min() / np.minimum.accumulate(self.times[order])
        return np.pad(shares, (0, trials - len(shares)), mode="edge")


def searched(
    table: Table, seed: int, trials: int, batch: int, start: Sequence[int] = ()
) -> tuple[np.ndarray, float]:
    """The shares, and the search's own milliseconds a trial, with its set-up and its journal."""
    order: list[int] = []

    def measure(config: dict[str, int]) -> float:
        order.append(table.positions[tuple(config.values())])
        return float(table.times[order[-1]])

    with tempfile.TemporaryDirectory() as folder:
        journal, began = Path(folder, "study.log"), time.perf_counter()
        if batch == 1:
            first = [table.candidates[at] for at in start]
            tconv.tuning.search(
                table.candidates, measure, trials=trials, seed=seed, start=first, storage=journal
            )
        else:
            with Study(table.candidates, trials, start, journal=journal, seed=seed) as study:
                while asked := study.ask(batch):
                    for index in asked:
                        study.tell(index, measure(table.candidates[index]))
        seconds = time.perf_counter() - began
    return table.shares(order, trials), seconds * 1e3 / len(order)


def drawn(table: Table, seed: int, trials: int) -> np.ndarray:
    return table.shares(np.random.default_rng(seed).permutation(len(table.times))[:trials].tolist(), trials)


def report(tables: list[Table], curves: dict[str, np.ndarray], costs: dict[str, float]) -> None:
    """`curves` are [tables, seeds, trials]."""
    print(f"Share of the optimum's speed after {' / '.join(map(str, MARKS))} measurements.\n")
    headings = [
        "Method",
        "Seeds",
        *(table.name for table in tables),
        "Mean",
        "Its standard error",
        "ms a trial",
    ]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for method, shares in curves.items():
        marked = shares[:, :, [mark - 1 for mark in MARKS]]
        by_seed = marked.mean(axis=0)
        figures = [*marked.mean(axis=1), by_seed.mean(axis=0), by_seed.std(axis=0) / math.sqrt(len(by_seed))]
        cells = [" / ".join(f"{value:.3f}" for value in values) for values in figures]
        cost = f"{costs[method]:.1f}" if method in costs else ""
        print("|", " | ".join([method, str(len(by_seed)), *cells, cost]), "|")
    print("\nThe cost is the mean on the table where it is highest.")


def report_warm_starts(tables: list[Table], seeds: range, cold: np.ndarray) -> None:
    """`cold` has the shares of searches from nothing, as [tables, seeds, trials]."""
    marks = (1, 10, *MARKS)
    print(f"\nWarm starts: the share after {' / '.join(map(str, marks))} measurements.\n")
    print("| Table | From nothing | From the winners of the kernel's other tables |\n|---|---|---|")
    for table, cold_runs in zip(tables, cold, strict=True):
        if start := table.winners_of(tables):
            warm = np.array([searched(table, seed, MARKS[-1], 1, start)[0] for seed in seeds])
            cells = [
                " / ".join(f"{runs[:, mark - 1].mean():.3f}" for mark in marks) for runs in (cold_runs, warm)
            ]
            print("|", " | ".join([table.name, *cells]), "|")


def plot(tables: list[Table], curves: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(tables), 3.4), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
    for number, (table, panel) in enumerate(zip(tables, panels, strict=True)):
        for method, shares in curves.items():
            steps = np.arange(1, shares.shape[2] + 1)
            panel.plot(steps, shares[number].mean(axis=0), label=method)
            panel.fill_between(steps, *np.percentile(shares[number], [25, 75], axis=0), alpha=0.15)
        panel.set(title=table.name, xlabel="measurements", ylim=(0, 1.02), xlim=(1, MARKS[-1]))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("share of the optimum's speed")
    panels[-1].legend(loc="lower right", title="mean and quartiles")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="a folder of CSV files, or one")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--batch", type=int, nargs="+", default=[1], help="configs asked for at once")
    parser.add_argument("--plot", type=Path, help="an image to write; needs matplotlib")
    given = parser.parse_args()
    paths = [given.tables] if given.tables.is_file() else sorted(given.tables.glob("*.csv"))
    if not paths or min(given.seeds, *given.batch) < 1:
        parser.error("seeds and batches must be at least 1" if paths else f"{given.tables} has no CSV file")
    tables, trials = [Table(path) for path in paths], MARKS[-1]
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    curves, costs = {}, {}
    for batch in given.batch:
        method = "search" if batch == 1 else f"search, {batch} at once"
        runs = [[searched(table, seed, trials, batch) for seed in seeds] for table in tables]
        curves[method] = np.array([[shares for shares, _ in of_table] for of_table in runs])
        costs[method] = max(sum(cost for _, cost in of_table) / len(of_table) for of_table in runs)
    curves["random"] = np.array([[drawn(table, seed, trials) for seed in range(1000)] for table in tables])
    print(f"Seeds {seeds[0]} to {seeds[-1]}. {os.cpu_count()} {platform.machine()} cores,", end=" ")
    print(f"Python {platform.python_version()},")
    print(f"tconv {tconv.__version__}, Optuna {optuna.__version__}, NumPy {np.__version__}.")
    report(tables, curves, costs)
    if "search" in curves:
        report_warm_starts(tables, seeds, curves["search"])
    if given.plot:
        plot(tables, curves, given.plot)


if __name__ == "__main__":
    main()
