"""`make gpu-check`: the kernel tests on a GPU and a short real tuning run, saved in a folder."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tconv import gpu
from tconv.version import library_versions


def steps(device, cache):
    """Each step's output file, Python arguments and time limit. The limits add up to under 8 minutes."""
    workers = str(min(len(os.sched_getaffinity(0)), 14))
    tests = [
        "-m",
        "pytest",
        "-v",
        "-n",
        workers,
        "--dist=loadgroup",
        "--tb=short",
        "-m",
        "kernel and not slow",
        "--device",
        device,
    ]
    return [
        ("tests.txt", tests, 310),
        ("tune.json", ["-m", "tconv", "tune", "--trials", "8", "--cache", cache, "--json"], 120),
        # Keeps what was tuned even if that step ran out of time.
        ("export.txt", ["-m", "tconv", "cache", "export", f"{cache}/tuned.json", "--cache", cache], 20),
    ]


def run_step(arguments, output, log, seconds):
    """The exit status, or "timed out". Nothing that the step started outlives it."""
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments], stdout=output, stderr=log, start_new_session=True
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main(folder):
    if (where := gpu.current()) is None:
        sys.exit("gpu-check needs a GPU, and torch sees none. Without one, run `make test`.")
    folder.mkdir(parents=True, exist_ok=True)
    report = {
        "command": "make gpu-check",
        "device": gpu.describe(where)._asdict(),
        **library_versions(),
        "steps": {},
    }
    with tempfile.TemporaryDirectory() as cache, (folder / "stderr.txt").open("w") as log:
        for name, arguments, seconds in steps(where.type, cache):
            began = time.monotonic()
            with (folder / name).open("w") as output:
                status = run_step(arguments, output, log, seconds)
            report["steps"][name] = {"status": status, "seconds": round(time.monotonic() - began)}
            (folder / "run.json").write_text(json.dumps(report, indent=1) + "\n")
            print(
                name,
                report["steps"][name],
                *(folder / name).read_text().splitlines()[-15:],
                sep="\n",
                flush=True,
            )
        if (exported := Path(cache, "tuned.json")).exists():
            (folder / "tuned.json").write_text(exported.read_text())
    return int(any(step["status"] != 0 for step in report["steps"].values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    sys.exit(main(parser.parse_args().folder))
