"""The self-test of `tconv doctor`: a depthwise, a grouped and a transposed kernel on small layers.

Kernels run in a worker process, so that a crash or a hang becomes a finding. No tuning result is stored.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from tconv import ops
from tconv.bench.cases import FORWARD_BACKWARD, Case, cases_for
from tconv.bench.measure import Conditions, Measurement, measure
from tconv.cache.store import Store
from tconv.cli.doctor.checks import Finding, has
from tconv.errors import TconvError
from tconv.hardware import gpu
from tconv.hardware.device import DEFAULT_TARGET, target
from tconv.runtime.layer import Layer
from tconv.tuning import worker_calls
from tconv.tuning.workers import Failure, Pool, attempt
from tconv.workloads.workload import parse_layer

_SECONDS = 180
_COMMON = {"input": [2, 32, 8, 8], "dtype": "float16", "layout": "channels_last", "padding": 1}
_LAYERS = (
    {"name": "depthwise", "weight": [32, 1, 3, 3], "groups": 32, "bias": True, "passes": "forward"},
    {"name": "grouped", "weight": [32, 16, 3, 3], "groups": 2, "passes": "weight_grad"},
    {
        "name": "transposed",
        "op": "conv_transpose",
        "weight": [32, 16, 4, 4],
        "stride": 2,
        "passes": "forward",
    },
)
_ADVICE = (
    "mend any problem above, and install the Triton that your torch requires; or set TCONV_BACKEND=torch"
)


def run() -> Iterator[Finding]:
    plain = parse_layer(_COMMON | _LAYERS[0] | {"dtype": "float32", "passes": None})
    conditions = Conditions(torch.device("cpu"), os.devnull, compiles=False)
    outcome, _ = attempt(measure, (Case(plain, FORWARD_BACKWARD, {}), conditions))
    yield _finding("the fallback agrees with PyTorch on the CPU", outcome, "install torch again")
    if not has("triton"):
        return
    with contextlib.closing(Pool(1)) as pool:
        try:
            for record in _LAYERS:
                yield _kernel(parse_layer(_COMMON | record), pool)
        except (TconvError, ImportError, OSError) as error:
            yield Finding("self-test", "problem", f"the kernels do not load: {error}", _ADVICE)


def _kernel(layer: Layer, pool: Pool) -> Finding:
    (pass_name,) = layer.passes
    subject = f"a {layer.name} {pass_name} kernel"
    if device := gpu.current():
        (case,) = cases_for([layer], device, Store(Path(os.devnull)))
        outcome = pool.call(measure, case, Conditions(device, os.devnull, compiles=False), seconds=_SECONDS)
        return _finding(f"{subject} compiles, is right and can be timed on the GPU", outcome, _ADVICE)
    info, task = target(DEFAULT_TARGET), ops.task_of(layer.problem(pass_name))
    bound = pool.call(
        worker_calls.checked_bound, task, worker_calls.named(task.default(info)), info, seconds=_SECONDS
    )
    return _finding(f"{subject} is right in the interpreter and compiles for {info.arch}", bound, _ADVICE)


def _finding(claim: str, outcome: object, advice: str) -> Finding:
    reasons = [outcome.reason] if isinstance(outcome, Failure) else []
    if isinstance(outcome, Measurement):
        reasons = [f"{name}: {reason}" for name, reason in outcome.failures.items()]
    if reasons:
        return Finding("self-test", "problem", f"it is not true that {claim}: {reasons[0]}", advice)
    return Finding("self-test", "ok", claim)
