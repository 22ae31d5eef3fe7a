"""Prints, as JSON, the estimated and the measured time of each config that a tuning run has tried."""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate
from tconv.tuning import worker_calls
from tconv.tuning.studies.study import Study
from tconv.tuning.task import Task
from tconv.tuning.workers import Failure, attempt
from tconv.workloads import jobs, workload
from tools.gpu_check.records import PassTrials, Trial


def rows(layers: Path, cache: Path, since: float) -> Iterator[PassTrials]:
    """One for each study written to since that time. Triton's cache still has its binaries."""
    device = gpu.current()
    assert device is not None, "torch sees no GPU"
    info, store = gpu.describe(device), Store(cache)
    passes = [(layer, pass_name) for layer in workload.read(layers) for pass_name in layer.passes]
    for job in jobs.share_of(passes, jobs.Rank()):
        journal = jobs.journal_of(job, info, store)
        if not journal.exists() or journal.stat().st_mtime < since:
            continue
        candidates = job.task.candidates(info)
        configs = [{"family": candidate.family.name, **candidate.config} for candidate in candidates]
        with Study(configs, 1, journal=journal, isolated=True) as study:
            trials = [
                trial(job.task, candidates[index], info, time, study.reasons.get(index))
                for index, time in study.times.items()
            ]
        yield {"name": job.layer.name, "pass": job.pass_name, "trials": trials}


def trial(task: Task, candidate: Candidate, info: DeviceInfo, time: float, failure: str | None) -> Trial:
    record: Trial = {"config": str(candidate), "measured_us": None, "bound_us": None, "failure": failure}
    # A config that failed may have hung or crashed the compiler.
    if math.isfinite(time):
        figures, _ = attempt(worker_calls.figures, (task, worker_calls.named(candidate), info))
        record |= {
            "measured_us": time,
            "bound_us": None if isinstance(figures, Failure) else figures.bound_us,
        }
    return record


if __name__ == "__main__":
    found = []
    try:
        for row in rows(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3])):
            found.append(row)
    finally:
        print(json.dumps(found))
