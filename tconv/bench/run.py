"""Works through the cases of a run. On a GPU, a kernel that hangs or crashes costs only its own row."""

import contextlib
import datetime
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from tconv import ops, torch_api
from tconv.bench import roofline
from tconv.bench.cases import Case
from tconv.bench.measure import Conditions, Measurement, measure
from tconv.bench.results import Results, Roofline, Row
from tconv.cache.store import digest
from tconv.errors import TconvError
from tconv.hardware import gpu
from tconv.hardware.device import is_simulated
from tconv.launch.tensors import dtype_name
from tconv.tuning import worker_calls
from tconv.tuning.workers import FOR_COMPILERS, Failure, Pool, attempt
from tconv.version import library_versions

_MOST_COMPILERS = 16
# Cases compiled ahead for each compiler. Nothing compiles while a case is timed: it would slow the host.
_CASES_AHEAD = 3

_Result = TypeVar("_Result")


class Benchmark(contextlib.AbstractContextManager["Benchmark"]):
    """Holds the worker processes. On a CPU there are none, since they need Triton."""

    def __init__(self, cases: Sequence[Case], conditions: Conditions, seconds: float) -> None:
        """`seconds` is the limit on one case."""
        self._cases, self._conditions, self._seconds = cases, conditions, seconds
        device = conditions.device
        self._on_gpu = device.type == "cuda"
        self._device = gpu.describe(device).name if self._on_gpu else _processor()
        self._environment = environment(device)
        self.fingerprint = digest([self._device, self._environment, conditions.compiles, *map(repr, cases)])
        cores = len(os.sched_getaffinity(0)) if self._on_gpu else 1
        self._compilers, self._runner = Pool(min(cores, _MOST_COMPILERS), FOR_COMPILERS), Pool(1)

    def __exit__(self, *exception: object) -> None:
        self._runner.close()
        self._compilers.close()

    def begin(self, command: str) -> Results:
        """Results with the roofline, and no rows yet."""
        device = self._conditions.device
        needed = sorted({roofline.arithmetic(case.problems[0], device) for case in self._cases})
        ceilings = self._call(roofline.measure, device, needed)
        if isinstance(ceilings, Failure):
            raise TconvError(f"cannot measure the roofline of {self._device}: {ceilings.reason}")
        today = datetime.datetime.now(datetime.timezone.utc).date().isoformat()
        machine = ("gpu" if self._on_gpu else "cpu", self._device, self._environment)
        return Results(command, today, *machine, self.fingerprint, len(self._cases), ceilings, [])

    def remaining_rows(self, results: Results) -> Iterator[Row]:
        cases, step = self._cases[len(results.rows) :], self._compilers.size * _CASES_AHEAD
        for start in range(0, len(cases), step):
            if self._on_gpu:
                self._compile(cases[start : start + step])
            for case in cases[start : start + step]:
                outcome = self._call(measure, case, self._conditions)
                if isinstance(outcome, Failure):
                    outcome = Measurement({}, {"all": outcome.reason})
                elif outcome.failures:
                    self._runner.close()  # A wrong kernel may have written anywhere.
                yield _row(case, outcome, results.roofline, self._conditions.device)

    def _call(self, function: Callable[..., _Result], *arguments: object) -> _Result | Failure:
        if self._on_gpu:
            return self._runner.call(function, *arguments, seconds=self._seconds)
        return attempt(function, arguments)[0]

    def _compile(self, cases: Sequence[Case]) -> None:
        """Fills Triton's cache on disk. A kernel that fails here is reported by its check."""

        info = gpu.describe(self._conditions.device)
        calls = {
            (task, repr(kernel[:2])): (task, kernel[:2], info)
            for case in cases
            for kernels in case.kernels.values()
            for pass_name, kernel in kernels.items()
            for task in [ops.task_of(case.layer.problem(pass_name))]
        }
        list(self._compilers.map(worker_calls.spill_bytes, list(calls.values()), self._seconds))


def environment(device: torch.device) -> dict[str, str]:
    versions = {**library_versions(), "python": platform.python_version()}
    if device.type != "cuda":
        del versions["triton"]
        return {**versions, "threads": str(torch.get_num_threads())}
    tf32 = "allowed" if torch_api.convolutions_use_tf32() else "off"
    return {
        "arch": gpu.describe(device).arch,
        **gpu.software(),
        **versions,
        "tf32": tf32,
        "host": _processor(),
        **({"times": "simulated"} if is_simulated(gpu.describe(device).name) else {}),
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _row(case: Case, outcome: Measurement, ceilings: Roofline, device: torch.device) -> Row:
    layer, problems = case.layer, case.problems
    bytes_moved = sum(problem.least_bytes for problem in problems)
    multiply_adds = sum(problem.multiply_adds for problem in problems)
    rate = ceilings.multiply_adds_per_us[roofline.arithmetic(case.problems[0], device)]
    return Row(
        layer.name,
        case.pass_name,
        layer.category,
        dtype_name(problems[0].tensors[0].dtype),
        "channels_last" if layer.is_channels_last else "contiguous",
        bytes_moved,
        multiply_adds,
        max(bytes_moved / ceilings.bytes_per_us, multiply_adds / rate),
        case.kernels,
        *outcome,
        label=layer.label if layer.modules else None,
    )
