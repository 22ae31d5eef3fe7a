"""One small layer, and the means to look at and change its cache."""

import json

import torch

import tconv
from tconv import memos
from tconv.cache.entry import dump_export
from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.launch.plan import Plan
from tconv.ops import op_of, task_of
from tconv.runtime.bind import bind
from tconv.runtime.select import select
from tconv.settings import current
from tconv.tuning.entries import entry_for
from tconv.tuning.task import Task
from tconv.tuning.timing import Quartiles
from tests.kernels.contract import problems
from tests.oracle import Case

CASE = Case((4, 4, 12), (4, 1, 3), padding=1, groups=4, layout="contiguous")
LAYER = {
    "name": "a",
    "input": [4, 4, 12],
    "weight": [4, 1, 3],
    "padding": 1,
    "groups": 4,
    "bias": True,
    "dtype": "float32",
    "layout": "contiguous",
    "passes": ["forward"],
}
"""Its forward pass in a workload."""

CARD = target("sm_90")._replace(name="H100")
SIMULATED = CARD._replace(name="Simulated H100")
OTHER_LIBRARIES = {"tconv": "0.0.1", "torch": "1.0", "triton": "1.0"}


def sized(batch=4, length=12, **changes):
    """The layer's forward pass."""
    return problems(CASE, input=(batch, 4, length), **changes)[0]._replace(tf32=False)


FORWARD = sized()
DEFAULT = task_of(FORWARD).default(CARD)
OTHER = next(candidate for candidate in task_of(FORWARD).candidates(CARD) if candidate != DEFAULT)


def forward(batch=4, length=12, capture=False):
    """Runs it on the GPU, and checks the result."""
    _, w, bias = (tensor.detach() for tensor in CASE.tensors("cuda"))
    x = w.new_ones(batch, 4, length)
    result = replayed(lambda: CASE.run(x, w, bias)) if capture else CASE.run(x, w, bias)
    torch.testing.assert_close(result, CASE.reference(x, w, bias))


def replayed(step):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    graph.replay()
    return result


def restart():
    """Forgets what a new process would not know."""
    memos.forget()


def stored(cache):
    return Store(cache).entries()


def rewrite(cache, **changes):
    for path in cache.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    restart()


def measured(problem=FORWARD, candidate=None, card=CARD, **changes):
    """The entry of a race under PyTorch's own switches, which a kernel has won by 100 us to 1000."""
    task = task_of(problem)
    entry = entry_for(task, card, "measured", candidate or task.default(card), 1)
    switches = {"cudnn_enabled": True, "cudnn_benchmark": False, "cudnn_depthwise_kernel": "auto"}
    entry = entry._replace(triton_us=100.0, torch_us=1000.0, noise_us=0.0, **switches)._replace(**changes)
    return entry._replace(winner="triton" if entry.kernel_wins("auto") else "torch")


def estimated(problem=FORWARD, candidate=OTHER):
    return entry_for(task_of(problem), CARD, "estimated", candidate, 8)


def deploy(folder, *entries):
    """Makes an exported file of the entries, and that the process's cache."""
    (file := folder / "tuned.json").write_text(dump_export(list(entries)))
    tconv.configure(cache=file)
    restart()
    return file


def decide(problem=FORWARD, card=CARD, **options):
    """By a dry run. With `strict`, it raises as a call would."""
    op, options = op_of(problem), current()._replace(**options)
    decision = select(op, problem, card, options)
    if decision.candidate is None:
        bind(op, problem, decision, torch.device("cuda"), options)
    return decision


def rename_card(monkeypatch, name):
    describe = gpu.describe
    monkeypatch.setattr(gpu, "describe", lambda device: describe(device)._replace(name=name))


class Times:
    """Sets the times of races and trials. Each is a number of microseconds, or `Quartiles`."""

    def __init__(self, monkeypatch):
        self.kernel_us = lambda plan: 100
        self.torch_us = lambda call: 1000
        self.timed = []
        """In order: a candidate, or None for torch."""
        monkeypatch.setattr(Task, "time", lambda task, calls, device, rounds: list(map(self._of, calls)))

    def _of(self, call):
        plan = call.func if isinstance(getattr(call, "func", None), Plan) else None
        self.timed.append(plan and plan.candidate)
        time = self.kernel_us(plan) if plan else self.torch_us(call)
        return time if isinstance(time, Quartiles) else Quartiles(*[float(time)] * 3)
