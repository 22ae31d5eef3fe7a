"""`make gpu-check` and `make gpu-check-all`: what only a GPU can show, saved in a folder after each step.

The folder is fit for results/: a README.md, its source run.json, log.txt, the benchmark's files, and
tuned.json, the exported cache. None of them names a folder of this machine.
"""

import argparse
import contextlib
import datetime
import functools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tconv import gpu, workload
from tconv.bench import files
from tconv.bench.run import environment
from tconv.cache import upkeep
from tconv.cache.entry import dump_export
from tconv.cache.store import Store, write_whole
from tests.gpu_report import readme

ROOT = Path(__file__).parents[1]
REAL_LAYERS = ROOT / "tuning" / "real_layers.json"
BEST_KNOWN = (
    "mobilenet_v2_c32_k3x3_s1_i112",
    "convnext_tiny_c96_k7x7_s1_i56",
    "mamba_130m_c1536_k4_s1_i2048",
    "x3d_m_c216_k3x3x3_s1_i14",
    "resnext50_32x4d_c128_k3x3_s1_i56",
    "resnext50_32x4d_c512_k3x3_s1_i14",
    "hifigan_v1_tc64_k4_s2_i4096",
    "unet2d_tc512_k2x2_s2_i32",
    "nnunet3d_tc64_k2x2x2_s2_i64",
    "centernet_dla34_tc64_k4x4_s2_i64",
)
"""One layer of each class."""

SECONDS = 450
"""When the last step is told to stop. Its grace and this script's start bring that to under 8 minutes."""
GRACE_SECONDS = 10
"""For a step that is told to stop, to write what it has."""
QUICK_TRIALS, FULL_TRIALS = 8, 24
# From a command's --budget to its end: its start, the work in flight, and its report.
WIND_DOWN_SECONDS = 25


class Step(NamedTuple):
    name: str
    arguments: Callable[[float], list]
    """Python's, given the seconds that the step has."""
    ends_by: float
    """In seconds from the run's start, so that a quick step leaves its time to the next."""


def pytest_step(name, device, ends_by, *selection):
    common = ["-m", "pytest", "-q", "--no-header", "--tb=short", "-p", "no:cacheprovider", "--device", device]
    return Step(name, lambda seconds: [*common, "--continue-on-collection-errors", *selection], ends_by)


def budget(seconds):
    return max(round(seconds - WIND_DOWN_SECONDS), 1)


def tconv_step(name, ends_by, *arguments):
    return Step(
        name, lambda seconds: ["-m", "tconv", *arguments, "--json", "--budget", budget(seconds)], ends_by
    )


def estimates_step(layers, cache):
    arguments = ["-m", "tests.gpu_estimates", layers, cache, time.time()]
    return Step("estimates", lambda seconds: arguments, SECONDS)


def quick_steps(device, folder, scratch):
    """In order of value."""
    cache, layers = folder / "cache", scratch / "one_of_each_class.json"
    layers.write_text(json.dumps(one_of_each_class()))
    kernel_tests = [
        "-m",
        "kernel and not (long or slow)",
        "-k",
        "not (test_gpu.py and captur)",
        "--dist=loadgroup",
    ]
    workers = min(len(os.sched_getaffinity(0)), 14)
    tune = ["tune", "--trials", QUICK_TRIALS, "--timeout", "30s", "--cache", cache]
    return [
        pytest_step("kernel tests", device, 200, *kernel_tests, "-n", workers),
        tconv_step("benchmark", 335, "bench", layers, "--cache", cache, "--out", folder, "--timeout", "45s"),
        tconv_step("tuning", 405, *tune),
        pytest_step("graph capture", device, 435, "tests/test_gpu.py", "-k", "captur"),
        estimates_step(workload.BUILT_IN, cache),
    ]


def full_phases(folder):
    """The steps of each phase. A piece runs one phase, which is repeated until its first step is done."""
    cache = folder / "cache"
    bench = ["bench", REAL_LAYERS, "--cache", cache, "--out", folder, "--timeout", "3m"]
    tune = ["tune", REAL_LAYERS, "--trials", FULL_TRIALS, "--cache", cache]
    return [
        [tconv_step("benchmark of the default configs", SECONDS, *bench)],
        [tconv_step("tuning", SECONDS - 30, *tune), estimates_step(REAL_LAYERS, cache)],
        [tconv_step("benchmark of the tuned configs", SECONDS, *bench)],
    ]


def one_of_each_class():
    """All in their own layouts, and then all in the other."""
    own = [record for record in json.loads(REAL_LAYERS.read_text()) if record["name"] in BEST_KNOWN]
    swap = {"contiguous": "channels_last", "channels_last": "contiguous"}
    both = own + [record | {"layout": swap[record["layout"]]} for record in own]
    return [record | {"name": f"{record['name']}.{record['layout']}"} for record in both]


