"""Runs one piece of the quick check or of the full one, and saves it in a folder after each step.

The folder is fit for results/: a README.md, its source run.json, log.txt, the benchmark's files, and
tuned.json, the exported cache. None of them names a folder of this machine. steps.py has the steps.
On a simulated GPU the check is a rehearsal, whose folder is no result.
"""

import contextlib
import datetime
import functools
import itertools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

from tconv.bench import files
from tconv.bench.results import Results
from tconv.bench.run import environment
from tconv.cache import upkeep
from tconv.cache.entry import dump_export
from tconv.cache.store import Store
from tconv.files import write_whole
from tconv.hardware import gpu
from tconv.hardware.device import is_simulated
from tools.gpu_check import rehearsal
from tools.gpu_check import steps as gpu_steps
from tools.gpu_check.records import Report, Status, StepRecord
from tools.gpu_check.report import readme
from tools.gpu_check.steps import ROOT, Argument, Step

GRACE_SECONDS = 10
"""For a step that is told to stop, to write what it has."""


class Progress(NamedTuple):
    benchmark: Results | None
    trials: int
    """Those of the passes that have a working kernel."""


def run_process(
    arguments: Iterable[Argument],
    variables: Iterable[tuple[str, str]],
    output: TextIO,
    log: TextIO,
    seconds: float,
) -> Status:
    """The exit status, or "timed out". Nothing that the step started outlives it."""
    command = [sys.executable, "-u", *map(str, arguments)]
    # tconv need not be installed, and the caller's options must not decide what is checked.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TCONV_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment.update(variables)
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=output, stderr=log, start_new_session=True, preexec_fn=heed
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        # At Ctrl-C pytest prints its failures so far, and the benchmark writes its report.
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_step(step: Step, seconds: float, folder: Path, scratch: Path) -> StepRecord:
    """The step's record. Its output joins log.txt, unless it is a list of JSON rows."""
    if missing := gpu_steps.absent(step.needs):
        return {
            "name": step.name,
            "status": "skipped",
            "seconds": 0,
            "last_line": f"needs {', '.join(missing)}",
        }
    began = time.monotonic()
    with (scratch / "stdout").open("w") as output, (scratch / "stderr").open("w") as log:
        status = run_process(step.arguments(seconds), step.variables, output, log, seconds)
    record: StepRecord = {"name": step.name, "status": status, "seconds": math.ceil(time.monotonic() - began)}
    places = [(folder, "OUT"), (scratch, "TMP"), (sys.prefix, "PYTHON"), (ROOT, "."), (Path.home(), "~")]
    texts = [(scratch / name).read_text(errors="replace") for name in ("stderr", "stdout")]
    for path, short in sorted(places, key=lambda place: -len(str(place[0]))):
        texts = [text.replace(f"{path}/", f"{short}/") for text in texts]
    if step.is_quoted:
        record["output"] = texts[1].strip()
    with contextlib.suppress(ValueError):
        rows = json.loads(texts[1])
        record["rows"] = len(rows)
        # The other steps' rows are in bench.json and tuned.json.
        if step.name == "estimates":
            record["estimates"] = rows
        texts.pop()
    text = "".join(texts).strip()
    with (folder / "log.txt").open("a") as log:
        log.write(f"==== {step.name}: {status}\n{text}\n\n")
    print(f"==== {step.name}: {status}", *text.splitlines()[-8:], sep="\n", flush=True)
    return record | {"last_line": text.rpartition("\n")[2][:300]}


def save(report: Report, folder: Path) -> None:
    if entries := Store(folder / "cache").entries():
        write_whole(folder / "tuned.json", dump_export(entries))
    write_whole(folder / "run.json", json.dumps(report, indent=1) + "\n")
    write_whole(folder / "README.md", readme(report, folder))


