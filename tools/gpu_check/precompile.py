"""Compiles a workload's default configs on all cores, into Triton's cache on disk.

A model's first step then finds them there, where it would compile them one at a time.
"""

import os
import sys
from pathlib import Path

from tconv.hardware import gpu
from tconv.ops import task_of
from tconv.tuning import worker_calls
from tconv.tuning.workers import FOR_COMPILERS, Failure, Pool
from tconv.workloads import workload

MOST_COMPILERS = 16
SECONDS = 60


def main(layers: Path) -> int:
    device = gpu.current()
    assert device is not None, "torch sees no GPU"
    info = gpu.describe(device)
    passes = [(layer, pass_name) for layer in workload.read(layers) for pass_name in layer.passes]
    tasks = [task_of(layer.problem(pass_name)) for layer, pass_name in passes]
    calls = [(task, worker_calls.named(task.default(info)), info) for task in tasks]
    pool, failures = Pool(min(len(os.sched_getaffinity(0)), MOST_COMPILERS), FOR_COMPILERS), 0
    try:
        for position, result in pool.map(worker_calls.spill_bytes, calls, SECONDS):
            if isinstance(result, Failure):
                layer, pass_name = passes[position]
                print(f"{layer.name} {pass_name}: {result.reason}")
                failures += 1
    finally:
        pool.close()
    print(f"compiled {len(calls) - failures} of {len(calls)} passes")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
