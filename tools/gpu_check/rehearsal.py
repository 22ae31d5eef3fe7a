"""The sizes at which the check runs on tools/cudasim, where a CPU executes every instruction."""

import json
from pathlib import Path
from typing import Any

from tconv.workloads import workload
from tools.gpu_check import steps

_BATCH, _MOST_CELLS = 2, 8
# An inverted residual, and a stem: whole models are too slow on the simulator.
_PARTS = ("features.3", "features.0")
_SOME_TESTS = {
    "other kernel tests": "test_inference_mode or test_error_samples_are_refused or test_a_block_trains",
    "64-bit offsets": "depthwise_tile",
}


def sizes(scratch: Path) -> steps.Sizes:
    """The benchmark has a row for each class, and among them every pass in both layouts."""
    rows, classes = steps.one_of_each_class(), len(steps.BEST_KNOWN)
    diagonal = [rows[(at * classes + at) % len(rows)] for at in range(classes)]
    tuned = [_shrunken(record) for record in json.loads(workload.BUILT_IN.read_text())["layers"]]
    (tuned_layers := scratch / "tuned_layers.json").write_text(json.dumps(tuned[:1]))
    return steps.full_sizes()._replace(
        benchmark=list(map(_shrunken, diagonal)),
        model=[*steps.STEP, "--batch", _BATCH, "--size", 32, "--steps", 1],
        compiled={name: ["--part", part] for name, part in zip(steps.COMPILED_MODELS, _PARTS, strict=True)},
        package=["--batch", 1, "--size", 32],
        rounds=1,
        tuned_layers=tuned_layers,
        trials=2,
        some_tests=_SOME_TESTS,
        adoption=["one_kernel", "--tokens", 4, "--heads", 1, "--steps", 1, "--trials", 2],
        patience=20,
    )


def _shrunken(record: dict[str, Any]) -> dict[str, Any]:
    _, channels, *size = record["input"]
    return record | {"input": [_BATCH, channels, *(min(cells, _MOST_CELLS) for cells in size)]}