def open_report(folder: Path, device: torch.device, command: str) -> Report:
    """The report to go on with. Nothing that another run or anyone else wrote is replaced."""
    fresh: Report = {
        "command": command,
        "device": gpu.describe(device).name,
        "environment": environment(device),
        "date": datetime.date.today().isoformat(),
        "phase": 0,
        "steps": [],
    }
    held = [
        name
        for name in ("run.json", "README.md", "log.txt", "tuned.json", "cache")
        if (folder / name).exists()
    ]
    if not held:
        return fresh
    with contextlib.suppress(OSError, ValueError, AttributeError):
        report = json.loads((folder / "run.json").read_text())
        is_same = all(report.get(name) == fresh.get(name) for name in ("command", "device", "environment"))
        if is_same:
            return report
    sys.exit(f"{folder} has a {held[0]} that this run cannot resume. Give another folder with OUT=folder.")


def progress(folder: Path) -> Progress:
    benchmark = files.read(folder / "bench.json") if (folder / "bench.json").exists() else None
    entries = Store(folder / "cache").entries()
    return Progress(benchmark, sum(entry.trials for entry in entries if entry.family))


def is_done(record: StepRecord, seconds: float, before: Progress, after: Progress) -> bool:
    """Whether the first step of a phase has nothing left to do."""
    if record["name"] != "tuning":
        is_finished = after.benchmark is not None and after.benchmark.is_finished
        return is_finished and (after.benchmark != before.benchmark or "rows" in record)
    # Passes that no config serves are tried anew by every piece, and could fill each one's budget.
    return "rows" in record and (
        record["seconds"] <= gpu_steps.budget(seconds) or after.trials == before.trials
    )


def main(folder: Path, everything: bool = False) -> int:
    began = time.monotonic()
    if (device := gpu.current()) is None:
        sys.exit(
            "gpu-check needs a GPU, and torch sees none. `python tools/cudasim make gpu-check` rehearses it."
        )
    is_rehearsal = is_simulated(gpu.describe(device).name)
    if is_rehearsal and everything:
        sys.exit(
            "gpu-check-all only times layers, which a simulated GPU cannot do. `make gpu-check` runs on one."
        )
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    report = open_report(folder, device, "make gpu-check-all" if everything else "make gpu-check")
    if (folder / "tuned.json").exists():
        upkeep.merge(Store(folder / "tuned.json").entries(), Store(folder / "cache"))
    records, before = [], progress(folder)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        sizes = rehearsal.sizes(scratch) if is_rehearsal else gpu_steps.full_sizes()
        phases = (
            gpu_steps.full_phases(folder)
            if everything
            else gpu_steps.quick_phases(gpu_steps.Machine.of(device), folder, scratch, sizes)
        )
        steps = phases[report["phase"]] if report["phase"] < len(phases) else []
        report["lacks"] = gpu_steps.lacks(steps if everything else itertools.chain(*phases))
        save(report, folder)
        if report["lacks"]:
            if everything:  # The later phases rest on this one.
                sys.exit(report["lacks"])
            print(report["lacks"], flush=True)
        for step in steps:
            seconds = max(step.ends_by - (time.monotonic() - began), 1)
            records.append(run_step(step, seconds, folder, scratch))
            report["steps"].append(records[-1])
            if everything:
                report["phase"] += step is steps[0] and is_done(records[0], seconds, before, progress(folder))
            else:
                report["phase"] += step is steps[-1]
            save(report, folder)
    left = len(phases) - report["phase"]
    # tuned.json has the entries. The studies only spare a later piece of the full run some trials.
    if not (left and everything):
        shutil.rmtree(folder / "cache", ignore_errors=True)
    print(f"{left} of {len(phases)} phases are left: run it again." if left else f"{folder} is complete.")
    # The full run repeats a step that has failed, and the quick one goes on.
    counted = records if everything else report["steps"]
    if failed := [record["name"] for record in counted if record["status"] not in (0, "skipped")]:
        print(f"Failed or timed out: {', '.join(failed)}.")
    return int(bool(failed))
