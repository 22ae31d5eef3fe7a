import contextlib
import uuid

import pytest
import torch
from hypothesis import HealthCheck, settings

import tconv
from tconv.compiler import identity
from tconv.launch.plan import Plan
from tconv.ops.conv.problem import ActivationGradient
from tconv.runtime.observers import observers
from tconv.tuning import worker_calls, workers
from tools import checkout

pytest_plugins = ["tests.devices"]

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
torch.set_num_threads(1)
checkout.declare_backend()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Gives each test an empty cache, and so memos of its own, with a seed and with TF32 off."""
    ours = [f"TCONV_{name.upper()}" for name in tconv.settings.Options._fields]
    for name in (*ours, "RANK", "WORLD_SIZE", "LOCAL_RANK", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setattr(tconv.settings, "_process", None)
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    return tmp_path / "xdg" / "tconv"


@pytest.fixture(autouse=True)
def own_graphs(monkeypatch):
    """A graph from disk skips tconv's lowerings, so a test's process finds only that test's."""
    digest = uuid.uuid4().hex
    monkeypatch.setattr(identity, "_source_digest", lambda: digest)


class Launched(list):
    """The plans that ran, in order."""

    @property
    def kinds(self):
        return [plan.problem.kind for plan in self]

    @property
    def kernels(self):
        """The Triton function that each plan launched first."""
        return [plan.launches[0].kernel.__name__ for plan in self]


@contextlib.contextmanager
def each_launch_among(ptx_runs, plan):
    """Where kernels are to run as PTX, the interpreter cannot pass in its place."""
    before = len(ptx_runs or ())
    yield
    if ptx_runs is not None:
        ran = [run.kernel.name for run in ptx_runs[before:]]
        assert ran == [launch.kernel.__name__ for launch in plan.launches]


def record_plans(monkeypatch, ptx_runs, plans, of_activations):
    run = Plan.__call__

    def recorded(plan, *operands, **named):
        if isinstance(plan.problem, ActivationGradient) != of_activations:
            return run(plan, *operands, **named)
        with each_launch_among(ptx_runs, plan):
            results = run(plan, *operands, **named | {"poison": True})
        plans.append(plan)
        return results

    monkeypatch.setattr(Plan, "__call__", recorded)
    return plans


@pytest.fixture
def launched(monkeypatch, ptx_runs):
    """Records every plan of a pass that runs, and has each start from outputs full of NaN."""
    return record_plans(monkeypatch, ptx_runs, Launched(), of_activations=False)


@pytest.fixture
def differentiated(monkeypatch, ptx_runs):
    """The same for the kernel of an activation's gradient."""
    return record_plans(monkeypatch, ptx_runs, [], of_activations=True)


@pytest.fixture
def observed():
    """Every eager call of an operator."""
    observers.append(observer := (calls := []).append)
    yield calls
    observers.remove(observer)


@pytest.fixture
def torch_us(simulator, monkeypatch):
    """Sets what the simulator adds to each of torch's convolutions, and so who wins a race."""
    return lambda time: monkeypatch.setenv("CUDASIM_TORCH_CONV_US", str(time))


@pytest.fixture
def triton_backend():
    with tconv.options(backend="triton"):
        yield


@pytest.fixture
def inline_workers(monkeypatch):
    """Has the tuner's worker calls run in this process, which is quicker, and where a test's patches hold."""

    def inline(pool, function, calls, seconds):
        return ((position, workers.attempt(function, call)[0]) for position, call in enumerate(calls))

    monkeypatch.setattr(workers.Pool, "map", inline)
    monkeypatch.setattr(worker_calls, "_held", worker_calls._Held())