def run_process(arguments, output, log, seconds):
    """The exit status, or "timed out". Nothing that the step started outlives it."""
    command = [sys.executable, "-u", *map(str, arguments)]
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(
        command, cwd=ROOT, stdout=output, stderr=log, start_new_session=True, preexec_fn=heed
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


def run_step(step, seconds, folder, scratch):
    """The step's record. Its output joins log.txt, unless it is a list of JSON rows."""
    began = time.monotonic()
    with (scratch / "stdout").open("w") as output, (scratch / "stderr").open("w") as log:
        status = run_process(step.arguments(seconds), output, log, seconds)
    record = {"name": step.name, "status": status, "seconds": math.ceil(time.monotonic() - began)}
    places = [(folder, "OUT"), (scratch, "TMP"), (sys.prefix, "PYTHON"), (ROOT, "."), (Path.home(), "~")]
    texts = [(scratch / name).read_text(errors="replace") for name in ("stderr", "stdout")]
    for path, short in sorted(places, key=lambda place: -len(str(place[0]))):
        texts = [text.replace(f"{path}/", f"{short}/") for text in texts]
    with contextlib.suppress(ValueError):
        rows = json.loads(texts[1])
        record["rows"] = len(rows)
        # The other steps' rows are in bench.json and tuned.json.
        record |= {"estimates": rows} if step.name == "estimates" else {}
        texts.pop()
    text = "".join(texts).strip()
    with (folder / "log.txt").open("a") as log:
        log.write(f"==== {step.name}: {status}\n{text}\n\n")
    print(f"==== {step.name}: {status}", *text.splitlines()[-8:], sep="\n", flush=True)
    return record | {"last_line": text.rpartition("\n")[2][:300]}


def save(report, folder):
    if entries := Store(folder / "cache").entries():
        write_whole(folder / "tuned.json", dump_export(entries))
    write_whole(folder / "run.json", json.dumps(report, indent=1) + "\n")
    write_whole(folder / "README.md", readme(report, folder))


def open_report(folder, where, command):
    """The report to go on with. Nothing that another run or anyone else wrote is replaced."""
    machine = {"command": command, "device": gpu.describe(where).name, "environment": environment(where)}
    held = [
        name
        for name in ("run.json", "README.md", "log.txt", "tuned.json", "cache")
        if (folder / name).exists()
    ]
    if not held:
        return machine | {"date": datetime.date.today().isoformat(), "phase": 0, "steps": []}
    with contextlib.suppress(OSError, ValueError, AttributeError):
        report = json.loads((folder / "run.json").read_text())
        if command.endswith("-all") and machine.items() <= report.items():
            return report
    sys.exit(f"{folder} has a {held[0]} that this run cannot resume. Give another folder with OUT=folder.")


def progress(folder):
    """The benchmark so far, and the trials of the passes that have a working kernel."""
    benchmark = files.read(folder / "bench.json") if (folder / "bench.json").exists() else None
    return benchmark, sum(entry.trials for entry in Store(folder / "cache").entries() if entry.family)


def is_done(record, seconds, before, after):
    """Whether the first step of a phase has nothing left to do."""
    if record["name"] != "tuning":
        return bool(after[0]) and after[0].is_finished and (after[0] != before[0] or "rows" in record)
    # Passes that no config serves are tried anew by every piece, and could fill each one's budget.
    return "rows" in record and (record["seconds"] <= budget(seconds) or after[1] == before[1])


def main(folder, everything=False):
    began = time.monotonic()
    if (where := gpu.current()) is None:
        sys.exit("gpu-check needs a GPU, and torch sees none. Without one, run `make test`.")
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    report = open_report(folder, where, "make gpu-check-all" if everything else "make gpu-check")
    phases = full_phases(folder)
    if report["phase"] == len(phases):
        print(f"{folder} is complete.")
        return 0
    if (folder / "tuned.json").exists():
        upkeep.merge(Store(folder / "tuned.json").entries(), Store(folder / "cache"))
    save(report, folder)
    records, before = [], progress(folder)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for step in phases[report["phase"]] if everything else quick_steps(where.type, folder, scratch):
            seconds = max(step.ends_by - (time.monotonic() - began), 1)
            records.append(run_step(step, seconds, folder, scratch))
            report["steps"].append(records[-1])
            if everything and len(records) == 1 and is_done(records[0], seconds, before, progress(folder)):
                report["phase"] += 1
            save(report, folder)
    left = len(phases) - report["phase"] if everything else 0
    # tuned.json has the entries. The studies only spare a later piece some trials.
    if not left:
        shutil.rmtree(folder / "cache", ignore_errors=True)
    if everything:
        print(f"{left} of {len(phases)} phases are left: run it again." if left else f"{folder} is complete.")
    return int(any(record["status"] != 0 for record in records))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", action="store_true", help="the next piece of the run over all real layers")
    options = parser.parse_args()
    sys.exit(main(options.folder, options.all))
